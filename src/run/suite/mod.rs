//! `busbw suite`: the benchmarks in turn, in one job, with one verdict.
//!
//! `hosts` has the stages that need no network, `network` those that do, and `soak` the last. Each
//! splits the job into `Team`s, which report to rank 0's `Desk`. Every process goes through every
//! stage: one whose host has been left out only waits.

mod desk;
mod hosts;
mod network;
mod plan;
mod soak;
mod team;

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use self::desk::{Desk, Reach};
pub use self::plan::{Level, Part, Plan};
use self::team::Team;
use super::session::Session;
use super::setup::{Setup, UserSettings};
use super::{Request, choice};
use crate::backend::process;
use crate::bench::{BenchContext, p2p};
use crate::error::Result;
use crate::job::Job;
use crate::machine::Machine;
use crate::measure::heartbeat;
use crate::record::{Backend, Host, Outcome, Requirement, Wire};
use crate::transport::logging::LogSettings;
use crate::transport::settings::{self, DataPath};
use crate::transport::{TransportMode, TransportRequest};

/// The scan drives the NICs itself, so it needs variables besides NCCL's and MPI's. A host whose
/// setup has failed must still start MPI as the others do, in order to say so.
pub(super) fn widen(
    setup: Result<Setup>,
    data_path: DataPath,
    transport_request: &TransportRequest,
    user: &UserSettings,
    machine: &Machine,
) -> Result<Setup> {
    let widened = setup.and_then(|mut setup| {
        let Setup { host, choice, .. } = &setup;
        if choice.wire.port_kind().is_some() {
            let direct =
                settings::derive(host, choice, transport_request, DataPath::Direct, &user.effective, machine)?;
            for (name, value) in direct
                .variables
                .into_iter()
                .filter(|own| !own.0.starts_with("OMPI_"))
            {
                setup.settings.variables.entry(name).or_insert(value);
            }
        }
        Ok(setup)
    });
    if widened.is_err() && data_path == DataPath::NcclUnderMpi {
        process::set_variables(&settings::bootstrap_only(&user.environment));
    }
    widened
}

/// What stays the same throughout.
#[derive(Clone, Copy)]
struct Ground<'a> {
    plan: &'a Plan,
    request: &'a Request,
    job: &'a Job,
    machine: &'a Machine,
    host: &'a Host,
    /// A host where it is an error is left out in the first stage.
    setup: &'a Result<Setup>,
    log: &'a LogSettings,
    session: &'a Session<'a>,
    desk: &'a Desk<'a>,
    has_gpus: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Node {
    name: String,
    /// Its lowest MPI rank.
    first: usize,
    processes: usize,
    /// Its NVLink may reach other hosts.
    has_clique: bool,
}

struct Suite<'a> {
    ground: Ground<'a>,
    /// Those that are still in.
    nodes: Vec<Node>,
    all_nodes: usize,
    /// The `first` of this process's.
    own_node: usize,
    /// The GPUs of each process, and the index of this one's first.
    lanes: usize,
    first_gpu: usize,
    /// Why no further stage can run.
    halt: Option<&'static str>,
}

/// What a stage that meets no fault comes to.
type Said = Result<(Outcome, String)>;

pub(super) fn run(
    plan: &Plan,
    request: &Request,
    machine: &Machine,
    user: &UserSettings,
    setup: Result<(Setup, LogSettings)>,
    job: &Job,
    session: &mut Session,
) -> Result<()> {
    let topology = plan.scan.topology.as_deref().filter(|_| job.rank() == 0);
    job.agree(topology.map(p2p::read_topology).transpose())?;
    let log = setup
        .as_ref()
        .map_or(LogSettings::new(&user.effective), |own| own.1.clone());
    session.capture_logs(log.clone())?;
    let (setup, desk, unknown) = (setup.map(|own| own.0), Desk::new(session), Host::default());
    let needs_gpus = !matches!(choice::choose(request, machine), Ok(Backend::Mpi));
    let has_gpus = job.world.max(f64::from(needs_gpus))? > 0.0;
    if has_gpus && request.transport_request.mode != TransportMode::Named(Wire::Socket) {
        desk.require(Requirement::Gpudirect);
    }
    if has_gpus && plan.inventory.cliques <= Some(1) {
        desk.require(Requirement::OneClique);
    }
    let ground = Ground {
        plan,
        request,
        job,
        machine,
        host: setup.as_ref().map_or(&unknown, |own| &own.host),
        setup: &setup,
        log: &log,
        session,
        desk: &desk,
        has_gpus,
    };
    let mut suite = Suite {
        ground,
        nodes: Vec::new(),
        all_nodes: 0,
        own_node: job.machines()?[job.rank()],
        lanes: 1,
        first_gpu: 0,
        halt: None,
    };
    suite.within_hosts(user)?;
    suite.between_hosts()
}

impl<'a> Ground<'a> {
    fn setup(self) -> Result<&'a Setup> {
        self.setup.as_ref().map_err(Clone::clone)
    }

    fn backend(self) -> Backend {
        if self.has_gpus {
            Backend::Nccl
        } else {
            Backend::Mpi
        }
    }
}

impl<'a> Suite<'a> {
    /// `unfit` says why the stage does not apply to this job. With `blames`, a host at fault is left out.
    fn stage(
        &mut self,
        name: &str,
        unfit: Option<&str>,
        blames: bool,
        work: impl FnOnce(&mut Self) -> Said,
    ) -> Result<()> {
        let Ground {
            job, desk, session, ..
        } = self.ground;
        desk.begin(name, blames);
        if let Some(reason) = self.halt.or(unfit) {
            desk.end(Outcome::NotTested, reason.into(), "");
            return Ok(());
        }
        if job.rank() == 0 {
            session.console.remark(&format!("# busbw: stage: {name}\n"));
        }
        heartbeat::step(format!("the stage {name}"));
        let suffix = match self.nodes.len() {
            count if count < self.all_nodes => format!(" [{count} of {} hosts]", self.all_nodes),
            _ => String::new(),
        };
        let (outcome, detail) = work(self)?;
        self.dismiss()?;
        desk.end(outcome, detail, &suffix);
        Ok(())
    }

    /// Leave out the hosts at fault. Returns whether there were any.
    fn dismiss(&mut self) -> Result<bool> {
        let aftermath = self.ground.job.broadcast(&self.ground.desk.accuse())?;
        self.nodes
            .retain(|node| !aftermath.left_out.contains(&node.name));
        if self.nodes.is_empty() {
            self.halt = Some("every host has been left out");
        } else if aftermath.has_dead_flow && aftermath.left_out.is_empty() {
            self.halt = Some("a path between the hosts is dead, and would stall it");
        }
        Ok(!aftermath.left_out.is_empty())
    }

    fn skipped(&self, part: Part) -> Option<&'static str> {
        self.ground
            .plan
            .skipped
            .contains(&part)
            .then_some("--skip names it")
    }

    /// This process's host's place among those that are still in.
    fn place(&self) -> Option<usize> {
        self.nodes
            .iter()
            .position(|node| node.first == self.own_node)
    }

    fn processes(&self) -> usize {
        self.nodes.iter().map(|node| node.processes).sum()
    }

    fn team(&self, group: usize, reach: Reach) -> Result<Team<'a>> {
        Team::form(self.ground, self.place().map(|_| group), reach)
    }

    /// Returns whether every group finished.
    fn in_groups(
        &self,
        group: usize,
        reach: Reach,
        work: impl FnOnce(BenchContext) -> Result<()>,
    ) -> Result<bool> {
        let team = self.team(group, reach)?;
        let has_finished = team.run(work)?;
        team.close().map(|()| has_finished)
    }

    /// One host's error ends the work of all, so it starts again without that host.
    fn persist(&mut self, least_nodes: usize, work: impl Fn(BenchContext) -> Result<()>) -> Result<()> {
        while !self.in_groups(0, Reach::JOB, &work)?
            && self.dismiss()?
            && self.nodes.len() >= least_nodes
        {}
        Ok(())
    }

    /// How many the Record has, for rank 0.
    fn benchmarks(&self) -> usize {
        self.ground
            .session
            .edit(|record| record.benchmarks.len())
            .unwrap_or(0)
    }

    /// Run collectives, and judge their rates.
    fn rated(&self, work: impl FnOnce() -> Result<()>) -> Said {
        let (
            Ground {
                plan,
                session,
                desk,
                ..
            },
            first,
        ) = (self.ground, self.benchmarks());
        work()?;
        let standard = plan.standard;
        let (line, findings) = session
            .edit(move |record| standard.judge(record, first))
            .unwrap_or_default();
        desk.tell(findings);
        Ok((Outcome::Passed, line))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
