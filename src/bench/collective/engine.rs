//! What the sweep needs of a backend.

use std::ops::Range;

use super::schedule::{Region, Schedule};
use crate::backend::step::{Capabilities, Frame};
use crate::error::{Error, Result};
use crate::measure::pattern::Pattern;
use crate::record::{DataType, Op, Tuning};

/// One size in one placement.
#[derive(Clone, Debug, Default)]
pub struct Operation {
    /// One for each lane.
    pub schedules: Vec<Schedule>,
    pub frame: Frame,
    /// Successive operations use successive slots of the buffers, so that caches do not help.
    pub slot_bytes: usize,
    pub slots: usize,
}

/// What is wrong in one rank's receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Wrong {
    pub count: u64,
    /// The first wrong element's offset and bits.
    pub element: usize,
    pub found: u64,
}

/// The ranks that one thread drives. A `lane` is one of them, counted from 0.
pub trait Engine {
    /// Their numbers in the group.
    fn ranks(&self) -> Range<usize>;

    fn capabilities(&self) -> Capabilities;

    /// Whether a communicator of one rank takes this type and op.
    fn reduces_alone(&self, _: DataType, _: Op) -> bool {
        true
    }

    /// For the operations that follow.
    fn select(&mut self, datatype: DataType, op: Op) -> Result<()>;

    fn fill(&mut self, lane: usize, frame: Frame, region: &Region, pattern: Pattern) -> Result<()>;

    fn verify(
        &mut self,
        lane: usize,
        frame: Frame,
        regions: &[(Region, Pattern)],
    ) -> Result<Option<Wrong>>;

    /// Make this the operation that `issue` starts.
    fn load(&mut self, operation: &Operation) -> Result<()>;

    /// Start it once, `shift` bytes further into the buffers. It allocates nothing.
    fn issue(&mut self, shift: usize) -> Result<()>;

    /// Until all that was issued has finished.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// Errors that finished work can have left unreported.
    fn check_health(&self) -> Result<()> {
        Ok(())
    }

    /// The lane that was busy last.
    fn slowest_lane(&self) -> usize {
        0
    }

    /// While it is on, the library is asked how it runs each operation, which slows it.
    fn ask_for_tuning(&mut self, _is_on: bool) -> Result<()> {
        Ok(())
    }

    /// What it has answered since the last call, apart from its log.
    fn take_tuning(&mut self) -> Tuning {
        Tuning::default()
    }

    /// Operations issued between the two may be launched as one.
    fn begin_batch(&mut self) -> Result<()> {
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        Ok(())
    }

    /// Make room for marks below `count`.
    fn reserve_marks(&mut self, count: usize) -> Result<()>;

    /// Note the time at which the work issued so far ends.
    fn mark(&mut self, index: usize) -> Result<()>;

    /// On the slowest lane, after `wait`.
    fn seconds_between(&self, earlier: usize, later: usize) -> Result<f64>;

    /// Operations issued between the two are not run, but become the graph.
    fn begin_graph(&mut self) -> Result<()> {
        Err(no_graphs())
    }

    fn end_graph(&mut self) -> Result<()> {
        Err(no_graphs())
    }

    fn launch_graph(&mut self) -> Result<()> {
        Err(no_graphs())
    }

    fn discard_graph(&mut self) -> Result<()> {
        Ok(())
    }
}

fn no_graphs() -> Error {
    Error::bug("-G reached a backend that has no graphs")
}
