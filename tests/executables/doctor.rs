//! `busbw doctor`, on machine trees.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::harness::{Run, codes};
use crate::trees::Kind::*;
use crate::trees::Tree;

fn doctor(tree: &Tree, exit_code: i32) -> Value {
    Run::shell("busbw doctor --format json")
        .machine(tree)
        .exits(exit_code)
        .record("stdout")
}

fn fabric_ports(record: &Value) -> usize {
    record["hosts"][0]["ports"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|port| port["in_fabric"] == true)
        .count()
}

#[test]
fn every_platform_gets_its_transport_and_a_clean_bill() {
    let flat = |tree: Tree| {
        tree.nics(Infiniband, "mlx5_ib", 8, 400, 0)
            .nics(Roce, "mlx5_an", 1, 100, 0)
    };
    for (tree, wire, ports, findings) in [
        (Tree::efa("p4d.24xlarge", 8, 4, 100), "efa", 4, ""),
        (Tree::p5(), "efa", 32, ""),
        (
            Tree::efa("p5en.48xlarge", 8, 16, 200).ready_for_gda(),
            "efa",
            16,
            "",
        ),
        (Tree::p6_b200(), "efa", 8, ""),
        (
            Tree::efa("p6-b300.48xlarge", 8, 16, 400)
                .nics(Infiniband, "ibp", 2, 100, 0)
                .ready_for_gda(),
            "efa",
            16,
            "",
        ),
        (Tree::gb200(), "efa", 4, ""),
        (Tree::gb300(), "roce", 8, ""),
        (Tree::tcpxo(), "tcpxo", 0, ""),
        (Tree::gib(8), "gib", 8, ""),
        (Tree::gib(4), "gib", 4, ""),
        (
            flat(Tree::new("Virtual Machine", 8)),
            "infiniband",
            8,
            "mixed_link_types",
        ),
        (Tree::dgx(), "infiniband", 8, ""),
        (
            Tree::new("DGXB200", 8)
                .nics(Infiniband, "mlx5_", 8, 400, 0)
                .nics(Infiniband, "nvl", 4, 100, 0),
            "infiniband",
            8,
            "",
        ),
        (Tree::roce(), "roce", 8, ""),
        (
            Tree::new("no GPU", 0).nics(Roce, "rxe", 2, 10, 0),
            "roce",
            2,
            "",
        ),
        (Tree::new("no NIC", 8), "socket", 0, ""),
        (Tree::default(), "socket", 0, ""),
    ] {
        let record = doctor(&tree, 0);
        let found = (
            record["transport"]["selected"].as_str().unwrap(),
            fabric_ports(&record),
            codes(&record),
        );
        assert_eq!(
            found,
            (wire, ports, findings.into()),
            "{}",
            record["hosts"][0]["product"]
        );
    }
}

fn with_acs() -> [u8; 4096] {
    let mut config = [0; 4096];
    config[0x100..0x108].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, 0x1d, 0]);
    config
}

/// A tree, the codes of its findings, and the exit code.
fn faults() -> Vec<(Tree, &'static str, i32)> {
    let limits = "Max open files  1024  4096  files\nMax locked memory         65536      65536      bytes\n";
    let locked = || Tree::dgx().with("proc/self/limits", limits);
    let closed_module = || {
        Tree::dgx().with(
            "proc/driver/nvidia/version",
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.1.2\n",
        )
    };
    let with_libc = || {
        Tree::dgx()
            .with("usr/lib64/libc.so.6", "")
            .with("usr/lib64/libibverbs.so.1", "")
    };
    vec![
        (locked(), "memlock", 0),
        (
            locked().with("proc/self/status", "CapEff:\t0000000000004000\n"),
            "",
            0,
        ),
        (closed_module(), "no_gpudirect", 0),
        (
            closed_module().with("sys/module/nvidia_peermem/version", "535.1.2"),
            "",
            0,
        ),
        (
            Tree::dgx().with("proc/sys/kernel/osrelease", "5.4.0"),
            "no_gpudirect",
            0,
        ),
        (
            Tree::dgx().card("mlx5_2", "../config", with_acs()),
            "acs",
            0,
        ),
        (Tree::p5().card("rdmap2", "../config", with_acs()), "", 0),
        (
            Tree::dgx().card("mlx5_2", "iommu_group/type", "DMA-FQ\n"),
            "iommu",
            0,
        ),
        (
            Tree::dgx().with(
                "proc/self/mounts",
                "shm /dev/shm tmpfs rw,nosuid,size=65536k 0 0\n",
            ),
            "small_shm",
            0,
        ),
        (
            Tree::gb200().with(
                "proc/driver/nvidia/params",
                "GrdmaPciTopoCheckOverride: 0\n",
            ),
            "pci_topology_check",
            1,
        ),
        (
            Tree::gb200().with(
                "proc/driver/nvidia/params",
                "GrdmaPciTopoCheckOverride: 1\n",
            ),
            "",
            0,
        ),
        (Tree::p6_b200().without("dev/gdrdrv"), "gdrdrv efa_gda", 0),
        (
            Tree::p6_b200().with("dev/gdrdrv", "denied"),
            "gdrdrv efa_gda",
            0,
        ),
        (Tree::gb200().without("dev/nvidia-caps"), "imex", 0),
        (
            Tree::gb200().with("proc/busbw/nvlink", r#"{"0000:1b:00.0": {"ready": false}}"#),
            "fabric_manager",
            1,
        ),
        (
            Tree::dgx().port("mlx5_3", "state", "1: DOWN").port(
                "mlx5_3",
                "rate",
                "10 Gb/sec (4X SDR)",
            ),
            "port_down",
            1,
        ),
        (
            Tree::dgx().port("mlx5_10", "state", "2: INIT"),
            "port_down",
            0,
        ),
        (
            Tree::dgx().port("mlx5_3", "rate", "200 Gb/sec (4X HDR)"),
            "port_slow",
            1,
        ),
        (
            Tree::dgx().card("mlx5_3", "current_link_width", "8").card(
                "mlx5_3",
                "max_link_width",
                "16",
            ),
            "pcie_width",
            1,
        ),
        (
            Tree::dgx().nics(Roce, "front", 1, 100, 0),
            "mixed_link_types",
            0,
        ),
        (Tree::dead_fabric(), "port_down", 1),
        (
            (4..8).fold(Tree::gb300(), |tree, n| {
                tree.port(&format!("rocep{n}"), "rate", "100 Gb/sec")
            }),
            "port_slow",
            1,
        ),
        (
            Tree::new("never plugged in", 8)
                .nics(Roce, "lom", 2, 10, 0)
                .port("lom0", "state", "1: DOWN")
                .port("lom1", "state", "1: DOWN"),
            "port_down",
            0,
        ),
        (
            Tree::roce().without("sys/class/infiniband/ibp1/ports/1/gids/3"),
            "wrong_gid",
            1,
        ),
        (
            Tree::roce().with("sys/class/net/ibp1/mtu", "1500"),
            "mtu",
            0,
        ),
        (
            Tree::dgx().with("usr/local/nvidia/lib64/libnccl-net.so", ""),
            "fast_socket",
            0,
        ),
        (Tree::efa("p5.48xlarge", 8, 4, 100), "too_few_nics", 1),
        (Tree::p5().without("opt"), "plugin_missing", 1),
        (Tree::gib(8).without("usr"), "plugin_missing", 0),
        (Tree::tcpxo().without("usr"), "plugin_missing", 1),
        (Tree::p5().without("dev/infiniband"), "device_unusable", 1),
        (
            Tree::p5().with("dev/infiniband/uverbs9", "denied"),
            "device_unusable",
            1,
        ),
        (with_libc(), "library_missing library_missing", 1),
        (with_libc().with("usr/lib64/libmlx5.so.1", ""), "", 0),
    ]
}

#[test]
fn each_fault_has_its_finding_with_evidence_and_survives_a_capture() {
    for (tree, expected, exit_code) in faults() {
        let line = "busbw doctor --capture saved --format json >first; busbw doctor --sysroot saved --format json";
        let outcome = Run::shell(line).machine(&tree).exits(exit_code);
        let (first, second) = (outcome.record("first"), outcome.record("stdout"));
        assert_eq!(codes(&first), expected, "{}", first["findings"]);
        for finding in first["findings"].as_array().unwrap() {
            assert!(
                ["evidence", "remedy", "host"]
                    .iter()
                    .all(|key| finding[key].as_str().is_some_and(|text| !text.is_empty()))
            );
        }
        assert_eq!(
            (&first["hosts"], &first["findings"]),
            (&second["hosts"], &second["findings"])
        );
    }
}

#[test]
fn captures_of_google_and_of_this_machine_read_back_alike_and_hold_no_secret() {
    let line = "busbw doctor --capture saved --format json >first; busbw doctor --sysroot saved --format json; grep -r hunter2 saved >&2";
    let mounts = "//store/x /mnt cifs password=hunter2 0 0\nshm /dev/shm tmpfs size=1024k 0 0\n";
    let runs = [Tree::tcpxo().with("proc/self/mounts", mounts), Tree::gib(8)]
        .map(|tree| Run::shell(line).machine(&tree));
    for run in runs
        .into_iter()
        .chain([Run::shell(line).env("BUSBW_SYSROOT", "")])
    {
        let outcome = run.env("TOKEN", "hunter2").exits(1);
        assert_eq!(
            (outcome.record("first")["hosts"].take(), &*outcome.stderr),
            (outcome.record("stdout")["hosts"].take(), "")
        );
    }
}

#[test]
fn devices_that_cannot_be_used_are_not_chosen() {
    let container = doctor(&Tree::dgx().without("dev/infiniband"), 1);
    assert_eq!(container["transport"]["selected"], "socket");
    let all_down = Tree::new("x", 1)
        .nics(Infiniband, "a", 1, 400, 1)
        .port("a0", "state", "1: DOWN");
    assert_eq!(doctor(&all_down, 1)["transport"]["selected"], "socket");
}

#[test]
fn the_text_shows_gpus_ports_affinity_and_reasons() {
    let tree = Tree::roce()
        .gid("ibp2", 7)
        .nics(Roce, "front", 1, 100, 0)
        .with("proc/sys/kernel/hostname", "n1\nResult: x");
    let outcome = Run::shell("busbw doctor").machine(&tree).exits(0);
    outcome
        .says_once("n1 Result: x (PowerEdge XE9680): 8 GPU(s), 8 of 8 fabric port(s) usable, 3200 Gb/s, transport roce\n")
        .says_once("  ibp2:1    roce  ACTIVE  400   fabric  yes    7    28.39.1002  0000:1c:00.0 (same switch)\n")
        .says_once("  why: left out as slower, fewer or farther from the GPUs: front0:1\n")
        .says_once("\nResult: passed\n");
}

#[test]
fn nvml_tells_of_cliques_and_of_a_fabric_that_is_not_up() {
    let live = |state| {
        let line = "busbw doctor --capture saved >/dev/null; cat saved/proc/busbw/nvlink";
        Run::shell(line)
            .env("BUSBW_SYSROOT", "")
            .env("SIM_FABRIC_STATE", state)
            .exits(0)
            .stdout
    };
    assert_eq!(live("0"), "{}");
    assert!(live("2").contains(r#""ready":false"#));
    let record = doctor(&Tree::dgx().with("proc/busbw/nvlink", live("3")), 0);
    assert_eq!(
        record["hosts"][0]["gpus"][0]["nvlink"]["clique"],
        format!("ab{:030}/0x7", 0)
    );
    assert_eq!(codes(&record), "imex");
}

#[test]
fn bad_usage_exits_2() {
    for (line, cause) in [
        ("busbw", "requires a subcommand"),
        ("busbw doctor --sysroot nowhere", "not a folder"),
        ("busbw doctor --capture .", "cannot capture"),
        ("busbw env --transport myrinet", "expected auto, inherit"),
        (
            "BUSBW_TRANSPORT=myrinet busbw env",
            "BUSBW_TRANSPORT is 'myrinet'",
        ),
        ("busbw explain nowhere.log", "No such file"),
        ("echo hello | busbw explain -", "no line of NCCL's log"),
    ] {
        assert_eq!(Run::shell(line).exits(2).says_once(cause).stdout, "");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::with_cases(24)
    })]
    #[test]
    fn a_tree_with_damaged_files_still_gets_a_diagnosis(
        tree in 0..3usize,
        splices in prop::collection::vec((0..1usize << 16, 0..64usize, "[-0-9xé:. \n]{0,24}"), 1..60),
    ) {
        let tree = [Tree::gb200, Tree::roce, Tree::tcpxo][tree]();
        let record = Run::shell("busbw doctor --format json || [[ $? == [13] ]]")
            .machine(&splices.into_iter().fold(tree, Tree::spliced))
            .exits(0)
            .record("stdout");
        prop_assert!(record["hosts"][0]["ports"].is_array() && record["status"] != "aborted");
    }
}
