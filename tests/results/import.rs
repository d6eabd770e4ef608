//! Logs as users have them. `src/import/tests.rs` tries prefixes and damage at every place.

use serde_json::{Value, json};

use crate::harness::{self, codes, rows};
use crate::{ROOT, TABLE, imported, list, with_log};

fn sample(name: &str) -> Option<String> {
    let text = std::fs::read_to_string(format!("{ROOT}/../shared/samples/{name}"));
    text.inspect_err(|_| crate::skip::skip(format!("there is no ../shared/samples/{name}")))
        .ok()
}

#[test]
fn every_sample_is_read_whole() {
    // The first benchmark's name, the ranks, all rows, and the first benchmark's last rate.
    for (file, expected) in [
        (
            "nccl-old-all_gather.txt",
            json!(["all_gather", 8, 68, 230.07]),
        ),
        (
            "nccl-2.13-mpirun-tag-debug.txt",
            json!(["all_reduce", 2, 62, 3.12]),
        ),
        (
            "nccl-srun-prefix-nocheck.txt",
            json!(["all_reduce", 16, 22, 155.56]),
        ),
        (
            "nccl-2.17.1-all_reduce.txt",
            json!(["all_reduce", 8, 50, 123.11]),
        ),
        (
            "nccl-2.18.2-all_reduce.txt",
            json!(["all_reduce", 2, 16, 22.88]),
        ),
        (
            "nccl-json-v3-all_reduce.json",
            json!(["all_reduce", 8, 2, 479.686103]),
        ),
        (
            "nvbandwidth-0.7-multinode.txt",
            json!(["multinode_device_to_device_memcpy_read_ce", 8, 56, 798.02]),
        ),
        (
            "nvbandwidth-0.8-peer-read.txt",
            json!(["device_to_device_memcpy_read_ce", 0, 30, 26.35]),
        ),
        (
            "nvbandwidth-0.8.json",
            json!(["host_to_device_memcpy_ce", 4, 72, 56.3959]),
        ),
    ] {
        let Some(text) = sample(file) else { continue };
        let record = imported(&text, 0);
        let benchmarks = list(&record["benchmarks"]);
        let count: usize = benchmarks.iter().map(|own| list(&own["rows"]).len()).sum();
        let (ranks, last) = (list(&record["ranks"]).len(), rows(&record).last().unwrap());
        let found = json!([benchmarks[0]["name"], ranks, count, last["busbw_gb_s"]]);
        // Its T4s have no GPUDirect.
        let remarks = if file.contains("debug") {
            "no_gpudirect"
        } else {
            ""
        };
        assert_eq!((found, &codes(&record)[..]), (expected, remarks), "{file}");

        let dress = |line| format!("\x1b[36m[pod/job-0/main]\x1b[0m   {line}\r\n");
        let dressed = format!("\u{feff}{}", String::from_iter(text.lines().map(dress)));
        let utf16 = Vec::from_iter(dressed.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [dressed.as_bytes(), &utf16] {
            let again = imported(bytes, 0);
            for key in ["/ranks", "/benchmarks", "/versions", "/transport/observed"] {
                assert_eq!(again.pointer(key), record.pointer(key), "{file}");
            }
        }
    }
}

#[test]
fn nccls_lines_give_the_wire_but_alone_are_no_result() {
    let Some(text) = sample("nccl-2.13-mpirun-tag-debug.txt") else {
        return;
    };
    with_log(&text, "busbw check - --transport efa <log").exits(0);
    with_log(&text, "busbw check log --transport infiniband").exits(1);
    let folder = std::fs::read_dir(format!("{ROOT}/../shared/samples/nccl-logs")).unwrap();
    for entry in folder {
        let text = std::fs::read(entry.unwrap().path()).unwrap();
        with_log(text, "busbw import log")
            .exits(2)
            .says_once("no result was found");
    }
}

#[test]
fn runs_of_several_tools_in_one_file_keep_their_order() {
    let gather = TABLE.replace("all_reduce_perf", "all_gather_perf");
    let text = [
        TABLE,
        include_str!("logs/deep_ep.txt"),
        &gather,
        include_str!("logs/nvbandwidth.txt"),
    ];
    let record = imported(text.join("+ echo next\n"), 0);
    let names = list(&record["benchmarks"]).iter().map(|own| &own["name"]);
    assert_eq!(
        json!(Vec::from_iter(names.take(4))),
        json!([
            "all_reduce",
            "dispatch_combine",
            "all_gather",
            "host_to_device_memcpy_ce"
        ])
    );
}

#[test]
fn a_run_that_stopped_keeps_its_rows_and_no_later_run_covers_for_it() {
    let start = &TABLE[..TABLE.find(" 17179869184    ").unwrap()];
    let error = "node-1: Test NCCL failure common.cu:401 'remote process exited'\n";
    for (text, code, expected) in [
        (start.to_owned(), 3, "cut_short"),
        ([start, TABLE].concat(), 3, "cut_short"),
        ([start, error].concat(), 1, "run_failed cut_short"),
    ] {
        let record = imported(&text, code);
        assert_eq!((rows(&record).len(), &codes(&record)[..]), (12, expected));
        assert_eq!(record["status"], "aborted");
        with_log(text, "busbw check log --min-busbw 1").exits(code);
    }
    assert_eq!(codes(&imported(error, 1)), "run_failed");
}

#[test]
fn a_missing_row_shows_in_the_mean() {
    let lines = TABLE
        .split_inclusive('\n')
        .filter(|line| !line.contains("298.46"));
    assert_eq!(
        codes(&imported(String::from_iter(lines), 0)),
        "rows_missing"
    );
}

fn document() -> Value {
    let placement = json!({"time": 10.0, "alg_bw": 2.0, "bus_bw": 3.0, "nwrong": 0.0});
    let result =
        json!({"size": 64, "type": "float", "out_of_place": placement, "in_place": placement});
    json!({
        "args": ["/opt/all_reduce_perf"],
        "env": ["NCCL_ALGO=Ring", "AWS_SECRET_ACCESS_KEY=x", "NCCL_TOKEN=x"],
        "nccl_version": 22907,
        "results": [result, result],
        "out_of_bounds": {"count": 0, "okay": "true"},
        "average_bus_bandwidth": {"bandwidth": 3.0, "okay": "unchecked"},
    })
}

#[test]
fn nccl_tests_json_loses_its_secrets_and_survives_a_kill() {
    let text = document().to_string();
    assert_eq!(
        imported(&text, 0)["environment"],
        json!({"NCCL_ALGO": "Ring"})
    );
    let killed = imported(&text[..text.rfind("in_place").unwrap()], 3);
    assert_eq!((rows(&killed).len(), &codes(&killed)[..]), (2, "cut_short"));
    let unknown = imported(text.replace("float", "f4"), 0);
    assert_eq!(codes(&unknown), "unknown_type unknown_type");
    imported(text.replace("\"okay\":\"true\"", "\"okay\":\"false\""), 1);
}

#[test]
fn an_import_that_was_saved_reads_back_the_same() {
    let line = "busbw import log --save a.json --save a.csv && busbw import a.json --format json";
    let outcome = with_log(TABLE, &format!("{{ {line} >b.json; }}")).exits(0);
    assert_eq!(
        outcome.record("a.json"),
        harness::record(&outcome.file("b.json"))
    );
    assert_eq!(outcome.file("a.csv").lines().count(), 15);
    outcome.says_once("481.2").says_once("Result: passed");
}

/// These lines follow the source of 0.11: no public log of it was to be had.
#[test]
fn nvbandwidth_0_11_gives_reasons_and_counts_local_copies_twice() {
    let log = |version: &str, more: &str| {
        format!(
            "nvbandwidth Version: {version}\nCUDA Runtime Version: 13.0 (13000)\n\
             CUDA Driver Version (API): 13.1 (13010)\n\
             Running device_local_copy_sm.\nmemcpy SM local GPU(column) bandwidth (GB/s)\n\
             0\n0 3000.00\nSUM device_local_copy_sm 3000.00\n\
             COEFFICIENT_OF_VARIATION device_local_copy_sm 0.01\n\
             Waived device_to_device_latency_tma: too old: 8.x\n\
             Running device_to_device_latency_counted.\n\
             UBLKCP device-to-device counted latency GPU(row->col) (ns)\n\
             0 1\n0 N/A 4000.00\n1 4100.00 N/A\nSUM device_to_device_latency_counted 8100.00\n\
             {more}NOTE: The reported results\n"
        )
    };
    for (version, rate) in [("v0.11.0", 1500.0), ("v0.10.0", 3000.0)] {
        let record = imported(log(version, ""), 0);
        let cases = &record["benchmarks"];
        assert_eq!(cases[0]["rows"][0]["algbw_gb_s"], rate);
        assert_eq!(
            [&cases[1]["name"], &cases[1]["waived"]],
            ["device_to_device_latency_tma", "too old: 8.x"]
        );
        assert_eq!(cases[2]["rows"][1]["time_us"], 4.1);
        assert_eq!(record["versions"]["cuda"], 13010);
    }
    imported(log("v0.11.0", "ERROR nope: Testcase nope not found!\n"), 1);

    let cell = "nvbandwidth Version: v0.11.0\n&&&& PERF nvbandwidth/new_case/GPU1/GPU0 7.5 +GB/s\n";
    for (end, code) in [
        ("&&&& nvbandwidth test PASSED\n", 0),
        ("&&&& nvbandwidth test FAILED\n", 1),
        ("", 3),
        (
            "&&&& PERF nvbandwidth/new_case/GPU99999999/GPU0 1 +GB/s\n&&&& nvbandwidth test PASSED\n",
            3,
        ),
    ] {
        let record = imported([cell, end].concat(), code);
        assert_eq!(record["benchmarks"][0]["rows"][0]["algbw_gb_s"], 7.5);
    }
}
