//! From times to rows.

use serde::{Deserialize, Serialize};

use super::catalogue::Case;
use super::trial::{Reading, Trial};
use crate::measure::stats;
use crate::record::{Code, CopyRow, CopySettings, Details, End, Finding, Row};

/// What one process saw of a trial.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// For each transfer that it issued, the time of one copy or load in each sample.
    pub seconds: Vec<(usize, Vec<f64>)>,
    /// The same for all of them together.
    pub together: Vec<f64>,
    /// By transfer.
    pub mismatches: Vec<(usize, Mismatch)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mismatch {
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
    /// The first wrong word, at so many bytes.
    Word { offset: usize },
    /// The sum of all words.
    Sum,
}

impl Mismatch {
    pub fn finding(&self, case: &Case, src: &End, dst: &End) -> Finding {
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

/// The figure of some samples.
pub fn centre(samples: &[f64], settings: &CopySettings) -> f64 {
    match stats::median(samples.iter().copied()) {
        Some(median) if !settings.mean => median,
        _ => stats::mean(samples),
    }
}

/// `samples` and `figure` are in GB/s, or for a latency in microseconds.
pub fn row(
    case: &Case,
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

/// `outcome` is that of all processes together.
pub fn rows(case: &Case, settings: &CopySettings, trial: &Trial, outcome: &Outcome) -> Vec<Row> {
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
            .any(|figure| figure.reading == Reading::Own(index))
    };
    let figures = trial.figures.iter().map(|figure| {
        let counts = |index| !matches!(figure.reading, Reading::Own(own) if own != index);
        let counted = outcome.seconds.iter().filter(|(index, _)| counts(*index));
        let bytes = counted
            .clone()
            .map(|(index, _)| trial.transfers[*index].bytes())
            .sum();
        let parts = match figure.reading {
            Reading::Together => vec![rates(bytes, &outcome.together)],
            _ => counted
                .map(|(index, seconds)| rates(trial.transfers[*index].bytes(), seconds))
                .collect(),
        };
        let samples = (0..parts.first().map_or(0, Vec::len))
            .map(|sample| parts.iter().map(|part| part[sample]).sum());
        // A copy in the background has no row of its own to be wrong in.
        let mismatches = outcome
            .mismatches
            .iter()
            .filter(|(index, _)| counts(*index) || !has_figure(*index));
        let wrong = mismatches.map(|(_, mismatch)| mismatch.wrong).sum();
        let value = parts.iter().map(|part| centre(part, settings)).sum();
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
