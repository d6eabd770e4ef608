//! From a request to an exit code: start-up, the choice of backend, and the end of the job.

mod choice;
mod console;
mod doctor;
mod proof;
mod provenance;
mod recorder;
mod relay;
mod session;
mod setup;
mod tools;

use std::path::PathBuf;

use serde_json::Value;

use self::console::Console;
use self::proof::Proof;
use self::session::Session;
use self::setup::{Setup, UserSettings};
pub use self::tools::{Tool, ToolRequest, tool};
use crate::backend::cuda::Driver;
use crate::backend::{mpi, process};
use crate::bench::collective::{self, Plan};
use crate::bench::{Sink, Venue};
use crate::error::{Error, ErrorKind, Result};
use crate::job::{DEFER, Job, Launch};
use crate::machine::Machine;
use crate::output::Style;
use crate::record::{Backend, Event, Finding};
use crate::transport::Wish;
use crate::transport::logging::LogWish;
use crate::transport::settings::Mover;

#[derive(Clone, Debug)]
pub struct Request {
    pub plan: Plan,
    /// `None` leaves the choice to the machine.
    pub backend: Option<Backend>,
    pub require_gpu: bool,
    pub wish: Wish,
    pub sysroot: Option<PathBuf>,
    pub min_busbw_gb_s: Option<f64>,
    pub outputs: Outputs,
    /// Flags that were switched off, and why.
    pub notices: Vec<Finding>,
}

#[derive(Clone, Debug, Default)]
pub struct Outputs {
    /// Standard output is the Record and not the table.
    pub json: bool,
    pub style: Style,
    pub files: Vec<(FileFormat, PathBuf)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Record,
    Csv,
    NcclJson,
}

/// Run a collective. A request that could not be read comes here too, so that of all the ranks
/// that have the same complaint only one makes it.
pub fn collective(program: &str, launch: Option<Launch>, request: Result<Request>) -> u8 {
    exit_on_panic();
    // It may start the process again, so it comes before all else.
    let prepared = request.map(prepare);
    let request = prepared.as_ref().map(|prepared| &prepared.request);
    let json = request.as_ref().is_ok_and(|request| request.outputs.json);
    let console = Console::claim(program, json);
    if let (Err(error), true) = (&request, launch.is_none_or(|launch| launch.size == 1)) {
        return console.refuse(error);
    }
    let threads = request
        .as_ref()
        .is_ok_and(|request| request.plan.sweep.threads > 1);
    let job = match start(launch, threads) {
        Ok(job) => job,
        Err(error) => {
            // The launcher ends this wait when rank 0, which has the same error, has spoken.
            if launch.is_some_and(|launch| launch.rank > 0) {
                std::thread::sleep(DEFER);
                return error.kind.exit_code();
            }
            return console.refuse(&error);
        }
    };
    let mut session = Session::new(&job, console);
    let outcome = job
        .agree(prepared)
        .and_then(|prepared| measure(prepared, &job, &mut session));
    session.close(outcome)
}

/// What is settled before MPI starts.
struct Prepared {
    request: Request,
    machine: Machine,
    user: UserSettings,
    /// An error here waits until there is a Record to put it in.
    setup: Result<(Setup, LogWish)>,
}

fn prepare(request: Request) -> Prepared {
    let machine = Machine::new(request.sysroot.as_deref());
    let user = UserSettings::read(&machine);
    let host = setup::survey(&machine, &user);
    let mover = match request.backend {
        Some(Backend::Mpi) => Mover::Mpi,
        None if host.gpus.is_empty() && Driver::is_installed() => Mover::Either,
        None if host.gpus.is_empty() => Mover::Mpi,
        _ => Mover::NcclUnderMpi,
    };
    let setup = Setup::new(host, &request.wish, mover, &user, &machine);
    let setup = setup.and_then(|setup| setup.apply(&user).map(|log| (setup, log)));
    Prepared {
        request,
        machine,
        user,
        setup,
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
    session.open(request, &user)?;
    let settings = settings(request)?;
    let expected = job.broadcast(&settings)?;
    job.agree(check_same_settings(&settings, &expected))?;

    let (setup, log) = job.agree(setup)?;
    session.capture_logs(log)?;
    let (backend, note) = choice::backend(request, &machine, job)?;
    for finding in request.notices.iter().cloned().chain(note) {
        session.send(Event::Finding(finding));
    }
    let venue = Venue {
        job,
        machine: &machine,
        sink: session,
    };
    let proof = Proof::begin(&setup, &request.wish, &request.plan.sweep, venue)?;
    collective::run(&request.plan, backend, venue)?;
    proof.finish(backend)
}

/// All that ranks must have in common. File names and GPU indices may differ.
fn settings(request: &Request) -> Result<Value> {
    let mut settings = serde_json::to_value(&request.plan.sweep).map_err(Error::bug)?;
    settings["collective"] = request.plan.collective.name.into();
    settings["backend"] = serde_json::json!(request.backend);
    settings["transport"] = serde_json::json!(request.wish);
    settings["json_output"] = request.outputs.json.into();
    settings["busbw_version"] = env!("CARGO_PKG_VERSION").into();
    Ok(settings)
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
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit_now(ErrorKind::Internal.exit_code());
    }));
}
