//! What a benchmark gets from the program that runs it.

use crate::error::{Error, Result};
use crate::job::Job;
use crate::machine::Machine;
use crate::record::{Event, GinBackend, Host, Rank, Tuning};
use crate::transport::log::ParsedLog;

#[derive(Clone, Copy)]
pub struct BenchContext<'a> {
    pub job: &'a Job,
    pub machine: &'a Machine,
    /// What was found on this host.
    pub host: &'a Host,
    pub sink: &'a dyn EventSink,
    pub log: &'a dyn NcclLog,
    pub abort: &'a dyn Abort,
}

/// Where results go. A benchmark never prints.
pub trait EventSink: Sync {
    /// Only rank 0's events are recorded. This returns once the event has been printed, so that
    /// output does not compete with the next measurement.
    fn send(&self, event: Event);
}

/// What NCCL and the other libraries have logged in this process.
pub trait NcclLog: Sync {
    /// Print the lines that the user asked to see. After the first call, they are printed only at
    /// these calls, so none lands inside a row. Every process calls it, from one thread.
    fn flush(&self) -> Result<()>;

    fn parsed(&self) -> ParsedLog;

    /// Count a line that a child process has logged as one of this process's.
    fn add_line(&self, line: &str);

    /// Record that puts have arrived through this backend. NCCL logs no connection for them.
    fn add_puts(&self, backend: GinBackend);

    /// The last choice of algorithm that NCCL has logged since the previous call.
    fn take_tuning(&self) -> Option<Tuning>;
}

/// Ends the whole job with an error that the other processes may know nothing of.
pub trait Abort: Sync {
    /// Any thread may call this, as long as no other thread is inside MPI.
    fn fail(&self, error: Error) -> !;

    /// Call this from a second thread while the measuring thread is stuck inside MPI.
    fn fail_stuck(&self, error: Error) -> !;
}

/// This process, as a rank that measures host memory.
pub fn host_rank(job: &Job) -> Rank {
    Rank {
        rank: job.rank(),
        host: job.host.clone(),
        device: "host memory".into(),
        process: job.rank(),
        pid: std::process::id(),
        ..Rank::default()
    }
}
