//! nvbandwidth's copies, and those of host memory.
//!
//! `catalogue` lists the cases, `trial` turns one into transfers, a `rig` (or `host`) times them,
//! and `figures` makes the rows. Cases within a host are run by its first process, on all hosts at
//! once; multinode cases by all ranks together.

mod arenas;
mod catalogue;
mod figures;
mod gpus;
mod host;
mod report;
mod rig;
#[cfg(test)]
mod sampling_tests;
mod selection;
mod topology;
mod trial;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::catalogue::CASES;
pub use self::catalogue::Case;
use self::catalogue::{COUNTED_WRITES, Engine, Shape};
use self::figures::Outcome;
use self::gpus::{Gpus, Shared};
use self::host::HostRig;
use self::rig::Rig;
pub use self::selection::listed;
pub use self::topology::Topology;
use self::trial::Trial;
pub use self::trial::trials;
use super::BenchContext;
use crate::bench::{Carrier, NetworkUse, Workload};
use crate::error::{ErrorKind, Result};
use crate::job::Job;
use crate::machine::Machine;
use crate::measure::heartbeat;
use crate::record::Wire;
use crate::record::{
    Backend, Benchmark, CopyCase, CopySettings, Event, Family, Finding, Row, Suspect,
};
use serde_json::{Value, json};

const NO_GPU: &str = "no NVIDIA GPU was found";

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: CopySettings,
    pub selection: Selection,
    /// `--pair`: two UUIDs, as NVML spells them.
    pub pair: Option<[String; 2]>,
    /// It was started under that name.
    pub as_nvbandwidth: bool,
    /// By mpirun or srun.
    pub is_launched: bool,
    pub patience: Duration,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    Default,
    /// Names and indices.
    Cases(Vec<String>),
    Prefixes(Vec<String>),
}

/// What any host has to tell rank 0.
#[derive(Serialize, Deserialize)]
enum Note {
    Row(Box<Row>),
    Finding(Finding),
    /// A copy within a host went wrong.
    Corruption(Finding),
}

impl Workload for Plan {
    fn settings(&self) -> Value {
        json!({
            "copies": self.settings,
            "cases": self.selection,
            "pair": self.pair,
            "as_nvbandwidth": self.as_nvbandwidth,
        })
    }

    fn run(&self, has_gpus: bool, _: Wire, ctx: BenchContext) -> Result<Carrier> {
        let backend = if has_gpus {
            Backend::Cuda
        } else {
            Backend::Cpu
        };
        run(self, has_gpus, ctx).map(|()| backend.into())
    }

    fn network_use(&self, _: &Job) -> Option<NetworkUse> {
        None
    }
}

/// Every process calls this. `has_gpus` is the same for all.
pub fn run(plan: &Plan, has_gpus: bool, ctx: BenchContext) -> Result<()> {
    let BenchContext { job, sink, .. } = ctx;
    let asked = job.agree(selection::select(plan, has_gpus))?;
    let cases = Vec::from_iter(asked.iter().flatten().map(|&index| &CASES[index]));
    let mut gpus = job.agree(match has_gpus.then(|| Gpus::survey(ctx)).transpose() {
        // Host memory may be the very thing to look at on a machine whose GPUs are broken.
        Err(_) if cases.iter().all(|case| case.engine == Engine::Cpu) => Ok(None),
        gpus => gpus,
    })?;
    if let Some(uuids) = &plan.pair {
        job.agree(gpus.iter_mut().try_for_each(|gpus| gpus.choose(uuids, ctx)))?;
    }
    report::gpus(gpus.as_ref(), ctx)?;
    report::ranks(gpus.as_ref(), ctx)?;
    report::flags(plan, &cases, ctx)?;

    let mut runner = Runner {
        plan,
        ctx,
        gpus,
        local: None,
        shared: None,
        host: None,
    };
    heartbeat::step("the set-up of the copies");
    runner.equip(&cases)?;
    let waivers = cases.iter().map(|case| runner.waiver(case));
    let waivers = report::waivers(&asked, waivers.collect(), ctx)?;
    for (asked, waived) in asked.into_iter().zip(waivers) {
        let case = asked.as_ref().ok().map(|&index| &CASES[index]);
        let runs = case.filter(|_| waived.is_none());
        let copy = CopyCase {
            index: asked.as_ref().ok().copied(),
            settings: plan.settings,
            is_latency: case.is_some_and(Case::is_latency),
            matrices: runs
                .map(|case| case.matrices(&runner.numbers(case)))
                .unwrap_or_default(),
        };
        let name = asked
            .as_ref()
            .map_or_else(String::as_str, |&index| CASES[index].name);
        let backend = if case.is_some_and(|case| case.engine != Engine::Cpu) {
            Backend::Cuda
        } else {
            Backend::Cpu
        };
        let group_size = if case.is_some_and(Case::is_multinode) {
            job.size()
        } else {
            1
        };
        sink.send(Event::Started(Box::new(Benchmark {
            waived,
            ..Benchmark::new(name, Family::copies(name, copy), backend, group_size)
        })));
        heartbeat::step(name);
        match runs {
            Some(case) if case.is_multinode() => runner.run_shared(case)?,
            Some(case) => runner.run_local(case)?,
            None => continue,
        }
        sink.send(Event::Finished {
            gpu_memory: None,
            library_warning: None,
        });
    }
    report::gpus(runner.gpus.as_ref(), ctx)?;
    let shared = runner.shared.and_then(|shared| shared.rig.ok());
    job.agree(
        shared
            .into_iter()
            .chain(runner.local)
            .try_for_each(Rig::close),
    )
}

struct Runner<'a> {
    plan: &'a Plan,
    ctx: BenchContext<'a>,
    gpus: Option<Gpus>,
    /// Only a host's first process has this and `host`.
    local: Option<Rig<'a>>,
    host: Option<HostRig>,
    shared: Option<Shared<'a>>,
}

impl Runner<'_> {
    fn equip(&mut self, cases: &[&Case]) -> Result<()> {
        let (plan, ctx) = (self.plan, self.ctx);
        let those = |wanted: &dyn Fn(&Case) -> bool| {
            Vec::from_iter(cases.iter().copied().filter(|case| wanted(case)))
        };
        let multinode = those(&Case::is_multinode);
        if let Some(gpus) = self.gpus.as_ref().filter(|_| !multinode.is_empty()) {
            self.shared = Some(gpus.shared_rig(&multinode, plan, ctx)?);
        }
        let local = those(&|case| {
            !case.is_multinode() && case.engine != Engine::Cpu && self.waiver(case).is_none()
        });
        let needs_host = cases.iter().any(|case| case.engine == Engine::Cpu);
        on_each_host(ctx, |note| {
            let gpus = self.gpus.as_mut().filter(|_| !local.is_empty());
            self.local = gpus
                .map(|gpus| gpus.local_rig(&local, plan, ctx))
                .transpose()?;
            self.host = needs_host
                .then(|| HostRig::new(plan, ctx, note))
                .transpose()?;
            Ok(())
        })
    }

    /// Why this process could not run the case.
    fn waiver(&self, case: &Case) -> Option<String> {
        match (&self.gpus, &self.shared) {
            _ if case.engine == Engine::Cpu => None,
            (None, _) => Some(NO_GPU.into()),
            _ if case.shape == Shape::CountedLatency => Some(COUNTED_WRITES.into()),
            (_, Some(shared)) if case.is_multinode() => shared.waiver(case),
            (Some(gpus), _) => gpus.waiver(case),
        }
    }

    /// Of the case's GPUs or NUMA nodes.
    fn numbers(&self, case: &Case) -> Vec<usize> {
        match (&self.host, &self.gpus) {
            (Some(host), _) if case.engine == Engine::Cpu => host.numbers(),
            _ if case.is_multinode() => (0..self.ctx.job.size()).collect(),
            (_, gpus) => (0..gpus.as_ref().map_or(0, |gpus| gpus.states.len())).collect(),
        }
    }

    fn run_local(&mut self, case: &Case) -> Result<()> {
        let (settings, host, is_waived) = (
            self.plan.settings,
            &self.ctx.job.host,
            self.waiver(case).is_some(),
        );
        on_each_host(self.ctx, |note| {
            if let (Shape::Memory(task), Some(rig)) = (case.shape, &mut self.host) {
                rig.run(case, task, note);
            } else if let (Some(rig), Some(gpus), false) =
                (&mut self.local, &mut self.gpus, is_waived)
            {
                for trial in trial::trials(case, &rig.topology, settings.buffer_bytes) {
                    let outcome = rig.run(case, &trial)?;
                    trial
                        .transfers
                        .iter()
                        .take(1)
                        .for_each(|first| gpus.look_at(first.by));
                    tell(case, &settings, &trial, &outcome, Some(host), note);
                }
            }
            Ok(())
        })
    }

    fn run_shared(&mut self, case: &Case) -> Result<()> {
        let (settings, job) = (self.plan.settings, self.ctx.job);
        let (Some(Shared { rig: Ok(rig), .. }), Some(gpus)) = (&mut self.shared, &mut self.gpus)
        else {
            return Ok(());
        };
        for trial in trial::trials(case, &rig.topology, settings.buffer_bytes) {
            let Some(all) = job.gather(&rig.run(case, &trial)?)? else {
                continue;
            };
            let mut outcome = Outcome::default();
            for own in all {
                outcome.seconds.extend(own.seconds);
                outcome.mismatches.extend(own.mismatches);
            }
            tell(case, &settings, &trial, &outcome, None, &mut |note| {
                send(note, self.ctx)
            });
        }
        gpus.look_at(gpus.own);
        Ok(())
    }
}

fn tell(
    case: &Case,
    settings: &CopySettings,
    trial: &Trial,
    outcome: &Outcome,
    host: Option<&String>,
    note: &mut dyn FnMut(Note),
) {
    for row in figures::rows(case, settings, trial, outcome) {
        note(Note::Row(Box::new(Row {
            host: host.cloned(),
            ..row
        })));
    }
    if let Some((index, mismatch)) = outcome.mismatches.first() {
        let transfer = trial.transfers[*index];
        let kind = if host.is_some() {
            Note::Corruption
        } else {
            Note::Finding
        };
        note(kind(mismatch.finding(
            case,
            &transfer.from.place.end(case),
            &transfer.to.place.end(case),
        )));
    }
}

fn send(note: Note, ctx: BenchContext) {
    ctx.sink.send(match note {
        Note::Row(row) => Event::Row(row),
        Note::Finding(finding) => Event::Finding(finding),
        Note::Corruption(finding) => {
            ctx.sink.send(Event::Suspect(Suspect {
                host: finding.host.clone(),
                reason: finding.message.clone(),
                ..Suspect::default()
            }));
            Event::Finding(finding)
        }
    });
}

/// Every process calls this. The first of each host does the work, and the others sleep.
fn on_each_host(
    ctx: BenchContext,
    work: impl FnOnce(&mut dyn FnMut(Note)) -> Result<()>,
) -> Result<()> {
    let (job, mut kept) = (ctx.job, Vec::new());
    let mut note = |note| {
        if job.rank() == 0 {
            send(note, ctx)
        } else {
            kept.push(note)
        }
    };
    let outcome = match (job.local_rank == 0).then(|| work(&mut note)) {
        // An orderly end would wait for the GPU that is stuck.
        Some(Err(error)) if error.kind == ErrorKind::Timeout => return Err(error),
        outcome => outcome.unwrap_or(Ok(())),
    };
    job.sleeping_barrier()?;
    job.gather(&kept)?
        .into_iter()
        .flatten()
        .flatten()
        .for_each(|note| send(note, ctx));
    job.agree(outcome)
}

/// Past a control group's limit, the kernel would kill the process without a word.
fn check_memory(bytes: usize, machine: &Machine) -> Result<()> {
    match machine.available_memory() {
        Some(available) if bytes > available => Err(ErrorKind::Unsupported.error(
            format!(
                "these cases need {} MiB of host memory, and {} MiB are available",
                bytes >> 20,
                available >> 20
            ),
            "Lower -b, or give the job more memory.",
        )),
        _ => Ok(()),
    }
}
