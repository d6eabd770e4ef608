//! The stages that take the hosts that are left together.

use super::desk::Reach;
use super::hosts::MIN_CHILD_BYTES;
use super::{Ground, Level, Part, Said, Suite};
use crate::bench::{BenchContext, collective, expert, p2p};
use crate::error::Result;
use crate::output;
use crate::record::{
    Backend, Benchmark, ExpertPath, Outcome, Phase, Record, Requirement, ScopeKind, Wire, spelling,
};
use crate::run::proof::Proof;
use crate::transport::{TransportMode, Feature, TransportRequest, gda};
use crate::verdict::figures::number;

/// A rail has one rank at each host, so nothing else keeps it off the NICs.
const NO_NVLINK: [(&str, &str); 2] = [("NCCL_MNNVL_ENABLE", "0"), ("NCCL_NVLS_ENABLE", "0")];
/// Dispatch and combine take no more.
const MAX_EXPERT_RANKS: usize = 1024;
const ONE_HOST: &str = "the job has one host";

impl Suite<'_> {
    pub(super) fn between_hosts(&mut self) -> Result<()> {
        let Ground {
            plan,
            has_gpus,
            desk,
            ..
        } = self.ground;
        for (name, part, pairs) in [
            ("pair scan", Part::Scan, &plan.scan),
            ("bisection", Part::Bisection, &plan.bisection),
        ] {
            // The copies have been between a host's GPUs. In host memory, ranks can stand in for hosts.
            let is_alone = self.nodes.len() == 1 && (has_gpus || self.processes() == 1);
            let unfit = self.skipped(part).or(is_alone.then_some(ONE_HOST));
            // Of two hosts, either may be the one at fault.
            self.stage(name, unfit, self.nodes.len() > 2, |suite| {
                suite.pairs(pairs)
            })?;
        }
        if self.spans_nvlink() {
            let unfit = (plan.level == Level::Quick).then_some("they are part of --level full");
            let copies = plan.nvlink_copies(self.processes());
            self.stage(
                "NVLink copies",
                self.skipped(Part::Copies).or(unfit),
                true,
                |suite| suite.copies(&copies),
            )?;
            let inherits = (self.ground.request.transport_request.mode == TransportMode::Inherit)
                .then_some("--transport inherit keeps NVLink in use");
            self.stage(
                "NIC collectives",
                self.skipped(Part::Rails).or(inherits),
                false,
                |suite| suite.rails(true),
            )?;
        }

        // One proof covers all that follows: a process has one log.
        let (team, transport_request, mut proof) = (self.team(0, Reach::JOB)?, self.transport_request(), None);
        desk.begin("choice of transport", false);
        if self.halt.is_none()
            && !team.run(|ctx| self.ground.prove(&transport_request, ctx).map(|own| proof = Some(own)))?
        {
            desk.end(Outcome::Failed, String::new(), "");
            self.halt = Some("the hosts have no transport in common");
        }
        let first = self.benchmarks();
        self.over_the_job()?;
        let is_idle = self.ground.job.broadcast(&(self.benchmarks() == first))?
            && self.ground.request.transport_request.required.is_empty();
        let backend = self.ground.backend();
        let finish = |_| proof.map_or(Ok(()), |proof| proof.finish(backend, None));
        self.stage(
            "transport",
            is_idle.then_some("no collective was run"),
            true,
            |suite| team.run(finish).map(|_| suite.wire()),
        )?;
        team.close()?;
        let unrated =
            (!has_gpus).then_some("host memory has no ideal rate, so a slow fleet would pass");
        self.ground.session.edit(move |record| {
            record
                .stages
                .extend(unrated.map(|why| Outcome::NotTested.of("expected rates", why)))
        });
        Ok(())
    }

    fn over_the_job(&mut self) -> Result<()> {
        let Ground { plan, has_gpus, .. } = self.ground;
        let ranks = self.processes() * self.lanes;
        if !self.spans_nvlink() {
            let unfit = match self.nodes.len() {
                1 => Some(ONE_HOST),
                nodes => {
                    (nodes == ranks).then_some("each host has one rank, so the job is one rail")
                }
            };
            self.stage(
                "rail collectives",
                self.skipped(Part::Rails).or(unfit),
                false,
                |suite| suite.rails(false),
            )?;
        }
        let names = ["all_reduce", "all_gather", "alltoall", "reduce_scatter"];
        for name in &names[..plan.level.pick(3, 4)] {
            let own = plan.collective(name, 8, plan.largest(ranks, has_gpus), self.lanes)?;
            self.stage(name, self.skipped(Part::Collectives), false, |suite| {
                let run = |ctx: BenchContext| collective::run(&own, suite.ground.backend(), ctx);
                suite.rated(|| suite.in_groups(0, Reach::JOB, run).map(drop))
            })?;
        }
        self.stage(
            "dispatch/combine",
            self.skipped(Part::Experts),
            false,
            |suite| suite.experts(),
        )?;
        let unasked = plan.soak.is_none().then_some("--soak was not given");
        self.stage("soak", unasked, false, |suite| {
            suite.soak(plan.soak.unwrap_or_default())
        })
    }

    fn spans_nvlink(&self) -> bool {
        self.ground.has_gpus
            && self.nodes.len() > 1
            && self.nodes.iter().any(|node| node.has_clique)
    }

    /// GPUs at several hosts need GPUDirect, unless sockets were asked for.
    fn transport_request(&self) -> TransportRequest {
        let mut transport_request = self.ground.request.transport_request.clone();
        let is_needed =
            self.ground.has_gpus && self.nodes.len() > 1 && transport_request.mode != TransportMode::Named(Wire::Socket);
        if is_needed && !transport_request.required.contains(&Feature::Gpudirect) {
            transport_request.required.push(Feature::Gpudirect);
        }
        transport_request
    }

    /// For a stage that shows only some of what the wire can do.
    fn plain_transport_request(&self) -> TransportRequest {
        let mut transport_request = self.transport_request();
        transport_request.required
            .retain(|&feature| feature == Feature::Gpudirect);
        if transport_request.mode == TransportMode::Named(Wire::EfaGda) {
            transport_request.mode = TransportMode::Named(Wire::Efa);
        }
        transport_request
    }

    fn pairs(&mut self, pairs: &p2p::Plan) -> Said {
        let (ground, first) = (self.ground, self.benchmarks());
        let transport_request = TransportRequest {
            required: Vec::new(),
            ..self.plain_transport_request()
        };
        // The NICs of one host may be in rails that never meet.
        let backend = (self.nodes.len() == 1)
            .then_some(Backend::Mpi)
            .or(pairs.backend);
        let pairs = p2p::Plan {
            backend,
            ..pairs.clone()
        };
        self.persist(2, |ctx| {
            let proof = ground.prove(&transport_request, ctx)?;
            let means = pairs.means(ground.setup()?.choice.wire, ground.has_gpus, ctx)?;
            let observed = p2p::run(&pairs, &means, ctx.host, ctx)?;
            proof.finish(means.backend, Some(observed))
        })?;
        Ok(self.describe(first, |benchmark| {
            let (totals, backend) = (
                &benchmark.pairs.as_ref()?.totals,
                spelling(benchmark.backend),
            );
            Some(match &totals.scan {
                Some(scan) => format!(
                    "{} flows by {backend} in {} of {} rounds; the usual one reaches {} GB/s",
                    scan.flows,
                    scan.rounds,
                    scan.all_rounds,
                    number(scan.usual_gb_s?)
                ),
                None => format!(
                    "{} flows by {backend} carry {} GB/s together",
                    benchmark.rows.len(),
                    number(totals.total_gb_s?)
                ),
            })
        }))
    }

    /// All rails run at once. With `network_only`, children run them with NVLink off.
    fn rails(&self, network_only: bool) -> Said {
        let ground = self.ground;
        let reach = Reach {
            kind: ScopeKind::Rail,
            network_only,
        };
        // A GPU's NICs have a fraction of its NVLink's rate.
        let largest = ground
            .plan
            .max_bytes
            .unwrap_or(ground.plan.largest(self.nodes.len(), ground.has_gpus) / 4);
        let transport_request = TransportRequest {
            network_only,
            ..self.plain_transport_request()
        };
        let run = |ctx: BenchContext| {
            let proof = network_only
                .then(|| ground.prove(&transport_request, ctx))
                .transpose()?;
            for lane in 0..self.lanes {
                let own = collective::Plan {
                    first_gpu: ground.has_gpus.then_some(self.first_gpu + lane),
                    ..ground
                        .plan
                        .collective("all_reduce", MIN_CHILD_BYTES, largest, 1)?
                };
                match network_only {
                    true => collective::child_process::run(&own, &NO_NVLINK, ctx)?,
                    false => collective::run(&own, ground.backend(), ctx)?,
                }
            }
            proof.map_or(Ok(()), |proof| proof.finish(Backend::Nccl, None))
        };
        self.rated(|| self.in_groups(ground.job.local_rank, reach, run).map(drop))
    }

    fn experts(&self) -> Said {
        let (
            Ground {
                session,
                desk,
                request,
                ..
            },
            first,
        ) = (self.ground, self.benchmarks());
        let could = |record: &mut Record| {
            let mut hosts = record.hosts.iter();
            hosts.any(|host| {
                host.is_product(&gda::PLATFORMS)
                    && host.selected.and_then(Wire::port_kind) == Some(Wire::Efa)
            })
        };
        let is_wanted = matches!(
            request.transport_request.mode,
            TransportMode::Auto | TransportMode::Inherit | TransportMode::Named(Wire::EfaGda)
        );
        if self.ground.has_gpus
            && self.nodes.len() > 1
            && is_wanted
            && session.edit(could) == Some(true)
        {
            desk.require(Requirement::EfaGda);
        }
        self.dispatch_and_combine()?;
        Ok(self.describe(first, |benchmark| {
            let time = |phase| benchmark.rows.iter().find(|row| row.phase == Some(phase))?.time_us.map(number);
            let expert = benchmark.expert.as_ref()?;
            Some(format!(
                "{} tokens by the {} path: {} us to dispatch, {} us to combine; no rate is expected",
                expert.tokens, spelling(expert.run.as_ref()?.path), time(Phase::Dispatch)?, time(Phase::Combine)?
            ))
        }))
    }

    /// A job that is too large for one group has several, of whole hosts.
    pub(super) fn dispatch_and_combine(&self) -> Result<bool> {
        let (ground, nodes) = (self.ground, self.nodes.len());
        let busiest = self
            .nodes
            .iter()
            .map(|node| node.processes)
            .max()
            .unwrap_or(1);
        let groups = nodes.div_ceil((MAX_EXPERT_RANKS / busiest).max(1));
        let group = self.place().map_or(0, |place| place * groups / nodes);
        let needs_gin = ground.request.transport_request.mode == TransportMode::Named(Wire::EfaGda);
        self.in_groups(group, Reach::JOB, |ctx| {
            let plan = expert::Plan {
                path: needs_gin.then_some(ExpertPath::Gin),
                ..ground.plan.experts(ctx.job.world.size(), ground.has_gpus)
            };
            expert::run(&plan, ground.backend(), ctx)
        })
    }

    /// By the first of a stage's benchmarks that has its figures.
    fn describe(&self, first: usize, line: fn(&Benchmark) -> Option<String>) -> (Outcome, String) {
        let find = move |record: &mut Record| record.benchmarks[first..].iter().find_map(line);
        match self.ground.session.edit(find).flatten() {
            Some(line) => (Outcome::Passed, line),
            None => (Outcome::Inconclusive, "nothing was measured".into()),
        }
    }

    fn wire(&self) -> (Outcome, String) {
        let transport = self
            .ground
            .session
            .edit(|record| record.transport.clone())
            .unwrap_or_default();
        let summary = output::transport::summary(&transport);
        match self.nodes.len() {
            1 => (Outcome::NotTested, ONE_HOST.into()),
            _ if transport.proven || transport.mnnvl == Some(true) => (Outcome::Passed, summary),
            _ => (Outcome::NotTested, summary),
        }
    }
}

impl Ground<'_> {
    /// The first stage has told of the hosts' faults.
    fn prove<'p>(self, transport_request: &'p TransportRequest, ctx: BenchContext<'p>) -> Result<Proof<'p>> {
        Proof::begin_telling(self.setup()?, transport_request, None, ctx, drop)
            .map(|proof| proof.may_use_nvls(true))
    }
}
