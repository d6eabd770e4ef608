//! The exact layout of standard output, including spaces.

use regex::Regex;

use crate::harness::Run;

/// Digits, and the blanks before them, vary from run to run; the columns do not.
fn layout(text: &str) -> Vec<String> {
    let figure = Regex::new(r" +[0-9.]+").unwrap();
    let masked = |line: &str| {
        figure
            .replace_all(line, |found: &regex::Captures| "9".repeat(found[0].len()))
            .into()
    };
    text.lines().map(masked).collect()
}

#[test]
fn the_whole_output_is_that_of_nccl_tests() {
    let outcome = Run::gpu(2, "reduce -b 8 -e 1K -f 128 -r 1 -d half -o max").passes();
    let varying =
        Regex::new(r"Pid +\d+ on +\S+|(?m)(^# Avg bus bandwidth    : )[0-9.e-]+").unwrap();
    let found = varying.replace_all(&outcome.stdout, "${1}X");
    let expected = "\
# nccl-tests version 2.21.1 nccl-headers=23207 nccl-library=23207
# Collective test starting: reduce_perf
# nThread 1 nGpus 1 minBytes 8 maxBytes 1024 step: 128(factor) warmup iters: 1 iters: 20 agg iters: 1 validation: 1 graph: 0 unalign: 0
#
# Using devices
#  Rank  0 Group  0 X device  0 [0000:1a:00] NVIDIA Simulated GPU
#  Rank  1 Group  0 X device  1 [0000:1b:00] NVIDIA Simulated GPU
#
#                                                              out-of-place                       in-place··········
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong·
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)·········
           8             4      half     max       1     1.00    1.00    1.00       0     1.00    1.00    1.00       0
        1024           512      half     max       1     1.00    1.00    1.00       0     1.00    1.00    1.00       0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : X·
#
# Collective test concluded: reduce_perf
#

"
    .replace('·', " ");
    assert_eq!(layout(&found), layout(&expected));
    let comments = |text: &str| {
        Vec::from_iter(
            text.lines()
                .filter(|l| l.starts_with('#'))
                .map(String::from),
        )
    };
    assert_eq!(comments(&found), comments(&expected));
    assert_eq!(outcome.stderr, "");
}

#[test]
fn headings_and_rows_line_up_with_a_real_run_of_nccl_tests() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../shared/samples/nccl-2.18.2-all_reduce.txt"
    );
    let Ok(sample) = std::fs::read_to_string(path) else {
        return crate::skip::skip(format!("{path} is not here"));
    };
    let ours = Run::host(2, "all_reduce -b 1M -e 1M").passes();
    assert_eq!(layout(&ours.stdout)[7..12], layout(&sample)[7..12]);
}

#[test]
fn options_add_their_lines_and_columns() {
    let outcome = Run::gpu(
        1,
        "hypercube -g 2 -b 64 -e 64 -c 0 -C 1 -S 1 -I 1 -K 2 -z 3 -p 1",
    )
    .exits(0);
    let half = "cputime   algbw   busbw  #wrong    i_min    i_max    i_p99    i_cv%";
    outcome
        .says_once("step: 1048576(bytes) ")
        .says_once("\n# Blocking Enabled: wait and barrier after each outer iteration (-n); time excludes barrier \n")
        .says_once("max over process rows; summary skips first 2 iterations \n# Parallel Init Enabled:")
        .says_once(&format!("\n#{:65}out-of-place (+ per-iteration){:32}in-place (+ per-iteration)\n", "", ""))
        .says_once(&format!("root  {half}  {half}           timestamp\n"))
        .says_once("(%)   %Y-%m-%d %H:%M:%S\n");
    let half = r"[ 0-9.]{25}    N/A[ 0-9.]{36}";
    let row = format!(
        r"(?m)^ {{10}}64 {{13}}8     float {{14}}-1{half}{half}  \d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d$"
    );
    assert!(
        Regex::new(&row).unwrap().is_match(&outcome.stdout),
        "{outcome}"
    );
}

#[test]
fn sizes_and_loops_follow_the_flags() {
    let sizes = |flags| {
        Run::host(1, &format!("broadcast -d int8 {flags}"))
            .passes()
            .column(0)
            .join(" ")
    };
    assert_eq!(sizes("-b 0 -e 4 -f 2"), "0 1 2 4");
    assert_eq!(sizes("-b 0 -e 2M"), "0 1048576 2097152");
    assert_eq!(
        sizes("-b8 --maxb=0x20 --stepf 02 -N 2 --iters=5 --b 1"),
        "8 16 32 8 16 32"
    );
    assert_eq!(sizes("-n 1"), "33554432");

    let outcome = Run::host(2, "reduce -b 8 -e 16 -f 2 -d ALL -o all -r -1").passes();
    let cases = Vec::from_iter(
        outcome
            .rows()
            .iter()
            .map(|row| [row[2], row[3], row[4], row[0]].join(" ")),
    );
    assert_eq!(
        cases[..5],
        [
            "int8 sum 0 8",
            "int8 sum 0 16",
            "int8 sum 1 8",
            "int8 sum 1 16",
            "int8 prod 0 8"
        ]
    );
    assert_eq!(cases[24], "uint8 sum 0 8");
}

#[test]
fn flags_that_conflict_are_switched_off_with_a_word() {
    let outcome = Run::gpu(1, "all_reduce -b 8 -e 8 -G 1 -I 1 -K 1 -z 3 -J out.txt").passes();
    for flag in ["-I", "-K", "-z", "-J"] {
        outcome.says_once(&format!("warning: {flag} is ignored"));
    }
    assert_eq!(outcome.rows()[0].len(), 13);
}

#[test]
fn an_alias_shows_under_its_own_name() {
    let run = Run::shell(
        "ln -s $(command -v gather_perf) gather_perf_mpi && ./gather_perf_mpi -b 16 -e 16",
    );
    run.passes()
        .says_once("starting: gather_perf_mpi\n")
        .says_once("concluded: gather_perf_mpi\n");
}

#[test]
fn help_may_be_cut_to_one_letter() {
    let outcome = Run::shell("all_reduce_perf --h").exits(0);
    assert!(outcome.stdout.contains("--minbytes"), "{outcome}");
}
