//! The commands of `busbw` that measure nothing: `doctor`, `env` and `explain`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::console::{Console, Convention};
use super::doctor::Visit;
use super::provenance;
use super::setup::{self, Setup, UserSettings};
use super::vigil::{self, Ward};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Launch;
use crate::machine::Machine;
use crate::output;
use crate::record::{Code, Record, Severity, Status};
use crate::transport::log::{Fact, ParsedLog};
use crate::transport::settings::DataPath;
use crate::transport::{TransportMode, TransportRequest};
use crate::verdict;
use crate::verdict::wire::{self, JobFacts};

pub const PROGRAM: &str = "busbw";

#[derive(Clone, Debug)]
pub enum Tool {
    Doctor {
        capture: Option<PathBuf>,
        stall_timeout: Duration,
    },
    Env,
    /// `-` is standard input.
    Explain {
        log: PathBuf,
    },
}

#[derive(Clone, Debug)]
pub struct ToolRequest {
    pub tool: Tool,
    pub transport_request: TransportRequest,
    pub sysroot: Option<PathBuf>,
    pub json: bool,
}

/// Returns `busbw`'s exit code.
pub fn tool(launch: Option<Launch>, request: Result<ToolRequest>) -> u8 {
    let console = Arc::new(Console::claim(PROGRAM, Convention::NcclTests, true));
    let ward = |timeout| Ward {
        program: PROGRAM,
        convention: Convention::Busbw,
        launch,
        timeout,
    };
    let outcome = request.and_then(|request| {
        let machine = Machine::new(request.sysroot.as_deref());
        let user = UserSettings::read(&machine);
        let record = provenance::new_record(&user, request.sysroot.as_deref());
        match &request.tool {
            Tool::Env => ward(vigil::DEFAULT_TIMEOUT)
                .survey(|| exports(&request.transport_request, &machine, &user, &console)),
            Tool::Explain { log } => {
                show(explain(log, &request.transport_request, record)?, request.json, &console)
            }
            Tool::Doctor {
                capture,
                stall_timeout,
            } => {
                let visit = Visit {
                    request: &request,
                    capture: capture.as_deref(),
                    user: &user,
                    console: &console,
                };
                visit.run(machine, ward(*stall_timeout), record)
            }
        }
    });
    outcome.unwrap_or_else(|error| {
        // Under a launcher, rank 0 has the same error.
        if launch.is_none_or(|launch| launch.rank == 0) {
            console.notice(&super::console::finding(&error, error.origin.as_ref()));
        } else {
            std::thread::sleep(crate::job::DEFER);
        }
        match error.kind {
            ErrorKind::Usage | ErrorKind::Argument => 2,
            ErrorKind::Unsupported => 1,
            _ => 4,
        }
    })
}

fn exports(transport_request: &TransportRequest, machine: &Machine, user: &UserSettings, console: &Console) -> Result<u8> {
    let mut host = setup::survey(machine, user);
    machine.inspect(&mut host);
    let setup = Setup::new(host, transport_request, DataPath::Nccl, user, machine)?;
    let faults = verdict::host::findings(&setup.host)
        .into_iter()
        .filter(|fault| fault.severity == Severity::Error);
    for mut finding in faults.chain(setup.settings.conflicts) {
        finding.soften();
        console.notice(&finding);
    }
    print(
        output::transport::exports(&setup.choice, &setup.settings.variables).as_bytes(),
        console,
    )?;
    Ok(0)
}

fn explain(log: &Path, transport_request: &TransportRequest, mut record: Record) -> Result<Record> {
    let reading = match log.to_str() {
        Some("-") => ParsedLog::of(io::stdin().lock()),
        _ => File::open(log).and_then(|file| ParsedLog::of(BufReader::with_capacity(1 << 18, file))),
    };
    let unreadable = |cause: String| {
        ErrorKind::Usage.error(
            format!("{}: {cause}", log.display()),
            "Give it the plain UTF-8 output of a job run with NCCL_DEBUG=INFO.",
        )
    };
    let reading = reading.map_err(|cause| unreadable(cause.to_string()))?;
    if reading.lines == 0 {
        return Err(unreadable("it has no line of NCCL's log".into()));
    }

    // This machine and its variables are not the job's.
    (record.environment, record.sysroot, record.versions.mpi) = Default::default();
    record.versions.gpu.nccl = reading.nccl_version;
    let transport = &mut record.transport;
    transport.selected = if let TransportMode::Named(wire) = transport_request.mode {
        Some(wire)
    } else {
        None
    };
    reading.describe(transport);
    let one_node = reading.has(|fact| {
        matches!(
            fact,
            Fact::Shape {
                several_nodes: false,
                ..
            }
        )
    }) && !reading.has(|fact| {
        matches!(
            fact,
            Fact::Shape {
                several_nodes: true,
                ..
            }
        )
    });
    let job = JobFacts {
        needs_network: transport.proven || !one_node,
        ..JobFacts::default()
    };
    record.findings = wire::troubles(&reading, true);
    record
        .findings
        .extend(wire::of_nccl(transport, &reading, transport_request, &job));
    record.status = match verdict::status_of_findings(&record.findings) {
        Status::Passed
            if record
                .findings
                .iter()
                .any(|finding| finding.code == Code::Unproven) =>
        {
            Status::Inconclusive
        }
        status => status,
    };
    Ok(record)
}

pub fn show(mut record: Record, json: bool, console: &Console) -> Result<u8> {
    record.end_time = Some(provenance::now());
    let text = if json {
        output::json(&record).map_err(Error::bug)?
    } else {
        output::diagnosis::text(&record).into()
    };
    print(&text, console)?;
    Ok(exit_code(record.status))
}

pub fn exit_code(status: Status) -> u8 {
    match status {
        Status::Passed => 0,
        Status::Failed => 1,
        _ => 3,
    }
}

/// A reader that has left, as `head` does, changes nothing about the verdict.
pub fn print(text: &[u8], console: &Console) -> Result<()> {
    match console.print(text) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(ErrorKind::Internal.error(
            format!("cannot write to standard output: {cause}"),
            "Check where it leads.",
        )),
        _ => Ok(()),
    }
}
