//! Real RDMA devices, in a guest's kernel.

use crate::harness::{Run, codes, executables};

const SCRIPT: &str = r#"
cd "$RIG_OUT"
busbw doctor --format json --capture saved >healthy.json
busbw doctor --format json --sysroot saved >saved.json
(ulimit -l 64; setpriv --bounding-set -ipc_lock busbw doctor --format json >memlock.json)
job() { mpirun -N 1 "$@" $(command -v all_reduce_perf) -b 64K -e 64K -n 2 --format json; }
job --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo >sockets.json
job -x FI_UNIVERSE_SIZE --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm' >rdma.json
ip link set net1 down
busbw doctor --format json >down.json
"#;

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the rig's guest is x86-64")]
fn soft_roce_is_found_diagnosed_and_counted() {
    let rig = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rigs/softroce.sh");
    let run = Run::shell_below("/tmp", &format!("RIG_OUT=$PWD/out exec {rig} bash script"))
        .file(
            "script",
            format!("PATH=$PATH:{}{SCRIPT}", executables().display()),
        )
        .file("out/.keep", "")
        .env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin")
        .env("RIG_SHARE", executables())
        .env("RIG_KERNEL", crate::fixtures::folder().join("kernel"))
        .env("RIG_NODES", "2");
    let outcome = run.exits(1);
    let record = |name| outcome.record(&format!("out/{name}.json"));
    let faults = |name| {
        codes(&record(name))
            .replace("small_shm", "")
            .trim()
            .to_owned()
    };

    let healthy = record("healthy");
    let port = &healthy["hosts"][0]["ports"][1];
    assert!(
        healthy["status"] == "passed" && healthy["transport"]["selected"] == "roce",
        "{healthy}"
    );
    assert!(
        port["device"] == "rxe1" && port["access"] == "open" && port["gids"][0]["index"] == 1,
        "{port}"
    );
    assert_eq!(healthy["hosts"], record("saved")["hosts"]);
    assert_eq!(
        ["healthy", "memlock", "down"].map(faults),
        ["", "memlock", "port_down"]
    );

    assert_eq!(record("sockets")["status"], "failed", "{outcome}");
    let rdma = record("rdma");
    assert!(
        rdma["status"] == "passed" && rdma["transport"]["proven"] == false,
        "{rdma}"
    );
    assert!(
        rdma["counters"]
            .as_array()
            .unwrap()
            .iter()
            .any(|port| port["counters"]["sent_pkts"].as_u64() > Some(100))
    );
}
