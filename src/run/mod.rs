//! From a request to an exit code: start-up, the choice of backend, and the end of the job.

mod choice;
mod console;
mod doctor;
mod line;
pub mod offline;
mod progress;
mod proof;
mod provenance;
mod recorder;
mod relay;
mod request;
mod session;
mod setup;
pub mod suite;
mod tools;
mod tuning;
mod vigil;

use std::sync::Arc;

use serde_json::Value;

use self::console::Console;
pub use self::console::Convention;
use self::proof::Proof;
pub use self::request::{FileFormat, Outputs, Request, Work};
use self::session::Session;
use self::setup::{Setup, UserSettings};
pub use self::tools::{Tool, ToolRequest, tool};
use self::vigil::Ward;
use crate::backend::cuda::Driver;
use crate::backend::nccl::Nccl;
use crate::backend::{mpi, process};
use crate::bench::{Sink, BenchContext, collective, comm_ops, expert, memcpy, p2p};
use crate::error::{Error, ErrorKind, Result};
use crate::job::{DEFER, Job, Launch};
use crate::machine::Machine;
use crate::record::{Backend, Buffers, Event, Host, Record};
use crate::transport::TransportMode;
use crate::transport::logging::LogSettings;
use crate::transport::settings::DataPath;

/// Run a benchmark. A request that could not be read comes here too, so that of all the ranks
/// that have the same complaint only one makes it.
pub fn benchmark(
    program: &str,
    convention: Convention,
    launch: Option<Launch>,
    request: Result<Request>,
) -> u8 {
    exit_on_panic(convention);
    let ward = Ward {
        program,
        convention,
        launch,
        timeout: request
            .as_ref()
            .map_or(vigil::DEFAULT_TIMEOUT, |request| request.stall_timeout),
    };
    // It may start the process again, so it comes before all else.
    let prepared = request.map(|request| prepare(request, ward));
    let request = prepared.as_ref().map(|prepared| &prepared.request);
    let json = request
        .as_ref()
        .is_ok_and(|request| request.outputs.is_document());
    let console = Arc::new(Console::claim(program, convention, json));
    if let (Err(error), true) = (&request, launch.is_none_or(|launch| launch.size == 1)) {
        console.mark_failure("", Some(ErrorKind::Usage));
        return console.refuse(error);
    }
    let threads = request.as_ref().is_ok_and(|request| request.has_threads());
    let (outputs, blank) = prepared
        .as_ref()
        .map(Prepared::beginnings)
        .unwrap_or_default();
    let vigil = ward.keep(console.clone(), outputs, blank);
    let job = match start(launch, threads) {
        Ok(job) => job,
        Err(error) => {
            // The launcher ends this wait when rank 0, which has the same error, has spoken.
            if launch.is_some_and(|launch| launch.rank > 0) {
                std::thread::sleep(DEFER);
                return console.exit_code(Some(error.kind));
            }
            return console.refuse(&error);
        }
    };
    let mut session = Session::new(&job, vigil.clone());
    let outcome = vigil.watch.connect(&job).and_then(|warning| {
        let prepared = job.agree(prepared)?;
        session.open(&prepared.request)?;
        warning
            .into_iter()
            .for_each(|warning| session.send(Event::Finding(warning)));
        measure(prepared, &job, &mut session)
    });
    session.close(outcome)
}

/// Build the GIN kernels into a folder, and list them.
pub fn prebuild(program: &str, folder: &std::path::Path) -> u8 {
    let console = Console::claim(program, Convention::NcclTests, true);
    match Nccl::load().and_then(|nccl| nccl.prebuild(folder)) {
        Err(error) => console.refuse(&error),
        Ok(files) => {
            let lines = String::from_iter(files.iter().map(|file| format!("{}\n", file.display())));
            // The files are there, whoever reads the list.
            let _ = console.print(lines.as_bytes());
            0
        }
    }
}

/// What is settled before MPI starts.
struct Prepared {
    request: Request,
    machine: Machine,
    user: UserSettings,
    /// An error here waits until there is a Record to put it in.
    setup: Result<(Setup, LogSettings)>,
}

impl Prepared {
    fn beginnings(&self) -> (Outputs, Record) {
        let record = provenance::new_record(&self.user, self.request.sysroot.as_deref());
        (self.request.outputs.clone(), record)
    }
}

fn prepare(mut request: Request, ward: Ward) -> Prepared {
    let machine = Machine::new(request.sysroot.as_deref());
    let user = UserSettings::read(&machine);
    let (data_path, mut setup) = ward.survey(|| {
        let host = setup::survey(&machine, &user);
        let data_path = data_path(&request, &host);
        (
            data_path,
            Setup::new(host, &request.transport_request, data_path, &user, &machine),
        )
    });
    if matches!(request.work, Work::Suite(_)) {
        setup = suite::widen(setup, data_path, &request.transport_request, &user, &machine);
    }
    let setup = setup.and_then(|setup| setup.apply(&user).map(|log| (setup, log)));
    if setup.is_ok() && data_path != DataPath::Mpi {
        tuning::prepare(&mut request, &user);
    }
    Prepared {
        request,
        machine,
        user,
        setup,
    }
}

fn data_path(request: &Request, host: &Host) -> DataPath {
    let by_memory = match request.backend {
        // A host that has lost its GPUs must still start MPI as the others do.
        None if request.require_gpu => DataPath::NcclUnderMpi,
        None if host.gpus.is_empty() && Driver::is_installed() => DataPath::Either,
        None if host.gpus.is_empty() => DataPath::Mpi,
        None | Some(Backend::Nccl) => DataPath::NcclUnderMpi,
        Some(_) => DataPath::Mpi,
    };
    let wire = match request.transport_request.mode {
        TransportMode::Named(wire) => Some(wire),
        _ => host.selected,
    };
    match (&request.work, wire) {
        (Work::Pairs(plan), Some(wire))
            if matches!(
                plan.backend_for(wire, Buffers::Host),
                Backend::Verbs | Backend::Fabric
            ) =>
        {
            DataPath::Direct
        }
        _ => by_memory,
    }
}

fn start(launch: Option<Launch>, threads: bool) -> Result<Job> {
    let job = Job::start(threads)?;
    let check = |launch: Launch| launch.check(job.world.size(), mpi::library_version().as_deref());
    if let Some(Err(error)) = launch.map(check) {
        job.world.finalize()?;
        return Err(error);
    }
    Ok(job)
}

fn measure(prepared: Prepared, job: &Job, session: &mut Session) -> Result<()> {
    let Prepared {
        ref request,
        machine,
        user,
        setup,
    } = prepared;
    let settings = request.settings();
    let expected = job.broadcast(&settings)?;
    job.agree(check_same_settings(&settings, &expected))?;

    if let Work::Suite(plan) = &request.work {
        return suite::run(plan, request, &machine, &user, setup, job, session);
    }
    let (setup, log) = job.agree(setup)?;
    session.capture_logs(log)?;
    let ctx = BenchContext {
        job,
        machine: &machine,
        host: &setup.host,
        sink: session,
    };
    for finding in &request.notices {
        session.send(Event::Finding(finding.clone()));
    }
    let nccl_or_mpi = || {
        let has_gpus = choice::has_gpus(request, &machine, job)?;
        choice::note(request, has_gpus, " through MPI")
            .into_iter()
            .for_each(|note| session.send(Event::Finding(note)));
        Result::Ok(if has_gpus {
            Backend::Nccl
        } else {
            Backend::Mpi
        })
    };
    match &request.work {
        Work::Collective(plan) => {
            let backend = nccl_or_mpi()?;
            let proof = Proof::begin(&setup, &request.transport_request, Some(&plan.sweep), ctx)?;
            let proof = proof.may_use_nvls(plan.collective.can_use_nvls);
            collective::run(plan, backend, ctx)?;
            proof.finish(backend, None)
        }
        Work::Experts(plan) => {
            let backend = nccl_or_mpi()?;
            let proof = Proof::begin(&setup, &request.transport_request, None, ctx)?;
            expert::run(plan, backend, ctx)?;
            proof.finish(backend, None)
        }
        Work::CommOps(plan) => {
            let mut proof = Proof::begin(&setup, &request.transport_request, None, ctx)?;
            let ranks = job.world.size();
            proof.limit_to(plan.active_ranks(ranks), &plan.working_groups(ranks))?;
            comm_ops::run(plan, ctx)?;
            proof.finish(Backend::Nccl, None)
        }
        Work::Pairs(plan) => {
            let has_gpus = choice::has_gpus(request, &machine, job)?;
            choice::note(request, has_gpus, "")
                .into_iter()
                .for_each(|note| session.send(Event::Finding(note)));
            let proof = Proof::begin(&setup, &request.transport_request, None, ctx)?;
            let means = plan.means(setup.choice.wire, has_gpus, ctx)?;
            let observed = p2p::run(plan, &means, ctx.host, ctx)?;
            proof.finish(means.backend, Some(observed))
        }
        Work::Suite(_) => Err(Error::bug("a suite is no single benchmark")),
        Work::Copies(plan) => {
            // No copy crosses the network, so there is nothing to prove.
            session.send(Event::Transport(
                Box::new(setup.transport(&request.transport_request)),
                Vec::new(),
            ));
            memcpy::run(plan, choice::has_gpus(request, &machine, job)?, ctx)
        }
    }
}

fn check_same_settings(own: &Value, expected: &Value) -> Result<()> {
    let mut settings = own.as_object().into_iter().flatten();
    match settings.find(|&(key, value)| *value != expected[key]) {
        None => Ok(()),
        Some((key, value)) => Err(ErrorKind::Usage.error(
            format!(
                "ranks were started with different arguments: {key} is {value} here, but {} for rank 0",
                expected[key],
            ),
            "Give every rank the same command and variables (mpirun -x passes them).",
        )),
    }
}

/// A thread that unwound would leave the others waiting for it.
fn exit_on_panic(convention: Convention) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit_now(convention.exit_code(Some(ErrorKind::Internal)));
    }));
}
