//! Moving data between the host memory of a job's processes. MPI is one way to do it.

use super::channel::Nic;
use super::host::HostBuffers;
use super::step::{Frame, Place, Step};
use crate::error::Result;
use crate::record::{DataType, Op};

/// A communicator that moves data. Close whatever it creates before closing its job.
pub trait HostComm {
    fn runner(&self, buffers: HostBuffers) -> Box<dyn StepRunner>;

    /// Every rank calls this, and all of them are on one host.
    fn shared_window(&self, bytes: usize) -> Result<Box<dyn SharedWindow>>;

    /// An all-to-all, with one region of `region_bytes` for each rank. Lengths are in bytes, and are
    /// whole cache lines.
    ///
    /// # Safety
    /// `from` and `to` each point to a region for every rank, they do not overlap, and no length
    /// is above `region_bytes`.
    unsafe fn all_to_all(
        &self,
        from: u64,
        to: u64,
        region_bytes: usize,
        sent: &[usize],
        received: &[usize],
    ) -> Result<()>;

    /// For transfers between pairs of ranks. With `blocking`, it uses blocking calls.
    fn nic(&self, blocking: bool) -> Result<Box<dyn Nic>>;
}

/// Runs the steps of a collective on buffers that it owns.
pub trait StepRunner {
    fn bytes(&mut self, frame: Frame, place: Place, count: usize) -> &mut [u8];

    fn select(&mut self, datatype: DataType, op: Op) -> Result<()>;

    /// Prepare the steps for `run`, which may shift them by up to `max_shift` bytes from the frame.
    fn load(&mut self, steps: &[Step], frame: Frame, max_shift: usize) -> Result<()>;

    fn run(&mut self, shift: usize) -> Result<()>;

    fn close(self: Box<Self>) -> Result<()>;
}

/// Memory that every rank of a host can load from and store to.
pub trait SharedWindow {
    /// The address of each rank's part, in this process.
    fn members(&self) -> &[u64];

    /// After this barrier, each rank sees what the others stored before it.
    fn barrier(&self) -> Result<()>;

    fn close(self: Box<Self>) -> Result<()>;
}
