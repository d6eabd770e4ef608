//! `check` and `compare`: their flags, their file of rules and their exit codes.

use serde_json::{Value, json};

use crate::harness::{Run, number};
use crate::trees::Tree;
use crate::{TABLE, fixture, list, with_log};

/// The largest size at half its speed.
fn slow() -> String {
    TABLE
        .replace("480.71", "240.71")
        .replace("481.19", "241.19")
        .replace("182.28", "147.994")
}

#[test]
fn each_rule_passes_fails_or_cannot_tell() {
    for (flags, code) in [
        ("--min-busbw 480", 0),
        ("--min-busbw 481", 1),
        ("--min-busbw 500 --tolerance 5", 0),
        ("--max-latency-us 40", 0),
        ("--max-latency-us 39.98 --min-busbw 1", 1),
        ("--platform P5", 0),
        ("--platform p5 --tolerance 1%", 1),
        ("--platform p6-b200", 3),
        ("--transport efa", 3),
        // The log has no NIC rates.
        ("", 3),
    ] {
        with_log(TABLE, &format!("busbw check - {flags} <log")).exits(code);
    }
    let outcome = with_log(slow(), "busbw check log --platform p5").exits(1);
    outcome.says_once("240.7 GB/s at 16 GiB is 60% of the ideal 400");
}

#[test]
fn a_sweep_that_stops_at_small_sizes_is_inconclusive() {
    let is_small = |line: &&str| !line.contains("  47") && !line.contains("  48");
    let small = String::from_iter(TABLE.split_inclusive('\n').filter(is_small));
    with_log(small, "busbw check log --platform p5")
        .exits(3)
        .says_once("too small to judge");
}

#[test]
fn neither_host_memory_nor_a_made_up_machine_passes_for_a_platform() {
    let on_host = TABLE.replace("NVIDIA H100 80GB HBM3", "host memory");
    for (text, code) in [
        (on_host, 1),
        (fixture("all_reduce").to_string(), 1),
        (fixture("memcpy").to_string(), 3),
    ] {
        with_log(text, "busbw check log --platform p5").exits(code);
    }
    let line = "all_reduce_perf -g 8 -b 1K -e 1K -n 1 --save r.json >/dev/null && busbw check r.json --platform dgx-h100";
    let run = Run::shell(line).env("SIM_GPUS", "8").machine(&Tree::dgx());
    run.exits(3).says_once("from BUSBW_SYSROOT");
}

#[test]
fn a_file_of_rules_picks_benchmarks_and_sizes() {
    let rule = |keys: &str| format!("\u{feff}tolerance = \"1%\"\r\n[[rule]]\r\n{keys}\r\n");
    for (rules, code, said) in [
        (
            rule("benchmark = 'All_Reduce'\nsize = '16M'\nmin_busbw = 300"),
            0,
            "298.5 GB/s (16 MiB)",
        ),
        (
            rule("size = 16777216\nmin-busbw = 310"),
            1,
            "the limit is 306.9",
        ),
        (
            rule("benchmark = 'alltoall'\nmin_busbw = 1"),
            3,
            "matches no row",
        ),
        (
            rule("size = '1G'\nmax_latency_us = 1e9"),
            3,
            "matches no row",
        ),
        (
            rule("min_bus_bw = 1"),
            2,
            "line 3: unknown field `min_bus_bw`",
        ),
        (rule("size = 8"), 2, "needs min_busbw or max_latency_us"),
        ("platform = 'p9'".into(), 2, "expected one of p4d"),
        ("# nothing".into(), 2, "it has no rule"),
    ] {
        let run = with_log(TABLE, "busbw check log --rules r.toml").file("r.toml", rules);
        run.exits(code).says_once(said);
    }
}

#[test]
fn a_record_with_only_the_documented_keys_can_be_checked() {
    let record = include_str!("../../docs/results.md")
        .split("```")
        .nth(1)
        .unwrap();
    let record = record.trim_start_matches("json");
    with_log(record, "busbw check log --min-busbw 0.05").exits(0);
    with_log(
        record.replace("passed", "running"),
        "busbw check log --min-busbw 0.05",
    )
    .exits(3);
}

#[test]
fn compare_fails_only_on_a_regression_and_says_what_differs() {
    let compared = |order: &str, code| {
        let run = with_log(TABLE, &format!("busbw compare {order} --format json <log"));
        let outcome = run
            .file("slow", slow().replace("=22907", "=23007"))
            .exits(code);
        serde_json::from_str::<Value>(&outcome.stdout).unwrap()
    };
    let verdicts =
        |result: &Value| json!([result["rows"][0]["verdict"], result["rows"][13]["verdict"]]);
    let worse = compared("- slow", 1);
    assert_eq!(verdicts(&worse), json!(["unclear", "worse"]));
    assert!((number(&worse["rows"][13]["change"]) + 0.5).abs() < 0.01);
    assert_eq!(
        list(&worse["differences"]),
        [json!({"what": "versions nccl", "old": "22907", "new": "23007"})]
    );
    assert_eq!(
        verdicts(&compared("slow log", 0)),
        json!(["unclear", "better"])
    );
    compared("log slow --tolerance 60", 0);
    let other = with_log(
        TABLE,
        "busbw compare log $ROOT/tests/results/logs/deep_ep.txt",
    );
    other.exits(3).says_once("none in common");
}
