//! The figures by which a benchmark is judged. Each is the worst of its rows, never an average.

use crate::record::{Benchmark, End, Mode, Pairing, Row, Variant, spelling};

#[derive(Clone, Debug)]
pub struct Figure {
    pub value: f64,
    /// 0 where a log does not say.
    pub bytes: usize,
    /// The size and the case, in words.
    pub place: String,
}

pub fn is_latency(benchmark: &Benchmark) -> bool {
    let mode = benchmark.pairs.as_ref().map(|pairs| pairs.mode);
    mode == Some(Mode::Latency)
        || benchmark.comm_ops.is_some()
        || benchmark.copy.as_ref().is_some_and(|case| case.is_latency)
}

/// Whether its rows are at sizes that were asked for, not at those that a case came to.
pub fn has_sizes(benchmark: &Benchmark) -> bool {
    benchmark.is_collective() || benchmark.pairs.is_some()
}

/// The lowest busbw at this size, or else at the largest.
pub fn rate(benchmark: &Benchmark, bytes: Option<usize>) -> Option<Figure> {
    if is_latency(benchmark) {
        return None;
    }
    let sizes = benchmark.rows.iter().map(|row| row.bytes);
    let bytes = bytes.or(sizes.max().filter(|_| has_sizes(benchmark)));
    let ports = port_rates(benchmark);
    // A large scan keeps rows only for its outliers.
    if !ports.is_empty() && benchmark.rows.iter().all(|row| Some(row.bytes) == bytes) {
        let (place, value) = ports.into_iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
        let bytes = benchmark.rows.first().map_or(0, |row| row.bytes);
        return Some(Figure {
            value,
            bytes,
            place,
        });
    }
    let rates = rows_at(benchmark, bytes).filter_map(|row| Some((row, row_rate(row)?)));
    let (row, value) = rates.min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(figure(benchmark, row, value))
}

/// A collective's, or for flows that each have a link to themselves, the fastest port's line rate.
pub fn ideal(benchmark: &Benchmark) -> Option<f64> {
    let Some(pairs) = &benchmark.pairs else {
        return benchmark.ideal_gb_s();
    };
    let links = pairs.ports.iter().filter_map(|port| port.link_gb_s);
    let link = links.reduce(f64::max)?;
    match (pairs.pattern, pairs.mode) {
        (Pairing::Incast, _) | (_, Mode::Latency) => None,
        (_, Mode::Bandwidth) => Some(link),
        (_, Mode::Bidirectional) => Some(2.0 * link),
    }
}

/// The rate that it is judged by, over the ideal.
pub fn share(benchmark: &Benchmark) -> Option<f64> {
    Some(rate(benchmark, None)?.value / ideal(benchmark)?)
}

/// A flow that failed moved nothing.
pub fn row_rate(row: &Row) -> Option<f64> {
    let failure = row.flow.as_ref().and_then(|flow| flow.failure.as_ref());
    row.busbw_gb_s.or(failure.map(|_| 0.0))
}

/// Whether a row's time is that of one operation from start to end. In a stream of messages or
/// copies it is only the gap between them.
pub fn has_latency(benchmark: &Benchmark) -> bool {
    benchmark.is_collective() || benchmark.is_expert() || is_latency(benchmark)
}

/// The longest time at this size, or else at the smallest that moves any data.
pub fn latency(benchmark: &Benchmark, bytes: Option<usize>) -> Option<Figure> {
    if !has_latency(benchmark) {
        return None;
    }
    let sizes = benchmark.rows.iter().map(|row| row.bytes);
    let bytes = match bytes {
        None if has_sizes(benchmark) => Some(sizes.filter(|&bytes| bytes > 0).min()?),
        bytes => bytes,
    };
    let times = rows_at(benchmark, bytes).filter_map(|row| Some((row, row.time_us?)));
    let (row, value) = times.max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(figure(benchmark, row, value))
}

/// Of a scan: each port's median over its peers, in each direction.
pub fn port_rates(benchmark: &Benchmark) -> Vec<(String, f64)> {
    let Some(pairs) = &benchmark.pairs else {
        return Vec::new();
    };
    let rates = pairs.totals.scan.iter().flat_map(|scan| &scan.ports);
    let sides = pairs.ports.iter().zip(rates).flat_map(|(port, rates)| {
        [("from", rates.send_gb_s), ("to", rates.receive_gb_s)]
            .map(|(word, rate)| Some((format!("{word} {port}"), f64::from(rate?))))
    });
    sides.flatten().collect()
}

/// `comm_ops_perf` is judged by the call that it was asked for. Its other timers explain that one.
pub fn judged_rows(benchmark: &Benchmark) -> impl Iterator<Item = &Row> {
    let wanted = benchmark
        .comm_ops
        .as_ref()
        .map(|settings| settings.operation.timer());
    let rows = benchmark.rows.iter();
    rows.filter(move |row| row.call.map(|call| call.timer) == wanted)
}

fn rows_at(benchmark: &Benchmark, bytes: Option<usize>) -> impl Iterator<Item = &Row> {
    judged_rows(benchmark).filter(move |row| bytes.is_none_or(|bytes| row.bytes == bytes))
}

fn figure(benchmark: &Benchmark, row: &Row, value: f64) -> Figure {
    let parts = [
        has_sizes(benchmark).then(|| size(row.bytes)),
        row.host.clone(),
        Some(case(benchmark, row)).filter(|_| !benchmark.is_collective()),
    ];
    Figure {
        value,
        bytes: row.bytes,
        place: Vec::from_iter(parts.into_iter().flatten()).join(", "),
    }
}

/// What tells a row from the others of its size and host, but for its placement.
pub fn case(benchmark: &Benchmark, row: &Row) -> String {
    let variant = row.exchange.as_ref().map(|exchange| exchange.variant);
    let matrices = benchmark.copy.as_ref().map(|case| &case.matrices);
    let matrix = row.cell.zip(matrices).and_then(|(cell, all)| {
        let matrix = all.get(cell.matrix).filter(|_| all.len() > 1)?;
        Some(matrix.name.rsplit('_').next()?.to_owned())
    });
    let end = |end: &End| match end {
        End::Rank(rank) => format!("rank {rank}"),
        End::Part(name) => name.clone(),
    };
    let ends = match (&row.src, &row.dst, row.cell) {
        (Some(src), Some(dst), _) => Some(format!("{} to {}", end(src), end(dst))),
        (.., cell) => cell.map(|cell| format!("row {} column {}", cell.row, cell.column)),
    };
    let port = benchmark.pairs.as_ref().zip(row.flow.as_ref());
    let device = port.and_then(|(pairs, flow)| pairs.ports.get(flow.ports[0])?.device.clone());
    let parts = [
        variant.filter(|&own| own != Variant::Plain).map(spelling),
        row.phase.map(spelling),
        row.call
            .map(|call| format!("{}, {} ranks", spelling(call.timer), call.ranks)),
        row.datatype.map(spelling),
        row.op.map(spelling),
        row.root.map(|root| format!("root {root}")),
        matrix,
        ends,
        device,
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(" ")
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
