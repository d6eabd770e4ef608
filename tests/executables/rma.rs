//! `-H`: collectives made of one-sided puts, which the real NCCL has accepted.

use crate::harness::{RELEASES, Run, rows};
use crate::proof::{on_hosts, seen};
use crate::trees::Tree;

const SERVED: [&str; 6] = [
    "sendrecv",
    "alltoall",
    "all_gather",
    "broadcast",
    "gather",
    "scatter",
];
const SIZES: &str = "-R 2 -b 4 -e 16K -f 64 -n 2";

#[test]
fn each_collective_is_right_with_puts_alone() {
    for name in SERVED {
        let command = format!("{name} {SIZES} -g 3 -H 2 -r all -u 1 --save r.json");
        let outcome = Run::gpu(1, &command).traced().passes();
        let record = outcome.record("r.json");
        assert_eq!(record["benchmarks"][0]["sweep"]["rma_contexts"], 2);
        assert!(rows(&record).iter().all(|row| row["failed_checks"] == 0));
        let trace = outcome.file("trace");
        let calls = trace.lines().filter(|line| line.contains(" count "));
        assert!(calls.clone().all(|line| line.starts_with("ncclPutSignal")));
        for context in [" context 0", " context 1"] {
            assert!(calls.clone().any(|line| line.ends_with(context)), "{name}");
        }
    }
}

#[test]
fn no_put_lands_before_its_receiver_has_filled_its_buffer() {
    // The root has the most memory to fill, and no sender waits for it.
    let outcome = Run::gpu(3, "gather -R 2 -H 1 -b 3M -e 3M -n 1 -c 5").passes();
    assert_eq!(outcome.column(12), ["0"]);
}

#[test]
fn graphs_groups_and_threads_take_puts() {
    for flags in ["-G 2 -g 2", "-m 3 -t 2"] {
        let outcome = Run::gpu(1, &format!("all_gather {SIZES} -H 1 {flags}")).passes();
        assert_eq!(outcome.column(12), ["0"; 3]);
    }
}

#[test]
fn a_put_that_is_wrong_or_empty_is_found() {
    for (name, fault) in [("scatter", "flip"), ("alltoall", "drop")] {
        let run = Run::gpu(1, &format!("{name} -R 2 -H 1 -g 2 -b 1K -e 1K -n 1"));
        let outcome = run.fault(fault, Some(0)).exits(7);
        assert!(outcome.stderr.contains("wrong data at rank"), "{outcome}");
    }
}

#[test]
fn puts_between_hosts_prove_the_wire() {
    let tree = Tree::dgx();
    let command = format!("exec alltoall_perf {SIZES} -H 1 --transport infiniband --save r.json");
    let Some(run) = on_hosts(&[&tree, &tree], &command) else {
        return;
    };
    let outcome = run.passes();
    let (transport, findings) = seen(&outcome);
    assert_eq!(
        (&transport[1], &transport[2], &*findings),
        (&"infiniband".into(), &true.into(), ""),
        "{outcome}"
    );
}

#[test]
fn what_cannot_run_is_refused_with_nccl_tests_codes() {
    for (command, code, cause) in [
        ("alltoall -H 1", 255, "needs symmetric registration"),
        ("alltoall -H 1 -R 2 -D 1", 255, "cannot be used together"),
        ("alltoall -H 5000 -R 2", 255, "at most 1024 contexts"),
        ("all_reduce -H 1 -R 2", 5, "has no host RMA"),
        ("alltoallv -H 1 -R 2", 5, "has no host RMA"),
    ] {
        Run::gpu(1, command).exits(code).says_once(cause);
    }
    let run = |flags| Run::gpu(1, &format!("alltoall -R 2 -g 2 -b 1K -e 1K {flags}"));
    for &release in RELEASES.iter().filter(|&&release| release < 22900) {
        run("-H 1")
            .nccl(release)
            .exits(255)
            .says_once("needs NCCL 2.29");
    }
    let before_contexts = run("-H 2").env("SIM_NCCL_VERSION", "23007");
    before_contexts.exits(255).says_once("needs NCCL 2.31");
    let no_windows = run("-H 1").env("NCCL_WIN_ENABLE", "0");
    no_windows
        .exits(6)
        .says_once("not supported on this system");
}
