//! Running a trial on GPUs: fill, hold the streams, queue, release, wait, and check.

mod data;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Plan;
use super::arenas::Arenas;
use super::catalogue::{Case, Engine, Shape, Verb};
use super::figures::Outcome;
use super::topology::Topology;
use super::trial::{Place, Transfer, Trial};
use crate::backend::cuda::{Context, CopyKernel, CopyKernels, Event, Gate, PayloadKernels, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::measure::heartbeat;

const WARM_UPS: usize = 4;
/// The driver blocks a thread that has about a thousand calls waiting, so a long sample starts
/// when it has this many.
const MAX_HELD_CALLS: usize = 256;
const HOLD: Duration = Duration::from_secs(10);
/// Shared among a GPU's multiprocessors.
const LOADS: usize = 1_000_000;

pub struct Rig<'a> {
    pub topology: Topology,
    /// The GPUs that this process drives.
    workers: BTreeMap<usize, Worker>,
    arenas: Arenas,
    gate: Gate,
    /// The processes that drive the other GPUs.
    others: Option<&'a Job>,
    host: String,
    plan: Plan,
}

struct Worker {
    context: Context,
    payload: PayloadKernels,
    kernels: CopyKernels,
    /// For filling and checking.
    chores: Stream,
    lanes: Vec<Lane>,
}

/// A transfer's stream.
struct Lane {
    stream: Stream,
    warm: Event,
    start: Event,
    end: Event,
    /// In a trial's first lane: all have ended.
    last: Event,
}

/// A transfer that this process issues.
struct Issue<'a> {
    index: usize,
    transfer: &'a Transfer,
    worker: &'a Worker,
    lane: &'a Lane,
    /// The transfers of its GPU.
    sharers: usize,
}

impl<'a> Rig<'a> {
    pub fn new(
        topology: Topology,
        contexts: &[(usize, Context)],
        arenas: Arenas,
        others: Option<&'a Job>,
        host: &str,
        plan: &Plan,
    ) -> Result<Self> {
        let worker = |&(gpu, context): &(usize, Context)| {
            let (payload, kernels) = (PayloadKernels::load(context)?, CopyKernels::load(context)?);
            Ok((
                gpu,
                Worker {
                    context,
                    payload,
                    kernels,
                    chores: Stream::new(context)?,
                    lanes: Vec::new(),
                },
            ))
        };
        let first = contexts
            .first()
            .ok_or_else(|| Error::bug("there is no GPU to copy with"))?;
        Ok(Self {
            topology,
            workers: contexts.iter().map(worker).collect::<Result<_>>()?,
            arenas,
            gate: Gate::new(first.1)?,
            others,
            host: host.into(),
            plan: plan.clone(),
        })
    }

    /// In a multinode case every process calls this, whether or not it has a part in the trial.
    pub fn run(&mut self, case: &Case, trial: &Trial) -> Result<Outcome> {
        let issued_by = |gpu| {
            trial
                .transfers
                .iter()
                .enumerate()
                .filter(move |(_, transfer)| transfer.by == gpu)
        };
        for (&gpu, worker) in &mut self.workers {
            for _ in worker.lanes.len()..issued_by(gpu).count() {
                worker.lanes.push(Lane::new(worker.context)?);
            }
        }
        let mut issues = Vec::new();
        for (&gpu, worker) in &self.workers {
            let sharers = issued_by(gpu).count();
            issues.extend(
                issued_by(gpu)
                    .zip(&worker.lanes)
                    .map(|((index, transfer), lane)| Issue {
                        index,
                        transfer,
                        worker,
                        lane,
                        sharers,
                    }),
            );
        }

        let settings = self.plan.settings;
        let mut outcome = Outcome {
            seconds: issues
                .iter()
                .map(|issue| (issue.index, Vec::new()))
                .collect(),
            ..Outcome::default()
        };
        // A latency is the mean of a million loads already.
        for _ in 0..if case.is_latency() {
            1
        } else {
            settings.samples
        } {
            self.fill(case, trial)?;
            self.meet()?;
            self.sample(case, &issues)?;
            self.meet()?;
            let steps = |issue: &Issue| {
                if case.is_latency() {
                    issue.loads() * issue.worker.kernels.multiprocessors
                } else {
                    settings.loops
                }
            };
            for (issue, (_, seconds)) in issues.iter().zip(&mut outcome.seconds) {
                seconds
                    .push(issue.lane.end.seconds_since(&issue.lane.start)? / steps(issue) as f64);
            }
            if let Some(first) = issues.first() {
                outcome
                    .together
                    .push(first.lane.last.seconds_since(&first.lane.start)? / steps(first) as f64);
            }
            if settings.verify {
                outcome.mismatches.extend(self.check(case, trial, &issues)?);
            }
        }
        Ok(outcome)
    }

    fn sample(&self, case: &Case, issues: &[Issue]) -> Result<()> {
        let Some((first, rest)) = issues.split_first() else {
            return self.meet();
        };
        let (warm_ups, loops) = if case.is_latency() {
            (0, 1)
        } else {
            (WARM_UPS, self.plan.settings.loops)
        };
        let queue = |rounds| {
            (0..rounds)
                .try_for_each(|_| issues.iter().try_for_each(|issue| self.queue(case, issue)))
        };
        let lead = &first.lane.stream;

        self.gate.reset();
        for Issue { worker, lane, .. } in issues {
            worker.kernels.hold(&lane.stream, &self.gate, HOLD)?;
        }
        queue(warm_ups)?;
        // All start when all are warm, so that no warm-up falls into another's time.
        for Issue { lane, .. } in rest {
            lane.stream.record(&lane.warm)?;
            lead.wait_for(&lane.warm)?;
        }
        lead.record(&first.lane.start)?;
        for Issue { lane, .. } in rest {
            lane.stream.wait_for(&first.lane.start)?;
            lane.stream.record(&lane.start)?;
        }
        let held = loops.min(MAX_HELD_CALLS.div_ceil(issues.len()));
        queue(held)?;
        let release = || self.meet().map(|()| self.gate.open());
        if held < loops {
            release()?;
            queue(loops - held)?;
        }
        for Issue { lane, .. } in issues {
            lane.stream.record(&lane.end)?;
        }
        rest.iter()
            .try_for_each(|issue| lead.wait_for(&issue.lane.end))?;
        lead.record(&first.lane.last)?;
        if held == loops {
            release()?;
        }

        issues
            .iter()
            .try_for_each(|issue| self.wait(&issue.lane.stream))?;
        if self.gate.timed_out() {
            return Err(ErrorKind::Cuda.error(
                format!(
                    "the copies were not all queued within {} s, so their time would be wrong",
                    HOLD.as_secs()
                ),
                "Unset CUDA_LAUNCH_BLOCKING, and run without a profiler or debugger.",
            ));
        }
        Ok(())
    }

    fn queue(&self, case: &Case, issue: &Issue) -> Result<()> {
        let Issue {
            transfer,
            worker,
            lane,
            sharers,
            ..
        } = *issue;
        let [from, to] = [
            self.arenas.span(transfer.from)?,
            self.arenas.span(transfer.to)?,
        ];
        let (kernels, stream) = (&worker.kernels, &lane.stream);
        let kernel = match (case.engine, case.shape) {
            (engine, _) if case.is_latency() => {
                // SAFETY: `fill` has laid the ring, at the start of an allocation.
                return unsafe {
                    kernels.chase(stream, from, to, issue.loads(), engine == Engine::Tma)
                };
            }
            (Engine::Ce | Engine::Cpu, _) => return stream.copy(from, to),
            (_, Shape::LocalOnly(Verb::Read)) => return kernels.sum_words(stream, from, to),
            (_, Shape::LocalOnly(Verb::Write)) => return kernels.write_sequence(stream, to),
            (_, Shape::Multicast(Verb::Read)) => CopyKernel::Reduce,
            (Engine::Tma, _) if transfer.to.place == Place::Multicast => CopyKernel::BulkMulticast,
            (Engine::Tma, _) => CopyKernel::Bulk,
            (Engine::Sm, _) if transfer.both_ways => CopyKernel::BothWays,
            (Engine::Sm, _) if transfer.to.place == Place::Multicast => CopyKernel::Multicast,
            (Engine::Sm, _) => CopyKernel::Vectors,
        };
        kernels.copy(stream, kernel, [from, to], sharers)
    }

    fn meet(&self) -> Result<()> {
        self.others.map_or(Ok(()), Job::barrier)
    }

    /// The GPU takes the times, so sleeping costs nothing.
    fn wait(&self, stream: &Stream) -> Result<()> {
        let started = Instant::now();
        let _wait = heartbeat::Call::gpu_wait();
        while !stream.is_idle()? {
            if started.elapsed() > self.plan.patience {
                return Err(ErrorKind::Timeout.error(
                    format!(
                        "a GPU's copies did not finish within {} s",
                        self.plan.patience.as_secs_f64()
                    ),
                    "Look for Xid errors in the kernel's log, or raise --stall-timeout.",
                ));
            }
            sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        self.meet()?;
        for worker in self.workers.into_values() {
            for Lane {
                stream,
                warm,
                start,
                end,
                last,
            } in worker.lanes
            {
                stream.close()?;
                [warm, start, end, last]
                    .into_iter()
                    .try_for_each(Event::close)?;
            }
            worker.chores.close()?;
            worker.payload.close()?;
            worker.kernels.close()?;
        }
        self.gate.close()?;
        self.arenas.close()
    }
}

impl Lane {
    fn new(context: Context) -> Result<Self> {
        let event = || Event::new(context);
        Ok(Self {
            stream: Stream::new(context)?,
            warm: event()?,
            start: event()?,
            end: event()?,
            last: event()?,
        })
    }
}

impl Issue<'_> {
    /// For each multiprocessor.
    fn loads(&self) -> usize {
        LOADS / self.worker.kernels.multiprocessors
    }
}
