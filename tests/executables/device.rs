//! `-D` and `-V`: our kernels in the place of NCCL's.

use crate::expert::gpu_nodes;
use crate::harness::{RELEASES, Run};

/// The sizes include one that is shorter than a vector, and are unaligned at both ends.
const SIZES: &str = "-b 24 -e 100000 -f 61 -n 1 -w 0 -u 1 -R 2 -V 2";

#[test]
fn each_kernel_is_exact_for_each_type_that_it_takes() {
    for (name, number, types) in [
        ("all_reduce", 1, 9),
        ("all_reduce", 2, 9),
        ("all_reduce", 3, 2),
        ("all_reduce", 4, 2),
        ("alltoall", 1, 12),
        ("alltoall", 2, 12),
    ] {
        let outcome = Run::gpu(3, &format!("{name} {SIZES} -d all -D {number}"))
            .traced()
            .passes();
        assert_eq!(outcome.rows().len(), 3 * types);
        assert_eq!(outcome.calls("ncclAll"), 0);
        assert_eq!(outcome.calls("exit with 0 objects"), 3);
    }
}

#[test]
fn kernels_work_in_graphs_and_for_several_gpus_of_a_process() {
    for flags in ["-D 2 -g 2 -G 2", "-D 4 -t 2 -m 2"] {
        let outcome = Run::gpu(2, &format!("all_reduce {SIZES} {flags} --save r.json")).passes();
        assert_eq!(
            outcome.record("r.json")["benchmarks"][0]["sweep"]["device_kernel"]["blocks"],
            2
        );
    }
}

#[test]
fn an_all_to_all_puts_to_all_or_only_to_other_nodes() {
    for (flags, to_own_node) in [("-D 3 -n 3", true), ("-D 4 -G 2", false)] {
        let outcome = gpu_nodes(2, 2, &format!("alltoall {SIZES} {flags} --save r.json"))
            .traced()
            .passes();
        assert!(outcome.calls("put 0 2 ") > 0 && (outcome.calls("put 0 1 ") > 0) == to_own_node);
        assert_eq!(outcome.record("r.json")["transport"]["gin"], "gdaki");
    }
}

#[test]
fn faults_are_caught_and_what_cannot_run_is_refused() {
    let one_node = |flags: &str| Run::gpu(2, &format!("all_reduce -b 1K -e 1K -R 2 -V 1 {flags}"));
    one_node("-D 2").fault("flip", Some(0)).exits(7);
    one_node("-D 1 -T 1").fault("hang", Some(1)).exits(4);
    one_node("-D 3")
        .env("SIM_MULTICAST", "0")
        .exits(6)
        .says_once("needs multimem");
    for &release in RELEASES.iter().filter(|&&release| release < 22902) {
        let run = one_node("-D 1").nccl(release);
        run.exits(6).says_once("Install NCCL 2.29.2");
    }
    one_node("-D 3 -d half")
        .exits(5)
        .says_once("no kernel for half");
    let nodes = |command| gpu_nodes(2, 1, command).env("SIM_GIN", "0").exits(6);
    nodes("alltoall -b 1K -e 1K -R 2 -D 1").says_once("needs load and store between all ranks");
    nodes("alltoall -b 1K -e 1K -R 2 -D 3").says_once("offers no GPU-initiated networking");
}
