//! The GPUs that a process sees: which cases they can run, and the copiers for those cases.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::arenas::{Arenas, OrWaived};
use super::catalogue::{Engine, TestCase};
use super::copier::GpuCopier;
use super::topology::Topology;
use super::trial::{self, Place};
use super::{Plan, check_memory};
use crate::backend::cuda::{Device, Driver};
use crate::backend::{affinity, nvml};
use crate::bench::BenchContext;
use crate::error::{ErrorKind, Result};
use crate::record::GpuState;

const NO_BULK_COPIES: &str = "bulk copies need GPUs of compute capability 9.0 or later";

pub struct Gpus {
    devices: Vec<Device>,
    pub states: Vec<GpuState>,
    /// The index of the GPU that this rank uses in multinode cases.
    pub own_gpu: usize,
    pub cuda_version: u32,
    topology: Topology,
    monitor: nvml::Monitor,
}

/// A rank's GPU, and what it supports for the multinode cases.
#[derive(Serialize, Deserialize)]
struct RankGpu {
    state: GpuState,
    has_fabric_handles: bool,
    has_multicast: bool,
}

/// The copier for the multinode cases, and why some or all of them cannot run.
pub struct Multinode<'a> {
    pub copier: OrWaived<GpuCopier<'a>>,
    support: MultinodeSupport,
}

/// Features that only some multinode cases need. Every rank must have them.
#[derive(Serialize, Deserialize)]
struct MultinodeSupport {
    multicast: OrWaived<()>,
    has_bulk_copies: bool,
    has_pairs: bool,
}

impl Multinode<'_> {
    pub fn waiver(&self, case: &TestCase) -> Option<String> {
        let waiver_reason = self.copier.as_ref().err().cloned();
        waiver_reason.or_else(|| self.support.waiver(case))
    }
}

impl MultinodeSupport {
    fn waiver(&self, case: &TestCase) -> Option<String> {
        match &self.multicast {
            Err(reason) if case.needs_multicast() => Some(reason.clone()),
            _ if case.engine == Engine::Tma && !self.has_bulk_copies => Some(NO_BULK_COPIES.into()),
            _ if case.is_pairwise() && !self.has_pairs => Some("-P 0 leaves no pair".into()),
            _ => None,
        }
    }
}

impl Gpus {
    pub fn survey(ctx: BenchContext) -> Result<Self> {
        let (driver, monitor) = (Driver::load()?, nvml::Monitor::start());
        // Ask for at least one device. If there is none, the error is then the driver's own
        // message.
        let devices: Vec<_> = (0..driver.device_count()?.max(1))
            .map(|index| driver.device(index))
            .collect::<Result<_>>()?;
        let state = |device: &Device| {
            let gpu = device.describe()?;
            Ok(GpuState {
                host: ctx.job.host.clone(),
                name: device.name()?,
                health: monitor.health(&gpu.uuid),
                numa_node: ctx.machine.numa_node_of(&format!("{}.0", gpu.pci)),
                is_pinned_far: false,
                gpu,
            })
        };
        let are_peers =
            |a: Device, b: Device| Ok(a.index != b.index && a.can_access(b)? && b.can_access(a)?);
        let peers = devices
            .iter()
            .map(|&a| devices.iter().map(|&b| are_peers(a, b)).collect());
        Ok(Self {
            states: devices.iter().map(state).collect::<Result<_>>()?,
            own_gpu: ctx.job.local_rank % devices.len(),
            cuda_version: driver.cuda_version,
            topology: Topology {
                peers: peers.collect::<Result<_>>()?,
                chosen: None,
            },
            devices,
            monitor,
        })
    }

    /// Apply `--pair`. A single process must see both GPUs. With two ranks, each must see its own.
    pub fn choose(&mut self, uuids: &[String; 2], ctx: BenchContext) -> Result<()> {
        let find = |uuid: &String| {
            let index = self.states.iter().position(|state| state.gpu.uuid == *uuid);
            index.ok_or_else(|| {
                let seen = Vec::from_iter(self.states.iter().map(|state| &*state.gpu.uuid));
                ErrorKind::Usage.error(
                    format!(
                        "--pair names {uuid}, which is not among the GPUs seen here: {}",
                        seen.join(", ")
                    ),
                    "nvidia-smi -L lists the UUIDs. With two ranks, rank 0 takes the first.",
                )
            })
        };
        let job = ctx.job;
        match uuids.each_ref().map(find) {
            [Ok(a), Ok(b)] => {
                self.topology.chosen = Some(vec![(a.min(b), a.max(b)), (a.max(b), a.min(b))])
            }
            [Err(error), _] | [_, Err(error)] if job.size() == 1 => return Err(error),
            _ => {}
        }
        self.own_gpu = find(&uuids[job.rank() % 2])?;
        Ok(())
    }

    /// Why this host cannot run a single-host case, if it cannot.
    pub fn waiver(&self, case: &TestCase) -> Option<String> {
        let is_old = |state: &GpuState| state.gpu.compute_capability < 90;
        Some(
            match self.devices.len() {
                _ if case.engine == Engine::Tma && self.states.iter().any(is_old) => NO_BULK_COPIES,
                1 if case.needs_peers() => "there is only one GPU",
                _ if case.needs_peers() && self.topology.pairs().next().is_none() => {
                    "the GPUs have no peer access to each other"
                }
                _ if case.is_pairwise() && self.topology.measured_pairs().is_empty() => {
                    "the GPUs of --pair have no peer access to each other"
                }
                _ => return None,
            }
            .into(),
        )
    }

    /// Ask NVML about a GPU that has just been copying, before it goes idle.
    pub fn update_health(&mut self, index: usize) {
        let state = &mut self.states[index];
        if let (Some(health), Some(later)) =
            (&mut state.health, self.monitor.health(&state.gpu.uuid))
        {
            health.absorb(later);
        }
    }

    /// Create the copier for single-host cases. None of `cases` may be waived.
    pub fn local_copier(
        &mut self,
        cases: &[&TestCase],
        plan: &Plan,
        ctx: BenchContext,
    ) -> Result<GpuCopier<'static>> {
        let allocation_sizes = trial::allocation_sizes(
            cases
                .iter()
                .flat_map(|case| trial::trials(case, &self.topology, plan.settings.buffer_bytes)),
        );
        let pinned = allocation_sizes
            .iter()
            .filter(|(place, _)| matches!(place, Place::Host(_)));
        check_memory(pinned.map(|(_, bytes)| bytes).sum(), ctx.machine)?;
        let contexts = self
            .devices
            .iter()
            .map(|device| Ok((device.index, device.open()?)));
        let contexts: Vec<_> = contexts.collect::<Result<_>>()?;
        if cases.iter().any(|case| case.needs_peers()) {
            self.topology
                .pairs()
                .try_for_each(|(a, b)| contexts[a].1.enable_peer_access(contexts[b].1))?;
        }
        let before = affinity::cpus();
        let bind_near = |gpu: usize| {
            let near = ctx
                .machine
                .cpus_near(&format!("{}.0", self.states[gpu].gpu.pci));
            if plan.settings.affinity && !affinity::run_on(near.clone()) {
                affinity::run_on(before.clone());
            }
            self.states[gpu].is_pinned_far =
                !near.is_empty() && affinity::cpus().iter().any(|cpu| !near.contains(cpu));
        };
        let arenas = Arenas::local(
            allocation_sizes,
            &contexts,
            plan.settings.huge_pages,
            bind_near,
        )?;
        affinity::run_on(before);
        GpuCopier::new(
            self.topology.clone(),
            &contexts,
            arenas,
            None,
            &ctx.job.host,
            plan,
        )
    }

    /// Every process calls this.
    pub fn multinode_copier<'a>(
        &self,
        cases: &[&TestCase],
        plan: &Plan,
        ctx: BenchContext<'a>,
    ) -> Result<Multinode<'a>> {
        let (job, device) = (ctx.job, self.devices[self.own_gpu]);
        let rank_gpu = RankGpu {
            state: self.states[self.own_gpu].clone(),
            has_fabric_handles: device.has_fabric_handles(),
            has_multicast: device.has_multicast(),
        };
        let (can_run, support, in_one_clique) = job.decide(&rank_gpu, |all| {
            let one_clique = matches!(Vec::from_iter(cliques(&all))[..], [Some(_)]);
            let lacking = all.iter().find(|rank_gpu| !rank_gpu.has_multicast);
            let multicast = lacking.map(|rank_gpu| {
                format!("the GPUs of host {} have no multicast", rank_gpu.state.host)
            });
            (
                waiver_reason(&all).map_or(Ok(()), Err),
                MultinodeSupport {
                    multicast: multicast.map_or(Ok(()), Err),
                    has_bulk_copies: all
                        .iter()
                        .all(|rank_gpu| rank_gpu.state.gpu.compute_capability >= 90),
                    has_pairs: plan.settings.pairs != Some(0),
                },
                one_clique,
            )
        })?;
        if let Err(reason) = can_run {
            return Ok(Multinode {
                copier: Err(reason),
                support,
            });
        }
        let topology = match plan.settings.pairs {
            Some(pairs) => Topology::sampled(job.size(), pairs),
            None => Topology::complete(job.size()),
        };
        let cases = cases.iter().filter(|case| support.waiver(case).is_none());
        let allocation_sizes = trial::allocation_sizes(
            cases.flat_map(|case| trial::trials(case, &topology, plan.settings.buffer_bytes)),
        );
        let context = job.agree(device.open())?;
        let mut arenas = match Arenas::shared(&allocation_sizes, context, job, in_one_clique)? {
            Ok(arenas) => arenas,
            Err(reason) => {
                return Ok(Multinode {
                    copier: Err(reason),
                    support,
                });
            }
        };
        if let Some(&bytes) = allocation_sizes.get(&Place::Multicast) {
            arenas.add_multicast(bytes, context, job)?;
        }
        let copier = GpuCopier::new(
            topology,
            &[(job.rank(), context)],
            arenas,
            Some(job),
            &job.host,
            plan,
        );
        Ok(Multinode {
            copier: Ok(job.agree(copier)?),
            support,
        })
    }
}

fn cliques(all: &[RankGpu]) -> HashSet<Option<&String>> {
    all.iter()
        .map(|rank_gpu| {
            rank_gpu
                .state
                .health
                .as_ref()?
                .nvlink
                .as_ref()?
                .clique
                .as_ref()
        })
        .collect()
}

fn waiver_reason(all: &[RankGpu]) -> Option<String> {
    let mut seen = HashSet::new();
    if all.len() == 1 {
        Some("there is only one rank; start one for each GPU".into())
    } else if let Some(RankGpu { state, .. }) = all
        .iter()
        .find(|rank_gpu| !seen.insert(&rank_gpu.state.gpu.uuid))
    {
        Some(format!("host {} has more ranks than GPUs", state.host))
    } else if let Some(RankGpu { state, .. }) =
        all.iter().find(|rank_gpu| !rank_gpu.has_fabric_handles)
    {
        Some(format!(
            "the GPUs or driver of host {} have no fabric handles",
            state.host
        ))
    } else {
        let count = cliques(all).into_iter().flatten().count();
        (count > 1).then(|| format!("the ranks' GPUs are in {count} NVLink domains, not one"))
    }
}
