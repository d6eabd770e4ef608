//! Injected faults. Each must be detected, be reported once, and end the whole job.

use regex::Regex;

use crate::harness::{BACKENDS, COLLECTIVES, Run, eventually, number, record, rows};

#[test]
fn a_flipped_bit_is_caught_in_every_collective_and_backend() {
    let message = Regex::new(
        r"rank 1 \(host \S+\), element 3: expected \S+ \(0x(\w+)\), found \S+ \(0x(\w+)\)",
    )
    .unwrap();
    for backend in BACKENDS {
        for name in COLLECTIVES {
            let root = usize::from(name == "reduce" || name == "gather");
            let run = backend(
                2,
                &format!("{name} -b 4K -e 4K -n 1 -r {root} --save r.json"),
            );
            let outcome = run.fault("flip", Some(1)).exits(7);
            let bits = message
                .captures(&outcome.stderr)
                .unwrap_or_else(|| panic!("{outcome}"));
            let [expected, found] =
                [1, 2].map(|group| u32::from_str_radix(&bits[group], 16).unwrap());
            assert_eq!(expected ^ found, 4, "{outcome}");

            let record = outcome.says_once(" FAILED\n").record("r.json");
            assert!(
                record["status"] == "failed" && rows(&record)[0]["wrong"] == 1,
                "{record}"
            );
            let finding = record["findings"].as_array().unwrap().last().unwrap();
            assert!(
                finding["code"] == "wrong_data" && finding["host"] == record["ranks"][1]["host"]
            );
        }
    }
}

#[test]
fn a_flipped_bit_is_caught_in_every_type_and_traced_to_its_gpu() {
    let run = Run::gpu(
        2,
        "all_reduce -b 256 -e 256 -n 1 -t 2 -g 2 -d all -o all -G 1 -u 1",
    );
    let outcome = run.fault("flip", Some(7)).exits(7);
    assert!(
        outcome
            .rows()
            .iter()
            .all(|row| row[8] == "1" && row[12] == "1"),
        "{outcome}"
    );
    outcome.says_once("# Out of bounds values : 144 FAILED");
    let reports = Regex::new(r"wrong data at rank 7 .*, element 3:").unwrap();
    assert_eq!(
        reports.find_iter(&outcome.stderr).count(),
        20,
        "findings are bounded"
    );
}

#[test]
fn a_collective_that_delivers_nothing_is_wrong_in_every_element() {
    for backend in BACKENDS {
        let outcome = backend(2, "all_gather -b 4K -e 4K -c 5")
            .fault("drop", None)
            .exits(7);
        assert_eq!(
            (outcome.column(8), outcome.column(12)),
            (vec!["2048"], vec!["1024"])
        );
        outcome.says_once("# Out of bounds values : 4 FAILED");
    }
}

#[test]
fn without_checking_nothing_is_claimed() {
    let outcome = Run::gpu(2, "all_reduce -b 4K -e 4K -c 0 --save r.json")
        .fault("flip", None)
        .exits(0);
    assert_eq!(outcome.column(8), ["N/A"]);
    assert!(
        rows(&outcome.record("r.json"))
            .iter()
            .all(|row| row["wrong"].is_null())
    );
}

#[test]
fn one_ranks_error_ends_the_job_and_is_told_once() {
    for (fault, rank, cause) in [
        ("init-error", Some(2), "planted init error"),
        ("init-error", None, "planted init error"),
        ("call-error", None, "planted call error"),
        ("async-error", Some(3), "planted lost connection"),
    ] {
        let run = Run::gpu(3, "all_reduce -b 8 -e 8 -t 2 -p 1 --save r.json");

        let outcome = run.fault(fault, rank).exits(3);
        outcome.says_once(cause).says_once("Test NCCL failure");
        let record = outcome.record("r.json");
        assert_eq!(record["status"], "aborted");
        assert!(record["findings"].to_string().contains(cause), "{record}");
        assert_eq!(
            record["ranks"][5]["rank"], 5,
            "what came before the error is saved"
        );
    }
    let outcome = Run::host(3, "all_reduce -b 8 -e 8")
        .fault("call-error", Some(1))
        .exits(1);
    outcome
        .says_once("error: MPI rank 1 (host")
        .says_once("MPI_Allreduce returned");
}

#[test]
fn a_rank_that_hangs_times_out() {
    for backend in BACKENDS {
        let outcome = backend(3, "all_reduce -b 8 -e 8 -T 1 --save r.json")
            .fault("hang", Some(1))
            .exits(4);
        outcome
            .says_once("did not finish within 1 s")
            .says_once("Test timeout");
        assert_eq!(outcome.record("r.json")["status"], "aborted");
    }
}

/// Only lower bounds are asserted on times, and a busy machine cannot break those.
#[test]
fn the_time_covers_the_slowest_rank_and_names_it() {
    for backend in BACKENDS {
        let run = backend(3, "all_reduce -b 8 -e 8 -n 1 -c 0 -I 1 -a 3 --format json");
        let record = run
            .fault("slow", Some(2))
            .env("SIM_DELAY_US", "300000")
            .exits(0)
            .record("stdout");
        for row in rows(&record) {
            assert!(
                row["slowest_rank"] == 2 && number(&row["time_us"]) >= 300_000.0,
                "{row}"
            );
            assert!(
                number(&row["per_iteration"]["p50_us"]) >= 300_000.0,
                "{row}"
            );
        }
    }
}

#[test]
fn every_mode_divides_the_time_by_the_operations_that_it_ran() {
    for (flags, operations) in [
        ("-n 4", 4),
        ("-n 2 -m 3", 6),
        ("-n 2 -G 3", 6),
        ("-n 2 -m 2 -z 3", 4),
        ("-n 3 -z 1", 3),
    ] {
        let run = Run::gpu(
            1,
            &format!("all_reduce -b 8 -e 8 -c 0 -w 0 --format json {flags}"),
        );
        let run = run.fault("slow", None).env("SIM_DELAY_US", "20000");
        let started = std::time::Instant::now();
        let record = run.exits(0).record("stdout");
        let times = Vec::from_iter(rows(&record).iter().map(|row| number(&row["time_us"])));
        assert!(
            times.iter().all(|&time_us| time_us >= 20_000.0),
            "{flags}: {times:?}"
        );
        let claimed_us = times.iter().sum::<f64>() * f64::from(operations);
        assert!(
            claimed_us <= started.elapsed().as_micros() as f64,
            "{flags}: {times:?}"
        );
    }
}

#[test]
fn an_endless_run_saves_as_it_goes_in_bounded_space_and_never_says_passed() {
    let running = Run::host(1, "all_reduce -b 8 -e 64 -f 2 -N 0 -n 1000 --save r.json").start();
    let saved = eventually(|| {
        let record = record(&std::fs::read_to_string(running.path("r.json")).ok()?);
        record["benchmarks"][0]["rows"][7]["cycles"]
            .is_object()
            .then_some(record)
    });
    running.terminate();
    assert_eq!(saved.unwrap()["status"], "running");
    let outcome = running.exits(128 + libc::SIGTERM);
    let record = outcome.says_once("stopped by SIGTERM").record("r.json");
    assert!(record["status"] == "aborted" && rows(&record).len() == 8);
    let cycles = outcome
        .column(0)
        .into_iter()
        .filter(|&size| size == "64")
        .count();
    assert_eq!(rows(&record)[7]["cycles"]["count"], cycles);
}

#[test]
fn a_closed_pipe_ends_the_run_with_its_rows_saved() {
    let run = Run::shell(
        "all_reduce_perf -b 8 -e 8 -N 0 --save r.json | head -n 20; exit ${PIPESTATUS[0]}",
    );
    let record = run
        .exits(1)
        .says_once("cannot write to standard output")
        .record("r.json");
    assert!(record["status"] == "aborted" && rows(&record).len() == 2);
}

#[test]
fn a_file_that_can_no_longer_be_written_fails_the_run_but_spares_the_others() {
    let run = Run::host(
        1,
        "all_reduce -b 8 -e 8 -n 1 --save gone/r.json --save r.json",
    )
    .file("gone/x", "");
    let running = run
        .fault("slow", None)
        .env("SIM_DELAY_US", "500000")
        .start();
    eventually(|| running.path("r.json").exists().then_some(())).unwrap();
    std::fs::rename(running.path("gone"), running.path("moved")).unwrap();
    let record = running
        .exits(1)
        .says_once("cannot write gone/r.json")
        .record("r.json");
    assert!(record["status"] == "aborted" && !rows(&record).is_empty());
}

#[test]
fn the_log_of_a_job_that_hangs_still_comes_out() {
    let run = Run::gpu(2, "all_reduce -b 8 -e 8")
        .env("NCCL_DEBUG", "INFO")
        .env("NCCL_DEBUG_SUBSYS", "ALL");
    let running = run.fault("hang", None).start();
    let logged = || std::fs::read_to_string(running.path("stdout")).unwrap();
    let seen = eventually(|| {
        logged()
            .contains("[1] NCCL INFO AllReduce: opCount")
            .then_some(())
    });
    running.terminate();
    running.exits(1);
    assert!(seen.is_some());
}
