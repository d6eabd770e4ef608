//! The variables that `busbw env` exports, on machine trees.

use crate::harness::Run;
use crate::trees::Tree;

/// The variables that `eval` adds to a shell.
pub fn exports(run: Run) -> String {
    run.env("LD_LIBRARY_PATH", "/mine")
        .exits(0)
        .stdout
        .trim()
        .replace('\n', " ")
}

pub fn env(tree: &Tree, flags: &str) -> Run {
    let line = format!(
        r#"env | sort >before; settings=$(busbw env {flags}) || exit; eval "$settings"; env | sort | comm -13 before -"#
    );
    Run::shell(&line).machine(tree)
}

#[test]
fn env_exports_what_each_transport_needs_and_no_more() {
    const EFA: &str =
        "FI_PROVIDER=efa LD_LIBRARY_PATH=/mine:/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib";
    let eight = |prefix: &str| Vec::from_iter((0..8).map(|n| format!("{prefix}{n}:1"))).join(",");
    let in_a_pod = (0..8).fold(Tree::roce(), |tree, n| tree.gid(&format!("ibp{n}"), 7));
    for (tree, flags, expected) in [
        (Tree::p5(), "--gpu-initiated", format!("{EFA} NCCL_NET_PLUGIN=ofi")),
        (Tree::p6_b200(), "", format!("{EFA} NCCL_NET_PLUGIN=ofi")),
        (Tree::p6_b200(), "--gpu-initiated", format!("{EFA} NCCL_GIN_TYPE=5 NCCL_NET_PLUGIN=ofi NCCL_SYM_GIN_KERNELS_ENABLE=0")),
        (Tree::unnamed_efa_plugin().with("usr/lib/libnccl.so.2.21.5", ""), "", "FI_PROVIDER=efa LD_LIBRARY_PATH=/mine:/opt/aws-ofi-nccl/install/lib:/opt/amazon/efa/lib \
            NCCL_NET_PLUGIN=/opt/aws-ofi-nccl/install/lib/libnccl-net.so".into()),
        (Tree::unnamed_efa_plugin().with("usr/lib/libnccl.so.2.20.5", ""), "", "FI_PROVIDER=efa LD_LIBRARY_PATH=/opt/aws-ofi-nccl/install/lib:/mine:/opt/amazon/efa/lib".into()),
        (Tree::gb300(), "", format!("NCCL_IB_HCA=={} NCCL_NET_PLUGIN=none", eight("rocep"))),
        (Tree::dgx(), "", format!("NCCL_IB_HCA=={}", eight("mlx5_"))),
        (in_a_pod.clone().with("usr/lib/libnccl.so.2.21.5", ""), "", "".into()),
        (in_a_pod.with("usr/lib/libnccl.so.2.19.3", ""), "", "NCCL_IB_GID_INDEX=7".into()),
        (Tree::gib(8), "", "LD_LIBRARY_PATH=/mine:/usr/local/gib/lib64:/usr/local/nvidia/lib64 NCCL_IB_TC=52 NCCL_NET=gIB NCCL_ODD=a b;$(c)".into()),
        (Tree::tcpxo(), "", "LD_LIBRARY_PATH=/mine:/usr/local/nvidia/lib64 NCCL_DEBUG=WARN NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY=/dev/aperture_devices \
            NCCL_LIB_DIR=/usr/local/nvidia/lib64 NCCL_TUNER_CONFIG_PATH=/usr/local/nvidia/lib64/a3plus.textproto".into()),
        (Tree::roce().efa_software().with("opt/hpcx/nccl_rdma_sharp_plugin/lib/libnccl-net.so", ""), "", "".into()),
        (Tree::p5(), "--transport SOCKET", "NCCL_NET=Socket".into()),
        (Tree::p5(), "--transport inherit", "".into()),
        (Tree::roce(), "--network-only", "NCCL_MNNVL_ENABLE=0 NCCL_NVLS_ENABLE=0 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1".into()),
    ] {
        assert_eq!(exports(env(&tree, flags)), expected);
    }
}

#[test]
fn the_users_variables_win_and_the_conflict_is_told() {
    let outcome = env(&Tree::gib(8), "")
        .env("NCCL_IB_TC", "96")
        .file(".nccl.conf", "# mine\r\nNCCL_NET=IB\r\n")
        .exits(0);
    outcome
        .says_once("NCCL_IB_TC=96 is set")
        .says_once("NCCL_NET=IB is set");
    assert!(!outcome.stdout.contains("NCCL_IB_TC") && !outcome.stdout.contains("NCCL_NET="));
    let pinned = Run::shell("busbw doctor")
        .machine(&Tree::roce().gid("ibp0", 7))
        .env("NCCL_IB_GID_INDEX", "3");
    pinned.exits(0).says_once(
        "NCCL_IB_GID_INDEX=3 is set, but this run over roce has its RoCE v2 address at index 7",
    );
}

#[test]
fn efa_gda_says_which_condition_is_missing() {
    for (tree, condition) in [
        (Tree::p5().ready_for_gda(), "a p5en"),
        (Tree::p6_b200().without("dev/gdrdrv"), "a /dev/gdrdrv"),
        (
            Tree::p6_b200().with("sys/module/gdrdrv/version", "2.4.4"),
            "GDRCopy 2.5",
        ),
        (
            Tree::p6_b200().with("sys/module/efa/version", "2.17.3g"),
            "the efa module",
        ),
        (
            Tree::p6_b200().with("proc/busbw/nccl_version", "23007"),
            "NCCL 2.31.2",
        ),
        (
            Tree::p6_b200().with("proc/busbw/ofi_has_gin", "false"),
            "aws-ofi-nccl 1.21",
        ),
        (
            Tree::p6_b200().without("opt/amazon/efa/lib/libfabric.so.1.32"),
            "libfabric 2.6",
        ),
        (
            Tree::p6_b200().with("proc/sys/kernel/osrelease", "5.10.0"),
            "DMA-BUF",
        ),
        (
            Tree::p6_b200().without("proc/driver/nvidia/params"),
            "the NVIDIA option",
        ),
    ] {
        let outcome = env(&tree, "--transport efa-gda").exits(1);
        assert!(
            !outcome
                .says_once(&format!("this host lacks {condition}"))
                .stderr
                .contains(';'),
            "{outcome}"
        );
    }
}

#[test]
fn doctor_never_runs_a_trees_script_and_env_reports_a_broken_one() {
    let tree = Tree::gib(8).with(
        "usr/local/gib/scripts/set_nccl_env.sh",
        "touch ran; echo no GPU >&2; exit 3",
    );
    assert!(
        !Run::shell("busbw doctor")
            .machine(&tree)
            .exits(0)
            .path("ran")
            .exists()
    );
    env(&tree, "")
        .exits(1)
        .says_once("set_nccl_env.sh cannot be run")
        .says_once("no GPU");
}
