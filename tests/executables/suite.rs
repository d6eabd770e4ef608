//! `busbw suite`: a bad host is named and left out, the run goes on, and nothing passes falsely.

use serde_json::{Value, json};

use crate::expert::gpu_nodes;
use crate::fixtures;
use crate::harness::{Outcome, Run, codes, eventually, record};
use crate::launchers::in_rig;
use crate::trees::{Kind, Tree};

const SMALL: &str = "-e 64K --save r.json";
/// A tree's NICs cannot be opened, so only NCCL's stand-in can use them.
const NO_PAIRS: &str = "--skip scan,bisection,experts";

fn with_faults() -> String {
    format!(
        "env LD_PRELOAD={}/libmpi_faults.so",
        fixtures::folder().display()
    )
}

fn on_one_host(ranks: usize, flags: &str) -> Run {
    Run::shell(&format!(
        "exec mpirun -np {ranks} {} busbw suite {flags}",
        with_faults()
    ))
}

/// Each host has a tree, and variables of its own.
fn on_hosts(hosts: &[(&Tree, &str)], ranks: usize, flags: &str) -> Option<Run> {
    let script = format!(
        ". ./variables; . ./$(hostname).sh; export BUSBW_SYSROOT=$(hostname); exec {} busbw suite {SMALL} {flags}",
        with_faults()
    );
    let launch = format!(
        "export -p | grep -E ' (SIM|NCCL|LD|BUSBW)_' >variables; mpirun -N {ranks} bash script"
    );
    let run = in_rig(&format!("hosts.sh {}", hosts.len()), "bash launch")?;
    let run = run.file("launch", launch).file("script", script);
    Some(
        hosts
            .iter()
            .zip(1..)
            .fold(run, |run, ((tree, variables), n)| {
                run.tree(&format!("node{n}"), tree)
                    .file(&format!("node{n}.sh"), format!("export A= {variables}"))
            }),
    )
}

fn infiniband() -> Tree {
    Tree::new("server", 2).nics(Kind::Infiniband, "mlx5_", 2, 400, 2)
}

/// The simulated GPUs have no ideal rate, so a floor stands in.
fn on_gpus(hosts: &[(&Tree, &str)], ranks: usize, flags: &str) -> Option<Run> {
    let floor = if flags.contains("collectives") {
        ""
    } else {
        "--min-busbw 1e-9"
    };
    let run = on_hosts(hosts, ranks, &format!("{floor} {flags}"))?;
    Some(run.env("SIM_GPUS", "2").env("SIM_NET", "IB"))
}

fn list<'a>(record: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    record[key].as_array().into_iter().flatten()
}

fn stages(record: &Value, outcome: &str) -> String {
    let stages = list(record, "stages").filter(|stage| stage["outcome"] == outcome);
    Vec::from_iter(stages.map(|stage| stage["name"].as_str().unwrap())).join(", ")
}

fn suspects(record: &Value) -> String {
    let hosts = list(record, "suspects").map(|own| own["host"].as_str().unwrap_or("-"));
    let mut hosts = Vec::from_iter(hosts);
    hosts.dedup();
    hosts.join(" ")
}

/// Of each all_reduce of this kind, the hosts of its ranks.
fn scopes(record: &Value, kind: &str) -> Vec<String> {
    let host = |rank: &Value| {
        record["ranks"][rank.as_u64().unwrap() as usize]["host"]
            .as_str()
            .unwrap()
    };
    let all = list(record, "benchmarks")
        .filter(|own| own["name"] == "all_reduce" && own["scope"]["kind"] == kind);
    all.map(|own| Vec::from_iter(list(&own["scope"], "ranks").map(host)).join(" "))
        .collect()
}

#[track_caller]
fn fails(run: Run, failed: &str, blamed: &str) -> (Value, Outcome) {
    let outcome = run.exits(1);
    let record = outcome.record("r.json");
    let found = (stages(&record, "failed"), suspects(&record));
    assert_eq!((&*found.0, &*found.1), (failed, blamed), "{outcome}");
    assert_eq!(record["status"], "failed");
    assert!(
        outcome.stdout.contains("What to do:\n") && outcome.stdout.ends_with("Result: failed\n"),
        "{outcome}"
    );
    (record, outcome)
}

#[test]
fn two_host_ranks_pass_and_say_what_was_not_tested() {
    let outcome = on_one_host(2, "--format json --save r.csv").exits(0);
    let record = record(&outcome.stdout);
    assert_eq!(record["status"], "passed");
    assert_eq!(
        stages(&record, "passed"),
        "doctor, node collectives, copies, pair scan, bisection, all_reduce, all_gather, alltoall, dispatch/combine"
    );
    assert_eq!(
        stages(&record, "not_tested"),
        "GPUs, inventory, rail collectives, soak, transport, expected rates"
    );
    for benchmark in list(&record, "benchmarks") {
        assert!(
            list(benchmark, "rows").any(|row| row["wrong"] == 0),
            "{benchmark}"
        );
        assert!(benchmark["sweep"].is_null() || benchmark["sweep"]["adaptive"] == true);
    }
    assert!(
        outcome
            .says_once("Result: passed\n")
            .file("r.csv")
            .contains("dispatch_combine")
    );
    let again = Run::shell("busbw check r.json && busbw report r.json -o r.html");
    again.file("r.json", &outcome.stdout).exits(0);
}

#[test]
fn the_full_level_runs_more_and_needs_no_launcher() {
    let run = Run::shell(&format!(
        "busbw suite --level FULL --min-busbw 1e-9 {SMALL}"
    ));
    let outcome = run
        .machine(&Tree::new("server", 4))
        .env("SIM_GPUS", "2")
        .exits(0);
    let record = outcome
        .says_once("2 of the hosts' 4 GPUs have no rank")
        .record("r.json");
    assert!(stages(&record, "passed").contains("reduce_scatter"));
    assert_eq!(list(&record, "ranks").count(), 2);
    assert!(
        list(&record, "benchmarks")
            .any(|own| own["name"] == "alltoall" && own["scope"]["kind"] == "node")
    );
}

#[test]
fn bad_usage_is_refused_before_anything_runs() {
    for (flags, cause) in [
        ("--level slow", "quick"),
        ("--expect racks=2", "cannot take 'racks=2'"),
        ("--expect nodes=1,nodes=2", "cannot take 'nodes=2'"),
        ("--expect gpus", "cannot take 'gpus'"),
        ("--soak 0", "a time above 0"),
        ("--soak soon", "a time above 0"),
        ("--oversubscription 0.5", "from 1 up"),
        ("-e 3M", "power of two"),
        ("--network-only", "NVLink untested"),
        ("--min-busbw 1 --skip collectives", "--skip leaves out"),
        ("--topology nowhere", "cannot read the topology"),
        ("--save nowhere/r.json", "cannot write"),
    ] {
        let outcome = Run::shell(&format!("busbw suite {flags}")).exits(2);
        assert!(outcome.stderr.contains(cause), "{outcome}");
    }
}

#[test]
fn nothing_passes_that_was_not_measured_or_cannot_be_judged() {
    let gpus = |flags: &str| {
        on_one_host(2, &format!("{SMALL} --skip copies,experts {flags}")).env("SIM_GPUS", "2")
    };
    let unknown = gpus("").exits(3).record("r.json");
    assert_eq!(
        stages(&unknown, "inconclusive"),
        "node collectives, all_reduce, all_gather, alltoall"
    );
    fails(gpus("--min-busbw 1e6"), "all_reduce", "");
    on_one_host(2, "--skip node,copies,scan,bisection,collectives,experts").exits(3);

    fails(
        gpus("--skip node,collectives --require nvls"),
        "transport",
        "",
    );

    for (run, stage) in [
        (on_one_host(2, SMALL).env("BUSBW_REQUIRE_GPU", "1"), "GPUs"),
        (
            on_one_host(2, SMALL).machine(&Tree::new("server", 2)),
            "GPUs",
        ),
        (
            on_one_host(2, &format!("{SMALL} --transport efa")),
            "doctor",
        ),
        (
            on_one_host(2, &format!("{SMALL} --expect gpus=8")),
            "inventory",
        ),
        (
            on_one_host(2, SMALL).fault("flip", Some(1)),
            "node collectives",
        ),
    ] {
        let record = run.exits(1).record("r.json");
        assert_eq!(stages(&record, "failed"), stage);
        assert!(stages(&record, "not_tested").contains("all_reduce"));
    }
}

#[test]
fn an_error_that_ends_the_job_keeps_the_stages_before_it() {
    let run =
        on_one_host(2, &format!("{SMALL} --skip node,scan,bisection")).fault("call-error", None);
    let outcome = run.exits(4);
    let record = outcome.says_once("Could not finish:\n").record("r.json");
    assert_eq!(
        (&record["status"], &*stages(&record, "passed")),
        (&json!("aborted"), "doctor, copies")
    );
}

#[test]
fn the_first_host_can_be_left_out_and_the_scan_then_finds_another() {
    let bare = Tree::new("server", 0);
    let mut hosts = [(&bare, ""); 5];
    hosts[0].1 = "SIM_FAULT=flip";
    let Some(run) = on_hosts(&hosts, 2, "--skip copies") else {
        return;
    };
    let (record, _) = fails(
        run.env("RIG_SLOW", "node3=10mbit"),
        "node collectives, pair scan",
        "node1 node3",
    );
    assert_eq!(scopes(&record, "node").len(), 5);
    assert_eq!(scopes(&record, "rail"), ["node2 node4 node5"; 2]);
    assert_eq!(
        scopes(&record, "job"),
        ["node2 node2 node4 node4 node5 node5"]
    );
    assert!(stages(&record, "passed").ends_with("alltoall, dispatch/combine"));
    // Ranks are numbered as in the whole job.
    let scan = list(&record, "benchmarks")
        .find(|own| own["name"] == "p2p_scan")
        .unwrap();
    assert_eq!(
        Vec::from_iter(list(&scan["pairs"], "ports").map(|port| &port["rank"])),
        [2, 4, 6, 8]
    );
    assert!(list(scan, "rows").all(|row| row["src"].as_u64() >= Some(2)));
    assert!(
        record["suspects"][1]["reproduce"]
            .as_str()
            .unwrap()
            .contains("p2p_perf --pattern scan")
    );
}

#[test]
fn sound_gpu_hosts_pass_with_a_process_for_each_gpu_or_each_host() {
    let tree = infiniband();
    for ranks in [2, 1] {
        let flags = "--skip scan,bisection --expect nodes=2,gpus=2,nics=2";
        let Some(run) = on_gpus(&[(&tree, ""); 2], ranks, flags) else {
            return;
        };
        // Only the rails have an ideal, which so small a size cannot reach.
        let outcome = run.exits(3);
        let record = outcome.record("r.json");
        assert_eq!(
            stages(&record, "inconclusive"),
            "rail collectives",
            "{outcome}"
        );
        assert_eq!(
            stages(&record, "passed"),
            "doctor, GPUs, inventory, node collectives, copies, all_reduce, all_gather, alltoall, dispatch/combine, transport"
        );
        let rails = list(&record, "benchmarks").filter(|own| own["scope"]["kind"] == "rail");
        assert_eq!(
            json!(Vec::from_iter(rails.map(|own| &own["scope"]["ranks"]))),
            json!([[0, 2], [1, 3]])
        );
        assert_eq!(
            (
                &record["transport"]["observed"],
                &record["transport"]["gpudirect"]
            ),
            (&json!("infiniband"), &json!(true))
        );
    }
}

#[test]
fn one_allocation_finds_a_fault_in_each_of_many_hosts() {
    let (sound, dead_port) = (
        infiniband(),
        infiniband().port("mlx5_1", "state", "1: DOWN"),
    );
    let hosts = [
        (&dead_port, ""),
        (&sound, "SIM_GPUS=1"),
        (&sound, ""),
        (&sound, "SIM_FAULT=init-error SIM_FAULT_RANK=1"),
        (&sound, "SIM_FAULT=flip"),
        (&sound, "SIM_FAULT=no-imex SIM_CUDA_STATUS=999"),
        (&sound, ""),
    ];
    let Some(run) = on_gpus(&hosts, 2, NO_PAIRS) else {
        return;
    };
    let (record, outcome) = fails(
        run,
        "doctor, GPUs, node collectives",
        "node1 node2 node6 node4 node5",
    );
    assert_eq!(scopes(&record, "job"), ["node3 node3 node7 node7"]);
    assert!(
        stages(&record, "passed").ends_with("alltoall, transport"),
        "{outcome}"
    );
    assert!(
        outcome.stdout.contains("[2 of 7 hosts]") && outcome.stdout.contains("node1: doctor: ")
    );
}

#[test]
fn a_host_that_hangs_or_has_a_slow_gpu_is_left_out() {
    let tree = infiniband();
    let run = |fault, flags: &str| {
        on_gpus(
            &[(&tree, fault), (&tree, "")],
            1,
            &format!("{NO_PAIRS}{flags}"),
        )
    };
    let Some(hung) = run("SIM_FAULT=hang", " --stall-timeout 15") else {
        return;
    };
    let (record, outcome) = fails(hung, "node collectives", "node1");
    assert!(outcome.stdout.contains("no progress for 15 s"), "{outcome}");
    assert_eq!(scopes(&record, "job"), ["node2 node2"]);

    let slow = run("SIM_SLOW_GPU=1", ",node,collectives -e 16M").unwrap();
    fails(
        run("SIM_PEERS=1", ",node,collectives").unwrap(),
        "copies",
        "node1",
    );
    let (record, outcome) = fails(slow, "copies", "node1");
    assert_eq!(record["suspects"][0]["device"], "gpu1", "{outcome}");
}

#[test]
fn a_stage_that_one_host_stops_starts_again_without_it() {
    let sound = Tree::new("server", 2);
    let full = sound.clone().with("proc/meminfo", "MemAvailable: 10 kB\n");
    let hosts = [&full, &sound, &sound].map(|tree| (tree, "SIM_NET=Socket"));
    let Some(run) = on_gpus(&hosts, 2, "--transport socket --skip node,experts") else {
        return;
    };
    let (record, outcome) = fails(run, "copies", "node1");
    let named = |name: &str| {
        list(&record, "benchmarks")
            .find(|own| own["name"] == name)
            .unwrap()
    };
    assert_eq!(
        named("device_local_copy")["scope"]["ranks"],
        json!([2, 3, 4, 5]),
        "{outcome}"
    );
    assert_eq!(named("p2p_bisection")["backend"], "nccl");
    assert_eq!(scopes(&record, "job"), ["node2 node2 node3 node3"]);
}

#[test]
fn a_rate_below_the_links_fails_unless_they_are_oversubscribed() {
    // At this rate, 64 KiB are enough to judge by.
    let tree = Tree::new("server", 1)
        .nics(Kind::Infiniband, "mlx5_", 1, 1, 1)
        .port("mlx5_0", "rate", "0.2 Gb/sec");
    let slow = "SIM_GPUS=1 SIM_FAULT=slow SIM_DELAY_US=20000";
    let run = |flags: &str| {
        on_gpus(
            &[(&tree, slow); 2],
            1,
            &format!("{NO_PAIRS},node,copies {flags}"),
        )
    };
    let Some(narrow) = run("") else { return };
    let (record, _) = fails(narrow, "all_reduce, all_gather, alltoall", "");
    assert!(codes(&record).contains("below_expected"));
    run("--oversubscription 10000:1").unwrap().exits(0);
}

#[test]
fn what_only_warns_in_a_benchmark_fails_the_suite() {
    let (tree, bare) = (infiniband(), Tree::new("server", 2));
    let run = |hosts: &[(&Tree, &str)], flags: &str| {
        on_gpus(hosts, 1, &format!("{NO_PAIRS},node,copies,rails {flags}"))
    };
    let Some(staged) = run(&[(&tree, ""), (&tree, "SIM_FAULT=no-gpudirect")], "") else {
        return;
    };
    assert!(codes(&fails(staged, "transport", "node2").0).contains("no_gpudirect"));

    let sockets = |flags| run(&[(&bare, "SIM_NET=Socket"); 2], flags).unwrap();
    fails(sockets(""), "transport", "");
    sockets("--transport socket").exits(0);

    let split = |flags| run(&[(&tree, "SIM_CLIQUES=2"); 2], flags).unwrap();
    assert!(codes(&fails(split(""), "transport", "").0).contains("split_clique"));
    let short = run(&[(&tree, ""); 2], "--expect nodes=3").unwrap();
    assert_eq!(scopes(&fails(short, "inventory", "").0, "job").len(), 1);
}

#[test]
fn with_multi_node_nvlink_the_nics_are_measured_too() {
    let tree = infiniband().with("dev/nvidia-caps-imex-channels/channel0", "");
    let run = || {
        let run = on_gpus(&[(&tree, ""); 2], 2, &format!("{NO_PAIRS},node,copies"))?;
        Some(run.env("SIM_CLIQUES", "1").env("SIM_FABRIC_STATE", "3"))
    };
    let Some(sound) = run() else { return };
    let outcome = sound.exits(3);
    let record = outcome.record("r.json");
    assert_eq!(
        stages(&record, "inconclusive"),
        "NIC collectives",
        "{outcome}"
    );
    let first = &record["benchmarks"][0];
    assert_eq!(
        (
            &first["scope"]["network_only"],
            &first["expected"]["ideal"]["busbw_gb_s"]
        ),
        (&json!(true), &json!(50.0))
    );
    let seen = ["observed", "proven", "gpudirect", "mnnvl"].map(|key| &record["transport"][key]);
    assert_eq!(json!(seen), json!(["infiniband", true, true, true]));

    // NVLink would hide it.
    let (record, _) = fails(
        run().unwrap().fault("fallback", None),
        "NIC collectives",
        "",
    );
    assert!(codes(&record).contains("socket_fallback"));
}

#[test]
fn a_downgrade_from_efa_gda_fails_unless_plain_efa_was_asked_for() {
    let tree = Tree::p6_b200().without("dev/gdrdrv");
    let run = |flags: &str| {
        let flags = format!("--skip scan,bisection,node,copies,collectives {flags}");
        Some(on_hosts(&[(&tree, "SIM_GPUS=1"); 2], 1, &flags)?.env("SIM_NET", "Libfabric"))
    };
    let Some(auto) = run("") else { return };
    assert!(codes(&fails(auto, "dispatch/combine", "").0).contains("downgrade"));
    run("--transport efa").unwrap().exits(0);

    gpu_nodes(1, 1, "to compile");
    let tools = fixtures::folder()
        .join("tools/nvidia")
        .display()
        .to_string();
    let with_gin = format!(
        "SIM_GPUS=1 SIM_NET=Libfabric SIM_GIN=5 CUDA_HOME={tools}/cu13 NCCL_HOME={tools}/nccl XDG_CACHE_HOME={tools}/../../cache"
    );
    let ready = || {
        on_hosts(
            &[(&Tree::p6_b200(), &*with_gin); 2],
            1,
            "--skip scan,bisection,node,copies,collectives",
        )
        .unwrap()
    };
    assert_eq!(
        ready().exits(0).record("r.json")["transport"]["observed"],
        "efa-gda"
    );
    fails(ready().fault("proxy", Some(1)), "dispatch/combine", "");
}

#[test]
fn a_soak_keeps_summaries_and_counts_corruption() {
    let flags = format!("{SMALL} --skip node,copies,scan,bisection,collectives");
    let run = on_one_host(2, &format!("{flags} --soak 2m")).start();
    let repeats = || {
        let record: Value =
            serde_json::from_slice(&std::fs::read(run.path("r.json")).ok()?).ok()?;
        (record["soak"][0]["repeats"].as_u64()? > 3).then_some(record)
    };
    let so_far = eventually(repeats).unwrap();
    run.terminate();
    run.exits(1);
    assert_eq!(
        (&so_far["status"], list(&so_far, "benchmarks").count()),
        (&json!("running"), 1)
    );
    assert!(list(&so_far, "soak").all(|own| own["corrupt"] == 0));
    assert!(list(&so_far, "soak").any(|own| {
        own["name"]
            .as_str()
            .unwrap()
            .starts_with("dispatch_combine")
    }));

    let (record, _) = fails(
        on_one_host(2, &format!("{flags},experts --soak 1")).fault("flip", Some(1)),
        "soak",
        "",
    );
    assert!(list(&record, "soak").all(|own| own["corrupt"] == own["repeats"]));
    assert!(
        record["soak"][0]["repeats"].as_u64() > Some(0) && list(&record, "findings").count() < 30
    );
}
