//! `dispatch_combine_perf` on real MPI, on simulated GPUs, and across hosts.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::fixtures;
use crate::harness::{RELEASES, Run, RunOutput, assert_close, codes, number, rows};
use crate::launchers::in_rig;
use crate::proof::on_hosts;
use crate::trees::Tree;

/// The row size is not a multiple of a scale block, a cache line, or a warp's vectors.
const SMALL: &str =
    "--num-tokens 21 --hidden 288 --num-topk 5 --expert-alignment 4 -n 2 -w 1 --save r.json";
const AWKWARD: &str = "--masked-ratio 0.3 --num-bias 2 --seed 7";

fn command(experts: usize, flags: &str) -> String {
    format!("dispatch_combine {SMALL} --num-experts {experts} {flags}")
}

/// nvcc and NCCL's real headers, with a cache that the tests share.
pub fn with_nvcc(run: Run) -> Run {
    let tools = fixtures::folder().join("tools/nvidia");
    run.env("CUDA_HOME", tools.join("cu13"))
        .env("NCCL_HOME", tools.join("nccl"))
        .env("XDG_CACHE_HOME", fixtures::folder().join("cache"))
}

/// Simulated GPUs with GIN, which NCCL sees as `nodes` hosts.
pub fn gpu_nodes(nodes: usize, each: usize, command: &str) -> Run {
    static ONE_COMPILER: LazyLock<()> = LazyLock::new(|| {
        let first = Run::gpu(1, "alltoall -b 8 -e 8 -R 2 -D 3 -n 1").env("SIM_GIN", "3");
        with_nvcc(first).passes();
    });
    *ONE_COMPILER;
    let (name, flags) = command.split_once(' ').unwrap();
    let node = |node| format!("-np {each} env NCCL_HOSTID=node{node} {name}_perf {flags}");
    let line = format!(
        "exec mpirun {}",
        Vec::from_iter((0..nodes).map(node)).join(" : ")
    );
    with_nvcc(Run::shell(&line))
        .env("SIM_GPUS", "8")
        .env("SIM_GIN", "3")
}

/// Asserts that every operation was timed and correct, on this path and in these groups.
#[track_caller]
fn passes(run: Run, path: &str, groups: [usize; 2]) -> (Value, RunOutput) {
    let outcome = run.exits(0);
    let record = outcome.record("r.json");
    let expert = &record["benchmarks"][0]["expert"];
    let found = [
        &record["status"],
        &expert["run"]["path"],
        &expert["scale_out_groups"],
        &expert["scale_up_ranks"],
    ];
    assert_eq!(
        json!(found),
        json!(["passed", path, groups[0], groups[1]]),
        "{outcome}"
    );
    let is_good = |row: &Value| row["wrong"] == 0 && number(&row["time_us"]) > 0.0;
    assert!(
        rows(&record).len() >= 5 && rows(&record).iter().all(is_good),
        "{outcome}"
    );
    (record, outcome)
}

fn of_ranks(row: &Value, key: &str) -> Vec<f64> {
    row["exchange"]["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| number(&rank[key]))
        .collect()
}

#[test]
fn both_paths_are_exact_in_host_and_gpu_memory() {
    for (ranks, flags) in [
        (1, ""),
        (2, "--masked-ratio 1"),
        (3, AWKWARD),
        (5, "--num-tokens 3"),
        (8, "--unbalanced-ratio 1.5 --num-bias 1"),
    ] {
        let mut bytes = Vec::new();
        for (backend, path) in [Run::host, Run::gpu]
            .into_iter()
            .flat_map(|backend| [(backend, "window"), (backend, "alltoall")])
        {
            let (record, _) = passes(
                backend(
                    ranks,
                    &command(6 * ranks, &format!("{flags} --path {path}")),
                ),
                path,
                [1, ranks],
            );
            bytes.push(Vec::from_iter(
                rows(&record)
                    .iter()
                    .map(|row| of_ranks(row, "scale_up_bytes")),
            ));
        }
        assert!(bytes.iter().all(|each| *each == bytes[0]));
    }
}

#[test]
fn the_defaults_are_deepeps_and_its_lines_have_the_records_figures() {
    let run = Run::host(
        2,
        "dispatch_combine --num-tokens 40 -n 3 -w 0 --per-rank --num-processes 8 --save r.json",
    );
    let (record, outcome) = passes(run, "window", [1, 2]);
    outcome
        .says_once(" > Ranks: 1 x 2\n > Experts: 6/256\n > Tokens: 40 (max: 40), hidden: 7168\n")
        .says_once("--num-processes is ignored");
    let line = regex::Regex::new(r"(?m)^   ([*#@+-]) EP:   1/2 \| [a-z ]+: 0 GB/s \(SO\), \d+ GB/s \(SU\), (\d+\.\d{3}) us, (\d+) bytes \| (copy|reduce): \d+ GB/s, \d+\.\d{3} us$").unwrap();
    let lines = Vec::from_iter(line.captures_iter(&outcome.stdout));
    assert_eq!(
        String::from_iter(lines.iter().map(|line| &line[1])),
        "*#@-+*#-"
    );
    let received = of_ranks(&rows(&record)[0], "scale_up_bytes")[1] / 7464.0;
    assert!(received.fract() == 0.0 && (70.0..80.0).contains(&received));
    for ((row, line), each) in rows(&record)
        .iter()
        .zip(lines)
        .zip([7464, 7464, 14360, 7464, 14360, 14408, 14408, 14408])
    {
        assert_eq!(line[3], (received as usize * each).to_string());
        assert_eq!(line[2], format!("{:.3}", of_ranks(row, "time_us")[1]));
        assert_eq!(
            number(&row["time_us"]),
            of_ranks(row, "time_us").into_iter().fold(0.0, f64::max)
        );
        assert_close(
            number(&row["scale_up_gb_s"]),
            number(&row["bytes"]) / number(&row["time_us"]) / 1e3,
        );
        assert!(row["scale_out_gb_s"] == 0.0 && row["network_gb_s"] == 0.0);
    }
}

#[test]
fn decode_shows_percentiles_and_an_untimed_run_is_inconclusive() {
    let decode = Run::host(
        2,
        "dispatch_combine --preset decode --hidden 128 -n 50 --save r.json",
    );
    let (record, outcome) = passes(decode, "window", [1, 2]);
    outcome
        .says_once("Experts: 8/256\n > Tokens: 128 ")
        .says_once("p99 us");
    assert!(outcome.stdout.contains(&format!(
        "{:.2}",
        number(&rows(&record)[0]["per_iteration"]["p99_us"])
    )));
    let untimed = Run::host(1, &command(8, "--skip-perf-test"))
        .exits(0)
        .record("r.json");
    assert!(untimed["status"] == "inconclusive" && rows(&untimed)[0]["wrong"] == 0);
    let unchecked = Run::host(1, &command(8, "--skip-check")).exits(0);
    assert!(rows(&unchecked.says_once("not checked").record("r.json"))[0]["wrong"].is_null());
}

#[test]
fn across_hosts_a_token_crosses_once_for_each_node_or_rank() {
    let network = |mapping: &str, flags: &str, groups| {
        let flags = command(24, &format!("{AWKWARD} {flags}")).replacen(' ', "_perf ", 1);
        let run = in_rig("hosts.sh 3", &format!("mpirun {mapping} {flags}"))?;
        let (record, _) = passes(run, "alltoall", groups);
        let row = &rows(&record)[0];
        assert_eq!(number(&row["scale_out_gb_s"]) > 0.0, groups[0] > 1);
        Some((
            of_ranks(row, "network_bytes").iter().sum::<f64>(),
            codes(&record),
        ))
    };
    let Some((hybrid, _)) = network("-N 2", "", [3, 2]) else {
        return;
    };
    let (direct, _) = network("-N 2", "--allow-hybrid-mode 0", [1, 6]).unwrap();
    assert!(0.0 < hybrid && hybrid < 0.9 * direct, "{hybrid} {direct}");
    assert!(
        network("-np 6 --map-by node", "", [1, 6])
            .unwrap()
            .1
            .contains("uneven_groups")
    );
    let window = in_rig(
        "hosts.sh 2",
        "mpirun -N 1 dispatch_combine_perf --path window",
    )
    .unwrap();
    window
        .exits(5)
        .says_once("--path window needs all ranks in one host");
}

#[test]
fn puts_that_come_late_and_out_of_order_give_exact_results() {
    for (nodes, each, flags, groups) in [
        (2, 2, "--num-stages 3 --hidden 1056", [2, 2]),
        (3, 1, "--num-stages 2 --num-qps 1", [3, 1]),
        (2, 2, "--num-stages 2 --allow-hybrid-mode 0", [1, 4]),
        (2, 3, "--num-tokens 2 --num-stages 4", [2, 3]),
    ] {
        let run = gpu_nodes(
            nodes,
            each,
            &command(24, &format!("{AWKWARD} --test-first-only {flags}")),
        );
        let (record, outcome) = passes(
            run.env("NCCL_CROSS_NIC", u8::from(groups[0] == 1).to_string())
                .traced(),
            "gin",
            groups,
        );
        assert_eq!(record["benchmarks"][0]["expert"]["run"]["gin"], "gdaki");
        // Each operation runs four times. The puts of four bytes are counts.
        let trace = outcome.file("trace");
        let puts = trace.lines().filter_map(|line| {
            line.strip_prefix("put ")?
                .rsplit(' ')
                .next()?
                .parse::<f64>()
                .ok()
        });
        let claimed = rows(&record)
            .iter()
            .flat_map(|row| of_ranks(row, "network_bytes"));
        assert_eq!(
            puts.filter(|&bytes| bytes > 4.0).sum::<f64>(),
            4.0 * claimed.sum::<f64>()
        );
        assert_eq!(outcome.calls("exit with 0 objects"), nodes * each);
    }
}

/// Each run checks its last launch, whose buffers are overwritten first. This catches a kernel that
/// counts its rounds or puts in an argument: when replayed, it would no longer wait.
#[test]
fn an_operation_on_gpus_is_one_graph_launch() {
    const OPERATIONS: usize = 5;
    let window: fn(&str) -> Run = |command| Run::gpu(4, command);
    let gin: fn(&str) -> Run = |command| gpu_nodes(2, 2, command);
    for (start, path, groups) in [(window, "window", [1, 4]), (gin, "gin", [2, 2])] {
        let calls = |iterations: usize| {
            let flags = format!("--preset decode --path {path} -n {iterations}");
            let (_, outcome) = passes(start(&command(8, &flags)).traced(), path, groups);
            assert_eq!(outcome.calls("exit with 0 objects"), 4);
            [
                "cuGraphLaunch",
                "cuMemsetD8Async",
                "cuLaunchKernel",
                "captured",
            ]
            .map(|call| outcome.calls(call))
        };
        let [launches, memsets, kernels, captured] = calls(1);
        assert_eq!(
            launches,
            4 * OPERATIONS * 3,
            "a warm-up, an iteration and a check"
        );
        // The memset flushes the cache before the operation.
        let more = 4 * OPERATIONS * 4;
        assert_eq!(
            calls(5),
            [launches + more, memsets + more, kernels, captured]
        );
    }
}

#[test]
fn auto_says_why_it_took_a_slower_path_and_a_named_path_never_does() {
    let nodes = |flags: &str| gpu_nodes(2, 2, &command(8, &format!("--test-first-only {flags}")));
    let no_nvcc = |run: Run| run.env("CUDA_HOME", "/nowhere").env("XDG_CACHE_HOME", "");
    let reason = |run, groups| passes(run, "alltoall", groups).1.stdout;
    assert!(reason(nodes("").env("SIM_GIN", "0"), [2, 2]).contains("offers no GPU-initiated"));
    assert!(reason(no_nvcc(nodes("")), [2, 2]).contains("cannot be built: /nowhere/bin/nvcc"));
    assert!(
        reason(
            nodes("--allow-hybrid-mode 0").env("NCCL_CROSS_NIC", "0"),
            [1, 4]
        )
        .contains("offers no")
    );
    no_nvcc(nodes("--path gin"))
        .exits(5)
        .says_once("BUSBW_KERNELS");

    for &release in RELEASES.iter().filter(|&&release| release < 22902) {
        let run = Run::gpu(2, &command(8, "")).nccl(release);
        let (old, _) = passes(run, "alltoall", [1, 2]);
        assert!(
            codes(&old).contains("downgrade")
                && old["findings"].to_string().contains("Install NCCL 2.29.2")
        );
    }
    let (_, single) = passes(
        no_nvcc(Run::gpu(2, &command(8, "--path gin"))),
        "window",
        [1, 2],
    );
    single.says_once("a single node needs no GIN");
    passes(no_nvcc(nodes("")).env("SIM_CLIQUES", "1"), "window", [1, 4]);
    let (nics, _) = passes(
        Run::gpu(2, &command(8, "--network-only")),
        "alltoall",
        [2, 1],
    );
    assert!(number(&rows(&nics)[0]["network_gb_s"]) > 0.0);
}

#[test]
fn efa_gda_is_proven_by_the_device_communicator_and_the_proxy_fails_it() {
    let efa = |tree: &Tree, flags: &str| {
        let line = command(8, &format!("--test-first-only {flags}")).replacen(' ', "_perf ", 1);
        gpu_nodes(1, 1, "to compile");
        let run = on_hosts(
            &[tree, tree],
            &format!(
                "export CUDA_HOME=$SIM_TOOLS/cu13 NCCL_HOME=$SIM_TOOLS/nccl XDG_CACHE_HOME=$SIM_TOOLS/../../cache; exec {line}"
            ),
        )?;
        Some(
            run.env("SIM_TOOLS", fixtures::folder().join("tools/nvidia"))
                .env("SIM_GIN", "5"),
        )
    };
    let wire = |record: &Value| {
        json!(["selected", "observed", "proven", "gin"].map(|key| &record["transport"][key]))
    };
    let ready = Tree::p6_b200().ready_for_gda();
    let Some(run) = efa(&ready, "") else {
        return;
    };
    let (record, _) = passes(run, "gin", [2, 1]);
    assert_eq!(
        wire(&record),
        json!(["efa-gda", "efa-gda", true, "efa-gda"])
    );
    assert!(!codes(&record).contains("downgrade"));

    let named = || efa(&ready, "--transport efa-gda").unwrap();
    // With NCCL_GIN_TYPE=5, NCCL does not fall back to its proxy.
    let refused = named().fault("proxy", Some(1)).exits(5);
    refused.says_once("offers no GPU-initiated networking");
    let proxied = named().env("NCCL_GIN_TYPE", "2").exits(7);
    proxied.says_once("traffic went over efa, though efa-gda was selected");
    let (record, outcome) = passes(
        efa(&ready.without("dev/gdrdrv"), "").unwrap(),
        "gin",
        [2, 1],
    );
    assert_eq!(wire(&record), json!(["efa", "efa", true, "proxy"]));
    outcome.says_once("can do EFA-GDA once it has a /dev/gdrdrv");
}

#[test]
fn damaged_and_missing_rows_fail_the_run_and_name_the_rank() {
    let flags = |path: &str| command(8, &format!("--test-first-only --path {path}"));
    for run in [
        Run::gpu(2, &flags("window")).fault("flip", Some(0)),
        Run::gpu(2, &flags("window")).fault("drop", Some(0)),
        Run::gpu(2, &flags("alltoall"))
            .fault("flip", Some(1))
            .env("SIM_FLIP_ABOVE", "128"),
        Run::host(2, &flags("alltoall")).fault("flip", Some(1)),
        gpu_nodes(2, 1, &flags("gin")).fault("flip-put", Some(0)),
    ] {
        let outcome = run.exits(7);
        let record = outcome.record("r.json");
        assert!(
            record["status"] == "failed" && rows(&record).iter().all(|row| row["wrong"] != 0),
            "{outcome}"
        );
        assert!(
            outcome.stderr.contains("wrong data at rank 1 ") && outcome.stdout.contains("FAILED"),
            "{outcome}"
        );
    }
}

#[test]
fn damaged_counts_are_wrong_data_and_the_calls_still_match() {
    let flags = command(8, "--test-first-only --path alltoall");
    let outcome = Run::gpu(2, &flags).fault("flip", Some(1)).exits(7);
    assert_eq!(outcome.record("r.json")["status"], "failed");
    let message = "after dispatch: the count of tokens from rank 0 is ";
    assert!(outcome.stderr.contains(message), "{outcome}");
}

#[test]
fn every_wait_has_a_deadline_and_says_what_it_lacked() {
    let flags = command(8, "--num-gpu-timeout-secs 2");
    let stopped = Run::gpu(2, &flags).fault("hang", Some(1)).exits(4);
    stopped.says_once("waited 2s for rank 1 at a barrier: its flag is 0, not 1");
    assert_eq!(stopped.record("r.json")["status"], "aborted");
    let lost = gpu_nodes(2, 1, &flags).fault("lose", Some(1)).exits(4);
    lost.says_once("puts from other nodes: signal 0 is 0, not ");
    let exchange =
        Run::gpu(2, &command(8, "--path alltoall --stall-timeout 0.5")).fault("hang", Some(1));
    assert!(
        exchange
            .exits(4)
            .stderr
            .contains("did not finish within 500ms")
    );
}

#[test]
fn shapes_that_cannot_work_are_refused() {
    for (flags, code, cause) in [
        (
            "--num-experts 7",
            6,
            "cannot be shared evenly among 2 ranks",
        ),
        ("--num-experts 4", 6, "above the 4 experts"),
        ("--num-topk 33", 6, "is above 32"),
        ("--num-experts 1024", 6, "above 256 for each"),
        ("--hidden 48", 6, "Use a multiple of 32"),
        ("--num-tokens 0", 6, "--num-tokens"),
        ("--masked-ratio nan", 6, "from 0 to 1"),
        ("--path gin", 5, "need GPUs"),
        (
            "--path alltoall --transport efa-gda",
            6,
            "the alltoall path has none",
        ),
        ("--allow-multiple-reduction 0", 5, "not supported"),
    ] {
        Run::host(2, &format!("dispatch_combine {flags}"))
            .exits(code)
            .says_once(cause);
    }
    let small = "dispatch_combine --num-tokens 50000";
    Run::gpu(1, small)
        .env("SIM_GPU_MEMORY", "1000000000")
        .exits(2)
        .says_once("too little GPU memory");
    let meminfo = Run::host(1, small).file("machine/proc/meminfo", "MemAvailable: 1000 kB\n");
    meminfo.exits(5).says_once("too little host memory");
}

/// This is also where the kernels are compiled against the real headers for every architecture.
#[test]
fn prebuilt_kernels_need_no_gpu_to_make_and_no_compiler_to_use() {
    let real = fixtures::folder().join("tools/nvidia/nccl/lib");
    let build = with_nvcc(Run::shell("exec dispatch_combine_perf --prebuild made"));
    let built = build
        .env("NCCL_HOME", "")
        .env("LD_LIBRARY_PATH", real)
        .exits(0);
    for (file, architecture) in built.stdout.lines().zip(["-sm90-", "-sm100-", "-sm103-"]) {
        assert!(
            file.contains(architecture)
                && std::fs::read(built.path(file))
                    .unwrap()
                    .starts_with(b"\x7fELF")
        );
    }
    assert_eq!(built.stdout.lines().count(), 3);
    let run = gpu_nodes(2, 1, &command(8, "--path gin --test-first-only"))
        .env("SIM_GPU_GENERATION", "10");
    passes(
        run.env("CUDA_HOME", "/nowhere")
            .env("BUSBW_KERNELS", built.path("made")),
        "gin",
        [2, 1],
    );
    let other = with_nvcc(Run::shell("exec dispatch_combine_perf --prebuild made"))
        .env("SIM_NCCL_VERSION", "23102");
    other
        .exits(5)
        .says_once("the headers of NCCL 23102 were not found");
}
