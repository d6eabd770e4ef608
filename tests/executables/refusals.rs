//! Bad requests. Each must give one message that names the cause, exit with the right code, and
//! measure nothing.

use crate::harness::Run;

#[track_caller]
fn refused(run: Run, code: i32, cause: &str) {
    let outcome = run.exits(code);
    assert!(
        outcome
            .says_once(cause)
            .says_once(": error: ")
            .rows()
            .is_empty(),
        "{outcome}"
    );
}

#[test]
fn bad_flags() {
    for (flags, code, cause) in [
        ("--bogus", 6, "'--bogus'"),
        ("-q", 6, "'-q'"),
        ("stray", 6, "'stray'"),
        ("-n", 6, "a value is required"),
        ("-d flaot", 6, "expected int8, uint8"),
        ("-o product", 6, "expected sum, prod"),
        ("-n 0", 6, "from 1 to"),
        ("-n 1.5", 6, "'1.5'"),
        ("-w -1", 6, "from 0 to"),
        ("-z 4", 6, "from 0 to 3"),
        ("-G 1 -y 1", 6, "default stream"),
        ("-I 1 -n 2000000", 6, "at most 1000000"),
        ("--save r.txt", 6, ".json or .csv"),
        ("--save r.json -J r.json", 6, "different names"),
        ("-b 8B", 255, "invalid size specified for 'minbytes'"),
        ("-e 1T", 255, "invalid size specified for 'maxbytes'"),
        ("-i -1", 255, "invalid size specified for 'stepBytes'"),
        ("-b 2M -e 1M", 255, "2097152 > 1048576"),
        ("-b 8 -i 0", 255, "never grows"),
        ("-D 1", 255, "needs symmetric registration"),
        ("-D 5 -R 2", 5, "not supported"),
        ("-D 1 -R 2 -o max", 5, "only add"),
    ] {
        refused(Run::host(1, &format!("all_reduce {flags}")), code, cause);
    }
}

#[test]
fn bad_variables() {
    for (name, value) in [
        ("NCCL_TESTS_SPLIT", "MOD 0"),
        ("NCCL_TESTS_SPLIT_MASK", "xyz"),
        ("NCCL_TESTS_MIN_BW", "fast"),
        ("NCCL_TESTS_DEVICE", "-2"),
        ("NCCL_TESTS_ALLTOALLV_SPREAD", "nan"),
        ("BUSBW_REQUIRE_GPU", "yes"),
    ] {
        refused(
            Run::host(1, "alltoallv").env(name, value),
            6,
            &format!("{name} is '{value}'"),
        );
    }
}

#[test]
fn many_ranks_complain_once() {
    refused(Run::host(4, "all_reduce -d flaot"), 6, "'flaot'");
    refused(Run::host(4, "all_reduce -b 8B"), 255, "invalid size");
    refused(Run::host(4, "reduce -r 4"), 6, "not one of the 4 ranks");
    let help = Run::host(4, "all_reduce -h").exits(0);
    assert!(help.says_once("--minbytes").stderr.is_empty());
}

#[test]
fn gpu_flags_in_host_memory() {
    for flag in ["-t", "-g", "-G", "-R", "-x", "-y", "-p", "-M"] {
        refused(
            Run::host(1, &format!("all_reduce {flag} 2")),
            6,
            &format!("{flag} needs GPUs"),
        );
    }
    Run::host(
        1,
        "all_reduce -b 8 -e 8 -t 1 -g 1 -G 0 -R 0 -y 0 -p 0 -M 0 -D 0",
    )
    .passes();
}

#[test]
fn host_memory_where_gpus_are_required() {
    let required = |run: Run| run.env("BUSBW_REQUIRE_GPU", "1");
    refused(
        required(Run::host(2, "all_reduce")),
        5,
        "no NVIDIA GPU was found",
    );
    refused(
        required(Run::gpu(1, "all_reduce --backend mpi")),
        5,
        "--backend mpi measures host memory",
    );
    required(Run::gpu(1, "all_reduce -b 8 -e 8")).passes();
    Run::gpu(1, "all_reduce -b 8 -e 8 --backend mpi")
        .passes()
        .says_once("] host memory");
}

#[test]
fn too_little_host_memory() {
    let small = Run::host(2, "all_reduce -b 1G -e 1G")
        .file("machine/proc/meminfo", "MemAvailable: 4000000 kB");
    refused(small, 5, "too little host memory for 1073741824 bytes");
    refused(
        Run::host(2, "all_reduce -b 8 -e 1e18"),
        5,
        "too little host memory for buffers of",
    );
}

#[test]
fn a_path_that_cannot_be_written() {
    for flag in ["--save", "-J"] {
        refused(
            Run::host(2, &format!("all_reduce {flag} missing/r.json")),
            6,
            "cannot write missing/r.json",
        );
    }
    refused(
        Run::host(1, "all_reduce --save r.csv").file("r.csv/x", ""),
        6,
        "cannot write r.csv",
    );
}

#[test]
fn ranks_with_different_arguments() {
    let two = |second| {
        Run::shell(&format!(
            "exec mpirun -np 2 all_reduce_perf -b 8 -e 8 : -np 1 {second}"
        ))
    };
    refused(
        two("all_reduce_perf -b 8 -e 16"),
        6,
        "max_bytes is 16 here, but 8 for rank 0",
    );
    refused(
        two("reduce_perf -b 8 -e 8"),
        6,
        "different arguments: collective",
    );
    refused(
        two("env NCCL_TESTS_SPLIT=%2 all_reduce_perf -b 8 -e 8"),
        6,
        "different arguments: split",
    );
    refused(two("all_reduce_perf --bogus"), 6, "rank 2 (host");
    two("all_reduce_perf -e8 --minb=010e-1K -b 8 --save own.json").passes();
}

#[test]
fn a_bad_traffic_matrix() {
    for (matrix, flags, cause) in [
        (
            &b"1 2\n3 4"[..],
            "-b 1K -e 1K",
            "has 2 rows, but there are 3 ranks",
        ),
        (b"0 0 0\n0 0 2048\n0 0 0", "-b 1K -e 1K", "move 2048 bytes"),
        (b"0 0 0\n0 0 0\n0 0 0", "-b 1K -e 2K", "no sweep"),
        (b"0 0 0\n0 x 0\n0 0 0", "", "'x' in line 2"),
        (b"\xff\xfe0\x00", "", "UTF-8 text"),
    ] {
        let run = Run::host(3, &format!("alltoallv {flags}")).file("m", matrix);
        refused(run.env("NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "m"), 1, cause);
    }
    let endless = Run::host(1, "alltoallv").env("NCCL_TESTS_ALLTOALLV_MATRIX_FILE", "/dev/zero");
    refused(endless, 1, "over 256 MiB");
}

#[test]
fn a_refused_run_does_not_leave_an_earlier_pass_behind() {
    let outcome =
        Run::shell("all_reduce_perf -b 8 -e 8 --save r.json && all_reduce_perf -g 2 --save r.json")
            .exits(6);
    let record = outcome.record("r.json");
    assert!(
        record["status"] == "aborted" && record["findings"][1]["code"] == "usage_error",
        "{record}"
    );
}
