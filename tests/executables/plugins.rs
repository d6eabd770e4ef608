//! Finding NCCL's plugins, and knowing their names in a log.

use serde_json::json;

use crate::env::{env, exports};
use crate::explain::explain;
use crate::harness::{Run, codes};
use crate::proof::{all_reduce, seen};
use crate::trees::Tree;

fn bare_efa() -> Tree {
    Tree::p5().without("opt")
}

/// As NVIDIA's PyTorch images have them, but with AWS's plugin in `folder`.
fn ngc(tree: Tree, folder: &str) -> Tree {
    tree.with("etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
        .with("etc/ld.so.conf.d/aws.conf", format!("# AWS\n/{folder}/\n"))
        .with(&format!("{folder}/libnccl-net-aws-ofi.so"), "")
        .with(
            "etc/ld.so.conf.d/hpcx.conf",
            "/opt/hpcx/nccl_rdma_sharp_plugin/lib\n",
        )
        .with("opt/hpcx/nccl_rdma_sharp_plugin/lib/libnccl-net.so", "")
}

fn doctor(tree: &Tree, plugin: Option<&str>, exit_code: i32) -> String {
    let line = "busbw doctor --capture saved --format json >first; \
        busbw doctor --sysroot saved --format json";
    let run = Run::shell(line).machine(tree);
    let run = plugin
        .into_iter()
        .fold(run, |run, name| run.env("NCCL_NET_PLUGIN", name));
    let outcome = run.exits(exit_code);
    let (first, saved) = (outcome.record("first"), outcome.record("stdout"));
    assert_eq!(first["hosts"][0]["software"], saved["hosts"][0]["software"]);
    codes(&first)
}

#[test]
fn a_plugin_is_found_wherever_nccl_would_find_it() {
    let listed = |file: &str| {
        let tree = bare_efa().with("etc/ld.so.conf", "include site/a*\ninclude ld.so.conf\n");
        tree.with("etc/site/all", "/site/lib\n")
            .with(&format!("site/lib/{file}"), "")
    };
    let elsewhere = bare_efa().with("home/me/libofi.so", "");
    let built_here =
        listed("libnccl-net.so").with("proc/busbw/kind/site/lib/libnccl-net.so", "\"ofi\"");
    for (tree, plugin, findings, exit_code) in [
        (
            ngc(bare_efa(), "opt/amazon/aws-ofi-nccl/lib"),
            Some("aws-ofi"),
            "",
            0,
        ),
        (ngc(bare_efa(), "opt/any"), Some("aws-ofi"), "", 0),
        (
            ngc(bare_efa(), "opt/any"),
            Some("ofi"),
            "variable_conflict",
            0,
        ),
        (listed("libofi.so"), Some("absent,libofi.so"), "", 0),
        (elsewhere.clone(), Some("/home/me/libofi.so"), "", 0),
        (elsewhere, Some("/home/you/libofi.so"), "plugin_missing", 1),
        (built_here, None, "", 0),
        // Only a run can tell what an unknown plugin does.
        (
            listed("libnccl-net-mine.so"),
            Some("mine"),
            "plugin_missing",
            0,
        ),
        (listed("libnccl-net-mine.so"), None, "plugin_missing", 1),
    ] {
        assert_eq!(doctor(&tree, plugin, exit_code), findings, "{plugin:?}");
    }
}

#[test]
fn a_folder_is_added_only_if_the_loader_does_not_know_it() {
    let tree = ngc(bare_efa(), "opt/any");
    assert_eq!(
        exports(env(&tree, "")),
        "FI_PROVIDER=efa NCCL_NET_PLUGIN=aws-ofi"
    );
    let stale = tree.with("proc/busbw/cached/opt/any/libnccl-net-aws-ofi.so", "false");
    assert_eq!(
        exports(env(&stale, "").env("NCCL_NET_PLUGIN", "aws-ofi")),
        "FI_PROVIDER=efa LD_LIBRARY_PATH=/mine:/opt/any"
    );
}

#[test]
fn an_ngc_image_runs_over_efa() {
    let Some(run) = all_reduce(&ngc(bare_efa(), "opt/amazon/aws-ofi-nccl/lib"), "") else {
        return;
    };
    let outcome = run.env("NCCL_NET_PLUGIN", "aws-ofi").passes();
    assert_eq!(
        seen(&outcome),
        (json!(["efa", "efa", true, true, false]), "".into())
    );
    let variables = &outcome.record("r.json")["transport"]["variables"];
    assert_eq!(*variables, json!({"FI_PROVIDER": "efa"}));
}

#[test]
fn only_a_plugin_of_another_fabric_is_switched_off() {
    let unknown = Tree::roce().with("usr/local/lib/libnccl-net.so", "");
    let aws = Tree::roce()
        .with("etc/ld.so.conf.d/aws.conf", "/opt/amazon/ofi-nccl/lib")
        .with("opt/amazon/ofi-nccl/lib/libnccl-net.so", "");
    assert_eq!(doctor(&unknown, None, 0), "");
    for (tree, expected) in [
        (unknown.clone(), ""),
        (unknown.efa_software(), ""),
        (ngc(Tree::roce(), "opt/any"), ""),
        (aws, "NCCL_NET_PLUGIN=none"),
    ] {
        assert_eq!(exports(env(&tree, "")), expected);
    }
    let beside_efa = ngc(Tree::gb300(), "opt/any");
    assert!(!exports(env(&beside_efa, "")).contains("NCCL_NET_PLUGIN"));
}

#[test]
fn the_plugins_of_hpc_x_prove_infiniband_and_roce() {
    for (network, route, layer, wire, other) in [
        (
            "NCCL RDMA Plugin v8",
            "1/GDRDMA",
            "IB/SHARP",
            "infiniband",
            "roce",
        ),
        ("SPCX", "1/GDRDMA(PCI)", "RoCE", "roce", "infiniband"),
    ] {
        let log = format!(
            "n1:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/{layer} [RO]; OOB eth0:10.0.0.1<0>
            n1:1:1 [0] NCCL INFO Using network {network}
            n1:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 72[0] [send] via NET/{network}/{route}\n"
        );
        let record = explain(&log, &format!("--transport {wire} --require gpudirect"), 0);
        assert_eq!(record["transport"]["observed"], wire);
        let record = explain(&log, &format!("--transport {other}"), 1);
        assert_eq!(codes(&record), "wrong_transport");
    }
}
