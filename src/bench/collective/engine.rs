//! What the sweep needs of a backend.

use std::ops::Range;

use super::schedule::{Region, Schedule};
use crate::backend::step::{Capabilities, Frame};
use crate::error::{Error, Result};
use crate::measure::pattern::Pattern;
use crate::record::{DataType, Op, Tuning};

/// One operation: one message size, either in place or out of place.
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
pub struct WrongElements {
    pub count: u64,
    /// The first wrong element's offset and bits.
    pub element: usize,
    pub found: u64,
}

/// Runs operations for the ranks that one thread drives. A `lane` is the index of one of those
/// ranks, counted from 0.
pub trait Engine {
    /// The numbers of this thread's ranks in the group.
    fn ranks(&self) -> Range<usize>;

    fn capabilities(&self) -> Capabilities;

    /// Whether a communicator of one rank takes this type and op.
    fn reduces_alone(&self, _: DataType, _: Op) -> bool {
        true
    }

    /// Set the data type and the reduction op for the operations that follow.
    fn select(&mut self, datatype: DataType, op: Op) -> Result<()>;

    fn fill(&mut self, lane: usize, frame: Frame, region: &Region, pattern: Pattern) -> Result<()>;

    fn verify(
        &mut self,
        lane: usize,
        frame: Frame,
        regions: &[(Region, Pattern)],
    ) -> Result<Option<WrongElements>>;

    /// Make this the operation that `issue` starts.
    fn load(&mut self, operation: &Operation) -> Result<()>;

    /// Start the loaded operation once, `shift` bytes further into the buffers. This does not
    /// allocate.
    fn issue(&mut self, shift: usize) -> Result<()>;

    /// Wait until all issued work has finished.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// Return any asynchronous error that finished work has not reported yet.
    fn check_health(&self) -> Result<()> {
        Ok(())
    }

    /// The lane that finished last.
    fn slowest_lane(&self) -> usize {
        0
    }

    /// While this is on, the library reports how it runs each operation. That slows it down.
    fn set_tuning_log(&mut self, _is_on: bool) -> Result<()> {
        Ok(())
    }

    /// The tuning that the library has reported since the last call, other than in its log.
    fn take_tuning(&mut self) -> Tuning {
        Tuning::default()
    }

    /// Operations issued between `begin_batch` and `end_batch` may be launched together.
    fn begin_batch(&mut self) -> Result<()> {
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        Ok(())
    }

    /// Allocate `count` timestamps for `mark`.
    fn reserve_marks(&mut self, count: usize) -> Result<()>;

    /// Record timestamp `index` when the work issued so far ends.
    fn mark(&mut self, index: usize) -> Result<()>;

    /// The time between two timestamps on the slowest lane. Call `wait` first.
    fn seconds_between(&self, earlier: usize, later: usize) -> Result<f64>;

    /// Operations issued between `begin_graph` and `end_graph` are captured in a graph, and not
    /// run.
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
