//! Healthy runs on each real release of NCCL, over each transport that is available here.

use serde_json::json;

use crate::expert::gpu_nodes;
use crate::harness::{RELEASES, Run, codes};
use crate::launchers::in_rig;
use crate::proof::{all_reduce, no_mnnvl, on_hosts, seen};
use crate::trees::Tree;

#[test]
fn a_sweep_to_128_mib_is_exact_over_two_hosts() {
    let command = "mpirun -np 4 -x LD_LIBRARY_PATH -x SIM_GPUS -x SIM_FOLDER -x BUSBW_SYSROOT \
                   all_reduce_perf -b 8 -e 128M -f 16 -n 1 -w 0 --save r.json";
    let Some(run) = in_rig("hosts.sh 2", command) else {
        return;
    };
    let outcome = run.env("SIM_GPUS", "2").passes();
    assert_eq!(outcome.column(0).last(), Some(&"134217728"));
    assert_eq!(
        seen(&outcome),
        (json!(["socket", "socket", true, false, false]), "".into())
    );
    let evidence = outcome.record("r.json")["transport"]["evidence"].to_string();
    assert!(evidence.contains("via P2P/") && evidence.contains("via NET/Socket"));
}

#[test]
fn a_healthy_run_ends_as_that_of_nccl_tests_does_and_says_nothing_more() {
    for &release in RELEASES {
        for flags in ["", "-G 2 -R 1", "-R 2"] {
            let command =
                format!("all_reduce -g 3 -b 8 -e 64K -f 128 -n 2 --save r.json -J j.json {flags}");
            let outcome = Run::gpu(1, &command).nccl(release).traced().passes();
            assert!(
                outcome
                    .stdout
                    .ends_with("concluded: all_reduce_perf\n#\n\n"),
                "{outcome}"
            );
            let record = outcome.record("r.json");
            let findings = codes(&record).replace("flag_ignored", "");
            assert_eq!(findings, "", "{outcome}");
            assert!(record["benchmarks"][0]["summary"]["library_warning"].is_null());
            assert!(outcome.file("j.json").contains(r#""errors":[""]"#));
            assert_eq!(outcome.calls("exit with 0 objects"), 1, "{outcome}");
        }
    }
}

#[test]
fn efa_is_found_where_another_plugin_has_the_same_name() {
    for &release in RELEASES {
        let tree = Tree::unnamed_efa_plugin().with("proc/busbw/nccl_version", release.to_string());
        let command = "LD_LIBRARY_PATH+=:/opt/hpcx/nccl_rdma_sharp_plugin/lib exec all_reduce_perf -b 8 -e 8 --save r.json";
        let Some(run) = on_hosts(&[&tree, &tree], command) else {
            return;
        };
        let outcome = run.nccl(release).passes();
        assert_eq!(
            seen(&outcome),
            (
                json!(["efa", "efa", true, true, no_mnnvl(release)]),
                "".into()
            ),
            "{outcome}"
        );
    }
}

#[test]
fn collectives_that_go_as_puts_prove_their_network() {
    for (name, kernel) in [
        ("all_gather", "AllGather_RailRing_LsaSTMC"),
        ("reduce_scatter", "ReduceScatter_RailA2A_LsaLD"),
    ] {
        let command =
            format!("{name} -g 4 -b 1M -e 1M -n 1 -w 0 -R 2 --transport infiniband --save r.json");
        let outcome = gpu_nodes(2, 1, &command)
            .machine(&Tree::dgx())
            .env("NCCL_SYM_KERNEL", kernel)
            .env("NCCL_DEBUG", "INFO")
            .passes();
        assert!(!outcome.stdout.contains("via NET/"), "{outcome}");
        let proven = json!(["infiniband", "infiniband", true, true, false]);
        assert_eq!(seen(&outcome), (proven, "".into()));
        assert_eq!(
            outcome.record("r.json")["transport"]["gin"],
            "SimulatedGin, SimulatedRma"
        );
        // `explain` must find the same from the log alone, except for the choice of kernel.
        Run::shell("busbw explain log --transport infiniband")
            .file("log", &outcome.stdout)
            .exits(0);
    }
}

#[test]
fn multi_node_nvlink_carries_a_job_without_the_network() {
    for &release in RELEASES.iter().filter(|&&release| release >= 22100) {
        let Some(run) = all_reduce(&Tree::dgx(), "--require mnnvl") else {
            return;
        };
        let outcome = run.nccl(release).env("SIM_CLIQUES", "1").passes();
        assert_eq!(
            seen(&outcome),
            (
                json!(["infiniband", "infiniband", false, null, true]),
                "".into()
            )
        );
    }
}
