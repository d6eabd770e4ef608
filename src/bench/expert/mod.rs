//! Expert-parallel dispatch and combine, as DeepEP measures them.
//!
//! `routing` says where tokens go and `census` counts them. `choice` picks a path, `layout` places
//! its hops in memory and `program` turns them into steps, which an `Engine` (`gpu` or `host`)
//! takes. `trial` times each operation, and `check` holds it against `data`.

mod census;
mod check;
mod choice;
mod data;
mod engine;
mod gpu;
mod host;
mod layout;
mod program;
mod routing;
mod shape;
#[cfg(test)]
mod tests;
mod trial;
#[cfg(feature = "internals")]
pub mod virtual_ranks;

use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};

use self::census::Census;
use self::check::Checker;
use self::choice::Choice;
use self::data::Data;
use self::engine::{Engine, Runner};
use self::layout::Layout;
pub use self::routing::Gating;
use self::routing::Routing;
pub use self::shape::Shape;
use self::shape::Topology;
use self::trial::Trials;
use super::BenchContext;
use crate::bench::{Carrier, Workload, collective_backend};
use crate::error::Result;
use crate::measure::heartbeat;
use crate::record::Wire;
use crate::record::{
    Backend, Benchmark, Code, DataType, Event, Expert, ExpertPath, ExpertRun, Family, Finding,
};

/// A stage of fewer tokens would spend more on launches than it hides of the network.
const STAGE_TOKENS: usize = 1024;
const MAX_STAGES: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub shape: Shape,
    #[serde(flatten)]
    pub gating: Gating,
    pub datatypes: Vec<DataType>,
    pub path: Option<ExpertPath>,
    pub is_hybrid: bool,
    pub ignores_local: bool,
    pub network_only: bool,
    pub iterations: usize,
    pub warmups: usize,
    pub checks: bool,
    pub blocks: Option<usize>,
    pub contexts: usize,
    pub stages: Option<usize>,
    pub traffic_class: Option<i32>,
    /// Of a kernel, and of the processor that waits for it.
    pub gpu_patience: Duration,
    pub cpu_patience: Duration,
}

/// DeepEP's defaults.
impl Default for Plan {
    fn default() -> Self {
        Self {
            shape: Shape {
                tokens: 4096,
                hidden: 7168,
                topk: 6,
                experts: 256,
                alignment: 128,
                biases: 0,
            },
            gating: Gating {
                seed: 0,
                unbalanced_ratio: 1.0,
                masked_ratio: 0.0,
            },
            datatypes: vec![DataType::F8e4m3, DataType::Bfloat16],
            path: None,
            is_hybrid: true,
            ignores_local: false,
            network_only: false,
            iterations: 30,
            warmups: 5,
            checks: true,
            blocks: None,
            contexts: 4,
            stages: None,
            traffic_class: None,
            gpu_patience: Duration::from_secs(100),
            cpu_patience: Duration::from_secs(100),
        }
    }
}

impl Plan {
    /// The shape of DeepEP's published figures.
    pub fn training() -> Self {
        let plan = Self::default();
        Self {
            shape: Shape {
                tokens: 8192,
                topk: 8,
                ..plan.shape
            },
            datatypes: vec![DataType::F8e4m3],
            ..plan
        }
    }

    /// With enough iterations for a 99th percentile.
    pub fn decode() -> Self {
        let plan = Self::training();
        Self {
            shape: Shape {
                tokens: 128,
                ..plan.shape
            },
            iterations: 500,
            warmups: 30,
            ..plan
        }
    }
}

impl Workload for Plan {
    fn settings(&self) -> Value {
        json!(self)
    }

    fn run(&self, has_gpus: bool, _: Wire, ctx: BenchContext) -> Result<Carrier> {
        let backend = collective_backend(has_gpus);
        run(self, backend, ctx).map(|()| backend.into())
    }
}

pub fn run(plan: &Plan, backend: Backend, ctx: BenchContext) -> Result<()> {
    heartbeat::step("the set-up of dispatch and combine");
    ctx.job
        .agree(plan.shape.check(&plan.datatypes, ctx.job.size()))?;
    match backend {
        Backend::Nccl => gpu::run(plan, ctx),
        _ => host::run(plan, ctx),
    }
}

/// A plan, fitted to the job that runs it.
struct Course<'a> {
    plan: &'a Plan,
    topology: Topology,
    routing: Routing,
    census: Census,
    layout: Layout,
}

impl<'a> Course<'a> {
    /// Every process calls this.
    fn new(
        plan: &'a Plan,
        topology: Topology,
        path: ExpertPath,
        ctx: BenchContext,
    ) -> Result<Self> {
        let shape = plan.shape;
        let stages = match path {
            ExpertPath::Gin => plan
                .stages
                .unwrap_or((shape.tokens / STAGE_TOKENS).clamp(1, MAX_STAGES)),
            _ => 1,
        };
        let routing = Routing::new(&shape, topology.ranks, plan.gating);
        let census = Census::take(&shape, &topology, &routing, stages);
        let fullest = ctx.job.decide(&census.fullest, census::fullest)?;
        let layout = Layout::new(
            shape,
            &topology,
            path,
            stages,
            fullest,
            census.expanded_slots(shape.alignment),
        );
        Ok(Self {
            plan,
            topology,
            routing,
            census,
            layout,
        })
    }

    /// `run` has what only the engine knows.
    fn measure(
        &self,
        engine: &mut dyn Engine,
        backend: Backend,
        choice: &Choice,
        run: ExpertRun,
        started: Instant,
        ctx: BenchContext,
    ) -> Result<()> {
        let (
            Self {
                plan,
                topology,
                routing,
                census,
                layout,
            },
            BenchContext { job, sink, .. },
        ) = (self, ctx);
        let init_time_us = job.max(started.elapsed().as_secs_f64() * 1e6)?;
        let imbalance =
            routing::imbalance(&job.gather(&census.received.len())?.unwrap_or_default());
        let expert = Expert {
            tokens: plan.shape.tokens,
            hidden: plan.shape.hidden,
            topk: plan.shape.topk,
            experts: plan.shape.experts,
            scale_out_groups: topology.groups(),
            scale_up_ranks: topology.group_size,
            run: Some(ExpertRun {
                path: choice.path,
                reason: choice.reason.clone(),
                stages: layout.stages,
                alignment: plan.shape.alignment,
                biases: plan.shape.biases,
                seed: plan.gating.seed,
                masked_ratio: plan.gating.masked_ratio,
                unbalanced_ratio: imbalance.filter(|ratio| ratio.is_finite()),
                ignores_local_traffic: plan.ignores_local,
                ..run
            }),
        };
        ctx.log.flush()?;
        let benchmark = Benchmark::new(
            "dispatch_combine",
            Family::Experts(Some(expert)),
            backend,
            topology.ranks,
        );
        sink.send(Event::Started(Box::new(benchmark)));
        sink.send(Event::Connected { init_time_us });
        self.warnings(imbalance)
            .for_each(|finding| sink.send(Event::Finding(finding)));

        let data = Data::new(plan.shape, plan.gating.seed);
        let checker = Checker {
            topology,
            routing,
            census,
            data: &data,
        };
        Trials {
            plan,
            runner: Runner::new(engine, layout)?,
            checker,
            ctx,
        }
        .run()?;
        // Nobody frees what a peer may still write to.
        job.barrier()
    }

    fn warnings(&self, imbalance: Option<f64>) -> impl Iterator<Item = Finding> {
        let (asked, topology) = (self.plan.gating.unbalanced_ratio, &self.topology);
        let missed = imbalance
            .filter(|reached| asked != 1.0 && (reached / asked - 1.0).abs() > 0.1)
            .map(|reached| {
                let message = format!("--unbalanced-ratio {asked} came out as {reached:.2}");
                Finding::new(
                    Code::Imbalance,
                    message,
                    "Use more tokens or ranks, or a lower --num-topk.",
                )
            });
        let is_flat =
            self.plan.is_hybrid && topology.groups() == 1 && topology.is_remote.contains(&true);
        let uneven = is_flat.then(|| {
            let message = "the hosts do not hold equal runs of ranks, so each token goes to each rank by itself";
            Finding::new(Code::UnevenGroups, message, "Start as many ranks at every host, numbered host by host.")
        });
        missed.into_iter().chain(uneven)
    }
}
