//! nccl-tests' collectives.
//!
//! `catalogue` lists them, `schedule` turns one into steps, an `Engine` (`gpu` or `host`) takes the
//! steps, `timing` times them, and `sweep` does so for every size and checks the data.

mod catalogue;
mod engine;
mod flows;
mod gpu;
mod host;
mod puts;
mod report;
mod schedule;
mod sweep;
mod timing;

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

pub use self::catalogue::{Collective, OpColumn};
pub use self::flows::{Flows, Matrix};
pub use self::gpu::{Recipe, child_process};
use super::BenchContext;
use crate::backend::mpi::Comm;
use crate::error::{Error, ErrorKind, Result};
use crate::measure::heartbeat;
use crate::record::{Backend, Benchmark, Code, DataType, Event, Finding, GpuVersions, Rank, Sweep};

#[derive(Clone, Debug)]
pub struct Plan {
    pub collective: &'static Collective,
    pub sweep: Sweep,
    /// For alltoallv.
    pub flows: Option<Flows>,
    pub report_traffic: bool,
    /// NCCL's choices are worth an operation that nccl-tests would not issue.
    pub needs_tuning: bool,
    /// `NCCL_TESTS_DEVICE`
    pub first_gpu: Option<usize>,
}

pub fn run(plan: &Plan, backend: Backend, ctx: BenchContext) -> Result<()> {
    heartbeat::step(format!("the set-up of {}", plan.collective.name));
    let number = plan.sweep.group_of(ctx.job.rank());
    let started = Instant::now();
    let comm = ctx.job.world.split(number)?;
    let group = Group {
        number,
        comm,
        init_time: started.elapsed(),
    };
    match backend {
        Backend::Nccl => gpu::run(plan, group, ctx)?,
        _ => host::run(plan, group, ctx)?,
    }
    comm.close()
}

/// The processes that take part in one collective. Groups run at the same time.
#[derive(Clone, Copy)]
struct Group {
    number: usize,
    comm: Comm,
    init_time: Duration,
}

/// What a backend brings to a run.
struct Offer {
    backend: Backend,
    /// This process's ranks.
    ranks: Vec<Rank>,
    versions: GpuVersions,
    /// The largest size that every rank has memory for.
    cap: usize,
    datatypes: Vec<DataType>,
}

/// A plan, fitted to the job that runs it.
struct Course<'a> {
    plan: &'a Plan,
    /// In this process's group.
    ranks: usize,
    sizes: RangeInclusive<usize>,
    /// Empty when the collective cannot run at this rank count.
    datatypes: Vec<DataType>,
    roots: RangeInclusive<usize>,
}

impl<'a> Course<'a> {
    /// Every process calls this. It reports the start of the benchmark.
    fn start(plan: &'a Plan, group: Group, offer: Offer, ctx: BenchContext) -> Result<Self> {
        let BenchContext { job, sink, .. } = ctx;
        let (sweep, name) = (&plan.sweep, plan.collective.name);
        let ranks = group.comm.size() * sweep.ranks_per_process();
        let max_bytes = sweep.max_bytes.min(offer.cap);
        let group_sizes: Vec<usize> = job.decide(&ranks, |mut sizes| {
            sizes.sort_unstable();
            sizes.dedup();
            sizes
        })?;
        job.agree(check(plan, ranks, max_bytes))?;

        let all_ranks = job.gather(&offer.ranks)?.unwrap_or_default();
        sink.send(Event::Placed {
            ranks: all_ranks.into_iter().flatten().collect(),
            versions: offer.versions,
        });
        sink.send(Event::Started(Box::new(Benchmark {
            sweep: Some(sweep.clone()),
            capped_max_bytes: (max_bytes < sweep.max_bytes).then_some(max_bytes),
            ..Benchmark::new(name, offer.backend, ranks)
        })));
        if group_sizes.len() > 1 {
            warn(
                ctx,
                Code::UnevenGroups,
                format!("the groups differ in size, {group_sizes:?}; rates assume {ranks} ranks"),
                "Choose a split that divides the job evenly.",
            );
        }
        let unfit = group_sizes.iter().find(|ranks| !ranks.is_power_of_two());
        let unfit = unfit.filter(|_| plan.collective.needs_power_of_two);
        if let Some(ranks) = unfit {
            warn(
                ctx,
                Code::Skipped,
                format!("nRanks {ranks} is not a power of 2, skipping"),
                "Nothing is measured: run it with 2, 4, 8 or more ranks.",
            );
        }
        Ok(Self {
            plan,
            ranks,
            sizes: sweep.min_bytes.min(max_bytes)..=max_bytes,
            datatypes: if unfit.is_some() {
                Vec::new()
            } else {
                offer.datatypes
            },
            roots: match (plan.collective.rooted, sweep.root) {
                (false, _) => 0..=0,
                (true, Some(root)) => root..=root,
                // Groups meet at every row, so all must have the same rows.
                (true, None) => 0..=group_sizes[0] - 1,
            },
        })
    }

    /// For each of a rank's two buffers, with room for `-u` in the widest type.
    fn buffer_bytes(&self) -> usize {
        self.sizes.end().saturating_add(8 * self.plan.sweep.unalign)
    }
}

fn check(plan: &Plan, ranks: usize, max_bytes: usize) -> Result<()> {
    if let Some(root) = plan
        .sweep
        .root
        .filter(|&root| plan.collective.rooted && root >= ranks)
    {
        return Err(ErrorKind::Usage.error(
            format!("the root, {root}, is not one of the {ranks} ranks"),
            format!("Give -r a rank from 0 to {}, or all.", ranks - 1),
        ));
    }
    plan.flows
        .as_ref()
        .map_or(Ok(()), |flows| flows.check(ranks, max_bytes))
}

fn warn(ctx: BenchContext, code: Code, message: impl Into<String>, remedy: &str) {
    let finding = Finding::new(code, message, remedy);
    ctx.sink.send(Event::Finding(finding));
}

fn timed_out(seconds: u64) -> Error {
    ErrorKind::Timeout.error(
        format!("an operation did not finish within {seconds} s (-T)"),
        "Look for a rank or a link that has stopped, or raise -T.",
    )
}
