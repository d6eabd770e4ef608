//! Converts measured times to rows.

use serde::{Deserialize, Serialize};

use super::catalogue::TestCase;
use super::trial::{RateFormula, Trial};
use crate::measure::stats;
use crate::record::{Code, CopyRow, CopySettings, Details, End, Finding, Row};

/// What one process measured in a trial.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TrialResult {
    /// For each transfer that it issued, the time of one copy or load in each sample.
    pub seconds: Vec<(usize, Vec<f64>)>,
    /// The same times for all of those transfers together.
    pub together: Vec<f64>,
    /// Each mismatch, with the index of its transfer.
    pub mismatches: Vec<(usize, CopyMismatch)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyMismatch {
    pub host: String,
    /// The memory that held the wrong data.
    pub device: String,
    pub wrong: u64,
    pub difference: Difference,
    pub expected: u64,
    pub found: u64,
}

/// What was compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Difference {
    /// The first wrong word, and its offset in bytes.
    Word { offset: usize },
    /// The sum of all words.
    Sum,
}

impl CopyMismatch {
    pub fn finding(&self, case: &TestCase, src: &End, dst: &End) -> Finding {
        let Self {
            host,
            device,
            wrong,
            difference,
            expected,
            found,
        } = self;
        let [src, dst] = [src, dst].map(|end| match end {
            End::Rank(rank) => format!("rank {rank}"),
            End::Part(name) => name.clone(),
        });
        let what = match difference {
            Difference::Word { offset } => format!(
                "{wrong} wrong words in {device} of host {host}; the first, at offset {offset},"
            ),
            Difference::Sum => format!("the sum of the words in {device} of host {host}"),
        };
        let message = format!(
            "{}, {src} to {dst}: {what} is {found:#018x} where {expected:#018x} was expected",
            case.name
        );
        let remedy = "Look for Xid and ECC errors in the kernel's log, and for the IOMMU or ACS between peers.";
        Finding::new(Code::WrongData, message, remedy).at(host)
    }
}

/// The median of the samples, or their mean if the settings ask for it.
pub fn median_or_mean(samples: &[f64], settings: &CopySettings) -> f64 {
    match stats::median(samples.iter().copied()) {
        Some(median) if !settings.mean => median,
        _ => stats::mean(samples),
    }
}

/// `samples` and `figure` are in GB/s, or for a latency in microseconds.
pub fn row(
    case: &TestCase,
    settings: &CopySettings,
    bytes: usize,
    figure: f64,
    samples: Vec<f64>,
    wrong: u64,
) -> Row {
    let rate = (!case.is_latency()).then_some(figure);
    Row {
        bytes,
        count: bytes,
        iterations: if case.is_latency() { 1 } else { settings.loops },
        time_us: Some(rate.map_or(figure, |rate| bytes as f64 / rate / 1e3)),
        algbw_gb_s: rate,
        busbw_gb_s: rate,
        wrong: settings.verify.then_some(wrong),
        failed_checks: wrong.min(1),
        spread: Some(stats::spread(samples)),
        ..Row::default()
    }
}

/// `result` holds the measurements of all processes.
pub fn rows(
    case: &TestCase,
    settings: &CopySettings,
    trial: &Trial,
    result: &TrialResult,
) -> Vec<Row> {
    let rates = |bytes: usize, seconds: &[f64]| {
        let figure = |seconds: &f64| {
            if case.is_latency() {
                seconds * 1e6
            } else {
                bytes as f64 / seconds / 1e9
            }
        };
        Vec::from_iter(seconds.iter().map(figure))
    };
    let has_figure = |index| {
        trial
            .figures
            .iter()
            .any(|figure| figure.formula == RateFormula::Single(index))
    };
    let figures = trial.figures.iter().map(|figure| {
        let counts =
            |index| !matches!(figure.formula, RateFormula::Single(measured) if measured != index);
        let counted = result.seconds.iter().filter(|(index, _)| counts(*index));
        let bytes = counted
            .clone()
            .map(|(index, _)| trial.transfers[*index].bytes())
            .sum();
        let parts = match figure.formula {
            RateFormula::Together => vec![rates(bytes, &result.together)],
            _ => counted
                .map(|(index, seconds)| rates(trial.transfers[*index].bytes(), seconds))
                .collect(),
        };
        let samples = (0..parts.first().map_or(0, Vec::len))
            .map(|sample| parts.iter().map(|part| part[sample]).sum());
        // A background copy has no row of its own, so its wrong words count in the other rows.
        let mismatches = result
            .mismatches
            .iter()
            .filter(|(index, _)| counts(*index) || !has_figure(*index));
        let wrong = mismatches.map(|(_, mismatch)| mismatch.wrong).sum();
        let value = parts
            .iter()
            .map(|part| median_or_mean(part, settings))
            .sum();
        Row {
            src: Some(figure.src.clone()),
            dst: Some(figure.dst.clone()),
            details: Details::Copy(CopyRow {
                cell: figure.cell,
                method: None,
            }),
            ..row(case, settings, bytes, value, samples.collect(), wrong)
        }
    });
    figures.collect()
}
