//! HPE Slingshot, on machine trees that follow the sysfs ABI of HPE's driver.

use serde_json::json;

use crate::env::{env, exports};
use crate::explain::explain;
use crate::harness::{Run, codes};
use crate::proof::{all_reduce, on_hosts, seen};
use crate::trees::{Kind, Tree};

const PLUGIN: &str = "opt/aws-ofi-nccl/lib/libnccl-net.so";
const SETTINGS: &str = "FI_CXI_DEFAULT_CQ_SIZE=131072 FI_CXI_DISABLE_HOST_REGISTER=1 \
    FI_MR_CACHE_MONITOR=userfaultfd FI_PROVIDER=cxi";

fn property(tree: Tree, nic: usize, name: &str, value: &str) -> Tree {
    let path = format!("sys/class/cxi/cxi{nic}/device/properties/{name}");
    tree.with(&path, format!("{value}\n"))
}

/// Four GPUs and four NICs. It has a C library, and no libibverbs.
fn cray() -> Tree {
    let tree = Tree::new("HPE Cray EX254n", 4)
        .with(PLUGIN, "")
        .with("usr/lib64/libc.so.6", "");
    (0..4).fold(tree, |tree, nic| {
        let tree = property(property(tree, nic, "link", "1"), nic, "speed", "200000");
        tree.with(&format!("dev/cxi{nic}"), "")
    })
}

#[test]
fn doctor_finds_the_nics_and_their_faults() {
    Run::shell("busbw doctor")
        .machine(&cray())
        .exits(0)
        .says_once("4 of 4 fabric port(s) usable, 800 Gb/s, transport slingshot");
    for (tree, findings, exit_code) in [
        (cray(), "", 0),
        (property(cray(), 1, "speed", "0"), "", 0),
        (property(cray(), 1, "speed", "100000"), "port_slow", 1),
        (property(cray(), 2, "link", "0"), "port_down", 1),
        (cray().without("dev/cxi"), "device_unusable", 1),
        (cray().without(PLUGIN), "plugin_missing", 1),
    ] {
        let line =
            "busbw doctor --capture saved >first; busbw doctor --sysroot saved --format json";
        let outcome = Run::shell(line).machine(&tree).exits(exit_code);
        assert_eq!(codes(&outcome.record("stdout")), findings);
    }
}

#[test]
fn the_sites_plugin_and_libfabric_are_kept() {
    assert_eq!(
        exports(env(&cray(), "")),
        format!("{SETTINGS} LD_LIBRARY_PATH=/mine:/opt/aws-ofi-nccl/lib NCCL_NET_GDR_LEVEL=PHB")
    );
    let in_an_image = cray().efa_software().with("usr/lib/libnccl-net.so", "");
    assert_eq!(
        exports(env(&in_an_image, "--transport slingshot")),
        format!("{SETTINGS} NCCL_NET_GDR_LEVEL=PHB")
    );
    env(&Tree::p5(), "--transport slingshot")
        .exits(1)
        .says_once("lacks a usable slingshot port");
}

#[test]
fn the_provider_tells_slingshot_from_efa_and_sockets() {
    for (selection, findings, exit_code) in [
        ("provider is cxi, fabric is cxi (found 4 nics)", "", 0),
        ("Provider is cxi (found 2 nics)", "", 0),
        (
            "provider is efa, fabric is efa (found 4 nics)",
            "wrong_transport",
            1,
        ),
        (
            "provider is tcp, fabric is tcp (found 4 nics)",
            "socket_fallback",
            1,
        ),
    ] {
        let log = format!(
            "n1:1:1 [0] NCCL INFO NET/OFI Selected {selection}
            n1:1:1 [0] NCCL INFO Using network AWS Libfabric
            n1:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/AWS Libfabric/0/GDRDMA\n"
        );
        assert_eq!(
            codes(&explain(log, "--transport slingshot", exit_code)),
            findings
        );
    }
}

#[test]
fn a_run_is_proven_and_fails_without_the_plugin() {
    // The simulated plugin needs an EFA device to report, whichever provider it plays.
    let tree = cray().without("usr").nics(Kind::Efa, "rdmap", 1, 25, 0);
    let Some(run) = all_reduce(&tree, "") else {
        return;
    };
    let outcome = run.env("SIM_PROVIDER", "cxi").passes();
    let proven = json!(["slingshot", "slingshot", true, true, false]);
    assert_eq!(seen(&outcome), (proven, "".into()));

    let outcome = all_reduce(&cray().without(PLUGIN), "").unwrap().exits(7);
    assert_eq!(seen(&outcome).1, "plugin_missing socket_fallback");
}

/// The provider needs the real NIC, so this goes only as far as asking libfabric for it.
#[test]
fn pairs_ask_libfabric_for_cxi() {
    let command = "exec p2p_perf --buffers host --save r.json";
    let Some(run) = on_hosts(&[&cray(), &cray()], command) else {
        return;
    };
    let outcome = run.exits(5);
    outcome.says_once("libfabric has no provider 'cxi'");
    let variables = &outcome.record("r.json")["transport"]["variables"];
    assert_eq!(variables["FI_CXI_ENABLE_WRITEDATA"], "1");
}
