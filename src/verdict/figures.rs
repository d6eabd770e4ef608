//! The figures by which a benchmark is judged. Each is the worst of its rows, never an average.

use crate::record::{Benchmark, Better, Figure, Role, Row};

/// A figure's worst value, and where it was measured.
#[derive(Clone, Debug)]
pub struct Reading {
    pub value: f64,
    /// 0 where a log does not say.
    pub bytes: usize,
    /// The size and the case, in words.
    pub place: String,
}

/// The lowest busbw at this size, or else at the largest.
pub fn rate(benchmark: &Benchmark, bytes: Option<usize>) -> Option<Reading> {
    worst(
        benchmark,
        benchmark.description().figure(Role::Rate)?,
        bytes,
    )
}

/// The longest time at this size, or else at the smallest that moves any data.
pub fn latency(benchmark: &Benchmark, bytes: Option<usize>) -> Option<Reading> {
    worst(
        benchmark,
        benchmark.description().figure(Role::Latency)?,
        bytes,
    )
}

/// Without a size, a figure that should be high is read at the largest size, and one that should
/// be low at the smallest.
pub fn worst(benchmark: &Benchmark, figure: &Figure, bytes: Option<usize>) -> Option<Reading> {
    let sizes = benchmark.rows.iter().map(|row| row.bytes);
    let bytes = match (bytes, figure.better) {
        _ if bytes.is_some() || !benchmark.description().has_sizes => bytes,
        (_, Better::Higher) => sizes.max(),
        (_, Better::Lower) => Some(sizes.filter(|&bytes| bytes > 0).min()?),
    };
    // A large scan keeps rows only for its outliers, so its ports' medians are used.
    if figure.role == Role::Rate
        && benchmark.rows.iter().all(|row| Some(row.bytes) == bytes)
        && let Some((place, value)) = port_rates(benchmark)
            .into_iter()
            .min_by(|a, b| a.1.total_cmp(&b.1))
    {
        let bytes = benchmark.rows.first().map_or(0, |row| row.bytes);
        return Some(Reading {
            value,
            bytes,
            place,
        });
    }
    let values = rows_at(benchmark, bytes).filter_map(|row| Some((row, figure.judged_value(row)?)));
    let (row, value) = match figure.better {
        Better::Higher => values.min_by(|a, b| a.1.total_cmp(&b.1))?,
        Better::Lower => values.max_by(|a, b| a.1.total_cmp(&b.1))?,
    };
    Some(reading(benchmark, row, value))
}

/// The ideal of the benchmark's rate.
pub fn ideal(benchmark: &Benchmark) -> Option<f64> {
    (benchmark.description().figure(Role::Rate)?.ideal)(benchmark)
}

/// The rate that it is judged by, over the ideal.
pub fn share(benchmark: &Benchmark) -> Option<f64> {
    Some(rate(benchmark, None)?.value / ideal(benchmark)?)
}

/// For a scan: each port's median over its peers, in each direction.
pub fn port_rates(benchmark: &Benchmark) -> Vec<(String, f64)> {
    let Some(pairs) = benchmark.pairs() else {
        return Vec::new();
    };
    let rates = pairs.totals.scan.iter().flat_map(|scan| &scan.ports);
    let sides = pairs.ports.iter().zip(rates).flat_map(|(port, rates)| {
        [("from", rates.send_gb_s), ("to", rates.receive_gb_s)]
            .map(|(word, rate)| Some((format!("{word} {port}"), f64::from(rate?))))
    });
    sides.flatten().collect()
}

pub fn judged_rows(benchmark: &Benchmark) -> impl Iterator<Item = &Row> {
    let is_judged = benchmark.description().is_judged;
    let rows = benchmark.rows.iter();
    rows.filter(move |row| is_judged(benchmark, row))
}

fn rows_at(benchmark: &Benchmark, bytes: Option<usize>) -> impl Iterator<Item = &Row> {
    judged_rows(benchmark).filter(move |row| bytes.is_none_or(|bytes| row.bytes == bytes))
}

fn reading(benchmark: &Benchmark, row: &Row, value: f64) -> Reading {
    let parts = [
        benchmark.description().has_sizes.then(|| size(row.bytes)),
        row.host.clone(),
        Some(case(benchmark, row)).filter(|_| !benchmark.is_collective()),
    ];
    Reading {
        value,
        bytes: row.bytes,
        place: Vec::from_iter(parts.into_iter().flatten()).join(", "),
    }
}

/// A name for the row's case. It leaves out the size, the host and the placement.
pub fn case(benchmark: &Benchmark, row: &Row) -> String {
    let labels = benchmark.description().labels.iter();
    Vec::from_iter(labels.filter_map(|label| (label.read)(benchmark, row))).join(" ")
}

/// In binary units, as sizes are asked for.
pub fn size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(3);
    let value = bytes as f64 / f64::from(1 << (10 * power));
    let unit = ["B", "KiB", "MiB", "GiB"][power as usize];
    format!("{} {unit}", (value * 100.0).round() / 100.0)
}

/// With four digits, so that a figure just below its limit does not look equal to it.
pub fn number(value: f64) -> String {
    let decimals = (3.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as i32;
    let scale = 10f64.powi(decimals);
    ((value * scale).round() / scale).to_string()
}
