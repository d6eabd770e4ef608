//! What our executables print and save, read back.

use serde_json::{Value, json};

use crate::harness::{COLLECTIVES, Run, RunOutput, number};
use crate::{ROOT, imported, list, with_log};

/// The import has the saved Record's rows, to the decimals that were printed.
#[track_caller]
fn assert_same(log: &str, outcome: &RunOutput, keys: &[&str], rounding: f64) {
    let (read, saved) = (imported(log, 0), outcome.record("r.json"));
    let rows = |record: &Value| {
        let benchmarks = list(&record["benchmarks"]).iter();
        let mut rows = Vec::from_iter(benchmarks.flat_map(|own| {
            let named = |row: &Value| (json!([own["name"], own["backend"]]), row.clone());
            Vec::from_iter(list(&own["rows"]).iter().map(named))
        }));
        // An import has the other tool's order of cells and operations.
        rows.sort_by_key(|(name, row)| {
            json!([
                name,
                row["cell"],
                row["type"],
                row["phase"],
                row["exchange"]["variant"]
            ])
            .to_string()
        });
        rows
    };
    let (read, saved) = (rows(&read), rows(&saved));
    assert!(!read.is_empty() && read.len() == saved.len(), "{outcome}");
    for ((name, read), (own_name, saved)) in read.iter().zip(&saved) {
        assert_eq!(name, own_name);
        for key in keys {
            let is_same = match saved[key].is_f64() {
                true => {
                    (number(&read[key]) - number(&saved[key])).abs()
                        <= rounding.max(1e-4 * number(&saved[key]))
                }
                false => read[key] == saved[key],
            };
            assert!(is_same, "{key}: {read} is not {saved}\n{outcome}");
        }
    }
}

const COLUMNS: [&str; 9] = [
    "bytes",
    "count",
    "type",
    "op",
    "root",
    "in_place",
    "time_us",
    "busbw_gb_s",
    "wrong",
];

#[test]
fn every_collectives_table_and_json() {
    for name in COLLECTIVES {
        let command = format!("{name} -b 1K -e 64K -f 8 -n 2 --save r.json -J j.json");
        let outcome = Run::host(2, &command).passes();
        assert_same(&outcome.stdout, &outcome, &COLUMNS, 0.0051);
        assert_same(&outcome.file("j.json"), &outcome, &COLUMNS, 1e-6);
    }
}

#[test]
fn tables_with_further_columns_under_mpiruns_tags() {
    for flags in ["-I 1", "-S 1", "-c 0", "-d all -o max"] {
        let line = format!(
            "mpirun -np 2 --tag-output all_reduce_perf -b 1K -e 1K -n 3 {flags} --save r.json 2>&1"
        );
        let outcome = Run::shell(&line).env("SIM_GPUS", "2").exits(0);
        assert_same(&outcome.stdout, &outcome, &COLUMNS, 0.0051);
    }
}

#[test]
fn copies_in_each_format() {
    for flags in ["", "-j", "-F text -i 3", "-F json", "-F perf"] {
        let command =
            format!("memcpy -b 1 -i 1 --loopCount 1 -t 0 0 6 12 32 34 61 {flags} --save r.json");
        let outcome = Run::gpu(1, &command).env("SIM_GPUS", "2").exits(0);
        assert_same(
            &outcome.stdout,
            &outcome,
            &["src", "dst", "busbw_gb_s"],
            0.0051,
        );
    }
}

const EXPERTS: &str = "dispatch_combine --num-tokens 16 --hidden 256 --num-experts 8 --num-topk 2 -n 2 -w 1 --path alltoall --per-rank --save r.json";

#[test]
fn dispatch_and_combine_with_a_line_for_each_rank() {
    let outcome = Run::host(2, EXPERTS).exits(0);
    assert_same(
        &outcome.stdout,
        &outcome,
        &["phase", "type", "time_us", "bytes"],
        0.00051,
    );
    imported(
        &outcome.stdout[..outcome.stdout.find("# Wrong").unwrap()],
        3,
    );

    let record = outcome.record("r.json");
    let report = with_log(record.to_string(), "busbw report log -o r.csv").exits(0);
    let mut csv = csv::Reader::from_path(report.path("r.csv")).unwrap();
    let line: std::collections::HashMap<String, String> =
        csv.deserialize().nth(1).unwrap().unwrap();
    assert_eq!([&line["phase"], &line["variant"]], ["dispatch", "cached"]);
    for key in ["scale_out_gb_s", "scale_up_gb_s", "network_gb_s"] {
        assert_eq!(
            json!(line[key].parse::<f64>().ok()),
            record["benchmarks"][0]["rows"][1][key]
        );
    }
}

#[test]
fn wrong_data_never_passes_from_a_table_or_a_record() {
    for command in ["all_reduce -b 1K -e 1K -n 1 --save r.json", EXPERTS] {
        let outcome = Run::host(2, command).fault("flip", Some(1)).exits(7);
        for text in [outcome.stdout.clone(), outcome.file("r.json")] {
            with_log(text, "busbw check log --max-latency-us 1e9").exits(1);
        }
    }
}

/// These files are never rewritten: they stand for those that users have kept.
#[test]
fn a_schema_1_file_of_each_benchmark_still_opens() {
    let others = [
        "memcpy",
        "dispatch_combine",
        "p2p_pair",
        "p2p_scan",
        "p2p_bisection",
        "p2p_incast",
        "suite",
        "comm_split",
    ];
    for name in COLLECTIVES.iter().chain(&others) {
        assert!(!list(&crate::fixture(name)["benchmarks"][0]["rows"]).is_empty());
    }
    for entry in std::fs::read_dir(format!("{ROOT}/tests/results/schema1")).unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        let old: Value = serde_json::from_str(&text).unwrap();
        let has_passed = old["status"] == "passed";
        assert_kept(&old, &imported(&text, if has_passed { 0 } else { 3 }));
        let has_rows = !list(&old["benchmarks"]).is_empty();
        let line = "busbw report log -o r.html -o r.md -o r.csv -o r.xml -o r.prom && busbw compare log log";
        with_log(text, line).exits(if has_passed && has_rows { 0 } else { 3 });
    }
}

/// Keys may be added, but none may lose its value.
fn assert_kept(old: &Value, new: &Value) {
    match old {
        Value::Object(members) => members
            .iter()
            .for_each(|(key, own)| assert_kept(own, &new[key])),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(at, own)| assert_kept(own, &new[at])),
        Value::Number(_) => assert_eq!(old.as_f64(), new.as_f64()),
        _ => assert_eq!(old, new),
    }
}
