//! Collectives over NCCL, in GPU memory: `-t` threads to a process and `-g` GPUs to a thread.

pub mod child_process;
mod device;
mod engine;
mod survey;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::device::Recipe;
use self::device::Setting;
use self::engine::{GpuEngine, Lane};
use self::survey::Survey;
use super::{Course, Group, Plan, sweep};
use crate::backend::cuda::{Context, Device, Driver, PayloadKernels, Stream};
use crate::backend::nccl::{Comm, Config, GpuBuffers, Nccl, UniqueId};
use crate::bench::BenchContext;
use crate::error::{ErrorKind, Result};
use crate::job::{ThreadGroup, Member};
use crate::measure::heartbeat;
use crate::record::{Event, GpuMemory, Registration};

pub fn run(plan: &Plan, group: Group, ctx: BenchContext) -> Result<()> {
    let (job, sweep) = (ctx.job, &plan.sweep);
    let (survey, offer) = survey::take(plan, group, ctx)?;
    let course = Course::start(plan, group, offer, ctx)?;

    // Buffers come before communicators: until then, a rank that fails can still tell the others.
    let first_rank = group.comm.rank() * sweep.ranks_per_process();
    let (nccl, bytes) = (survey.nccl, course.buffer_bytes());
    let open = |(&device, rank)| Lane::open(nccl, device, rank, bytes, sweep.default_stream);
    let opened = survey.devices.iter().zip(first_rank..).map(open).collect();
    let (lanes, buffer_bytes): (Vec<_>, Vec<_>) = job.agree(opened)?;
    let buffer_bytes = job
        .world
        .max(buffer_bytes.into_iter().fold(0.0, f64::max))? as i64;
    let link = Link::new(&survey, &course, group, ctx)?;

    let threads = ThreadGroup::new(&job.world, sweep.threads);
    let setting = survey.recipe.map(|recipe| Setting {
        nccl,
        recipe,
        cubin: &survey.cubin,
        ranks: course.ranks,
        timeout_s: sweep.timeout_s,
        host: ctx.host,
    });
    let shared = Shared {
        nccl,
        setting: setting.as_ref(),
        course: &course,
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
            .unwrap_or_else(|error| ctx.sink.fail(error))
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
    job.world.barrier()?;
    ctx.sink.relay_logs()?;
    ctx.sink.send(Event::Finished {
        gpu_memory: sweep.report_memory.then_some(gpu_memory),
        library_warning: nccl.new_warning(),
    });
    Ok(())
}

impl Lane {
    /// For a child process, which is told each GPU's index and rank.
    fn open_all(nccl: Nccl, lanes: &[(usize, usize)], bytes: usize) -> Result<Vec<Self>> {
        let driver = Driver::load()?;
        let open = |&(index, rank): &(usize, usize)| {
            Ok(Self::open(nccl, driver.device(index)?, rank, bytes, false)?.0)
        };
        lanes.iter().map(open).collect()
    }

    /// Also returns how much memory the buffers took.
    fn open(
        nccl: Nccl,
        device: Device,
        rank: usize,
        bytes: usize,
        default_stream: bool,
    ) -> Result<(Self, f64)> {
        let context = device.open()?;
        let stream = match default_stream {
            true => Stream::default_of(context),
            false => Stream::new(context)?,
        };
        let kernels = PayloadKernels::load(context)?;
        let free = context.free_memory()?;
        let gauge = MemoryGauge::new([context])?;
        let buffers = GpuBuffers::new(nccl, context, bytes).map_err(|error| {
            if free / 2 >= bytes {
                return error;
            }
            ErrorKind::Cuda.error(
                format!("too little GPU memory for two buffers of {bytes} bytes: {free} are free"),
                "Lower -e, or stop the other processes that nvidia-smi shows.",
            )
        })?;
        Ok((
            Lane {
                rank,
                context,
                stream,
                kernels,
                buffers,
            },
            gauge.largest_fall()?,
        ))
    }
}

/// What the ranks of a group share in order to connect.
#[derive(Serialize, Deserialize)]
struct Link {
    id: UniqueId,
    ranks: usize,
    config: Config,
    registration: Registration,
}

impl Link {
    /// Every process calls this.
    fn new(survey: &Survey, course: &Course, group: Group, ctx: BenchContext) -> Result<Self> {
        let id = (group.comm.rank() == 0).then(|| survey.nccl.unique_id());
        let id = ctx.job.agree(id.transpose())?.unwrap_or_default();
        Ok(Self {
            id: group.comm.broadcast(id)?,
            ranks: course.ranks,
            config: survey.config,
            registration: survey.registration,
        })
    }
}

fn connect(nccl: Nccl, link: &Link, lanes: Vec<Lane>) -> Result<(Vec<(Lane, Comm)>, Cost)> {
    let Link {
        ref id,
        ranks,
        config,
        registration,
    } = *link;
    heartbeat::step("NCCL's set-up");
    let gauge = MemoryGauge::new(lanes.iter().map(|lane| lane.context))?;
    let started = Instant::now();
    let join = |lane: &Lane| Comm::join(nccl, lane.context, id, lane.rank, ranks, config);
    let mut comms: Vec<Comm> = nccl.set_up(|| lanes.iter().map(join).collect())?;
    if registration != Registration::Off {
        let mut pairs = comms.iter_mut().zip(&lanes);
        nccl.set_up(|| {
            pairs.try_for_each(|(comm, lane)| comm.register(&lane.buffers, registration))
        })?;
    }
    let cost = Cost {
        time: started.elapsed(),
        bytes: gauge.largest_fall()?,
    };
    Ok((lanes.into_iter().zip(comms).collect(), cost))
}

fn check_rma(comm: &Comm) -> Result<()> {
    let abilities = comm.abilities()?;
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

/// Of creating communicators and registering buffers with them.
#[derive(Clone, Copy)]
struct Cost {
    time: Duration,
    bytes: f64,
}

#[derive(Clone, Copy)]
struct Shared<'a> {
    nccl: Nccl,
    setting: Option<&'a Setting<'a>>,
    course: &'a Course<'a>,
    link: &'a Link,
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
        let sink = self.ctx.sink;
        member.meet(|| {
            sink.relay_logs()
                .map(|()| sink.send(Event::Connected { init_time_us }))
        })?;
        let mut engine = GpuEngine::new(self.nccl, lanes, self.course.plan.sweep.timeout_s);
        engine.devices = devices.unwrap_or_default();
        let gauge = MemoryGauge::new(engine.contexts())?;
        sweep::run(self.course, &mut engine, member, &self.ctx.job.host, sink)?;
        engine
            .devices
            .iter()
            .filter_map(|device| device.gin_backend())
            .for_each(|backend| sink.saw_puts(backend));
        let memory = GpuMemory {
            initialization_bytes: member.max(cost.bytes)? as i64,
            buffer_bytes: 0,
            collective_bytes: member.max(gauge.largest_fall()?)? as i64,
        };
        Ok((engine, memory))
    }
}

/// The free memory of some GPUs at one moment.
struct MemoryGauge(Vec<(Context, usize)>);

impl MemoryGauge {
    fn new(contexts: impl IntoIterator<Item = Context>) -> Result<Self> {
        let readings = contexts
            .into_iter()
            .map(|context| Ok((context, context.free_memory()?)));
        readings.collect::<Result<_>>().map(Self)
    }

    fn largest_fall(&self) -> Result<f64> {
        self.0.iter().try_fold(0.0, |largest, &(context, before)| {
            Ok((before as f64 - context.free_memory()? as f64).max(largest))
        })
    }
}
