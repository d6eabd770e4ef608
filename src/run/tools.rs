//! The commands of `busbw` that measure nothing: `doctor`, `env` and `explain`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use super::console::Console;
use super::setup::{self, Setup, UserSettings};
use super::{provenance, start};
use crate::backend::{nvml, process};
use crate::error::{Error, ErrorKind, Result};
use crate::job::{Job, Launch};
use crate::machine::{self, Machine};
use crate::output;
use crate::record::{Finding, Host, Rank, Record, Severity, Status};
use crate::transport::log::{Fact, Reading};
use crate::transport::settings::{self, Mover};
use crate::transport::{Ask, Wish};
use crate::verdict::wire::{self, Circumstances};
use crate::verdict::{self, fleet};

const PROGRAM: &str = "busbw";

#[derive(Clone, Debug)]
pub enum Tool {
    Doctor {
        capture: Option<PathBuf>,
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
    pub wish: Wish,
    pub sysroot: Option<PathBuf>,
    pub json: bool,
}

/// Returns `busbw`'s exit code.
pub fn tool(launch: Option<Launch>, request: Result<ToolRequest>) -> u8 {
    let console = Console::claim(PROGRAM, true);
    let outcome = request.and_then(|request| {
        let machine = Machine::new(request.sysroot.as_deref());
        let user = UserSettings::read(&machine);
        let record = provenance::new_record(&user, request.sysroot.as_deref());
        match &request.tool {
            Tool::Env => exports(&request.wish, &machine, &user, &console),
            Tool::Explain { log } => {
                show(explain(log, &request.wish, record)?, request.json, &console)
            }
            Tool::Doctor { capture } => {
                let visit = Visit {
                    request: &request,
                    capture: capture.as_deref(),
                    user: &user,
                    console: &console,
                };
                visit.run(machine, launch.filter(|launch| launch.size > 1), record)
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

fn exports(wish: &Wish, machine: &Machine, user: &UserSettings, console: &Console) -> Result<u8> {
    let mut host = setup::survey(machine, user);
    machine.inspect(&mut host);
    let setup = Setup::new(host, wish, Mover::Nccl, user, machine)?;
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

fn explain(log: &Path, wish: &Wish, mut record: Record) -> Result<Record> {
    let reading = match log.to_str() {
        Some("-") => Reading::of(io::stdin().lock()),
        _ => File::open(log).and_then(|file| Reading::of(BufReader::with_capacity(1 << 18, file))),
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
    transport.selected = if let Ask::Named(wire) = wish.ask {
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
    let job = Circumstances {
        needs_network: transport.proven || !one_node,
        ..Circumstances::default()
    };
    record.findings = wire::troubles(&reading);
    record
        .findings
        .extend(wire::of_nccl(transport, &reading, wish, &job));
    record.status = match verdict::status_of_findings(&record.findings) {
        Status::Passed
            if record
                .findings
                .iter()
                .any(|finding| finding.code == "unproven") =>
        {
            Status::Inconclusive
        }
        status => status,
    };
    Ok(record)
}

/// A doctor's visit, alone or to every host of a job.
struct Visit<'a> {
    request: &'a ToolRequest,
    capture: Option<&'a Path>,
    user: &'a UserSettings,
    console: &'a Console,
}

type Examination = (Host, Vec<Finding>);

impl Visit<'_> {
    fn run(&self, machine: Machine, launch: Option<Launch>, record: Record) -> Result<u8> {
        if launch.is_none() {
            let examination = self.examine(machine, None)?;
            return self.conclude(vec![examination], record);
        }
        // A broken fabric must not keep MPI from starting.
        process::set_variables(&settings::bootstrap_only(&self.user.environment));
        let job = start(launch, false)?;
        let outcome = self.run_in(&job, machine, record);
        job.world.finalize()?;
        outcome
    }

    fn run_in(&self, job: &Job, machine: Machine, mut record: Record) -> Result<u8> {
        let own = (job.local_rank == 0).then(|| self.examine(machine, Some(&job.host)));
        let own = job.agree(own.transpose())?;
        let rank = Rank {
            rank: job.rank(),
            process: job.rank(),
            host: job.host.clone(),
            pid: std::process::id(),
            ..Rank::default()
        };
        let outcome = job.gather(&(rank, own))?.map(|all| {
            let (ranks, examinations): (_, Vec<_>) = all.into_iter().unzip();
            record.ranks = ranks;
            self.conclude(examinations.into_iter().flatten().collect(), record)
        });
        let code = job.agree(outcome.transpose())?;
        job.broadcast(&code.unwrap_or_default())
    }

    /// `name` is the host's in a job.
    fn examine(&self, machine: Machine, name: Option<&str>) -> Result<Examination> {
        let machine = if self.capture.is_some() {
            machine.capturing()
        } else {
            machine
        };
        let mut host = setup::survey(&machine, self.user);
        machine.inspect(&mut host);
        let fabrics = machine
            .probe("nvlink", nvml::nvlink_fabrics)
            .unwrap_or_default();
        for gpu in &mut host.gpus {
            gpu.nvlink = fabrics.get(&gpu.pci.address).cloned();
        }
        if let Some(folder) = self.capture {
            save(
                &machine,
                &name.map_or(folder.into(), |name| folder.join(name)),
            )?;
        }
        host.name = name.map_or(host.name, String::from);

        let mut findings = Vec::new();
        // A saved tree may come from anyone, so its scripts are never run.
        let mut unscripted = host.clone();
        unscripted
            .software
            .plugins
            .iter_mut()
            .for_each(|plugin| plugin.script = None);
        match Setup::new(
            unscripted,
            &self.request.wish,
            Mover::Nccl,
            self.user,
            &machine,
        ) {
            Ok(setup) => {
                (host.selected, host.reasons) = (Some(setup.choice.wire), setup.choice.reasons);
                findings.extend(setup.settings.conflicts);
            }
            Err(error) => findings.push(Finding::new(
                Severity::Error,
                "transport_unavailable",
                error.cause,
                "The findings below say why.",
            )),
        }
        findings.extend(verdict::host::findings(&host));
        let findings = findings
            .into_iter()
            .map(|finding| finding.at(&host.name))
            .collect();
        Ok((host, findings))
    }

    fn conclude(&self, examinations: Vec<Examination>, mut record: Record) -> Result<u8> {
        let (hosts, findings): (Vec<Host>, Vec<_>) = examinations.into_iter().unzip();
        let (differences, suspects) = fleet::compare(&hosts);
        record.findings = findings.into_iter().flatten().chain(differences).collect();
        record.suspects = suspects;
        record.status = verdict::status_of_findings(&record.findings);
        let first = hosts
            .first()
            .ok_or_else(|| Error::bug("no host was examined"))?;
        record.transport.requested = Some(self.request.wish.ask.to_string());
        record.transport.selected = first
            .selected
            .filter(|_| hosts.iter().all(|host| host.selected == first.selected));
        record.transport.reasons = first.reasons.clone();
        (record.versions.gpu.nccl, record.versions.gpu.driver) =
            (first.software.nccl, first.drivers.nvidia.clone());
        record.hosts = hosts;
        show(record, self.request.json, self.console)
    }
}

fn save(machine: &Machine, folder: &Path) -> Result<()> {
    let is_used = folder
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some());
    let saved = if is_used {
        Err(io::ErrorKind::DirectoryNotEmpty.into())
    } else {
        machine.save(folder)
    };
    saved.map_err(|cause: io::Error| {
        let cause = format!(
            "cannot capture {} into {}: {cause}",
            machine::host_name(),
            folder.display()
        );
        ErrorKind::Usage.error(cause, "Name a new or empty folder that can be written.")
    })
}

fn show(mut record: Record, json: bool, console: &Console) -> Result<u8> {
    record.end_time = Some(provenance::now());
    let text = if json {
        output::json(&record).map_err(Error::bug)?
    } else {
        output::diagnosis::text(&record).into()
    };
    print(&text, console)?;
    Ok(match record.status {
        Status::Passed => 0,
        Status::Failed => 1,
        _ => 3,
    })
}

/// A reader that has left, as `head` does, changes nothing about the verdict.
fn print(text: &[u8], console: &Console) -> Result<()> {
    match console.print(text) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(ErrorKind::Internal.error(
            format!("cannot write to standard output: {cause}"),
            "Check where it leads.",
        )),
        _ => Ok(()),
    }
}
