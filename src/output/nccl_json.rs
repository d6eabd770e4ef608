//! nccl-tests' `-J` document, version 3 or, with `-U`, 4, with its oddities: booleans are strings, and so on.

use std::io;

use serde::Serialize;
use serde_json::{Value, json};

use super::{LOCAL_TIME, Style, case_columns, cv_percent, rank_columns, tuning};
use crate::record::{Benchmark, Blocking, PerIteration, Record, Row, Severity, Status, Sweep};

/// As in nccl-tests, a run that did not reach its end has no `out_of_bounds`.
pub fn document(record: &Record, style: &Style) -> io::Result<Vec<u8>> {
    let variables = record
        .environment
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    let mut document = json!({
        "version": 3,
        "start_time": local_time(&record.start_time),
        "args": record.command,
        "env": Vec::from_iter(variables),
        "nccl_version": record.versions.gpu.nccl.unwrap_or(0),
    });
    if let Some(benchmark) = record.benchmarks.first()
        && let Some(sweep) = benchmark.sweep()
    {
        if sweep.tuning {
            document["version"] = 4.into();
        }
        document["config"] = config(record, sweep);
        document["results"] = benchmark
            .rows
            .chunks(2)
            .map(|rows| result(benchmark, rows, sweep, style))
            .collect();
        if let Some(summary) = &benchmark.summary {
            let failed = summary.failed_checks;
            document["out_of_bounds"] = json!({"count": failed, "okay": (failed == 0).to_string()});
            document["average_bus_bandwidth"] = json!({
                "bandwidth": summary.average_busbw_gb_s.unwrap_or(0.0),
                "okay": summary.reached_min_busbw.map_or("unchecked".into(), |okay| okay.to_string()),
            });
            document["errors"] = json!([""]);
        }
    }
    if matches!(record.status, Status::Aborted | Status::Failed) {
        let errors = record
            .findings
            .iter()
            .filter(|finding| finding.severity == Severity::Error);
        document["errors"] = errors.map(|finding| finding.message.as_str()).collect();
    }
    if let Some(end_time) = &record.end_time {
        document["end_time"] = local_time(end_time).into();
    }
    let mut text = Vec::new();
    document.serialize(&mut serde_json::Serializer::with_formatter(
        &mut text,
        SixDecimals,
    ))?;
    Ok(text)
}

fn config(record: &Record, sweep: &Sweep) -> Value {
    let (step_key, step) = match sweep.step_factor {
        0 | 1 => ("step_bytes", sweep.step_bytes),
        factor => ("step_factor", factor),
    };
    let first_of_each_process = record.ranks.iter().step_by(sweep.ranks_per_process());
    let devices = first_of_each_process.map(|rank| {
        let (host, index, pci) = rank_columns(rank);
        json!({
            "rank": rank.rank,
            "group": rank.group,
            "pid": rank.pid,
            "hostname": host,
            "device": index,
            "device_hex": pci,
            "device_info": rank.device,
        })
    });
    json!({
        "nthreads": sweep.threads,
        "ngpus": sweep.gpus_per_thread,
        "minimum_bytes": sweep.min_bytes,
        "maximum_bytes": sweep.max_bytes,
        step_key: step,
        "warmup_iters": sweep.warmup_iterations,
        "iterations": sweep.iterations,
        "aggregated_iterations": sweep.aggregated_iterations,
        "validation": sweep.check_rounds,
        "graph": sweep.graph_launches,
        "blocking_collectives": (sweep.blocking != Blocking::Off).to_string(),
        "per_iter_timing": sweep.per_iteration.to_string(),
        "per_iter_skip": sweep.per_iteration_skip,
        "parallel_init": sweep.parallel_init.to_string(),
        "devices": Vec::from_iter(devices),
    })
}

fn result(benchmark: &Benchmark, placements: &[Row], sweep: &Sweep, style: &Style) -> Value {
    let first = &placements[0];
    let (datatype, op, root) = case_columns(benchmark, first);
    let mut result = json!({"size": first.bytes, "count": first.count, "type": datatype, "redop": op, "root": root});
    for row in placements {
        let key = if row.in_place {
            "in_place"
        } else {
            "out_of_place"
        };
        let time_key = if style.cpu_time { "cpu_time" } else { "time" };
        result[key] = json!({
            time_key: style.time_us(row),
            "alg_bw": row.algbw_gb_s,
            "bus_bw": row.busbw_gb_s,
            "nwrong": row.wrong.map(|wrong| wrong as f64),
        });
        if let Some(stats) = &row.per_iteration {
            result[format!("{key}_per_iter")] = per_iteration(stats);
        }
    }
    if let Some(last) = placements.last().filter(|_| sweep.tuning) {
        result["tuning"] = tuning::object(&last.tuning());
    }
    result["actual_iterations"] = first.iterations.into();
    result["experiment_name"] = "".into();
    result
}

fn per_iteration(stats: &PerIteration) -> Value {
    // This document's percentiles are samples, picked as nccl-tests picks them.
    let mut sorted = stats.times_us[stats.skipped..].to_vec();
    sorted.sort_by(f64::total_cmp);
    let nearest_rank = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
    let mut value = json!({
        "skipped_iterations": stats.skipped,
        "min_us": stats.min_us,
        "max_us": stats.max_us,
        "avg_us": stats.mean_us,
        "p50_us": sorted[sorted.len() / 2],
        "p95_us": nearest_rank(95),
        "p99_us": nearest_rank(99),
        "stdev_us": stats.stdev_us,
        "cv_pct": cv_percent(stats),
        "times_us": stats.times_us,
    });
    if stats.per_process_us.len() > 1 {
        value["per_process_max_times_us"] = json!(stats.per_process_us);
    }
    value
}

fn local_time(rfc3339: &str) -> String {
    let time = chrono::DateTime::parse_from_rfc3339(rfc3339);
    time.map(|time| time.format(LOCAL_TIME).to_string())
        .unwrap_or_default()
}

struct SixDecimals;

impl serde_json::ser::Formatter for SixDecimals {
    fn write_f64<W: io::Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        write!(out, "{value:.6}")
    }
}
