//! The stages that each host goes through by itself. One that fails any is left out.

use std::collections::HashSet;

use super::desk::Reach;
use super::{Ground, Node, Part, Said, Suite};
use crate::backend::cuda::Driver;
use crate::bench::{BenchContext, collective, gpus, host_rank, memcpy};
use crate::error::{ErrorKind, Result};
use crate::output;
use crate::record::{
    Access, Benchmark, Code, Event, GpuVersions, Host, Outcome, Rank, Record, Status,
};
use crate::run::setup::UserSettings;
use crate::run::{choice, console, doctor};
use crate::verdict::suite::Inventory;
use crate::verdict::{self, copies, figures, fleet};

/// A child's ranks start a little apart, which would show in smaller sizes.
pub const MIN_CHILD_BYTES: usize = 1 << 20;

impl Suite<'_> {
    pub(super) fn within_hosts(&mut self, user: &UserSettings) -> Result<()> {
        let Ground {
            plan,
            has_gpus,
            request,
            desk,
            ..
        } = self.ground;
        desk.tell(choice::note(request, has_gpus, ""));
        self.stage("doctor", None, true, |suite| suite.doctor(user))?;

        let (mut own, host_memory) = (None, (!has_gpus).then_some("this run measures host memory"));
        self.stage("GPUs", host_memory, true, |suite| {
            suite.claim_gpus(&mut own)
        })?;
        self.enrol(own)?;
        let unpinned = (plan.inventory == Inventory::default()).then_some("--expect was not given");
        self.stage("inventory", unpinned, true, Self::inventory)?;

        let is_alone = !has_gpus && self.processes() == self.nodes.len();
        let unfit = self
            .skipped(Part::Node)
            .or(is_alone.then_some("each host has one rank"));
        self.stage("node collectives", unfit, true, |suite| {
            suite.node_collectives()
        })?;
        let copies = plan.local_copies(has_gpus);
        self.stage("copies", self.skipped(Part::Copies), true, |suite| {
            suite.copies(&copies)
        })
    }

    fn doctor(&mut self, user: &UserSettings) -> Said {
        let Ground {
            job,
            machine,
            request,
            desk,
            session,
            setup,
            ..
        } = self.ground;
        let examine = || {
            let (host, mut findings) =
                doctor::examine(machine, Some(&job.host), &request.transport_request, user);
            let is_known = findings
                .iter()
                .any(|own| own.code == Code::TransportUnavailable);
            let error = setup.as_ref().err().filter(|_| !is_known);
            findings.extend(error.map(|error| console::finding(error, None).at(&job.host)));
            let node = Node {
                name: job.host.clone(),
                first: job.rank(),
                processes: job.local_size,
                has_clique: host.links().clique.is_some() || host.imex_channel == Access::Open,
            };
            (node, host, findings)
        };
        let all = job.gather(&(job.local_rank == 0).then(examine))?;
        let (mut hosts, mut sound) = (Vec::new(), Vec::new());
        for (node, host, findings) in all.into_iter().flatten().flatten() {
            // Broken hosts must not outvote the sound ones.
            if verdict::status_of_findings(&findings) == Status::Passed {
                sound.push(host.clone());
            }
            desk.tell(findings);
            self.nodes.push(node);
            hosts.push(host);
        }
        self.nodes = job.broadcast(&self.nodes)?;
        self.all_nodes = self.nodes.len();
        let (findings, suspects) = fleet::compare(&sound, false);
        desk.tell(findings);
        suspects
            .into_iter()
            .for_each(|own| desk.take(Reach::JOB, Event::Suspect(own)));
        if let Ok(setup) = setup {
            let transport = setup.transport(&request.transport_request);
            desk.tell(output::transport::variables_note(&transport));
            desk.take(
                Reach::JOB,
                Event::Transport(Box::new(transport), Vec::new()),
            );
        }
        let first = hosts
            .first()
            .map(output::diagnosis::outline)
            .unwrap_or_default();
        session.edit(|record| record.hosts = hosts);
        Ok((
            Outcome::Passed,
            format!("{} host(s), each with {first}", self.all_nodes),
        ))
    }

    /// The processes of a host share out the GPUs that they see.
    fn claim_gpus(&mut self, own: &mut Option<(Vec<Rank>, GpuVersions)>) -> Said {
        let Ground {
            job,
            machine,
            request,
            ..
        } = self.ground;
        let count = self
            .place()
            .map(|_| Driver::load().and_then(Driver::device_count));
        let visible = count.and_then(Result::ok).unwrap_or(0);
        let most = job.world.max(visible as f64)? as usize;
        let busiest = self.nodes.iter().map(|node| node.processes).max();
        self.lanes = (most / busiest.unwrap_or(1)).max(1);
        self.in_groups(self.own_node, Reach::NODE, |ctx| {
            choice::has_gpus(request, machine, ctx.job)?;
            ctx.job.agree(if 0 < visible && visible < most {
                Err(ErrorKind::Unsupported.error(
                    format!("the driver shows {visible} GPU(s) here, and {most} at other hosts"),
                    "Check this host with nvidia-smi, and look for Xid errors in its kernel's log.",
                ))
            } else {
                Ok(())
            })?;
            let claimed = gpus::claim(None, self.lanes, 0, ctx)?;
            *own = Some((claimed.ranks, claimed.versions));
            Ok(())
        })?;
        let gpu = own.as_ref().and_then(|own| own.0.first());
        self.first_gpu = gpu
            .and_then(|rank| rank.gpu.as_ref())
            .map_or(0, |gpu| gpu.index);
        let name = gpu.map(|rank| rank.device.as_str()).unwrap_or_default();
        Ok((
            Outcome::Passed,
            format!(
                "{} x {name}, with a driver and NCCL",
                self.processes() * self.lanes
            ),
        ))
    }

    /// The Record has every process, whether or not it has come this far.
    fn enrol(&mut self, own: Option<(Vec<Rank>, GpuVersions)>) -> Result<()> {
        let Ground {
            job,
            desk,
            has_gpus,
            session,
            ..
        } = self.ground;
        let (mut ranks, versions) =
            own.unwrap_or_else(|| (vec![host_rank(job)], GpuVersions::default()));
        for rank in &mut ranks {
            rank.process = job.rank();
            if has_gpus && rank.gpu.is_none() {
                rank.device.clear();
            }
        }
        let (ranks, versions): (Vec<_>, Vec<_>) = job
            .gather(&(ranks, versions))?
            .into_iter()
            .flatten()
            .unzip();
        let versions = versions.into_iter().find(|own| own.nccl.is_some());
        desk.enrol(ranks.concat(), versions.unwrap_or_default());

        let used = HashSet::<String>::from_iter(self.nodes.iter().map(|node| node.name.clone()));
        let ranks = if has_gpus {
            self.processes() * self.lanes
        } else {
            0
        };
        session.edit(move |record| {
            let hosts = record.hosts.iter().filter(|host| used.contains(&host.name));
            let there: usize = hosts.map(|host| host.gpus.len()).sum();
            let idle = (there > ranks)
                .then(|| format!("{} of the hosts' {there} GPUs have no rank", there - ranks));
            record
                .stages
                .extend(idle.map(|detail| Outcome::NotTested.of("other GPUs", detail)));
        });
        Ok(())
    }

    fn inventory(&mut self) -> Said {
        let Ground {
            plan,
            session,
            desk,
            has_gpus,
            ..
        } = self.ground;
        let (inventory, nodes) = (plan.inventory, self.nodes.clone());
        let lanes = if has_gpus { self.lanes } else { 0 };
        let count = move |record: &mut Record| {
            let of_host = |host: &Host| {
                let node = nodes.iter().find(|node| node.name == host.name)?;
                Some(inventory.of_host(host, node.processes * lanes))
            };
            let of_hosts = record.hosts.iter().filter_map(of_host).flatten();
            Vec::from_iter(inventory.of_job(&record.hosts).into_iter().chain(of_hosts))
        };
        desk.tell(session.edit(count).unwrap_or_default());
        Ok((Outcome::Passed, "it is as --expect says".into()))
    }

    /// With GPUs they run in children, so that a host where NCCL fails or hangs ends nothing else.
    fn node_collectives(&self) -> Said {
        let Ground { plan, has_gpus, .. } = self.ground;
        let names: &[&str] = plan
            .level
            .pick(&["all_reduce"], &["all_reduce", "all_gather", "alltoall"]);
        let largest = plan.largest(1, has_gpus);
        let run = |ctx: BenchContext| {
            names.iter().try_for_each(|name| {
                let own = plan.collective(name, MIN_CHILD_BYTES, largest, self.lanes)?;
                match has_gpus {
                    true => collective::child_process::run(&own, &[], ctx),
                    false => collective::run(&own, self.ground.backend(), ctx),
                }
            })?;
            match has_gpus && !self.ground.request.transport_request.network_only {
                true => crate::run::proof::prove_nvlink(ctx),
                false => Ok(()),
            }
        };
        self.rated(|| self.in_groups(self.own_node, Reach::NODE, run).map(drop))
    }

    /// All hosts together, so that each GPU is held against the whole fleet's.
    pub(super) fn copies(&mut self, copies: &memcpy::Plan) -> Said {
        let (
            Ground {
                session,
                desk,
                has_gpus,
                ..
            },
            first,
        ) = (self.ground, self.benchmarks());
        self.persist(1, |ctx| memcpy::run(copies, has_gpus, ctx))?;
        let judge = move |record: &mut Record| {
            let (findings, mut suspects) = copies::judge(record);
            suspects.retain(|new| !record.suspects.iter().any(|old| old.is_same_part(new)));
            let cases = &record.benchmarks[first..];
            let slowest = |case: &Benchmark| {
                Some(format!(
                    "{} {}",
                    case.name,
                    figures::number(figures::rate(case, None)?.value)
                ))
            };
            let rates = Vec::from_iter(cases.iter().filter_map(slowest));
            let said = match cases.iter().find_map(|case| case.waived.clone()) {
                Some(reason) if rates.is_empty() => (Outcome::NotTested, reason),
                _ => (
                    Outcome::Passed,
                    format!("the slowest, in GB/s: {}", rates.join(", ")),
                ),
            };
            (findings, suspects, said)
        };
        let Some((findings, suspects, said)) = session.edit(judge) else {
            return Ok((Outcome::Passed, String::new()));
        };
        desk.tell(findings);
        suspects
            .into_iter()
            .for_each(|own| desk.take(Reach::JOB, Event::Suspect(own)));
        Ok(said)
    }
}
