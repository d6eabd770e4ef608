//! Moving data with NCCL's sends and receives, in one communicator over the whole job.

use std::rc::Rc;
use std::time::Instant;

use super::engine::{End, Engine, Timed};
use super::memory::{Gpu, Side};
use super::plan::Plan;
use super::task::{Part, Watch};
use crate::backend::cuda::Event;
use crate::backend::nccl::{Comm, Config, Nccl};
use crate::error::{Error, Result};
use crate::job::Job;
use crate::measure::heartbeat;
use crate::record::Mode;

/// Launches between two waits. The driver blocks a thread that queues many more, and a blocked
/// thread cannot give up.
const LAUNCHES: usize = 128;

pub struct NcclEngine<'a> {
    plan: &'a Plan,
    job: &'a Job,
    nccl: Nccl,
    comm: Comm,
    gpu: Rc<Gpu>,
}

impl<'a> NcclEngine<'a> {
    /// Every process calls this.
    pub fn open(plan: &'a Plan, gpu: Rc<Gpu>, job: &'a Job) -> Result<Self> {
        let nccl = Nccl::load()?;
        let id = job.agree((job.rank() == 0).then(|| nccl.unique_id()).transpose())?;
        let id = job.broadcast(&id)?.unwrap_or_default();
        let (rank, ranks) = (job.rank(), job.size());
        let comm =
            nccl.set_up(|| Comm::join(nccl, gpu.context, &id, rank, ranks, Config::default()))?;
        Ok(Self {
            plan,
            job,
            nccl,
            comm,
            gpu,
        })
    }

    /// `None` for the bytes is an acknowledgement.
    fn transfer(&self, end: &End, is_send: bool, bytes: Option<usize>) -> Result<()> {
        let span = end
            .memory
            .span(if is_send { Side::Outbox } else { Side::Inbox }, bytes);
        self.comm.transfer(
            span.ok_or_else(|| Error::bug("NCCL was given host memory"))?,
            end.peer_rank,
            is_send,
            &self.gpu.stream,
        )
    }

    fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        self.nccl.group_start()?;
        calls()?;
        self.nccl.group_end()
    }

    fn wait(&self) -> Result<()> {
        let mut watch = Watch::new(self.plan.patience);
        let _wait = heartbeat::Call::gpu_wait();
        while !self.gpu.stream.is_idle()? {
            self.comm.check_health()?;
            watch.poll(false)?;
        }
        Ok(())
    }

    /// All of this rank's flows advance together, a window at a time: in separate groups they
    /// could wait for each other.
    fn stream(&self, flows: &[(&End, Part)], count: impl Fn(Part) -> usize) -> Result<f64> {
        let (started, depth) = (Instant::now(), self.plan.queueing.depth);
        let both = |end, part: Part, is_data: bool| {
            let bytes = is_data.then_some(part.bytes);
            [(part.leads, is_data), (part.peer_leads, !is_data)]
                .into_iter()
                .filter(|&(has, _)| has)
                .try_for_each(|(_, is_send)| self.transfer(end, is_send, bytes))
        };
        let most = flows
            .iter()
            .map(|&(_, part)| count(part))
            .max()
            .unwrap_or(0);
        for (launch, first) in (0..most).step_by(depth).enumerate() {
            self.group(|| {
                flows.iter().try_for_each(|&(end, part)| {
                    (first..count(part).min(first + depth)).try_for_each(|_| both(end, part, true))
                })
            })?;
            if launch % LAUNCHES == LAUNCHES - 1 {
                self.wait()?;
            }
        }
        // A send is over when its data has left, so the receiver says when it has arrived.
        self.group(|| {
            flows
                .iter()
                .try_for_each(|&(end, part)| both(end, part, false))
        })?;
        self.wait()?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// The GPU takes the times, so they leave out the wait for the host.
    fn ping_pong(&self, end: &End, part: Part) -> Result<Vec<f64>> {
        let (stream, trips) = (&self.gpu.stream, part.warmups + part.count);
        let events: Vec<_> = (0..=LAUNCHES + 1)
            .map(|_| Event::new(self.gpu.context))
            .collect::<Result<_>>()?;
        let mut times = Vec::new();
        for first in (0..trips).step_by(LAUNCHES) {
            // One more, untimed, brings the two streams into step again.
            let events = &events[..=LAUNCHES.min(trips - first)];
            for event in events {
                [part.leads, !part.leads]
                    .into_iter()
                    .try_for_each(|is_send| self.transfer(end, is_send, Some(part.bytes)))?;
                stream.record(event)?;
            }
            self.wait()?;
            for pair in events.windows(2) {
                times.push(pair[1].seconds_since(&pair[0])? * 1e6);
            }
        }
        events.into_iter().try_for_each(Event::close)?;
        Ok(times.split_off(part.warmups))
    }
}

impl Engine for NcclEngine<'_> {
    fn connect(&mut self, ends: &mut [End]) -> Result<Vec<Result<()>>> {
        Ok(ends.iter().map(|_| Ok(())).collect())
    }

    fn run(&mut self, ends: &[End], parts: &[Option<Part>]) -> Result<Vec<Result<Timed>>> {
        let flows = Vec::from_iter(
            ends.iter()
                .zip(parts)
                .filter_map(|(end, &part)| Some((end, part?))),
        );
        self.job.barrier()?;
        let timed = match flows[..] {
            [] => Ok(Timed::No),
            [(end, part)] if self.plan.mode == Mode::Latency => {
                self.ping_pong(end, part).map(Timed::Trips)
            }
            _ => self
                .stream(&flows, |part| part.warmups)
                .and_then(|_| self.stream(&flows, |part| part.count))
                .map(Timed::Seconds),
        };
        if timed.is_ok() {
            self.job.sleeping_barrier()?;
        }
        Ok(parts
            .iter()
            .map(|part| {
                timed.clone().map(|timed| {
                    if part.is_some_and(|part| part.leads) {
                        timed
                    } else {
                        Timed::No
                    }
                })
            })
            .collect())
    }

    fn disconnect(&mut self) -> Result<()> {
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.comm.close()
    }
}
