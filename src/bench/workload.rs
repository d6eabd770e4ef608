//! What a family of benchmarks implements, so that an executable can run it.

use std::ops::Range;

use serde_json::Value;

use super::context::BenchContext;
use crate::error::Result;
use crate::job::Job;
use crate::record::{Backend, Wire};
use crate::verdict::wire::ObservedWire;

/// A family's plan: its flags, checked and typed.
pub trait Workload {
    /// A JSON object of everything that all ranks must have in common.
    fn settings(&self) -> Value;

    /// Every process calls this. `has_gpus` is false for a run in host memory, and `wire` is the
    /// transport that was chosen.
    fn run(&self, has_gpus: bool, wire: Wire, ctx: BenchContext) -> Result<Carrier>;

    /// Which ranks will talk to each other. The check of the transport needs this. `None` if
    /// nothing can cross the network.
    fn network_use(&self, _job: &Job) -> Option<NetworkUse> {
        Some(NetworkUse::default())
    }

    /// Whether more than one thread of a process measures.
    fn has_threads(&self) -> bool {
        false
    }

    /// Whether it opens the NICs of this wire itself, through verbs or libfabric.
    fn opens_nics(&self, _wire: Wire) -> bool {
        false
    }

    /// Whether a run in host memory always moves its data through MPI.
    fn uses_mpi_in_host_memory(&self) -> bool {
        true
    }

    fn tuning_report(&self) -> TuningReport {
        TuningReport::None
    }
}

/// By default, each process is one rank, and all ranks talk to each other.
#[derive(Default)]
pub struct NetworkUse {
    /// This process talks only to processes that have the same group number.
    pub group: usize,
    pub has_several_ranks_per_process: bool,
    /// It has a collective that NVLink's switches can run.
    pub may_use_nvls: bool,
    pub subset: Option<Subset>,
}

/// For work that only some of the job's ranks take part in.
pub struct Subset {
    /// How many of the job's first ranks call NCCL at all.
    pub active_ranks: usize,
    /// Data moves only within each of these.
    pub groups: Vec<Range<usize>>,
}

/// Where NCCL's choice of algorithm is reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TuningReport {
    None,
    InRecord,
    /// In the table too: `-U`.
    InTable,
}

/// What carried a benchmark's data.
pub struct Carrier {
    pub backend: Backend,
    /// From a benchmark that opened the NICs itself.
    pub observed: Option<ObservedWire>,
}

impl From<Backend> for Carrier {
    fn from(backend: Backend) -> Self {
        Self {
            backend,
            observed: None,
        }
    }
}

/// The library that runs collectives in GPU memory or in host memory.
pub fn collective_backend(has_gpus: bool) -> Backend {
    if has_gpus {
        Backend::Nccl
    } else {
        Backend::Mpi
    }
}
