//! The MPI backend, on the real library.

use crate::harness::{COLLECTIVES, Run, assert_close, number, rows};

/// Bytes, count, algbw over bytes per time, and busbw over algbw, for floats: nccl-tests' table.
fn expected(name: &str, size: f64, n: f64) -> [f64; 4] {
    let (whole, share) = ((size / 4.0).floor(), (size / n / 16.0).floor() * 4.0);
    let others = (n - 1.0) / n;
    match name {
        "all_reduce" => [whole * 4.0, whole, 1.0, 2.0 * others],
        "reduce" | "broadcast" | "sendrecv" => [whole * 4.0, whole, 1.0, 1.0],
        "hypercube" => [share * 4.0 * n, share, others, 1.0],
        _ => [share * 4.0 * n, share, 1.0, others],
    }
}

fn every_collective_type_op_and_root(ranks: usize) {
    for name in COLLECTIVES {
        if name == "hypercube" && !ranks.is_power_of_two() {
            continue;
        }
        let flags = "-b 10 -e 49000 -f 70 -n 1 -w 0 -d all -o all -r all --save r.json";
        let run = Run::host(ranks, &format!("{name} {flags}"));
        let record = run
            .env("NCCL_TESTS_ALLTOALLV_SPREAD", "0")
            .passes()
            .record("r.json");
        let ops = if name.contains("reduce") || name == "sendrecv" {
            6
        } else {
            1
        };
        let roots = if ["reduce", "broadcast", "gather", "scatter"].contains(&name) {
            ranks
        } else {
            1
        };
        assert_eq!(rows(&record).len(), 12 * ops * roots * 3 * 2, "{name}");

        let floats = rows(&record).iter().filter(|row| row["type"] == "float");
        for (row, size) in floats.zip([10.0, 10.0, 700.0, 700.0, 49000.0, 49000.0]) {
            let [bytes, count, alg_factor, bus_factor] = expected(name, size, ranks as f64);
            assert_eq!(
                (number(&row["bytes"]), number(&row["count"])),
                (bytes, count),
                "{name}"
            );
            let algbw = alg_factor * bytes / 1e9 / (number(&row["time_us"]) / 1e6);
            assert_close(number(&row["algbw_gb_s"]), algbw);
            assert_close(number(&row["busbw_gb_s"]), algbw * bus_factor);
            let undefined =
                row["in_place"] == true && (name == "sendrecv" || name.starts_with("alltoall"));
            assert_eq!(row["wrong"].as_u64(), (!undefined).then_some(0), "{name}");
        }
    }
}

#[test]
fn everything_is_exact_with_one_two_and_three_ranks() {
    (1..=3).for_each(every_collective_type_op_and_root);
}

#[test]
fn everything_is_exact_with_four_and_five_ranks() {
    (4..=5).for_each(every_collective_type_op_and_root);
}

#[test]
fn narrow_types_are_exact_with_more_ranks_than_they_can_count() {
    Run::host(20, "all_reduce -b 20K -e 20K -n 1 -w 0 -d all -o all").passes();
}

#[test]
fn timing_flags_keep_the_data_right() {
    for flags in [
        "-u 1 -d all -c 3",
        "-m 3 -z 1",
        "-z 2 -I 1",
        "-z 3 -I 1 -m 2",
        "-w 0 -N 2",
    ] {
        for name in ["reduce_scatter", "alltoallv"] {
            Run::host(3, &format!("{name} -b 1K -e 1M -f 32 -n 2 {flags}")).passes();
        }
    }
}

#[test]
fn counts_above_two_to_the_31_are_exact() {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let available = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"));
    if available
        .unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()
        .unwrap()
        < 14 << 20
    {
        return crate::skip::skip("it needs 14 GiB of memory");
    }
    // One collective is split into several calls, and the other into several messages. Unit tests
    // cover every split at a small limit.
    for name in ["all_reduce", "sendrecv"] {
        let outcome = Run::host(
            2,
            &format!("{name} -b 2097156K -e 2097156K -d uint8 -n 1 -w 0"),
        )
        .passes();
        assert_eq!(outcome.column(1), ["2147487744"]);
    }
}

#[test]
fn the_timed_loop_allocates_nothing() {
    for name in ["all_reduce", "alltoallv"] {
        let allocations = |iterations| {
            let run = Run::host(1, &format!("{name} -b 1K -e 1K -c 0 -m 2 -n {iterations}"));
            let trace = run.traced().exits(0).file("trace");
            trace.lines().next().unwrap().to_owned()
        };
        assert!(allocations(5).contains("allocations"));
        assert_eq!(allocations(5), allocations(500));
    }
}

#[test]
fn groups_run_side_by_side_with_their_own_rank_count() {
    let run = Run::host(4, "all_gather -b 1K -e 1K --save r.json").env("NCCL_TESTS_SPLIT", "MOD 2");
    let outcome = run.passes();
    outcome
        .says_once("Rank  2 Group  0")
        .says_once("Rank  3 Group  1");
    assert_eq!(outcome.column(1), ["128"]);
    assert_eq!(outcome.record("r.json")["benchmarks"][0]["group_size"], 2);

    let uneven = Run::host(5, "broadcast -b 1K -e 1K -r all").env("NCCL_TESTS_SPLIT_MASK", "0x1");
    assert_eq!(
        uneven.passes().says_once("groups differ in size").column(4),
        ["0", "1"]
    );
}

#[test]
fn a_traffic_matrix_sets_the_size_and_each_ranks_share() {
    let outcome = Run::host(3, "alltoallv -b 1M -e 1M")
        .file(
            "m.txt",
            "0 100 200 9\r\n1000 0 0 9\r\n500 0 50 9\r\n9 9 9 9\r\n",
        )
        .env("NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "m.txt")
        .env("NCCL_TESTS_ALLTOALLV_MATRIX_SCALE", "2")
        .env("NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY", "1")
        .passes();
    assert_eq!(outcome.rows()[0][..2], ["2992", "0"]);
    for line in [
        "mode=matrix nranks=3 matrix_dim=4 scale=2.000",
        "#   rank=0 send_bytes=592 recv_bytes=2992",
    ] {
        assert_eq!(outcome.stdout.matches(line).count(), 2, "{outcome}");
    }
}

#[test]
fn a_hypercube_of_three_measures_nothing_and_does_not_pass() {
    let outcome = Run::host(3, "hypercube -b 1K -e 1K --save r.json").exits(0);
    assert!(
        outcome
            .says_once("nRanks 3 is not a power of 2, skipping")
            .rows()
            .is_empty()
    );
    assert_eq!(outcome.record("r.json")["status"], "inconclusive");
    Run::host(3, "hypercube -b 1K -e 1K")
        .env("NCCL_TESTS_MIN_BW", "0.001")
        .exits(7);
}

#[test]
fn the_largest_size_shrinks_to_the_memory_that_there_is() {
    let run = Run::host(2, "all_reduce -b 256K -e 1G -f 2 -n 1");
    let outcome = run
        .file("machine/proc/meminfo", "MemAvailable: 139264 kB\n")
        .passes();
    outcome.says_once("#\n# Reducing maxBytes to 1048576 due to memory limitation\n");
    assert_eq!(outcome.column(0), ["262144", "524288", "1048576"]);
}
