//! The GPUs that a process sees: which cases they allow, and the rigs for those.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::arenas::{Arenas, Possible};
use super::catalogue::{Case, Engine};
use super::rig::Rig;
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
    /// The one that stands for this rank.
    pub own: usize,
    pub cuda_version: u32,
    topology: Topology,
    monitor: nvml::Monitor,
}

/// What a rank brings to the multinode cases.
#[derive(Serialize, Deserialize)]
struct Offer {
    state: GpuState,
    has_fabric_handles: bool,
    has_multicast: bool,
}

/// The multinode cases' rig, and why some or all of them cannot run.
pub struct Shared<'a> {
    pub rig: Possible<Rig<'a>>,
    abilities: Abilities,
}

/// What only some multinode cases need of every rank.
#[derive(Serialize, Deserialize)]
struct Abilities {
    multicast: Possible<()>,
    has_bulk_copies: bool,
    has_pairs: bool,
}

impl Shared<'_> {
    pub fn waiver(&self, case: &Case) -> Option<String> {
        let obstacle = self.rig.as_ref().err().cloned();
        obstacle.or_else(|| self.abilities.waiver(case))
    }
}

impl Abilities {
    fn waiver(&self, case: &Case) -> Option<String> {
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
        // Asking for the first fails with the driver's own words if there is none.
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
            own: ctx.job.local_rank % devices.len(),
            cuda_version: driver.cuda_version,
            topology: Topology {
                peers: peers.collect::<Result<_>>()?,
                chosen: None,
            },
            devices,
            monitor,
        })
    }

    /// Obey `--pair`. A single process must see both GPUs, and each of two ranks its own.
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
        self.own = find(&uuids[job.rank() % 2])?;
        Ok(())
    }

    /// Of a case within this host.
    pub fn waiver(&self, case: &Case) -> Option<String> {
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
    pub fn look_at(&mut self, index: usize) {
        let state = &mut self.states[index];
        if let (Some(health), Some(later)) =
            (&mut state.health, self.monitor.health(&state.gpu.uuid))
        {
            health.absorb(later);
        }
    }

    /// For cases within this host, none of them waived.
    pub fn local_rig(
        &mut self,
        cases: &[&Case],
        plan: &Plan,
        ctx: BenchContext,
    ) -> Result<Rig<'static>> {
        let room = trial::room(
            cases
                .iter()
                .flat_map(|case| trial::trials(case, &self.topology, plan.settings.buffer_bytes)),
        );
        let pinned = room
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
        let approach = |gpu: usize| {
            let near = ctx
                .machine
                .cpus_near(&format!("{}.0", self.states[gpu].gpu.pci));
            if plan.settings.affinity && !affinity::run_on(near.clone()) {
                affinity::run_on(before.clone());
            }
            self.states[gpu].is_pinned_far =
                !near.is_empty() && affinity::cpus().iter().any(|cpu| !near.contains(cpu));
        };
        let arenas = Arenas::local(room, &contexts, plan.settings.huge_pages, approach)?;
        affinity::run_on(before);
        Rig::new(
            self.topology.clone(),
            &contexts,
            arenas,
            None,
            &ctx.job.host,
            plan,
        )
    }

    /// Every process calls this.
    pub fn shared_rig<'a>(
        &self,
        cases: &[&Case],
        plan: &Plan,
        ctx: BenchContext<'a>,
    ) -> Result<Shared<'a>> {
        let (job, device) = (ctx.job, self.devices[self.own]);
        let offer = Offer {
            state: self.states[self.own].clone(),
            has_fabric_handles: device.has_fabric_handles(),
            has_multicast: device.has_multicast(),
        };
        let (possible, abilities, in_one_clique) = job.decide(&offer, |all| {
            let one_clique = matches!(Vec::from_iter(cliques(&all))[..], [Some(_)]);
            let lacking = all.iter().find(|offer| !offer.has_multicast);
            let multicast = lacking
                .map(|offer| format!("the GPUs of host {} have no multicast", offer.state.host));
            (
                obstacle(&all).map_or(Ok(()), Err),
                Abilities {
                    multicast: multicast.map_or(Ok(()), Err),
                    has_bulk_copies: all
                        .iter()
                        .all(|offer| offer.state.gpu.compute_capability >= 90),
                    has_pairs: plan.settings.pairs != Some(0),
                },
                one_clique,
            )
        })?;
        if let Err(reason) = possible {
            return Ok(Shared {
                rig: Err(reason),
                abilities,
            });
        }
        let topology = match plan.settings.pairs {
            Some(pairs) => Topology::sampled(job.size(), pairs),
            None => Topology::complete(job.size()),
        };
        let cases = cases.iter().filter(|case| abilities.waiver(case).is_none());
        let room = trial::room(
            cases.flat_map(|case| trial::trials(case, &topology, plan.settings.buffer_bytes)),
        );
        let context = job.agree(device.open())?;
        let mut arenas = match Arenas::shared(&room, context, job, in_one_clique)? {
            Ok(arenas) => arenas,
            Err(reason) => {
                return Ok(Shared {
                    rig: Err(reason),
                    abilities,
                });
            }
        };
        if let Some(&bytes) = room.get(&Place::Multicast) {
            arenas.add_multicast(bytes, context, job)?;
        }
        let rig = Rig::new(
            topology,
            &[(job.rank(), context)],
            arenas,
            Some(job),
            &job.host,
            plan,
        );
        Ok(Shared {
            rig: Ok(job.agree(rig)?),
            abilities,
        })
    }
}

fn cliques(all: &[Offer]) -> HashSet<Option<&String>> {
    all.iter()
        .map(|offer| {
            offer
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

fn obstacle(all: &[Offer]) -> Option<String> {
    let mut seen = HashSet::new();
    if all.len() == 1 {
        Some("there is only one rank; start one for each GPU".into())
    } else if let Some(Offer { state, .. }) =
        all.iter().find(|offer| !seen.insert(&offer.state.gpu.uuid))
    {
        Some(format!("host {} has more ranks than GPUs", state.host))
    } else if let Some(Offer { state, .. }) = all.iter().find(|offer| !offer.has_fabric_handles) {
        Some(format!(
            "the GPUs or driver of host {} have no fabric handles",
            state.host
        ))
    } else {
        let count = cliques(all).into_iter().flatten().count();
        (count > 1).then(|| format!("the ranks' GPUs are in {count} NVLink domains, not one"))
    }
}
