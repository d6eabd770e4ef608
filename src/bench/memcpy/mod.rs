//! The copy tests of nvbandwidth, and tests of host memory.
//!
//! `catalogue` lists the cases, and `trial` turns one into transfers. `copier` times them on GPUs,
//! `host` runs the CPU cases, and `figures` makes the rows. The first process of each host runs the
//! single-host cases, on all hosts at once. All ranks run the multinode cases together.

mod arenas;
mod catalogue;
mod copier;
mod figures;
mod gpus;
mod host;
mod report;
#[cfg(test)]
mod sampling_tests;
mod selection;
mod topology;
mod trial;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::catalogue::CASES;
pub use self::catalogue::TestCase;
use self::catalogue::{COUNTED_WRITES, CopyPattern, Engine};
use self::copier::GpuCopier;
use self::figures::TrialResult;
use self::gpus::{Gpus, Multinode};
use self::host::HostCopier;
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
    /// Whether the executable was started under the name `nvbandwidth`.
    pub as_nvbandwidth: bool,
    /// Whether mpirun or srun started the process.
    pub is_launched: bool,
    pub timeout: Duration,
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
enum HostEvent {
    Row(Box<Row>),
    Finding(Finding),
    /// A single-host copy delivered wrong data, which makes that host a suspect.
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
        // The CPU cases must still run on a machine whose GPUs are broken, because its host memory
        // may be the cause.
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
        multinode: None,
        host: None,
    };
    heartbeat::step("the set-up of the copies");
    runner.set_up(&cases)?;
    let waivers = cases.iter().map(|case| runner.waiver(case));
    let waivers = report::waivers(&asked, waivers.collect(), ctx)?;
    for (asked, waived) in asked.into_iter().zip(waivers) {
        let case = asked.as_ref().ok().map(|&index| &CASES[index]);
        let runs = case.filter(|_| waived.is_none());
        let copy = CopyCase {
            index: asked.as_ref().ok().copied(),
            settings: plan.settings,
            is_latency: case.is_some_and(TestCase::is_latency),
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
        let group_size = if case.is_some_and(TestCase::is_multinode) {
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
            Some(case) if case.is_multinode() => runner.run_multinode(case)?,
            Some(case) => runner.run_local(case)?,
            None => continue,
        }
        sink.send(Event::Finished {
            gpu_memory: None,
            library_warning: None,
        });
    }
    report::gpus(runner.gpus.as_ref(), ctx)?;
    let multinode = runner.multinode.and_then(|multinode| multinode.copier.ok());
    job.agree(
        multinode
            .into_iter()
            .chain(runner.local)
            .try_for_each(GpuCopier::close),
    )
}

struct Runner<'a> {
    plan: &'a Plan,
    ctx: BenchContext<'a>,
    gpus: Option<Gpus>,
    /// Only the first process of each host has `local` and `host`.
    local: Option<GpuCopier<'a>>,
    host: Option<HostCopier>,
    multinode: Option<Multinode<'a>>,
}

impl Runner<'_> {
    fn set_up(&mut self, cases: &[&TestCase]) -> Result<()> {
        let (plan, ctx) = (self.plan, self.ctx);
        let those = |wanted: &dyn Fn(&TestCase) -> bool| {
            Vec::from_iter(cases.iter().copied().filter(|case| wanted(case)))
        };
        let multinode_cases = those(&TestCase::is_multinode);
        if let Some(gpus) = self.gpus.as_ref().filter(|_| !multinode_cases.is_empty()) {
            self.multinode = Some(gpus.multinode_copier(&multinode_cases, plan, ctx)?);
        }
        let local = those(&|case| {
            !case.is_multinode() && case.engine != Engine::Cpu && self.waiver(case).is_none()
        });
        let needs_host = cases.iter().any(|case| case.engine == Engine::Cpu);
        on_each_host(ctx, |emit| {
            let gpus = self.gpus.as_mut().filter(|_| !local.is_empty());
            self.local = gpus
                .map(|gpus| gpus.local_copier(&local, plan, ctx))
                .transpose()?;
            self.host = needs_host
                .then(|| HostCopier::new(plan, ctx, emit))
                .transpose()?;
            Ok(())
        })
    }

    /// Why this process could not run the case.
    fn waiver(&self, case: &TestCase) -> Option<String> {
        match (&self.gpus, &self.multinode) {
            _ if case.engine == Engine::Cpu => None,
            (None, _) => Some(NO_GPU.into()),
            _ if case.pattern == CopyPattern::CountedLatency => Some(COUNTED_WRITES.into()),
            (_, Some(multinode)) if case.is_multinode() => multinode.waiver(case),
            (Some(gpus), _) => gpus.waiver(case),
        }
    }

    /// The numbers of the case's GPUs or NUMA nodes.
    fn numbers(&self, case: &TestCase) -> Vec<usize> {
        match (&self.host, &self.gpus) {
            (Some(host), _) if case.engine == Engine::Cpu => host.numbers(),
            _ if case.is_multinode() => (0..self.ctx.job.size()).collect(),
            (_, gpus) => (0..gpus.as_ref().map_or(0, |gpus| gpus.states.len())).collect(),
        }
    }

    fn run_local(&mut self, case: &TestCase) -> Result<()> {
        let (settings, host, is_waived) = (
            self.plan.settings,
            &self.ctx.job.host,
            self.waiver(case).is_some(),
        );
        on_each_host(self.ctx, |emit| {
            if let (CopyPattern::Memory(task), Some(copier)) = (case.pattern, &mut self.host) {
                copier.run(case, task, emit);
            } else if let (Some(copier), Some(gpus), false) =
                (&mut self.local, &mut self.gpus, is_waived)
            {
                for trial in trial::trials(case, &copier.topology, settings.buffer_bytes) {
                    let result = copier.run(case, &trial)?;
                    trial
                        .transfers
                        .iter()
                        .take(1)
                        .for_each(|first| gpus.update_health(first.by));
                    report_trial(case, &settings, &trial, &result, Some(host), emit);
                }
            }
            Ok(())
        })
    }

    fn run_multinode(&mut self, case: &TestCase) -> Result<()> {
        let (settings, job) = (self.plan.settings, self.ctx.job);
        let (
            Some(Multinode {
                copier: Ok(copier), ..
            }),
            Some(gpus),
        ) = (&mut self.multinode, &mut self.gpus)
        else {
            return Ok(());
        };
        for trial in trial::trials(case, &copier.topology, settings.buffer_bytes) {
            let Some(all) = job.gather(&copier.run(case, &trial)?)? else {
                continue;
            };
            let mut result = TrialResult::default();
            for of_rank in all {
                result.seconds.extend(of_rank.seconds);
                result.mismatches.extend(of_rank.mismatches);
            }
            report_trial(case, &settings, &trial, &result, None, &mut |event| {
                send(event, self.ctx)
            });
        }
        gpus.update_health(gpus.own_gpu);
        Ok(())
    }
}

fn report_trial(
    case: &TestCase,
    settings: &CopySettings,
    trial: &Trial,
    result: &TrialResult,
    host: Option<&String>,
    emit: &mut dyn FnMut(HostEvent),
) {
    for row in figures::rows(case, settings, trial, result) {
        emit(HostEvent::Row(Box::new(Row {
            host: host.cloned(),
            ..row
        })));
    }
    if let Some((index, mismatch)) = result.mismatches.first() {
        let transfer = trial.transfers[*index];
        let kind = if host.is_some() {
            HostEvent::Corruption
        } else {
            HostEvent::Finding
        };
        emit(kind(mismatch.finding(
            case,
            &transfer.from.place.end(case),
            &transfer.to.place.end(case),
        )));
    }
}

fn send(event: HostEvent, ctx: BenchContext) {
    ctx.sink.send(match event {
        HostEvent::Row(row) => Event::Row(row),
        HostEvent::Finding(finding) => Event::Finding(finding),
        HostEvent::Corruption(finding) => {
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
    work: impl FnOnce(&mut dyn FnMut(HostEvent)) -> Result<()>,
) -> Result<()> {
    let (job, mut kept) = (ctx.job, Vec::new());
    let mut emit = |event| {
        if job.rank() == 0 {
            send(event, ctx)
        } else {
            kept.push(event)
        }
    };
    let result = match (job.local_rank == 0).then(|| work(&mut emit)) {
        // Return at once, because a normal shutdown would wait for the GPU that is stuck.
        Some(Err(error)) if error.kind == ErrorKind::Timeout => return Err(error),
        result => result.unwrap_or(Ok(())),
    };
    job.sleeping_barrier()?;
    job.gather(&kept)?
        .into_iter()
        .flatten()
        .flatten()
        .for_each(|event| send(event, ctx));
    job.agree(result)
}

/// Check before allocating. Above the cgroup's limit, the kernel kills the process with no message.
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
