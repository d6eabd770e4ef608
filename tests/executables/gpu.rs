//! The NCCL backend, on the real NCCL and simulated GPUs.

use crate::harness::{COLLECTIVES, Run};

const SMALL: &str = "-b 8 -e 8K -f 32 -n 2";

#[test]
fn every_collective_is_exact_over_processes_threads_and_gpus() {
    for (processes, flags) in [(4, ""), (1, "-g 4"), (1, "-t 4 -p 1"), (2, "-t 2 -g 2")] {
        for name in COLLECTIVES {
            let outcome = Run::gpu(processes, &format!("{name} {SMALL} -r all {flags}"))
                .traced()
                .passes();
            assert_eq!(outcome.calls("exit with 0 objects"), processes, "{outcome}");
            assert_eq!(
                outcome.calls("ncclCommDestroy"),
                outcome.calls("ncclCommInit")
            );
        }
    }
}

#[test]
fn every_type_and_op_is_exact() {
    for (name, gpus) in [
        ("all_reduce", 1),
        ("all_reduce", 7),
        ("reduce", 2),
        ("reduce_scatter", 3),
    ] {
        let run = Run::gpu(
            1,
            &format!("{name} -b 1000 -e 1000 -n 1 -w 0 -d all -o all -u 1 -g {gpus}"),
        );
        // For one rank, NCCL has neither avg nor mulsum of the two 8-bit floats.
        let (outcome, refused) = (run.passes(), if gpus == 1 { 4 } else { 0 });
        assert_eq!(outcome.rows().len(), 12 * 6 - refused);
        assert_eq!(outcome.stderr.matches("is left out").count(), refused);
    }
    for name in ["all_gather", "alltoallv"] {
        assert_eq!(
            Run::gpu(3, &format!("{name} {SMALL} -d all -u 3"))
                .passes()
                .rows()
                .len(),
            12 * 3
        );
    }
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "the older releases have no Arm build"
)]
fn nccl_2_18_runs_every_collective_without_its_newer_calls() {
    for name in COLLECTIVES {
        let outcome = Run::gpu(2, &format!("{name} {SMALL} -g 2 -r 3"))
            .nccl(21803)
            .traced()
            .passes();
        outcome.says_once("nccl-library=21803");
        assert_eq!(outcome.calls("exit with 0 objects"), 2);
    }
    for (name, call) in [
        ("alltoall", "ncclAlltoAll"),
        ("gather", "ncclGather"),
        ("scatter", "ncclScatter"),
    ] {
        let outcome = Run::gpu(1, &format!("{name} {SMALL} -g 2"))
            .traced()
            .passes();
        assert!(outcome.calls(call) > 0 && outcome.calls("ncclSend") == 0);
    }
}

#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "the older releases have no Arm build"
)]
fn what_an_older_nccl_or_gpu_lacks_is_left_out_with_a_word() {
    let run = |flags| Run::gpu(2, &format!("all_reduce -b 8 -e 8 -n 1 {flags}")).traced();
    let oldest = run("-R 1 -x 1 -d all").nccl(21803).passes();
    oldest
        .says_once("-R is ignored")
        .says_once("-x 1 is ignored");
    assert_eq!(
        (
            oldest.rows().len(),
            oldest.calls("ncclCommInitRankConfig policy -2147483648")
        ),
        (10, 2)
    );
    assert_eq!(
        run("-R 2")
            .nccl(22105)
            .passes()
            .says_once("-R 2 is run as -R 1")
            .calls("ncclCommRegister"),
        4
    );
    assert_eq!(
        run("-d all")
            .env("SIM_GPU_GENERATION", "8")
            .passes()
            .rows()
            .len(),
        10
    );
    run("-d f8e4m3")
        .env("SIM_GPU_GENERATION", "8")
        .exits(5)
        .says_once("8-bit floats need");
}

#[test]
fn flags_reach_the_libraries() {
    // Each GPU runs a warm-up. Then, out of place and in place, it runs one untimed operation, the
    // timed ones, and one checked.
    let operations = |timed: usize| 2 * (1 + 2 * (2 + timed));
    for (flags, call, count) in [
        ("", "ncclAllReduce", operations(3)),
        (
            "-m 4",
            "ncclAllReduce count 16 offset 0 depth 2",
            2 * 2 * 3 * 4,
        ),
        (
            "-c 3 -w 2",
            "ncclAllReduce",
            operations(3) + 2 * (2 * 2 + 1),
        ),
        ("-u 5", "ncclAllReduce count 16 offset 20 ", operations(3)),
        ("-e 128 -i 1K", "ncclAllReduce count 16 offset 64 ", 2 * 2),
        ("-G 5", "cuGraphLaunch 3", 2 * 2 * 5),
        ("-G 5", "cuGraphLaunch 1", 2 * 2),
        ("-R 1", "ncclCommRegister", 4),
        ("-R 2", "ncclCommWindowRegister", 4),
        ("-x 2", "ncclCommInitRankConfig policy 2 ", 2),
        (
            "-g 1 -t 2 -p 1",
            "ncclCommInitRankConfig policy -2147483648 peers -2147483648 thread other",
            1,
        ),
        ("", "cuStreamCreate 1", 2),
        ("-y 1", "cuStreamCreate", 0),
        ("", "ncclMemAlloc", 4),
    ] {
        let outcome = Run::gpu(1, &format!("all_reduce -b 64 -e 64 -n 3 -g 2 {flags}"))
            .traced()
            .passes();
        assert_eq!(
            (outcome.calls(call), outcome.calls("exit with 0")),
            (count, 1),
            "{flags}: {call}"
        );
    }
    let ring = Run::gpu(2, "sendrecv -b 8 -e 8").traced().passes();
    assert_eq!(
        ring.calls("ncclCommInitRankConfig policy -2147483648 peers 2"),
        2
    );
}

#[test]
fn modes_combine_over_threads_and_processes() {
    for flags in [
        "-G 2 -R 2 -m 2",
        "-z 1 -m 2",
        "-z 2 -y 1",
        "-z 3 -I 1 -K 1",
        "--adaptive -G 2",
        "-p 1 -R 1",
    ] {
        for name in ["hypercube", "reduce_scatter"] {
            Run::gpu(
                2,
                &format!("{name} -b 1K -e 1K -n 2 -o mulsum -t 2 -g 2 {flags}"),
            )
            .passes();
        }
    }
}

#[test]
fn groups_get_communicators_of_their_own() {
    let run = Run::gpu(4, "all_gather -b 1K -e 1K -g 2").env("NCCL_TESTS_SPLIT", "DIV 2");
    assert_eq!(run.passes().says_once("Rank  5 Group  1").column(1), ["64"]);
}

fn each_rank_with(variables: &str, flags: &str) -> Run {
    let line =
        format!("exec mpirun -np 2 sh -c '{variables} exec all_reduce_perf -b 8 -e 8 {flags}'");
    Run::shell(&line.replace("RANK", "$OMPI_COMM_WORLD_RANK")).env("SIM_GPUS", "8")
}

#[test]
fn ranks_find_their_gpus() {
    let in_turn = each_rank_with("", "-t 2").passes();
    in_turn.says_once("device  3 [0000:1d:00] NVIDIA Simulated GPU");
    let only_its_own = each_rank_with("CUDA_VISIBLE_DEVICES=RANK", "").passes();
    only_its_own
        .says_once("device  0 [0000:1a:00]")
        .says_once("device  0 [0000:1b:00]");
    each_rank_with("NCCL_TESTS_DEVICE=$((7 - RANK))", "")
        .passes()
        .says_once("device  6 [0000:20:00]");
    each_rank_with("SIM_GPUS=1 NCCL_HOSTID=RANK", "").passes();
}

#[test]
fn too_few_gpus_are_refused_before_nccl_is_asked() {
    for (variables, flags, counts) in [
        ("SIM_GPUS=1", "", "2 requested but only 1 were found"),
        ("SIM_GPUS=3", "-g 2", "4 requested but only 3 were found"),
        (
            "NCCL_TESTS_DEVICE=0",
            "",
            "2 requested but only 1 were found",
        ),
        ("", "-g 9", "9 requested but only 8 were found"),
    ] {
        let outcome = each_rank_with(variables, flags).traced().exits(5);
        assert_eq!(
            outcome
                .says_once("Invalid number of GPUs")
                .says_once(counts)
                .calls("nccl"),
            0
        );
    }
}

#[test]
fn the_smallest_gpu_caps_the_size_as_in_nccl_tests() {
    let memory = "SIM_GPU_MEMORY=$((2147483648 + 6000 * (2 - RANK)))";
    for (flags, cap) in [("-b 1G -e 2G", "2000"), ("-b 1G -e 2G -c 0", "3000")] {
        let outcome = each_rank_with(memory, flags).exits(0);
        assert_eq!(
            outcome
                .says_once(&format!("Reducing maxBytes to {cap} "))
                .column(0),
            [cap]
        );
    }
}

#[test]
fn the_memory_report_shows_two_buffers_and_no_third() {
    let outcome = Run::gpu(1, "broadcast -b 8 -e 6M -i 8M -M 1").passes();
    outcome.says_once(" MB | User-Allocated 12.0 MB | Collective 0.00 B | Total  ");
}

#[test]
fn a_broken_gpu_stack_is_an_error_and_never_host_memory() {
    let run = || Run::gpu(2, "all_reduce -b 1M -e 1M").file("machine/dev/nvidia0", "");
    for (name, value, code, cause) in [
        ("SIM_GPUS", "0", 2, "CUDA error 100"),
        ("SIM_CUDA_STATUS", "803", 2, "kernel module differ"),
        ("SIM_CUDA_STATUS", "987", 2, "CUDA error 987"),
        ("SIM_CUDA_VERSION", "11080", 2, "only CUDA 11.8"),
        ("SIM_NCCL_VERSION", "21701", 3, "2.18 or later"),
        (
            "SIM_GPU_TAKEN",
            "17179000000",
            2,
            "too little GPU memory for two buffers of 1048576 bytes",
        ),
        ("SIM_GPU_MEMORY", "1000000000", 5, "too little GPU memory"),
    ] {
        run().env(name, value).exits(code).says_once(cause);
    }
    each_rank_with("SIM_NCCL_VERSION=2280RANK", "")
        .exits(3)
        .says_once("22801 here, but 22800");
    each_rank_with("SIM_GPUS=$((1 - RANK))", "")
        .exits(5)
        .says_once("though other ranks have one");
}

#[test]
fn a_missing_library_is_named() {
    let installed = |name| {
        Run::shell(&format!("PATH=$PATH:/sbin ldconfig -p | grep {name}; true"))
            .exits(0)
            .stdout
    };
    if !(installed("libcuda.so") + &installed("libnccl.so")).is_empty() {
        return crate::skip::skip("this machine has the real libraries");
    }
    let run = || Run::gpu(2, "all_reduce --backend nccl");
    run()
        .nccl_in("nowhere")
        .exits(3)
        .says_once("libnccl.so.2: cannot open");
    run()
        .env("LD_LIBRARY_PATH", "")
        .exits(2)
        .says_once("libcuda.so.1, cannot be loaded");
}

#[test]
fn nccls_log_never_splits_a_row_nor_spoils_the_json() {
    let is_whole = |line: &&str| match line.split_once(" NCCL INFO ") {
        Some((prefix, call)) => !prefix.contains("  ") && !call.contains(" float "),
        None if line.contains(" NCCL WARN ") || line.contains(" NCCL ATTN ") => {
            line.starts_with('[')
        }
        None => line.is_empty() || line.starts_with('#') || line.split_whitespace().count() == 13,
    };
    for processes in [1, 3] {
        let run = |flags| {
            Run::gpu(
                processes,
                &format!("all_reduce -b 8 -e 400 -i 8 -n 30 -t 2 {flags}"),
            )
        };
        let table = run("")
            .env("NCCL_DEBUG", "INFO")
            .env("NCCL_DEBUG_SUBSYS", "INIT,COLL")
            .passes();
        let calls = table.stdout.matches("NCCL INFO AllReduce: opCount").count();
        assert_eq!(
            (table.rows().len(), calls),
            (50, processes * 2 * (6 + 50 * 2 * 32))
        );
        assert_eq!(table.stdout.lines().find(|line| !is_whole(line)), None);

        let json = run("-e 8 --format json")
            .env("NCCL_DEBUG", "INFO")
            .env("NCCL_DEBUG_SUBSYS", "INIT,COLL")
            .exits(0);
        assert!(json.record("stdout")["status"] == "passed" && json.stderr.contains("NCCL INFO"));
    }
}
