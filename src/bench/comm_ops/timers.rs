//! Each rank's times, gathered at rank 0 and summed up by timer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::bench::EventSink;
use crate::error::Result;
use crate::job::Job;
use crate::measure::{heartbeat, stats};
use crate::record::{Details, Event, Row, TimedCall, Timer};

/// Every rank of the job must make the same sequence of calls to `record`.
pub struct Timers<'a> {
    job: &'a Job,
    sink: &'a dyn EventSink,
    flush_interval: usize,
    /// Off during the warm-up.
    pub is_on: bool,
    /// Times in microseconds. A rank that did not make a call has `None` for it.
    pending: Vec<(Timer, Option<f64>)>,
    /// Only rank 0 has them.
    stats_by_timer: BTreeMap<Timer, TimerStats>,
}

impl<'a> Timers<'a> {
    pub fn new(job: &'a Job, sink: &'a dyn EventSink, flush_interval: usize) -> Self {
        Self {
            job,
            sink,
            flush_interval,
            is_on: true,
            pending: Vec::new(),
            stats_by_timer: BTreeMap::new(),
        }
    }

    pub fn time<T>(&mut self, timer: Timer, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let value = call()?;
        self.record(timer, Some(started.elapsed()))?;
        Ok(value)
    }

    /// Like `time`, for a call that only the ranks with a `subject` make.
    pub fn time_with<S, T>(
        &mut self,
        timer: Timer,
        subject: Option<S>,
        call: impl FnOnce(S) -> Result<T>,
    ) -> Result<Option<T>> {
        match subject {
            Some(subject) => self.time(timer, || call(subject)).map(Some),
            None => self.record(timer, None).map(|()| None),
        }
    }

    pub fn record(&mut self, timer: Timer, time: Option<Duration>) -> Result<()> {
        heartbeat::beat();
        if self.is_on {
            let time_us = time.map(|time| time.as_secs_f64() * 1e6);
            self.pending.push((timer, time_us));
        }
        if self.pending.len() < self.flush_interval {
            return Ok(());
        }
        self.gather(true)?;
        self.job.barrier()
    }

    /// Rank 0 gets a row for each timer.
    pub fn finish(mut self) -> Result<Vec<Row>> {
        self.gather(false)?;
        let ranks = self.job.size();
        let rows = self.stats_by_timer.into_iter();
        Ok(rows
            .map(|(timer, timer_stats)| timer_stats.row(timer, ranks))
            .collect())
    }

    fn gather(&mut self, shows_rounds: bool) -> Result<()> {
        let (timers, times): (Vec<_>, Vec<_>) = self.pending.drain(..).unzip();
        let Some(by_rank) = self.job.gather(&times)? else {
            return Ok(());
        };
        for (index, timer) in timers.into_iter().enumerate() {
            let times = by_rank.iter().enumerate();
            let times = times.filter_map(|(rank, times)| Some((rank, (*times.get(index)?)?)));
            let Some(round) = TimerStats::of_round(times) else {
                continue;
            };
            if shows_rounds {
                let row = round.clone().row(timer, by_rank.len());
                self.sink.send(Event::Round(Box::new(row)));
            }
            match self.stats_by_timer.get_mut(&timer) {
                Some(timer_stats) => timer_stats.add(round),
                None => _ = self.stats_by_timer.insert(timer, round),
            }
        }
        Ok(())
    }
}

/// One timer's statistics. Their size grows with the number of rounds, but not with the number of
/// ranks.
#[derive(Clone, Debug)]
struct TimerStats {
    count: f64,
    mean: f64,
    /// The sum of squared deviations from the mean.
    squares: f64,
    min: f64,
    max: f64,
    slowest_rank: usize,
    callers: usize,
    round_means: Vec<f64>,
}

impl TimerStats {
    fn of_round(times: impl Iterator<Item = (usize, f64)>) -> Option<Self> {
        let (ranks, times): (Vec<_>, Vec<_>) = times.unzip();
        let (&slowest_rank, _) = ranks.iter().zip(&times).max_by(|a, b| a.1.total_cmp(b.1))?;
        let (count, mean) = (times.len() as f64, stats::mean(&times));
        let spread = stats::spread(times);
        Some(Self {
            count,
            mean,
            squares: spread.stdev.powi(2) * count,
            min: spread.min,
            max: spread.max,
            slowest_rank,
            callers: ranks.len(),
            round_means: vec![mean],
        })
    }

    fn add(&mut self, other: Self) {
        let (count, gap) = (self.count + other.count, other.mean - self.mean);
        self.squares += other.squares + gap.powi(2) * self.count * other.count / count;
        self.mean += gap * other.count / count;
        self.count = count;
        self.min = self.min.min(other.min);
        if other.max > self.max {
            (self.max, self.slowest_rank) = (other.max, other.slowest_rank);
        }
        self.callers = self.callers.max(other.callers);
        self.round_means.extend(other.round_means);
    }

    fn row(self, timer: Timer, ranks: usize) -> Row {
        Row {
            iterations: self.round_means.len(),
            time_us: Some(self.mean),
            fastest_time_us: Some(self.min),
            slowest_time_us: Some(self.max),
            slowest_rank: Some(self.slowest_rank),
            spread: Some(stats::spread(self.round_means)),
            details: Details::Call(TimedCall {
                timer,
                ranks,
                callers: self.callers,
                stdev_us: (self.squares / self.count).sqrt(),
            }),
            ..Row::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn rounds_add_up_to_the_statistics_of_all_their_times(rounds in vec(vec(0.0..1e7, 1..9), 1..6)) {
            let round = |times: &Vec<f64>| TimerStats::of_round(times.iter().copied().enumerate()).unwrap();
            let mut timer_stats = round(&rounds[0]);
            rounds[1..].iter().for_each(|times| timer_stats.add(round(times)));
            let (row, all) = (timer_stats.row(Timer::Init, 8), stats::spread(rounds.concat()));

            prop_assert!((row.time_us.unwrap() - stats::mean(&all.samples)).abs() < 1e-6);
            prop_assert!((row.call().unwrap().stdev_us - all.stdev).abs() < 1e-6);
            prop_assert_eq!((row.fastest_time_us, row.slowest_time_us), (Some(all.min), Some(all.max)));
            let slowest = row.slowest_rank.unwrap();
            prop_assert!(rounds.iter().any(|times| times.get(slowest) == Some(&all.max)));
            prop_assert_eq!(row.iterations, rounds.len());
        }
    }
}
