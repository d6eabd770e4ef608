//! Wrappers for the native libraries.
//!
//! Their objects are released by `close`, never by `Drop`. Releasing most of them waits for the
//! GPU or for other ranks, which after an error may be for ever; the error path leaves them to the
//! end of the process. Only verbs objects, whose release waits for nobody, are simply dropped.

pub mod affinity;
pub mod channel;
pub mod cuda;
pub mod fabric;
pub mod host;
pub mod host_comm;
#[cfg(not(feature = "mpi"))]
pub mod local_comm;
#[cfg(feature = "mpi")]
pub mod mpi;
pub mod nccl;
pub mod nvml;
pub mod process;
pub mod step;
pub mod verbs;
