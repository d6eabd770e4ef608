//! Drift, outliers and corruption over a long run, in memory that does not grow with it.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::record::{Code, Finding, Severity, Soak};

const WINDOWS: usize = 10;
/// The repeats that each end of the soak needs, for its quartiles to be meaningful.
const LEAST_REPEATS: u64 = 8;
const OUTLIER_FACTOR: u64 = 2;

pub struct Series {
    /// The figures that are kept without a histogram.
    tally: Soak,
    /// In nanoseconds.
    windows: Vec<Histogram<u64>>,
}

fn empty() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are within its range")
}

impl Series {
    pub fn new(name: String) -> Self {
        Self {
            tally: Soak {
                name,
                ..Soak::default()
            },
            windows: vec![empty(); WINDOWS],
        }
    }

    pub fn add(&mut self, time_us: f64, is_corrupt: bool, at: Duration, length: Duration) {
        let window = (at.div_duration_f64(length) * WINDOWS as f64) as usize;
        self.windows[window.min(WINDOWS - 1)] += (time_us * 1e3).round() as u64;
        let tally = &mut self.tally;
        tally.repeats += 1;
        tally.corrupt += u64::from(is_corrupt);
        if time_us > tally.worst_time_us {
            (tally.worst_time_us, tally.worst_at_s) = (time_us, at.as_secs_f64());
        }
    }

    pub fn summary(&self) -> Soak {
        let us = |times: &Histogram<u64>, share| times.value_at_quantile(share) as f64 / 1e3;
        let all = self
            .windows
            .iter()
            .fold(empty(), |all, window| all + window);
        let limit = OUTLIER_FACTOR * all.value_at_quantile(0.5);
        let mut windows = self.windows.iter();
        let ends = enough(windows.by_ref()).zip(enough(windows.rev()));
        let growth = |early, late| {
            let (start, end) = ends.as_ref()?;
            Some(us(end, late) / us(start, early) - 1.0).filter(|growth| growth.is_finite())
        };
        let median = |times: &Histogram<u64>| (!times.is_empty()).then(|| us(times, 0.5));
        Soak {
            outliers: all.len() - all.count_between(0, limit),
            median_time_us: us(&all, 0.5),
            trend_time_us: self.windows.iter().map(median).collect(),
            drift: growth(0.5, 0.5),
            sure_drift: growth(0.75, 0.25),
            ..self.tally.clone()
        }
    }
}

/// As few windows as hold enough repeats.
fn enough<'a>(mut windows: impl Iterator<Item = &'a Histogram<u64>>) -> Option<Histogram<u64>> {
    let mut times = empty();
    while times.len() < LEAST_REPEATS {
        times += windows.next()?;
    }
    Some(times)
}

/// A line about the whole soak, and what is wrong. Wrong data has been reported as it came. Other
/// processes disturb times in host memory, so a drift there is only a warning.
pub fn judge(all: &[Soak], tolerance: f64, has_gpus: bool) -> (String, Vec<Finding>) {
    let sum = |count: fn(&Soak) -> u64| all.iter().map(count).sum::<u64>();
    let drift = all.iter().filter_map(|soak| soak.drift).reduce(f64::max);
    let line = format!(
        "{} checked repeats: {} corrupt, {} outliers, drift {}",
        sum(|soak| soak.repeats),
        sum(|soak| soak.corrupt),
        sum(|soak| soak.outliers),
        drift.map_or("unknown".into(), |drift| format!(
            "{:+.1}% at worst",
            100.0 * drift
        )),
    );
    let mut findings = Vec::new();
    let drifted = all.iter().filter(|soak| soak.sure_drift > Some(tolerance));
    findings.extend(drifted.map(|soak| {
        let percent = 100.0 * soak.drift.unwrap_or_default();
        Finding::new(
            Code::Drift,
            format!(
                "{} took {percent:.0}% longer at the end than at the start",
                soak.name
            ),
            "Look for heat and power limits with nvidia-smi -q, and for other jobs in the fabric.",
        )
        .with_severity(if has_gpus {
            Severity::Error
        } else {
            Severity::Warning
        })
    }));
    let most = all.iter().max_by_key(|soak| soak.outliers);
    findings.extend(most.filter(|soak| soak.outliers > 0).map(|soak| {
        let message = format!(
            "{} of {} repeats of {} took over twice the median of {:.1} us; the worst took {:.1} us, after {:.0} s",
            soak.outliers, soak.repeats, soak.name, soak.median_time_us, soak.worst_time_us, soak.worst_at_s
        );
        let remedy = "Look for a link that flaps in the Record's counters, and for other work at the hosts.";
        Finding::new(Code::Outliers, message, remedy)
    }));
    if drift.is_none() {
        let code = if has_gpus {
            Code::Unjudged
        } else {
            Code::DriftUnknown
        };
        let message = "the soak had too few repeats to show a drift";
        findings.push(Finding::new(code, message, "Give --soak more time."));
    }
    (line, findings)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Of repeats that are spread evenly over the soak.
    fn soak(count: u64, time_us: impl Fn(u64) -> f64) -> Soak {
        let (mut series, seconds) = (Series::new("case".into()), Duration::from_secs);
        (0..count).for_each(|at| series.add(time_us(at), at == 3, seconds(at), seconds(count)));
        series.summary()
    }

    fn said(soak: Soak, has_gpus: bool) -> Vec<(String, Severity)> {
        let findings = judge(&[soak], 0.1, has_gpus).1.into_iter();
        findings
            .map(|finding| (finding.code.to_string(), finding.severity))
            .collect()
    }

    #[test]
    fn a_slow_end_is_a_drift_and_a_slow_moment_is_an_outlier() {
        let warming = soak(1000, |at| if at < 700 { 100.0 } else { 130.0 });
        assert!((warming.drift.unwrap() - 0.3).abs() < 0.01);
        assert_eq!(
            said(warming.clone(), true),
            [("drift".into(), Severity::Error)]
        );
        assert_eq!(said(warming, false), [("drift".into(), Severity::Warning)]);

        let stalled = soak(1000, |at| if at == 990 { 1e6 } else { 100.0 });
        assert_eq!(
            (stalled.outliers, stalled.corrupt, stalled.worst_at_s),
            (1, 1, 990.0)
        );
        assert_eq!(
            said(stalled, true),
            [("outliers".into(), Severity::Warning)]
        );
        assert_eq!(
            said(soak(15, |_| 100.0), true),
            [("unjudged".into(), Severity::Warning)]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(32))]
        #[test]
        fn noise_alone_is_no_drift(times in prop::collection::vec(100.0..150.0f64, 400)) {
            let noisy = soak(400, |at| times[at as usize]);
            prop_assert_eq!(noisy.repeats, 400);
            prop_assert_eq!(said(noisy, true), []);
        }
    }
}
