//! Transfers between pairs of ports.
//!
//! `layout` gives each NIC a rank and a GPU. Rank 0 then follows a pattern (`patterns`, `scan`) and
//! has its `conductor` order each step, which every rank's `station` carries out with a mover:
//! `queued` for verbs, libfabric and MPI, or `nccl`.

mod conductor;
mod layout;
mod memory;
mod nccl;
mod patterns;
mod queued;
mod report;
mod scan;
mod station;
mod survey;
mod task;

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use self::conductor::Conductor;
use self::station::Station;
pub use self::survey::read_topology;
use super::BenchContext;
use crate::backend::verbs::Route;
use crate::error::{ErrorKind, Result};
use crate::measure::heartbeat;
use crate::record::{Backend, Buffers, Host, Mode, Pairing, Queueing, Verb, Wire};
use crate::verdict::wire::ObservedWire;

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub pattern: Pairing,
    /// `None` is the best that the backend has.
    pub verb: Option<Verb>,
    pub mode: Mode,
    pub backend: Option<Backend>,
    pub buffers: Option<Buffers>,
    pub sizes: Vec<usize>,
    /// `None` is as many as fill `duration`.
    pub iterations: Option<usize>,
    pub warmups: Option<usize>,
    pub duration: Duration,
    pub queueing: Queueing,
    /// Hosts may differ in this and in the route.
    #[serde(skip)]
    pub devices: Vec<String>,
    pub provider: Option<String>,
    #[serde(skip)]
    pub route: Route,
    pub rounds: Option<usize>,
    /// Only rank 0 reads it.
    #[serde(skip)]
    pub topology: Option<PathBuf>,
    /// `SLURM_TOPOLOGY_ADDR`
    #[serde(skip)]
    pub topology_address: Option<String>,
    /// For a verbs or libfabric pair, which can be given up without ending the job.
    pub pair_patience: Duration,
    pub patience: Duration,
    /// It was started by srun.
    #[serde(skip)]
    pub is_srun: bool,
    /// How to start it again, with the flags that bear on a rate.
    #[serde(skip)]
    pub command: Vec<String>,
}

/// What a plan comes to on these machines.
#[derive(Clone, Debug)]
pub struct Means {
    pub backend: Backend,
    pub buffers: Buffers,
    pub verb: Verb,
    /// libfabric's, if that is the backend.
    pub provider: Option<String>,
    pub wire: Wire,
}

impl Plan {
    pub fn backend_for(&self, wire: Wire, buffers: Buffers) -> Backend {
        self.backend.unwrap_or(match wire.port_kind() {
            _ if self.provider.is_some() => Backend::Fabric,
            Some(Wire::Efa) => Backend::Fabric,
            Some(_) => Backend::Verbs,
            None if !self.devices.is_empty() => Backend::Verbs,
            None if buffers == Buffers::Gpu => Backend::Nccl,
            None => Backend::Mpi,
        })
    }

    /// Every process calls this.
    pub fn means(&self, wire: Wire, has_gpus: bool, ctx: BenchContext) -> Result<Means> {
        let job = ctx.job;
        let buffers = if has_gpus {
            Buffers::Gpu
        } else {
            Buffers::Host
        };
        let backend = self.backend_for(wire, buffers);
        let is_one_host = job.local_size == job.world.size();
        let provider = (backend == Backend::Fabric).then(|| {
            let usual = match wire.port_kind() {
                Some(Wire::Efa) => "efa",
                Some(_) => "verbs;ofi_rxm",
                None if is_one_host && self.devices.is_empty() => "shm",
                None => "tcp",
            };
            self.provider.as_deref().unwrap_or(usual).to_owned()
        });
        let only_sends = matches!(backend, Backend::Mpi | Backend::Nccl);
        let verb = self
            .verb
            .unwrap_or(if only_sends || self.mode == Mode::Latency {
                Verb::Send
            } else {
                Verb::Write
            });
        let name = crate::record::spelling(backend);
        job.agree(if job.world.size() < 2 {
            Err(ErrorKind::Usage.error(
                "a transfer needs two ranks, and there is only one",
                "Start it with mpirun -np 2, or with a rank for each host.",
            ))
        } else if only_sends && verb != Verb::Send {
            Err(ErrorKind::Unsupported.error(
                format!("the {name} backend can only send"),
                "Use --op send, or --backend verbs or fabric.",
            ))
        } else if provider.as_deref() == Some("shm") && !is_one_host {
            Err(ErrorKind::Unsupported.error(
                "the shm provider cannot reach another host",
                "Use --provider tcp.",
            ))
        } else {
            Ok(Means {
                backend,
                buffers,
                verb,
                provider,
                wire,
            })
        })
    }

    /// How many messages each iteration moves. A read's trip moves one, so its time is not halved.
    fn ways(&self, verb: Verb) -> usize {
        let is_two =
            self.mode == Mode::Bidirectional || (self.mode == Mode::Latency && verb != Verb::Read);
        1 + usize::from(is_two)
    }

    fn largest_size(&self) -> usize {
        self.sizes.last().copied().unwrap_or(0)
    }
}

impl Means {
    /// Whether it drives RDMA ports itself.
    fn has_ports(&self) -> bool {
        let is_rdma =
            |provider: &String| provider.starts_with("efa") || provider.starts_with("verbs");
        self.backend == Backend::Verbs || self.provider.as_ref().is_some_and(is_rdma)
    }
}

/// Every process calls this. `host` is its own. Returns the wire that it saw for itself.
pub fn run(plan: &Plan, means: &Means, host: &Host, ctx: BenchContext) -> Result<ObservedWire> {
    let job = ctx.job;
    heartbeat::step("the opening of ports");
    let (layout, switches) = survey::take(plan, means, host, ctx)?;
    let mut station = Station::open(plan, means, &layout, host, ctx)?;
    let outcome = if job.rank() == 0 {
        let mut conductor = Conductor::new(plan, &mut station, job);
        let reporter = report::Reporter {
            plan,
            means,
            layout: &layout,
            send: &|event| ctx.sink.send(event),
        };
        let outcome = match plan.pattern {
            Pairing::Pair => patterns::pair(&mut conductor, &reporter)?,
            Pairing::Scan => Ok(scan::run(
                &mut |flows| conductor.measure_anew(flows),
                &switches,
                &reporter,
            )?),
            Pairing::Bisection => Ok(patterns::bisection(&mut conductor, &reporter)?),
            Pairing::Incast => Ok(patterns::incast(&mut conductor, &reporter)?),
        };
        conductor.stop()?;
        outcome
    } else {
        Ok(conductor::follow(&mut station, job)?)
    };
    let observed = job.agree(station.close())?;
    job.agree_with_first(outcome.err())?;
    Ok(observed)
}
