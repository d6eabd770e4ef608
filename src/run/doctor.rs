//! `busbw doctor`.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::console::Console;
use super::setup::{self, Setup, UserSettings};
use super::tools::{ToolRequest, show};
use super::vigil::{Vigil, Ward};
use super::{Outputs, start};
use crate::backend::{nvml, process};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::machine::{self, Machine};
use crate::measure::heartbeat;
use crate::record::{Code, Finding, Host, Rank, Record};
use crate::transport::TransportRequest;
use crate::transport::settings::{self, DataPath};
use crate::verdict::{self, fleet};

/// A doctor's visit, alone or to every host of a job.
pub struct Visit<'a> {
    pub request: &'a ToolRequest,
    pub capture: Option<&'a Path>,
    pub user: &'a UserSettings,
    pub console: &'a Arc<Console>,
}

type Examination = (Host, Vec<Finding>);

impl Visit<'_> {
    pub fn run(&self, machine: Machine, ward: Ward, record: Record) -> Result<u8> {
        if ward.launch.is_none_or(|launch| launch.size == 1) {
            let examination = ward.survey(|| self.examine(machine, None))?;
            return self.conclude(vec![examination], record);
        }
        // A broken fabric must not keep MPI from starting.
        process::set_variables(&settings::bootstrap_only(&self.user.environment));
        let outputs = Outputs {
            json: self.request.json,
            ..Outputs::default()
        };
        let vigil = ward.keep(self.console.clone(), outputs, record);
        let job = start(ward.launch, false)?;
        let outcome = self.run_in(&job, machine, &vigil);
        vigil.concluded();
        job.world.finalize()?;
        vigil.watch.leave();
        outcome
    }

    fn run_in(&self, job: &Job, machine: Machine, vigil: &Vigil) -> Result<u8> {
        let mut record = vigil.blank();
        record.findings.extend(vigil.watch.connect(job)?);
        heartbeat::step("the survey of this host");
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

    fn examine(&self, machine: Machine, name: Option<&str>) -> Result<Examination> {
        let machine = if self.capture.is_some() {
            machine.capturing()
        } else {
            machine
        };
        let examination = examine(&machine, name, &self.request.transport_request, self.user);
        if let Some(folder) = self.capture {
            save(
                &machine,
                &name.map_or(folder.into(), |name| folder.join(name)),
            )?;
        }
        Ok(examination)
    }

    fn conclude(&self, examinations: Vec<Examination>, mut record: Record) -> Result<u8> {
        let (hosts, findings): (Vec<Host>, Vec<_>) = examinations.into_iter().unzip();
        let (differences, suspects) = fleet::compare(&hosts, true);
        record
            .findings
            .extend(findings.into_iter().flatten().chain(differences));
        record.suspects = suspects;
        record.status = verdict::status_of_findings(&record.findings);
        let first = hosts
            .first()
            .ok_or_else(|| Error::bug("no host was examined"))?;
        record.transport.requested = Some(self.request.transport_request.mode.to_string());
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

/// `name` is the host's in a job.
pub fn examine(
    machine: &Machine,
    name: Option<&str>,
    transport_request: &TransportRequest,
    user: &UserSettings,
) -> Examination {
    let mut host = setup::survey(machine, user);
    machine.inspect(&mut host);
    let fabrics = machine
        .probe("nvlink", nvml::nvlink_fabrics)
        .unwrap_or_default();
    for gpu in &mut host.gpus {
        gpu.nvlink = fabrics.get(&gpu.pci.address).cloned();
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
    match Setup::new(unscripted, transport_request, DataPath::Nccl, user, machine) {
        Ok(setup) => {
            (host.selected, host.reasons) = (Some(setup.choice.wire), setup.choice.reasons);
            findings.extend(setup.settings.conflicts);
        }
        Err(error) => findings.push(Finding::new(
            Code::TransportUnavailable,
            error.cause,
            "The findings below say why.",
        )),
    }
    findings.extend(verdict::host::findings(&host));
    let findings = findings
        .into_iter()
        .map(|finding| finding.at(&host.name))
        .collect();
    (host, findings)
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
