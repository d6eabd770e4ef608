//! The benchmarks. They borrow the job, and report to a sink instead of printing.

pub mod collective;
pub mod comm_ops;
pub mod expert;
pub mod gpus;
pub mod memcpy;
pub mod p2p;

use crate::error::{Error, Result};
use crate::job::Job;
use crate::machine::Machine;
use crate::record::{Event, GinBackend, Host, Rank, Tuning};
use crate::transport::log::ParsedLog;

pub trait Sink: Sync {
    /// Only rank 0's events count. It returns once the event has been printed, so that output
    /// does not compete with the next measurement.
    fn send(&self, event: Event);

    /// Have the libraries' logs printed now, and from now on only at these calls. Every process
    /// calls it, from one thread.
    fn relay_logs(&self) -> Result<()>;

    /// What this process's NCCL has logged so far.
    fn log(&self) -> ParsedLog;

    /// Count a line that another process has logged as one of ours.
    fn add_to_log(&self, line: &str);

    /// The last choice of algorithm that this process's NCCL has logged since the previous call.
    fn take_tuning(&self) -> Option<Tuning>;

    /// Puts have arrived through this backend. NCCL logs no connection for them.
    fn saw_puts(&self, backend: GinBackend);

    /// End the job, from any thread, while no other thread is inside MPI.
    fn fail(&self, error: Error) -> !;

    /// End the job while the measuring thread is stuck inside MPI.
    fn fail_stuck(&self, error: Error) -> !;
}

/// Where a benchmark runs.
#[derive(Clone, Copy)]
pub struct BenchContext<'a> {
    pub job: &'a Job,
    pub machine: &'a Machine,
    /// This host's evidence.
    pub host: &'a Host,
    pub sink: &'a dyn Sink,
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
