//! The suite on several hosts with simulated GPUs.

use super::*;

#[test]
fn healthy_gpu_hosts_pass_with_a_process_for_each_gpu_or_each_host() {
    let tree = infiniband();
    for ranks in [2, 1] {
        let flags = "--skip scan,bisection --expect nodes=2,gpus=2,nics=2";
        let Some(run) = on_gpus(&[(&tree, ""); 2], ranks, flags) else {
            return;
        };
        // So small a size can neither reach the rails' ideal rate, nor tell hosts or GPUs apart.
        let outcome = run.exits(3);
        let record = outcome.record("r.json");
        assert_eq!(
            stages(&record, "inconclusive"),
            "node collectives, copies, rail collectives",
            "{outcome}"
        );
        assert_eq!(
            stages(&record, "passed"),
            "doctor, GPUs, inventory, all_reduce, all_gather, alltoall, dispatch/combine, transport"
        );
        let rails =
            list(&record, "benchmarks").filter(|benchmark| benchmark["scope"]["kind"] == "rail");
        assert_eq!(
            json!(Vec::from_iter(
                rails.map(|benchmark| &benchmark["scope"]["ranks"])
            )),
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
    let (healthy, dead_port) = (
        infiniband(),
        infiniband().port("mlx5_1", "state", "1: DOWN"),
    );
    let hosts = [
        (&dead_port, ""),
        (&healthy, "SIM_GPUS=1"),
        (&healthy, ""),
        (&healthy, "SIM_FAULT=init-error SIM_FAULT_RANK=1"),
        (&healthy, "SIM_FAULT=flip"),
        (&healthy, "SIM_FAULT=no-imex SIM_CUDA_STATUS=999"),
        (&healthy, ""),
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
fn a_host_whose_nvlink_is_unused_or_degraded_is_left_out() {
    let tree = infiniband();
    let hosts = [
        (&tree, "NCCL_P2P_DISABLE=1 NCCL_NVLS_ENABLE=0"),
        (&tree, ""),
        (&tree, "SIM_FABRIC_STATE=3 SIM_FABRIC_HEALTH=1"),
    ];
    let Some(run) = on_gpus(&hosts, 1, &format!("{NO_PAIRS},copies,collectives")) else {
        return;
    };
    let run = run.env("SIM_GPU_NAME", "H200");
    let (record, _) = fails(run, "node collectives", "node1 node3");
    assert!(
        codes(&record).contains("nvlink_fallback nvlink_degraded"),
        "{}",
        codes(&record)
    );
}

#[test]
fn a_stage_that_one_host_stops_starts_again_without_it() {
    let healthy = Tree::new("server", 2);
    let full = healthy
        .clone()
        .with("proc/meminfo", "MemAvailable: 10 kB\n");
    let hosts = [&full, &healthy, &healthy].map(|tree| (tree, ""));
    let Some(run) = on_gpus(&hosts, 2, "--transport socket --skip node,scan,experts") else {
        return;
    };
    let (record, outcome) = fails(run, "copies", "node1");
    let named = |name: &str| {
        list(&record, "benchmarks")
            .find(|benchmark| benchmark["name"] == name)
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

    let sockets = |flags| run(&[(&bare, ""); 2], flags).unwrap();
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
    let Some(healthy) = run() else { return };
    let outcome = healthy.exits(3);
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

    // NVLink would hide this fault.
    let (record, _) = fails(
        run().unwrap().fault("fallback", None),
        "NIC collectives",
        "",
    );
    assert!(codes(&record).contains("socket_fallback"));
}

#[test]
fn a_large_nvlink_domain_is_sampled() {
    let tree = Tree::new("server", 5).with("dev/nvidia-caps-imex-channels/channel0", "");
    let hosts = [
        (&tree, "CUDA_VISIBLE_DEVICES=0,1,2,3,4"),
        (&tree, "CUDA_VISIBLE_DEVICES=5,6,7,8,9"),
    ];
    let flags = "--level full --skip scan,bisection,node,rails,collectives,experts";
    let Some(run) = on_gpus(&hosts, 5, flags) else {
        return;
    };
    let outcome = run
        .env("SIM_GPUS", "10")
        .env("SIM_CLIQUE_SIZE", "10")
        .env("SIM_FABRIC_STATE", "3")
        .exits(3);
    let record = outcome.record("r.json");
    assert_eq!(stages(&record, "inconclusive"), "copies, NVLink copies");
    let case = crate::memcpy::case(&record, "multinode_device_to_device_memcpy_write_ce");
    assert_eq!(list(case, "rows").count(), 80, "{outcome}");
}

#[test]
fn a_downgrade_from_efa_gda_fails_unless_plain_efa_was_asked_for() {
    let tree = Tree::p6_b200().without("dev/gdrdrv");
    let run = |flags: &str| {
        let flags = format!("--skip scan,bisection,node,copies,collectives {flags}");
        on_hosts(&[(&tree, "SIM_GPUS=1"); 2], 1, &flags)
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
        "SIM_GPUS=1 SIM_GIN=5 CUDA_HOME={tools}/cu13 NCCL_HOME={tools}/nccl XDG_CACHE_HOME={tools}/../../cache"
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
