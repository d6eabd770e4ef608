//! What a job needs from whatever connects its processes.

use crate::backend::host_comm::HostComm;
use crate::error::Result;

/// Carries the small messages that keep a job's processes in step. No benchmark's data goes
/// through it.
///
/// Unless a method says otherwise, every process calls it, in the same order. Only one thread of a
/// process calls at a time.
pub trait Coordinator: Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    fn barrier(&self) -> Result<()>;

    /// A barrier that calls `work` again and again while it waits.
    fn barrier_while(&self, work: &mut dyn FnMut()) -> Result<()>;

    fn max(&self, value: f64) -> Result<f64>;

    /// Returns rank 0's bytes.
    fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>>;

    /// Rank 0 gets every rank's bytes, and the others get `None`.
    fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>>;

    /// Returns every rank's bytes, one after another. All ranks give the same `lengths`.
    fn all_gather(&self, bytes: &[u8], lengths: &[usize]) -> Result<Vec<u8>>;

    /// Send each message to its rank, and receive one from that rank. Two ranks must list their
    /// messages to each other in the same order.
    fn exchange(&self, messages: &[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>>;

    /// The processes that give the same `group`, in their present order.
    fn split(&self, group: usize) -> Result<Box<dyn Coordinator>>;

    /// The processes that can share memory with this one.
    fn split_by_machine(&self) -> Result<Box<dyn Coordinator>>;

    /// Tell one rank that this one is about to abort. It does not wait, and nobody has to receive it.
    fn signal(&self, peer: usize, code: u8);

    /// Whether `peer` has sent this signal. Any rank may ask at any time.
    fn was_signalled(&self, peer: usize, code: u8) -> bool;

    /// The library behind a coordinator may also move data in host memory, as MPI does. Without
    /// that, only the benchmarks that use NCCL, verbs or libfabric can run.
    fn host_comm(&self) -> Option<&dyn HostComm> {
        None
    }

    /// Release a coordinator that a split has made.
    fn close(self: Box<Self>) -> Result<()>;

    /// Shut the whole job down cleanly. No other call may follow.
    fn finish(&self) -> Result<()>;

    /// End every process of the job. Any rank may call it.
    fn abort(&self, code: u8) -> !;
}
