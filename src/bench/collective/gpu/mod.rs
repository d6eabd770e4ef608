//! Collectives over NCCL, in GPU memory: `-t` threads to a process and `-g` GPUs to a thread.

mod engine;
mod placement;
mod survey;

use std::time::{Duration, Instant};

use self::engine::{GpuEngine, Lane};
use self::survey::Survey;
use super::{Course, Group, Plan, sweep};
use crate::backend::cuda::{Context, Device, PayloadKernels, Stream};
use crate::backend::nccl::{Comm, GpuBuffers, UniqueId};
use crate::bench::Venue;
use crate::error::{ErrorKind, Result};
use crate::job::{Crew, Member};
use crate::record::{Event, GpuMemory, Registration};

pub fn run(plan: &Plan, group: Group, venue: Venue) -> Result<()> {
    let (job, sweep) = (venue.job, &plan.sweep);
    let (survey, offer) = survey::take(plan, group, venue)?;
    let course = Course::start(plan, group, offer, venue)?;

    // Buffers come before communicators: until then, a rank that fails can still tell the others.
    let first_rank = group.comm.rank() * sweep.ranks_per_process();
    let open = |(&device, rank)| open_lane(&survey, &course, device, rank);
    let opened = survey.devices.iter().zip(first_rank..).map(open).collect();
    let (lanes, buffer_bytes): (Vec<_>, Vec<_>) = job.agree(opened)?;
    let buffer_bytes = job
        .world
        .max(buffer_bytes.into_iter().fold(0.0, f64::max))? as i64;
    let id = job.agree(
        (group.comm.rank() == 0)
            .then(|| survey.nccl.unique_id())
            .transpose(),
    )?;
    let id = group.comm.broadcast(id.unwrap_or_default())?;

    let crew = Crew::new(job, sweep.threads);
    let shared = Shared {
        survey: &survey,
        course: &course,
        id: &id,
        venue,
    };
    let mut starts = Vec::new();
    if sweep.parallel_init {
        starts.extend(share_out(lanes, sweep.gpus_per_thread).map(Start::Unconnected));
    } else {
        let (lanes, cost) = shared.connect(lanes)?;
        starts
            .extend(share_out(lanes, sweep.gpus_per_thread).map(|own| Start::Connected(own, cost)));
    }
    let work = |(thread, start)| {
        shared
            .work(start, crew.member(thread))
            .unwrap_or_else(|error| venue.sink.fail(error))
    };
    let finished: Vec<_> = std::thread::scope(|scope| {
        let mut starts = starts.into_iter().enumerate();
        let own = starts.next();
        let others: Vec<_> = starts.map(|start| scope.spawn(|| work(start))).collect();
        let others = others.into_iter().filter_map(|thread| thread.join().ok());
        own.map(work).into_iter().chain(others).collect()
    });

    let gpu_memory = GpuMemory {
        buffer_bytes,
        ..finished[0].1
    };
    finished
        .into_iter()
        .try_for_each(|(engine, _)| engine.close())?;
    // No rank may fail in closing after rank 0 has said that all is well.
    job.world.barrier()?;
    venue.sink.relay_logs()?;
    venue.sink.send(Event::Finished {
        gpu_memory: sweep.report_memory.then_some(gpu_memory),
        library_warning: survey.nccl.last_warning(),
    });
    Ok(())
}

/// Also returns how much memory the buffers took.
fn open_lane(survey: &Survey, course: &Course, device: Device, rank: usize) -> Result<(Lane, f64)> {
    let context = device.open()?;
    let stream = match course.plan.sweep.default_stream {
        true => Stream::default_of(context),
        false => Stream::new(context)?,
    };
    let kernels = PayloadKernels::load(context)?;
    let (bytes, free) = (course.buffer_bytes(), context.free_memory()?);
    let gauge = MemoryGauge::new([context])?;
    let buffers = GpuBuffers::new(survey.nccl, context, bytes).map_err(|error| {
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
    survey: &'a Survey,
    course: &'a Course<'a>,
    id: &'a UniqueId,
    venue: Venue<'a>,
}

impl Shared<'_> {
    fn connect(self, lanes: Vec<Lane>) -> Result<(Vec<(Lane, Comm)>, Cost)> {
        let Survey {
            nccl,
            config,
            registration,
            ..
        } = *self.survey;
        let gauge = MemoryGauge::new(lanes.iter().map(|lane| lane.context))?;
        let started = Instant::now();
        let join = |lane: &Lane| {
            Comm::join(
                nccl,
                lane.context,
                self.id,
                lane.rank,
                self.course.ranks,
                config,
            )
        };
        nccl.group_start()?;
        let mut comms: Vec<Comm> = lanes.iter().map(join).collect::<Result<_>>()?;
        nccl.group_end()?;
        if registration != Registration::Off {
            nccl.group_start()?;
            for (comm, lane) in comms.iter_mut().zip(&lanes) {
                comm.register(&lane.buffers, registration)?;
            }
            nccl.group_end()?;
        }
        let cost = Cost {
            time: started.elapsed(),
            bytes: gauge.largest_fall()?,
        };
        Ok((lanes.into_iter().zip(comms).collect(), cost))
    }

    fn work(self, start: Start, member: Member) -> Result<(GpuEngine, GpuMemory)> {
        let (lanes, cost) = match start {
            Start::Connected(lanes, cost) => (lanes, cost),
            Start::Unconnected(lanes) => self.connect(lanes)?,
        };
        let init_time_us = member.max(cost.time.as_secs_f64() * 1e6)?;
        let sink = self.venue.sink;
        member.meet(|| {
            sink.relay_logs()
                .map(|()| sink.send(Event::Connected { init_time_us }))
        })?;
        let mut engine = GpuEngine::new(self.survey.nccl, lanes, self.course.plan.sweep.timeout_s);
        let gauge = MemoryGauge::new(engine.contexts())?;
        sweep::run(self.course, &mut engine, member, self.venue)?;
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
