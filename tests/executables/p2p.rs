//! `p2p_perf` on one host: real MPI, real libfabric, and NCCL with simulated GPUs.

use serde_json::{Value, json};

use crate::harness::{Run, RunOutput, assert_close, codes, number, rows};
use crate::trees::Tree;

const SIZES: &str = "-b 3 -e 300K -f 320 -n 70 --save r.json";

/// Every row was measured and checked, and its figures agree with each other.
pub fn assert_valid_rows(record: &Value, count: usize) {
    assert_eq!(
        (&record["status"], rows(record).len()),
        (&json!("passed"), count),
        "{record}"
    );
    for row in rows(record) {
        assert_eq!(row["wrong"], 0, "{row}");
        assert_close(
            number(&row["algbw_gb_s"]) * number(&row["time_us"]) * 1e3,
            number(&row["bytes"]),
        );
        assert_close(
            number(&row["flow"]["messages_per_s"]) * number(&row["time_us"]),
            1e6,
        );
        let stats = &row["per_iteration"];
        assert_eq!(
            stats.is_object(),
            record["benchmarks"][0]["pairs"]["mode"] == "latency"
        );
        if stats.is_object() {
            assert!(
                ["min_us", "p50_us", "p99_us", "p99_9_us", "max_us"]
                    .map(|key| number(&stats[key]))
                    .is_sorted()
            );
            assert_close(number(&stats["mean_us"]), number(&row["time_us"]));
        }
    }
}

fn wire(record: &Value) -> Value {
    json!(["observed", "proven", "gpudirect", "provider"].map(|key| &record["transport"][key]))
}

#[test]
fn libfabric_writes_reads_and_sends_in_every_mode() {
    for (provider, seen) in [
        ("shm", json!([null, false, null, "shm"])),
        ("tcp", json!(["socket", true, null, "tcp;ofi_rxm"])),
    ] {
        for op in ["write", "read", "send"] {
            for mode in ["bandwidth", "bidirectional", "latency"] {
                let outcome = Run::host(
                    2,
                    &format!("p2p --provider {provider} --op {op} --mode {mode} --depth 5 {SIZES}"),
                )
                .exits(0);
                let record = outcome.record("r.json");
                assert_valid_rows(&record, 3);
                assert_eq!(
                    (wire(&record), &record["benchmarks"][0]["backend"]),
                    (seen.clone(), &json!("fabric"))
                );
                assert_eq!(
                    (outcome.column(0), outcome.column(1)),
                    (vec!["3", "960", "307200"], vec!["70"; 3])
                );
            }
        }
    }
}

#[test]
fn with_no_fabric_auto_takes_mpi_or_nccl() {
    for mode in ["bandwidth", "bidirectional", "latency"] {
        for (run, backend) in [
            (Run::host as fn(usize, &str) -> Run, "mpi"),
            (Run::gpu, "nccl"),
        ] {
            let outcome = run(3, &format!("p2p --mode {mode} {SIZES}"))
                .traced()
                .exits(0);
            let record = outcome.record("r.json");
            assert_valid_rows(&record, 3);
            assert_eq!(record["benchmarks"][0]["backend"], backend);
            assert_eq!(
                (&rows(&record)[0]["src"], &rows(&record)[0]["dst"]),
                (&json!(0), &json!(1))
            );
            if backend == "nccl" {
                outcome
                    .says_once(", gpu0) to rank 1 (")
                    .says_once(", gpu1)\n");
                assert_eq!(outcome.calls("exit with 0 objects"), 3);
            }
        }
    }
}

#[test]
fn the_figures_are_those_of_the_messages_that_were_timed() {
    // Each send of rank 0 takes 20 ms at least.
    let time_us = |flags: &str| {
        let run = Run::host(
            2,
            &format!("p2p -b 8 -e 8 -n 4 -w 1 --depth 1 --save r.json {flags}"),
        )
        .fault("slow-send", Some(0));
        number(&rows(&run.env("SIM_DELAY_US", "20000").exits(0).record("r.json"))[0]["time_us"])
    };
    assert!(time_us("") >= 20_000.0);
    assert!(time_us("--mode latency") >= 10_000.0 && time_us("--mode bidirectional") >= 10_000.0);
}

#[test]
fn gpu_memory_goes_through_a_provider_with_the_strictest_modes() {
    let with_strict = |run: Run| {
        let fixtures = crate::fixtures::folder().display();
        run.env(
            "LD_LIBRARY_PATH",
            format!("{fixtures}/driver:{fixtures}/fabric"),
        )
        .traced()
    };
    for flags in ["--op send", "--op write --mode bidirectional", "--op read"] {
        let outcome =
            with_strict(Run::gpu(2, &format!("p2p --provider tcp {flags} {SIZES}"))).exits(0);
        assert_valid_rows(&outcome.record("r.json"), 3);
        assert_eq!(
            ["fi_mr_regattr gpu0", "fi_mr_regattr gpu1", "exit with 0"]
                .map(|call| outcome.calls(call)),
            [1, 1, 2]
        );
    }
    let on_host = with_strict(Run::gpu(
        2,
        &format!("p2p --provider tcp --buffers host {SIZES}"),
    ))
    .exits(0);
    on_host.says_once("--buffers host was given, so this run measures host memory.");
    Run::gpu(2, "p2p --provider tcp")
        .exits(5)
        .says_once("that can use GPU memory");
}

#[test]
fn wrong_data_fails_the_run_and_names_both_ends() {
    for (run, first) in [
        (
            Run::host(2, "p2p -b 4K -e 4K -n 2 --save r.json").fault("lose", Some(1)),
            "512 word(s) of 4096 bytes; the first, at offset 0,",
        ),
        (
            Run::gpu(2, "p2p -b 4K -e 4K -n 2 --save r.json").fault("flip", Some(1)),
            "1 word(s) of 4096 bytes",
        ),
    ] {
        let outcome = run.exits(7);
        outcome
            .says_once("wrong data from rank 0 (")
            .says_once(first)
            .says_once("# Status: failed");
        assert!(number(&rows(&outcome.record("r.json"))[0]["wrong"]) > 0.0);
    }
}

#[test]
fn a_peer_that_takes_nothing_ends_the_job_with_both_names() {
    let names =
        regex::Regex::new(r"from rank 0 \(.*\) to rank 1 \(.*\): nothing moved for").unwrap();
    let line = "p2p -b 1M -e 1M --stall-timeout 1";
    for run in [
        Run::host(2, line).fault("deaf", Some(1)),
        Run::gpu(2, line).fault("hang", Some(1)),
    ] {
        let outcome = run.exits(4);
        assert!(names.is_match(&outcome.stderr), "{outcome}");
    }
}

pub fn allocations(trace: &str) -> u64 {
    trace
        .lines()
        .filter_map(|line| line.strip_prefix("all allocations ")?.parse::<u64>().ok())
        .sum()
}

#[test]
fn nothing_is_allocated_for_a_message() {
    for flags in ["--provider shm --op write", "--provider shm --mode latency"] {
        let count = |messages| {
            allocations(
                &Run::host(2, &format!("p2p {flags} -b 8 -e 8 -n {messages}"))
                    .traced()
                    .exits(0)
                    .file("trace"),
            )
        };
        let (few, many) = (count(10), count(5000));
        assert!(few > 0 && many < few + 1000, "{few} {many}");
    }
}

fn flows(outcome: &RunOutput, benchmark: usize) -> String {
    let record = outcome.record("r.json");
    let rows = record["benchmarks"][benchmark]["rows"]
        .as_array()
        .unwrap()
        .iter();
    Vec::from_iter(rows.map(|row| format!("{}>{}", row["src"], row["dst"]))).join(" ")
}

#[test]
fn a_load_reports_its_total_its_worst_flow_and_the_counters() {
    for run in [Run::host, Run::gpu] {
        for (pattern, expected) in [("bisection", "0>2 1>3 2>0 3>1"), ("incast", "1>0 2>0 3>0")] {
            let outcome = run(
                4,
                &format!("p2p --pattern {pattern} -e 4K -n 9 --save r.json"),
            )
            .exits(0);
            assert_eq!(flows(&outcome, 0), expected);
            let record = outcome.record("r.json");
            let worst = rows(&record)
                .iter()
                .map(|row| number(&row["algbw_gb_s"]))
                .fold(f64::MAX, f64::min);
            assert_close(
                number(&record["benchmarks"][0]["pairs"]["total_gb_s"]),
                worst * rows(&record).len() as f64,
            );
            outcome
                .says_once(&format!("# Worst flow: {worst:.3} GB/s"))
                .says_once("# Counted retransmissions: ");
        }
    }
}

#[test]
fn flows_that_advance_together_get_the_same_count() {
    let outcome = Run::gpu(
        4,
        "p2p --pattern incast -e 4K --duration 0.05 --save r.json",
    )
    .exits(0);
    let record = outcome.says_once("advance together").record("r.json");
    assert!(
        rows(&record)
            .iter()
            .all(|row| row["iterations"] == rows(&record)[0]["iterations"])
    );
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    for (flags, code, cause) in [
        ("--op write", 5, "the mpi backend can only send"),
        ("--backend verbs", 5, "this host has no usable RDMA port"),
        ("--provider nothing", 5, "no provider 'nothing'"),
        ("--provider tcp --device eth99", 5, "has no device eth99"),
        (
            "--pattern scan --topology nowhere",
            6,
            "cannot read the topology file nowhere",
        ),
        ("--buffers gpu", 2, "cuInit"),
    ] {
        Run::host(2, &format!("p2p {flags}"))
            .exits(code)
            .says_once(cause);
    }
    for (flags, code, cause) in [
        ("", 6, "a transfer needs two ranks"),
        ("--op atomic", 6, "expected one of write, read, send"),
        (
            "--pattern scan --mode latency",
            6,
            "only a pair has another --mode",
        ),
        ("--backend mpi --buffers gpu", 6, "only host memory"),
        (
            "--backend verbs --provider tcp",
            6,
            "--provider is libfabric's",
        ),
        ("--rounds 2", 6, "are for a scan"),
        ("--duration 0", 6, "must be above 0"),
        ("-b 0", 255, "invalid size '0'"),
        ("-e 2G", 255, "from 1 to 1G"),
        ("-b 2K -e 1K", 255, "is above -e"),
    ] {
        Run::host(1, &format!("p2p {flags}"))
            .exits(code)
            .says_once(cause);
    }
    Run::gpu(1, "p2p --buffers host")
        .env("BUSBW_REQUIRE_GPU", "1")
        .exits(5)
        .says_once("--buffers host measures host memory");
    let named = Run::host(
        2,
        "p2p --transport infiniband --provider tcp --buffers host -e 8 -n 1 --save r.json",
    );
    let outcome = named.machine(&Tree::dgx()).exits(7);
    outcome.says_once("traffic went over socket, though infiniband was asked for");
    assert!(codes(&outcome.record("r.json")).contains("wrong_transport"));
}
