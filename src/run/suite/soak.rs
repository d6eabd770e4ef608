//! `--soak`: the whole job's benchmarks, over and over, with every repeat checked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::desk::Reach;
use super::{Ground, Part, Said, Suite};
use crate::bench::collective;
use crate::record::{Benchmark, Event, Outcome, Soak};
use crate::verdict::figures;
use crate::verdict::soak::{self, Series};

/// A turn connects anew, so it is long. But each benchmark needs some at both ends of the soak.
const USUAL_TURN: Duration = Duration::from_secs(60);
const LEAST_TURNS: u32 = 20;
/// Their rows may have to wait in a rank's memory until the turn ends.
const MAX_CYCLES: f64 = 2000.0;

pub struct Ledger {
    started: Instant,
    length: Duration,
    benchmark: Option<Box<Benchmark>>,
    series: BTreeMap<String, Series>,
}

impl Ledger {
    pub fn take(&mut self, event: Event) {
        match (event, &self.benchmark) {
            (Event::Started(benchmark), _) => self.benchmark = Some(benchmark),
            (Event::Row(row), Some(benchmark)) => {
                let case = match benchmark.is_collective() {
                    true if row.in_place => format!("{} in place", figures::size(row.bytes)),
                    true => figures::size(row.bytes),
                    false => figures::case(benchmark, &row),
                };
                let name = format!("{}, {case}", benchmark.name);
                let series = self
                    .series
                    .entry(name)
                    .or_insert_with_key(|name| Series::new(name.clone()));
                let is_corrupt = row.failed_checks > 0 || row.wrong > Some(0);
                // What NCCL leaves undefined in place cannot be checked, and does not count.
                if let Some(time_us) = row.time_us.filter(|_| row.wrong.is_some()) {
                    series.add(time_us, is_corrupt, self.started.elapsed(), self.length);
                }
            }
            _ => {}
        }
    }

    fn summaries(&self) -> Vec<Soak> {
        let all = self.series.values().map(Series::summary);
        all.filter(|own| own.repeats > 0).collect()
    }
}

impl Suite<'_> {
    pub(super) fn soak(&self, length: Duration) -> Said {
        let Ground {
            plan,
            job,
            desk,
            session,
            has_gpus,
            ..
        } = self.ground;
        let started = Instant::now();
        let ledger = Ledger {
            started,
            length,
            benchmark: None,
            series: BTreeMap::new(),
        };
        desk.with_ledger(|own| *own = Some(ledger));
        let largest = plan.largest(self.processes() * self.lanes, has_gpus);
        let mut turns = [
            plan.collective("all_reduce", largest, largest, self.lanes)?,
            plan.collective("alltoall", largest, largest, self.lanes)?,
        ];
        let (mut goes_on, mut summaries, mut shortest) = (true, Vec::new(), Duration::MAX);
        while goes_on {
            for turn in &mut turns {
                let turn_started = Instant::now();
                goes_on &= self.in_groups(0, Reach::JOB, |ctx| {
                    collective::run(turn, self.ground.backend(), ctx)
                })?;
                let taken = turn_started.elapsed();
                shortest = shortest.min(taken);
                // However long connecting takes, most of a turn is traffic.
                let wanted = USUAL_TURN.min(length / LEAST_TURNS).max(3 * shortest);
                let growth = wanted.div_duration_f64(taken);
                let cycles = (turn.sweep.cycles as f64 * growth)
                    .ceil()
                    .clamp(1.0, MAX_CYCLES);
                turn.sweep.cycles = job.broadcast(&(cycles as usize))?;
            }
            if self.skipped(Part::Experts).is_none() {
                goes_on &= self.dispatch_and_combine()?;
            }
            summaries = desk.with_ledger(|own| own.iter().flat_map(Ledger::summaries).collect());
            let so_far = summaries.clone();
            session.edit(|record| record.soak = so_far);
            goes_on &= job.broadcast(&(started.elapsed() < length))?;
        }
        desk.with_ledger(Option::take);
        let (line, findings) = soak::judge(&summaries, plan.standard.tolerance, has_gpus);
        desk.tell(findings);
        Ok((
            Outcome::Passed,
            format!("{:.0} s, {line}", started.elapsed().as_secs_f64()),
        ))
    }
}
