//! The time to create, split, shrink and grow communicators, over a sweep of their sizes.

mod all_reduce;
mod rounds;
mod sizes;
mod timers;

use std::time::Instant;

use serde_json::{Value, json};

use self::all_reduce::AllReduce;
use self::rounds::Rounds;
use self::sizes::{Size, sizes};
use self::timers::Timers;
use crate::backend::cuda::Driver;
use crate::backend::nccl::CommFactory;
use crate::bench::{BenchContext, Carrier, NetworkUse, Subset, Workload, gpus};
use crate::error::Result;
use crate::job::Job;
use crate::measure::heartbeat;
use crate::record::Wire;
use crate::record::{
    Backend, Benchmark, Code, CommOps, Event, Family, Finding, Rank, Row, Timer, spelling,
};

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: CommOps,
    /// `NCCL_TESTS_DEVICE`
    pub first_gpu: Option<usize>,
}

impl Workload for Plan {
    fn settings(&self) -> Value {
        json!(self.settings)
    }

    fn run(&self, _: bool, _: Wire, ctx: BenchContext) -> Result<Carrier> {
        run(self, ctx).map(|()| Backend::Nccl.into())
    }

    fn network_use(&self, job: &Job) -> Option<NetworkUse> {
        let settings = &self.settings;
        let sizes = sizes(settings, job.size());
        let working = sizes.iter().filter(|_| settings.work_iterations > 0);
        let subset = Subset {
            active_ranks: sizes.iter().map(|size| size.ranks).max().unwrap_or(0),
            groups: Vec::from_iter(working.flat_map(|size| size.groups(settings.operation))),
        };
        Some(NetworkUse {
            subset: Some(subset),
            ..NetworkUse::default()
        })
    }
}

fn run(plan: &Plan, ctx: BenchContext) -> Result<()> {
    let (BenchContext { job, sink, .. }, settings) = (ctx, &plan.settings);
    let name = format!("comm_{}", spelling(settings.operation));
    let mut start_up = Timers::new(job, sink, usize::MAX);
    start_up.record(Timer::MpiInit, Some(job.init_time))?;
    let count_gpus = || Driver::load().and_then(Driver::device_count);
    job.agree(start_up.time(Timer::CudaInit, count_gpus))?;

    let claimed = gpus::claim(plan.first_gpu, 1, 0, ctx)?;
    job.agree(claimed.nccl.check_supports(settings.operation))?;
    let ranks = job.gather(&claimed.ranks)?.unwrap_or_default().concat();
    sink.send(Event::Placed {
        ranks: ranks.clone(),
        versions: claimed.versions,
    });
    let benchmark = Benchmark::new(
        &name,
        Family::CommOps(settings.clone()),
        Backend::Nccl,
        job.size(),
    );
    sink.send(Event::Started(Box::new(benchmark)));

    let context = job.agree(claimed.devices[0].open())?;
    let started = Instant::now();
    let all_reduce = AllReduce::new(context);
    start_up.record(Timer::Allocate, Some(started.elapsed()))?;
    let all_reduce = job.agree(all_reduce)?;
    job.agree(all_reduce.fill(job.rank()))?;
    send_rows(start_up.finish()?, ctx);

    let factory = CommFactory {
        nccl: claimed.nccl,
        context,
        share: settings.share,
    };
    let sizes = sizes(settings, job.size());
    if let Some(finding) = size_lowered(settings, job.size()) {
        sink.send(Event::Finding(finding));
    }
    for &size in &sizes {
        heartbeat::step(format!("{name} with {} ranks", size.ranks));
        let is_member = job.rank() < size.ranks;
        let part = job.split(usize::from(is_member))?;
        if is_member {
            let rounds = Rounds {
                settings,
                size,
                job: &part,
                factory,
                all_reduce: &all_reduce,
                timers: Timers::new(&part, sink, settings.flush_interval),
                wrong: 0,
            };
            measure(rounds, &ranks, ctx)?;
        }
        part.close()?;
        job.sleeping_barrier()?;
        ctx.log.flush()?;
    }
    if sizes.is_empty() {
        sink.send(Event::Finding(nothing_measured(settings, job)));
    }
    job.agree(all_reduce.close())?;
    sink.send(Event::Finished {
        gpu_memory: None,
        library_warning: None,
    });
    Ok(())
}

fn measure(mut rounds: Rounds, ranks: &[Rank], ctx: BenchContext) -> Result<()> {
    rounds.run()?;
    let wrong = rounds.job.gather(&rounds.wrong)?.unwrap_or_default();
    let mut rows = rounds.timers.finish()?;
    let is_checked = |row: &&mut Row| {
        rounds.settings.check
            && row
                .call()
                .is_some_and(|call| call.timer == Timer::AllReduce)
    };
    if let Some(row) = rows.iter_mut().find(is_checked) {
        row.wrong = Some(wrong.iter().sum());
        row.failed_checks = wrong.iter().filter(|&&count| count > 0).count() as u64;
    }
    send_rows(rows, ctx);
    if let Some((rank, &count)) = ranks.iter().zip(&wrong).find(|&(_, &count)| count > 0) {
        let finding = wrong_data(rounds.size, rank, count);
        ctx.sink.send(Event::Finding(finding));
    }
    Ok(())
}

fn send_rows(rows: Vec<Row>, ctx: BenchContext) {
    for row in rows {
        ctx.sink.send(Event::Row(Box::new(row)));
    }
}

fn wrong_data(size: Size, rank: &Rank, count: u64) -> Finding {
    let message = format!(
        "at a size of {} ranks, the all-reduces left {count} wrong element(s) at rank {} (host {})",
        size.ranks, rank.rank, rank.host
    );
    let remedy = "Run all_reduce_perf over the same ranks, which names the first wrong element.";
    Finding::new(Code::WrongData, message, remedy).at(&rank.host)
}

fn size_lowered(settings: &CommOps, ranks: usize) -> Option<Finding> {
    let asked = settings.last_ranks.max(settings.first_ranks.unwrap_or(0));
    (asked > ranks).then(|| {
        let message = format!("the sweep has no size of {asked}: the job has only {ranks} rank(s)");
        let remedy = "Start more ranks, or lower -b and -e.";
        Finding::new(Code::FlagIgnored, message, remedy)
    })
}

fn nothing_measured(settings: &CommOps, job: &Job) -> Finding {
    let message = format!(
        "nothing was measured: with {} rank(s), no size of the sweep allows a {}",
        job.size(),
        spelling(settings.operation),
    );
    let remedy = "Start two ranks or more, and choose -b, -e and -r so that each part has a rank.";
    Finding::new(Code::Unjudged, message, remedy)
}
