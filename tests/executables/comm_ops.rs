//! `comm_ops_perf` on the real NCCL.

use regex::Regex;
use serde_json::Value;

use crate::harness::{RELEASES, Run, RunOutput, codes, number, record, rows};

/// For each summary line: its size, the last word of its label, and its count of collectives.
fn summaries(outcome: &RunOutput) -> Vec<String> {
    let line = Regex::new(
        r"^SUMMARY: Comm size +(\d+), .* (\S+): Max +\d+\.\d{3} ms, Avg +\d+\.\d{3} ms, Stddev +\d+\.\d{3} ms, Collectives +(\d+)$",
    )
    .unwrap();
    let found = outcome
        .stdout
        .lines()
        .filter_map(|text| line.captures(text));
    Vec::from_iter(found.map(|parts| format!("{} {} {}", &parts[1], &parts[2], &parts[3])))
}

fn row<'a>(record: &'a Value, timer: &str, ranks: u64) -> &'a Value {
    let is_wanted = |row: &&Value| row["call"]["timer"] == timer && row["call"]["ranks"] == ranks;
    let found = rows(record).iter().find(is_wanted);
    found.unwrap_or_else(|| panic!("no {timer} at {ranks}: {record}"))
}

/// The sizes of the communicators that NCCL says this call made, an entry for each rank.
fn created(outcome: &RunOutput, call: &str) -> Vec<u32> {
    let line = Regex::new(&format!(
        r"{call} comm \S+ rank \d+ nranks (\d+) .*COMPLETE"
    ))
    .unwrap();
    let sizes = line.captures_iter(&outcome.stdout);
    let mut sizes = Vec::from_iter(sizes.map(|parts| parts[1].parse().unwrap()));
    sizes.sort();
    sizes
}

fn logged(processes: usize, arguments: &str) -> Run {
    Run::gpu(processes, &format!("comm_ops {arguments} --save r.json"))
        .env("NCCL_DEBUG", "INFO")
        .traced()
}

#[test]
fn init_prints_the_table_of_nccl_tests_and_keeps_every_timer() {
    let outcome = Run::gpu(2, "comm_ops init --save r.json --save r.csv").exits(0);
    let expected = [
        "2 ncclCommInitRankScalable 2",
        "1 ncclCommInitRankScalable 2",
        "2 ncclAllReduce 4",
        "1 ncclAllReduce 4",
        "2 ncclCommFinalize 2",
        "1 ncclCommFinalize 2",
        "2 ncclCommDestroy 2",
        "1 ncclCommDestroy 2",
    ];
    assert_eq!(summaries(&outcome), expected, "{outcome}");
    assert_eq!(outcome.stdout.lines().count(), expected.len(), "{outcome}");

    let record = outcome.record("r.json");
    assert_eq!(record["status"], "passed");
    assert_eq!(row(&record, "all_reduce", 2)["wrong"], 0);
    assert_eq!(row(&record, "mpi_barrier", 2)["iterations"], 2);
    let init = row(&record, "init", 2);
    let [max, mean] = ["slowest_time_us", "time_us"].map(|key| number(&init[key]) / 1e3);
    outcome.says_once(&format!("Max {max:8.3} ms, Avg {mean:8.3} ms"));

    let mut table = csv::Reader::from_path(outcome.path("r.csv")).unwrap();
    let lines = table.deserialize::<std::collections::HashMap<String, String>>();
    let lines = lines
        .map(Result::unwrap)
        .filter(|line| line["phase"] == "init");
    let lines = Vec::from_iter(lines.map(|line| (line["ranks"].clone(), line["time_us"].parse())));
    let expected = [2, 1].map(|ranks| {
        let time_us = number(&row(&record, "init", ranks)["time_us"]);
        (ranks.to_string(), Ok(time_us))
    });
    assert_eq!(lines, expected);
}

#[test]
fn a_split_makes_two_parts_and_checks_each() {
    let outcome = logged(3, "split -s fixed -i 1 -w 0 -S").exits(0);
    assert_eq!(created(&outcome, "ncclCommSplit"), [1, 2, 2], "{outcome}");
    assert_eq!(outcome.calls("ncclCommInitRankScalable roots 1 share 1"), 3);
    // Without a warm-up, the parent is timed too, and its destruction is counted with the
    // children's.
    let expected = [
        "3 ncclCommInitRankScalable 1",
        "3 ncclCommSplit 1",
        "3 ncclAllReduce 2",
        "3 ncclCommFinalize 2",
        "3 ncclCommDestroy 2",
    ];
    assert_eq!(summaries(&outcome), expected, "{outcome}");
    assert_eq!(row(&outcome.record("r.json"), "all_reduce", 3)["wrong"], 0);
}

#[test]
fn a_shrink_is_timed_only_at_the_ranks_that_stay() {
    let outcome = logged(3, "shrink -r step-1 -s fixed -i 1 -W 1 --abort -v").exits(0);
    assert_eq!(created(&outcome, "ncclCommShrink"), [2; 4], "{outcome}");
    assert_eq!(outcome.calls("ncclCommShrink flags 1"), 4);
    let expected = [
        "3 ncclAllReduce 1",
        "3 ncclCommAbort 2",
        "3 ncclCommShrink 1",
    ];
    assert_eq!(summaries(&outcome), expected, "{outcome}");
    let rounds = outcome
        .stdout
        .lines()
        .filter(|line| line.contains(" ms, ["));
    let callers = Vec::from_iter(rounds.map(|line| line.rsplit_once(", ").unwrap().1));
    let [stayed, all] = ["[   2/   3]", "[   3/   3]"];
    assert_eq!(callers, [stayed, stayed, stayed, all]);
}

#[test]
fn a_grow_adds_the_other_ranks_to_a_parent_with_several_roots() {
    let outcome = logged(4, "grow -r step-1 -s fixed -i 1 -R 2 -F 3 -A").exits(0);
    assert_eq!(created(&outcome, "ncclCommInitRankScalable"), [3; 3]);
    assert_eq!(created(&outcome, "ncclCommGrow"), [4; 8], "{outcome}");
    assert_eq!(outcome.calls("ncclCommInitRankScalable roots 2 share 0"), 3);
    let expected = [
        "4 Initialization 1",
        "4 streams 1",
        "4 ncclCommGrow 1",
        "4 ncclAllReduce 2",
        "4 ncclCommFinalize 2",
        "4 ncclCommDestroy 2",
        "4 Initialization 1",
        "4 Synchronize 2",
    ];
    assert_eq!(summaries(&outcome), expected, "{outcome}");
    outcome.says_once("with a root for every 2 ranks.\n");
}

#[test]
fn ranks_beyond_the_sweep_stay_out_and_spoil_no_proof() {
    let command = "comm_ops init -b 1 -e 2 -i 1 -w 0 --transport socket --format json";
    let record = record(&Run::gpu(3, command).exits(0).stdout);
    let inits = rows(&record).iter().map(|row| &row["call"]);
    let inits = inits.filter(|call| call["timer"] == "init");
    assert_eq!(Vec::from_iter(inits.map(|call| &call["callers"])), [1, 2]);
    assert!(!codes(&record).contains("log_unreadable"), "{record}");
}

#[test]
fn a_size_above_the_jobs_is_lowered_with_a_warning() {
    let outcome = Run::gpu(2, "comm_ops init -b 8 -s fixed -i 1 -w 0").exits(0);
    outcome.says_once("no size of 8: the job has only 2 rank(s)");
}

#[test]
fn the_operations_are_named_if_none_is_given() {
    let outcome = Run::shell("comm_ops_perf").exits(1);
    outcome.says_once("were not provided: <init|split|shrink|grow>");
}

#[test]
fn a_sweep_with_nothing_to_do_does_not_pass() {
    let outcome = Run::gpu(1, "comm_ops shrink --save r.json").exits(0);
    outcome.says_once("nothing was measured");
    assert_eq!(outcome.record("r.json")["status"], "inconclusive");
}

#[test]
fn wrong_data_fails_the_run_and_names_the_rank() {
    let run = |flags| {
        let command = format!("comm_ops init -s fixed -i 1 -w 0 --save r.json {flags}");
        Run::gpu(2, &command).fault("flip", Some(1))
    };
    let outcome = run("").exits(1);
    outcome.says_once("wrong element(s) at rank 1");
    assert_eq!(outcome.record("r.json")["status"], "failed");
    let unchecked = run("-c 0").exits(0).record("r.json");
    assert!(row(&unchecked, "all_reduce", 2)["wrong"].is_null());
}

#[test]
fn a_hang_ends_the_job_and_says_where() {
    let command = "comm_ops init -s fixed --stall-timeout 5 --save r.json";
    let outcome = Run::gpu(2, command).fault("hang", Some(1)).exits(1);
    assert!(
        outcome.stderr.contains("comm_init with 2 ranks"),
        "{outcome}"
    );
    assert_eq!(outcome.record("r.json")["status"], "aborted");
}

#[test]
fn an_old_nccl_is_refused_with_the_release_that_is_needed() {
    for (version, operation, release) in [
        (22105, "init", "2.23"),
        (22105, "shrink", "2.27"),
        (22707, "grow", "2.29"),
    ] {
        if !RELEASES.contains(&version) {
            crate::skip::skip(format!("NCCL {version} has no build for this processor"));
            continue;
        }
        let run = Run::gpu(1, &format!("comm_ops {operation}")).nccl(version);
        run.exits(1)
            .says_once(&format!("Install NCCL {release} or later."));
    }
}

#[test]
fn bad_arguments_and_a_machine_without_gpus_exit_1() {
    for (arguments, complaint) in [
        ("merge", "expected one of init, split, shrink, grow"),
        ("init -s half", "expected factor-F, step-N or fixed"),
        ("init -F 0", "from 1 to"),
        ("init --require nvls", "too small for NVLS"),
        ("split -S -a", "both --share and --abort"),
    ] {
        let run = Run::gpu(1, &format!("comm_ops {arguments}"));
        run.exits(1).says_once(complaint);
    }
    let outcome = Run::shell("comm_ops_perf init").exits(1);
    assert_eq!(summaries(&outcome), [""; 0]);
    outcome.says_once("comm_ops_perf: error:");
    for help in ["help", "-h", "init --help"] {
        let run = Run::shell(&format!("comm_ops_perf {help}"));
        run.exits(0).says_once("--sweep-comms");
    }
}
