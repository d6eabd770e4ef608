//! From a request to an exit code: start-up, the choice of backend, and the end of the job.

mod choice;
mod console;
mod provenance;
mod recorder;
mod relay;
mod session;

use std::path::PathBuf;

use serde_json::Value;

use self::console::Console;
use self::session::Session;
use crate::backend::{mpi, process};
use crate::bench::collective::{self, Plan};
use crate::bench::{Sink, Venue};
use crate::error::{Error, ErrorKind, Result};
use crate::job::{DEFER, Job, Launch};
use crate::machine::Machine;
use crate::output::Style;
use crate::record::{Backend, Event, Finding};

#[derive(Clone, Debug)]
pub struct Request {
    pub plan: Plan,
    /// `None` leaves the choice to the machine.
    pub backend: Option<Backend>,
    pub require_gpu: bool,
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
    let outcome = job.agree(request).and_then(|request| {
        session.open(&request)?;
        measure(&request, &job, &session)
    });
    session.close(outcome)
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

fn measure(request: &Request, job: &Job, session: &Session) -> Result<()> {
    let settings = settings(request)?;
    let expected = job.broadcast(&settings)?;
    job.agree(check_same_settings(&settings, &expected))?;

    let machine = Machine::new(request.sysroot.as_deref());
    let (backend, note) = choice::backend(request, &machine, job)?;
    for finding in request.notices.iter().cloned().chain(note) {
        session.send(Event::Finding(finding));
    }
    let venue = Venue {
        job,
        machine: &machine,
        sink: session,
    };
    collective::run(&request.plan, backend, venue)
}

/// All that ranks must have in common. File names and GPU indices may differ.
fn settings(request: &Request) -> Result<Value> {
    let mut settings = serde_json::to_value(&request.plan.sweep).map_err(Error::bug)?;
    settings["collective"] = request.plan.collective.name.into();
    settings["backend"] = serde_json::json!(request.backend);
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
            "Give every rank the same command and NCCL_TESTS_ variables (mpirun -x passes them).",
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
