//! The processes of a job, and the threads within one.

mod coordinator;
mod launcher;
mod message;
#[cfg(feature = "mpi")]
mod mpi;
mod processes;
#[cfg(not(feature = "mpi"))]
mod single;
mod threads;
pub mod watchdog;

pub use self::launcher::Launch;
pub use self::processes::{Job, REPORT_WAIT, mpi_version};
pub use self::threads::{Member, ProcessGroup, ThreadGroup};
