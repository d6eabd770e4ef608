//! Rank 0's side of each step: it gives the order, plays its own part, and collects the reports.

use super::Plan;
use super::memory::Mismatch;
use super::station::{Flow, Order, Report, Station};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::record::{Mode, Pairing, PerIteration};

/// A count grows by at most this from one run to the next: a link's first bytes can pass in a burst.
const GROWTH: f64 = 64.0;
const MAX_RUNS: usize = 6;
/// Each has a sample of its own.
const MAX_TRIPS: usize = 1_000_000;

#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub count: usize,
    pub seconds: f64,
    pub latency: Option<Box<PerIteration>>,
    /// The first, of any run.
    pub mismatch: Option<Mismatch>,
    pub failure: Option<Box<Error>>,
}

pub struct Conductor<'a, 'b> {
    plan: &'a Plan,
    station: &'a mut Station<'b>,
    job: &'a Job,
    /// Of the flows that are connected.
    readings: Vec<Reading>,
}

/// What every other rank does.
pub fn follow(station: &mut Station, job: &Job) -> Result<()> {
    loop {
        let order = job.broadcast(&Order::Stop)?;
        job.gather(&station.obey(&order)?)?;
        if matches!(order, Order::Stop) {
            return Ok(());
        }
    }
}

impl<'a, 'b> Conductor<'a, 'b> {
    pub fn new(plan: &'a Plan, station: &'a mut Station<'b>, job: &'a Job) -> Self {
        Self {
            plan,
            station,
            job,
            readings: Vec::new(),
        }
    }

    pub fn connect(&mut self, flows: &[Flow]) -> Result<()> {
        self.readings = vec![Reading::default(); flows.len()];
        self.order(&Order::Connect(flows.into()))
    }

    /// Run the connected flows at once. Without `-n`, each one's count grows until it fills the
    /// duration, so that a slow flow takes no longer than a fast one and all load the fabric
    /// throughout. The last run counts.
    pub fn measure(&mut self, bytes: usize) -> Result<Vec<Reading>> {
        let (plan, duration) = (self.plan, self.plan.duration.as_secs_f64());
        let most = if plan.mode == Mode::Latency {
            MAX_TRIPS
        } else {
            i32::MAX as usize
        };
        for reading in &mut self.readings {
            (reading.count, reading.mismatch) = (plan.iterations.unwrap_or(2), None);
        }
        for run in 1..=MAX_RUNS {
            self.readings
                .iter_mut()
                .for_each(|reading| reading.seconds = 0.0);
            let counts = self.readings.iter().map(|reading| {
                if reading.failure.is_none() {
                    reading.count
                } else {
                    0
                }
            });
            self.order(&Order::Run {
                bytes,
                counts: counts.collect(),
            })?;

            let live = || {
                self.readings
                    .iter()
                    .filter(|reading| reading.failure.is_none())
            };
            let longest = live().map(|reading| reading.seconds).fold(0.0, f64::max);
            let is_load = matches!(plan.pattern, Pairing::Bisection | Pairing::Incast);
            let least = (duration / 2.0).max(if is_load && !self.station.is_lockstep() {
                0.9 * longest
            } else {
                0.0
            });
            let is_full = |reading: &Reading| reading.seconds >= least || reading.count == most;
            let is_steady = run > 1
                && if is_load && self.station.is_lockstep() {
                    live().any(is_full)
                } else {
                    live().all(is_full)
                };
            if plan.iterations.is_some() || is_steady || run == MAX_RUNS || live().next().is_none()
            {
                break;
            }
            // A load lasts as long as its slowest flow needs for one message.
            let one_message = live()
                .map(|reading| reading.seconds / reading.count as f64)
                .fold(0.0, f64::max);
            let goal = if is_load {
                duration.max(one_message)
            } else {
                duration
            };
            for reading in &mut self.readings {
                reading.count = ((reading.count as f64 * (goal / reading.seconds).min(GROWTH))
                    .round() as usize)
                    .clamp(1, most);
            }
            if is_load && self.station.is_lockstep() {
                let least = self
                    .readings
                    .iter()
                    .map(|reading| reading.count)
                    .min()
                    .unwrap_or(1);
                self.readings
                    .iter_mut()
                    .for_each(|reading| reading.count = least);
            }
        }
        Ok(self.readings.clone())
    }

    pub fn measure_anew(&mut self, flows: &[Flow]) -> Result<Vec<Reading>> {
        self.connect(flows)?;
        self.measure(self.plan.largest_size())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.order(&Order::Stop)
    }

    fn order(&mut self, order: &Order) -> Result<()> {
        self.job.announce(order)?;
        let own = self.station.obey(order)?;
        for Report {
            flow,
            seconds,
            latency,
            mismatch,
            failure,
        } in self.job.gather(&own)?.into_iter().flatten().flatten()
        {
            let reading = &mut self.readings[flow];
            reading.seconds = reading.seconds.max(seconds.unwrap_or(0.0));
            reading.latency = latency.map(Box::new).or(reading.latency.take());
            reading.mismatch = reading.mismatch.or(mismatch);
            // One end's timeout is often only the echo of the other's error.
            if failure.is_some()
                && reading
                    .failure
                    .as_ref()
                    .is_none_or(|old| old.kind == ErrorKind::Timeout)
            {
                reading.failure = failure.map(Box::new);
            }
        }
        Ok(())
    }
}
