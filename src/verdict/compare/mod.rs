//! Whether a run is better or worse than an earlier one, by more than noise could explain.

mod differences;
mod samples;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

pub use self::differences::Difference;
use self::samples::{Key, Pool, Samples};
use super::figures::size;
use super::{check, status_of_judgements};
use crate::measure::stats::median;
use crate::record::{BUSBW, Backend, Judgement, Outcome, Record, Status, TIME};

/// A smaller change is never a regression, even if it is statistically significant.
pub const TOLERANCE: f64 = 0.05;
const STANDARD_ERRORS: f64 = 3.0;
/// Below this size, a time is mostly latency, which shifts between runs more than within one.
const SMALL_BYTES: usize = 1 << 20;
const SMALL_NOISE: f64 = 0.2;
/// Logs print rates with two decimals, so below this rate the times are compared instead.
const LEAST_RATE: f64 = 1.0;
/// A fall of this much at the largest size does not pass, even where noise could explain it.
const ALARMING_FALL: f64 = 0.25;

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub status: Status,
    pub stages: Vec<Judgement>,
    pub differences: Vec<Difference>,
    pub rows: Vec<Change>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Change {
    pub benchmark: String,
    pub case: String,
    pub bytes: Option<usize>,
    pub in_place: bool,
    /// Such as `GB/s` or `us`.
    pub unit: &'static str,
    pub old: f64,
    pub new: f64,
    /// In speed: -0.5 is half as fast.
    pub change: f64,
    /// The largest fall that is treated as noise.
    pub noise: f64,
    pub verdict: Trend,
    /// Its noise comes from repeats, not from its neighbours.
    #[serde(skip)]
    is_sampled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trend {
    Better,
    Worse,
    Unclear,
}

pub fn compare(old: &Record, new: &Record, tolerance: f64) -> Comparison {
    let (old_pools, new_pools) = (samples::pools(old), samples::pools(new));
    let by_label = HashMap::<_, _>::from_iter(new_pools.iter().map(|pool| (&pool.label, pool)));
    let (before, after) = (check::validity(old), check::validity(new));
    // A failed old run does not fail the new one. It is no valid baseline, so the comparison is
    // inconclusive.
    let baseline = before.outcome.max(Outcome::Inconclusive);
    let mut stages = vec![
        baseline.of("old run", before.detail),
        after.outcome.of("new run", after.detail),
    ];
    let mut differences = differences::of_records(old, new);
    let (mut rows, mut listed) = (Vec::new(), BTreeSet::new());
    for pool in &old_pools {
        let Some(later) = by_label.get(&pool.label) else {
            stages.push(Outcome::Inconclusive.of(&pool.label, "only the old run has it"));
            continue;
        };
        let found = differences::of_benchmarks(pool.benchmark, later.benchmark).into_iter();
        differences.extend(found.filter(|difference| listed.insert(format!("{difference:?}"))));
        let changes = changes(pool, later, tolerance);
        stages.push(judge(pool, later, &changes, tolerance));
        rows.extend(changes);
    }
    let old_labels = BTreeSet::from_iter(old_pools.iter().map(|pool| &pool.label));
    let added = new_pools
        .iter()
        .filter(|pool| !old_labels.contains(&pool.label));
    stages.extend(added.map(|pool| Outcome::NotTested.of(&pool.label, "only the new run has it")));
    if rows.is_empty() {
        stages.push(Outcome::Inconclusive.of("rows", "the runs have none in common"));
    }
    Comparison {
        status: status_of_judgements(&stages),
        stages,
        differences,
        rows,
    }
}

fn changes(old: &Pool, new: &Pool, tolerance: f64) -> Vec<Change> {
    let tolerance = tolerance.max(old.benchmark.description().least_noise);
    let pair = |(key, before)| change(&old.label, key, before, new.samples.get(key)?, tolerance);
    let mut changes = Vec::from_iter(old.samples.iter().filter_map(pair));
    for sweep in changes.chunk_by_mut(|a, b| a.case == b.case) {
        widen_by_placements(sweep);
        decide(sweep);
    }
    changes
}

fn change(label: &str, key: &Key, old: &Samples, new: &Samples, tolerance: f64) -> Option<Change> {
    let medians = |a: &[f64], b: &[f64]| median(a.to_vec()).zip(median(b.to_vec()));
    let times = medians(&old.times, &new.times);
    let rates = medians(&old.rates, &new.rates)
        .filter(|&(old, new)| old > 0.0 && (old.min(new) >= LEAST_RATE || times.is_none()));
    let independent = old
        .independent_figure
        .zip(medians(&old.independent, &new.independent));
    let (figure, (before, after), values) = match (rates, times, independent) {
        (Some(medians), ..) => (&BUSBW, medians, [&old.rates, &new.rates]),
        (_, Some(medians), _) => (&TIME, medians, [&old.times, &new.times]),
        (.., Some((figure, medians))) => (figure, medians, [&old.independent, &new.independent]),
        _ => return None,
    };
    let errors = [old.error(values[0]), new.error(values[1])];
    // Where only one run shows its noise, the other is taken to have the same.
    let [a, b] =
        [errors[0].or(errors[1]), errors[1].or(errors[0])].map(|error| error.unwrap_or(0.0));
    let is_repeated = values.iter().all(|values| values.len() >= 3);
    let is_small = key.bytes.is_some_and(|bytes| bytes < SMALL_BYTES) && !is_repeated;
    let assumed = if is_small { SMALL_NOISE } else { 0.0 };
    Some(Change {
        benchmark: label.into(),
        case: key.case.clone(),
        bytes: key.bytes,
        in_place: key.in_place,
        unit: figure.unit.symbol,
        old: before,
        new: after,
        change: figure.better.gain(before, after) - 1.0,
        noise: fall_within(a.hypot(b)).max(tolerance).max(assumed),
        verdict: Trend::Unclear,
        is_sampled: errors.iter().all(Option::is_some),
    })
}

fn fall_within(error: f64) -> f64 {
    1.0 - (-STANDARD_ERRORS * error).exp()
}

/// A real change moves both placements of a size alike, so their disagreement at the sizes
/// around shows the noise of rows that were measured only once.
fn widen_by_placements(sweep: &mut [Change]) {
    const REACH: usize = 2;
    /// From the median difference of two normal values to the deviation of one.
    const TO_DEVIATION: f64 = 1.4826 / std::f64::consts::SQRT_2;
    let gap = |size: &[Change]| match size {
        [a, b] => Some((a.change.ln_1p() - b.change.ln_1p()).abs()).filter(|gap| gap.is_finite()),
        _ => None,
    };
    let gaps = Vec::from_iter(sweep.chunk_by(|a, b| a.bytes == b.bytes).map(gap));
    for (at, size) in sweep.chunk_by_mut(|a, b| a.bytes == b.bytes).enumerate() {
        let near = &gaps[at.saturating_sub(REACH)..gaps.len().min(at + REACH + 1)];
        let near = Vec::from_iter(near.iter().flatten().copied());
        let usual = median(near.clone()).filter(|_| near.len() > REACH);
        let noise = fall_within(TO_DEVIATION * usual.unwrap_or(0.0));
        for row in size.iter_mut().filter(|row| !row.is_sampled) {
            row.noise = row.noise.max(noise);
        }
    }
}

/// Among dozens of single measurements one is often off, so such a row needs a neighbour that
/// agrees, unless it is at the largest size.
fn decide(sweep: &mut [Change]) {
    let trend = |row: &Change| match (1.0 + row.change, 1.0 - row.noise) {
        (ratio, least) if ratio < least => Trend::Worse,
        (ratio, least) if ratio * least > 1.0 => Trend::Better,
        _ => Trend::Unclear,
    };
    let trends = Vec::from_iter(sweep.iter().map(trend));
    let largest = sweep.last().and_then(|row| row.bytes);
    for (at, row) in sweep.iter_mut().enumerate() {
        let near = &trends[at.saturating_sub(2)..trends.len().min(at + 3)];
        let has_agreeing_neighbour = near.iter().filter(|&&other| other == trends[at]).count() > 1;
        if row.is_sampled || row.bytes == largest || has_agreeing_neighbour {
            row.verdict = trends[at];
        }
    }
}

fn judge(old: &Pool, new: &Pool, changes: &[Change], tolerance: f64) -> Judgement {
    let count = |trend| changes.iter().filter(|row| row.verdict == trend).count();
    let [worse, better, unclear] = [Trend::Worse, Trend::Better, Trend::Unclear].map(count);
    let mut detail = format!("{worse} worse, {better} better, {unclear} unclear");
    let [lost, added] = [old, new].map(|pool| pool.samples.len() - changes.len());
    for (count, run) in [(lost, "old"), (added, "new")] {
        detail.extend((count > 0).then(|| format!(", {count} only in the {run} run")));
    }
    let largest = changes.iter().map(|row| row.bytes).max();
    let is_alarming =
        |row: &Change| Some(row.bytes) == largest && row.change < -ALARMING_FALL.max(tolerance);
    let on_host = |pool: &Pool| pool.benchmark.backend == Backend::Mpi;
    let flags = old.benchmark.description().repeat_flags;
    let advice = match old.benchmark.scope {
        // Only a suite's benchmarks have a scope, and the suite has no such flag.
        Some(_) => "; a large fall is within the noise: repeat both runs".into(),
        None => format!("; a large fall is within the noise: repeat both with {flags}"),
    };
    let missing = missing(old, new, largest.flatten()).map(|what| format!("; {what}"));
    let (outcome, remark) = match largest {
        _ if worse > 0 => (Outcome::Failed, ""),
        None => (Outcome::Inconclusive, ""),
        // A missing size may be the slow one, and a missing cell or port may be missing hardware.
        _ if lost > 0 || missing.is_some() => (
            Outcome::Inconclusive,
            missing.as_deref().unwrap_or_default(),
        ),
        _ if on_host(old) != on_host(new) => (Outcome::Inconclusive, "; only one run used MPI"),
        _ if changes.iter().any(is_alarming) => (Outcome::Inconclusive, &advice[..]),
        _ => (Outcome::Passed, ""),
    };
    outcome.of(&old.label, detail + remark)
}

/// Why a size that matters could not be compared. `largest` is the largest size that was.
fn missing(old: &Pool, new: &Pool, largest: Option<usize>) -> Option<String> {
    [(new, "new"), (old, "old")]
        .into_iter()
        .find_map(|(pool, run)| {
            if let Some(bytes) = pool.gap {
                return Some(format!(
                    "the {run} run has no finite figure at {}",
                    size(bytes)
                ));
            }
            let own = pool.samples.keys().filter_map(|key| key.bytes).max()?;
            (Some(own) > largest).then(|| {
                format!(
                    "the {run} run's largest size, {}, was not compared",
                    size(own)
                )
            })
        })
}
