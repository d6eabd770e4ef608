//! Collectives over NCCL, in GPU memory: `-t` threads to a process and `-g` GPUs to a thread.

pub mod child_process;
mod connect;
mod device;
mod engine;
mod lane;
mod survey;

use self::connect::{ConnectInfo, Cost, connect};
pub use self::device::Recipe;
use self::device::Setting;
use self::engine::GpuEngine;
use self::lane::{Lane, MemoryGauge};
use super::fitted_plan::{FittedPlan, Group};
use super::plan::Plan;
use super::sweep;
use crate::backend::nccl::{Comm, Nccl};
use crate::bench::BenchContext;
use crate::error::{ErrorKind, Result};
use crate::job::{Member, ThreadGroup};
use crate::measure::heartbeat;
use crate::record::{Event, GpuMemory};

pub fn run(plan: &Plan, group: Group, ctx: BenchContext) -> Result<()> {
    let (job, sweep) = (ctx.job, &plan.sweep);
    let (survey, resources) = survey::take(plan, group, ctx)?;
    let fitted = FittedPlan::start(plan, group, resources, ctx)?;

    // Buffers come before communicators: until then, a rank that fails can still tell the others.
    let first_rank = group.job.rank() * sweep.ranks_per_process();
    let (nccl, bytes) = (survey.nccl, fitted.buffer_bytes());
    let open = |(&device, rank)| Lane::open(nccl, device, rank, bytes, sweep.default_stream);
    let opened = survey.devices.iter().zip(first_rank..).map(open).collect();
    let (lanes, buffer_bytes): (Vec<_>, Vec<_>) = job.agree(opened)?;
    let buffer_bytes = job.max(buffer_bytes.into_iter().fold(0.0, f64::max))? as i64;
    let link = ConnectInfo::new(&survey, &fitted, group, ctx)?;

    let threads = ThreadGroup::new(job, sweep.threads);
    let setting = survey.recipe.map(|recipe| Setting {
        nccl,
        recipe,
        cubin: &survey.cubin,
        ranks: fitted.ranks,
        timeout_s: sweep.timeout_s,
        host: ctx.host,
    });
    let shared = Shared {
        nccl,
        setting: setting.as_ref(),
        fitted: &fitted,
        link: &link,
        ctx,
    };
    let mut starts = Vec::new();
    if sweep.parallel_init {
        starts.extend(share_out(lanes, sweep.gpus_per_thread).map(Start::Unconnected));
    } else {
        let (lanes, cost) = connect(nccl, &link, lanes)?;
        starts
            .extend(share_out(lanes, sweep.gpus_per_thread).map(|own| Start::Connected(own, cost)));
    }
    let work = |(thread, start)| {
        shared
            .work(start, threads.member(thread))
            .unwrap_or_else(|error| ctx.abort.fail(error))
    };
    let finished: Vec<_> = std::thread::scope(|scope| {
        let mut starts = starts.into_iter().enumerate();
        let own = starts.next();
        let others: Vec<_> = starts.map(|start| scope.spawn(|| work(start))).collect();
        let others = others.into_iter().filter_map(|thread| thread.join().ok());
        own.map(work).into_iter().chain(others).collect()
    });

    heartbeat::step("NCCL's shutdown");
    let gpu_memory = GpuMemory {
        buffer_bytes,
        ..finished[0].1
    };
    finished
        .into_iter()
        .try_for_each(|(engine, _)| engine.close())?;
    // No rank may fail in closing after rank 0 has said that all is well.
    job.barrier()?;
    ctx.log.flush()?;
    ctx.sink.send(Event::Finished {
        gpu_memory: sweep.report_memory.then_some(gpu_memory),
        library_warning: nccl.new_warning(),
    });
    Ok(())
}

fn check_rma(comm: &Comm) -> Result<()> {
    let abilities = comm.properties()?;
    if abilities.has_rma.unwrap_or(abilities.has_windows) {
        return Ok(());
    }
    Err(ErrorKind::Usage.error(
        "host RMA (-H) is not supported on this system",
        "It needs symmetric windows, and between NVLink domains an RDMA network or GDRCopy. NCCL_DEBUG=INFO shows what is missing.",
    ))
}

fn share_out<T>(items: Vec<T>, each: usize) -> impl Iterator<Item = Vec<T>> {
    let (shares, mut items) = (items.len() / each, items.into_iter());
    (0..shares).map(move |_| items.by_ref().take(each).collect())
}

/// What a thread is handed.
enum Start {
    Unconnected(Vec<Lane>),
    Connected(Vec<(Lane, Comm)>, Cost),
}

#[derive(Clone, Copy)]
struct Shared<'a> {
    nccl: Nccl,
    setting: Option<&'a Setting<'a>>,
    fitted: &'a FittedPlan<'a>,
    link: &'a ConnectInfo,
    ctx: BenchContext<'a>,
}

impl Shared<'_> {
    fn work(self, start: Start, member: Member) -> Result<(GpuEngine, GpuMemory)> {
        let (mut lanes, cost) = match start {
            Start::Connected(lanes, cost) => (lanes, cost),
            Start::Unconnected(lanes) => connect(self.nccl, self.link, lanes)?,
        };
        if self.link.config.rma_contexts.is_some() {
            check_rma(&lanes[0].1)?;
        }
        let devices = self
            .setting
            .map(|setting| setting.open(&mut lanes))
            .transpose()?;
        let init_time_us = member.max(cost.time.as_secs_f64() * 1e6)?;
        let BenchContext { sink, log, .. } = self.ctx;
        member.run_on_leader(|| {
            log.flush()
                .map(|()| sink.send(Event::Connected { init_time_us }))
        })?;
        let mut engine = GpuEngine::new(self.nccl, lanes, self.fitted.plan.sweep.timeout_s);
        engine.devices = devices.unwrap_or_default();
        let gauge = MemoryGauge::new(engine.contexts())?;
        sweep::run(
            self.fitted,
            &mut engine,
            member,
            &self.ctx.job.host,
            sink,
            log,
        )?;
        engine
            .devices
            .iter()
            .filter_map(|device| device.gin_backend())
            .for_each(|backend| log.add_puts(backend));
        let memory = GpuMemory {
            initialization_bytes: member.max(cost.bytes)? as i64,
            buffer_bytes: 0,
            collective_bytes: member.max(gauge.largest_fall()?)? as i64,
        };
        Ok((engine, memory))
    }
}
