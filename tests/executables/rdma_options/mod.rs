//! Data Direct, and the options of a verbs connection, on a stand-in for two ConnectX-8 NICs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::fixtures;
use crate::harness::{Run, RunOutput, codes, rows};
use crate::p2p::assert_valid_rows;
use crate::trees::{Kind, Tree};

/// `new` has a libmlx5 with Data Direct, `old` has one without, and `none` has an empty file. The
/// symbol version is that of rdma-core's `libmlx5.map`.
const BUILD: &str = r#"
mkdir -p new old none
cxx="c++ -std=c++20 -Wall -Wextra -Werror -fPIC"
$cxx -c "$SOURCE/nic.cpp"
$cxx -shared -o libcuda.so "$SOURCE/driver.cpp" -isystem "$FIXTURES/tools/nvidia/cuda_runtime/include" \
    "$FIXTURES/driver/libcuda.so.1"
echo 'MLX5_1.25 { global: mlx5dv_*; };' >new/map
echo 'MLX5_1.24 { local: mlx5dv_*; };' | tee old/map >none/map
for folder in new old none; do
    $cxx -shared -o $folder/libibverbs.so.1 nic.o -Wl,--version-script,$folder/map
done
ln -sf libibverbs.so.1 new/libmlx5.so.1
ln -sf libibverbs.so.1 old/libmlx5.so.1
: >none/libmlx5.so.1
"#;

static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = fixtures::folder().join("connectx");
    std::fs::create_dir_all(&folder).unwrap();
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/executables/rdma_options"
    );
    let mut build = Command::new("bash");
    build.args(["-ec", BUILD]).current_dir(&folder);
    build
        .env("SOURCE", source)
        .env("FIXTURES", fixtures::folder());
    assert!(build.status().unwrap().success());
    folder
});

const PAIR: &str = "-b 64 -e 64 -n 6 --save r.json";

/// The NICs hang from the CPU, equally near to both GPUs.
fn plain_host() -> Tree {
    Tree::new("GB300", 2).nics(Kind::Infiniband, "mlx5_", 2, 800, 0)
}

fn with_libmlx5(release: &str, run: Run) -> Run {
    let (own, fixtures) = (LIBRARIES.display(), fixtures::folder().display());
    run.machine(&plain_host()).env("SIM_GPUS", "2").env(
        "LD_LIBRARY_PATH",
        format!("{own}/{release}:{own}:{fixtures}/driver"),
    )
}

fn pair(release: &str, flags: &str) -> Run {
    with_libmlx5(release, Run::gpu(2, &format!("p2p {PAIR} {flags}")))
}

/// The Data Direct function of mlx5_0 is beside GPU 1, and that of mlx5_1 is beside GPU 0.
fn grace(release: &str, flags: &str) -> Run {
    [("mlx5_0", 1), ("mlx5_1", 0)]
        .into_iter()
        .fold(pair(release, flags), |run, (nic, gpu)| {
            let address = format!("0000:6{gpu}:00.0");
            let switch = format!("/devices/pci0000:00/0000:00:0{gpu}.0/0000:1{gpu}:00.0");
            run.env(nic, format!("{switch}/0000:2{gpu}:08.0/{address}"))
                .file(
                    &format!("machine/sys/bus/pci/devices/{address}/vendor"),
                    "0x15b3\n",
                )
                .file(
                    &format!("machine/sys/bus/pci/devices/{address}/device"),
                    "0x2100\n",
                )
        })
}

/// One key of the sender's and the receiver's port, after a run that moved the right data.
fn ports(outcome: &RunOutput, key: &str) -> Value {
    let record = outcome.record("r.json");
    assert_valid_rows(&record, 1);
    json!([0, 1].map(|end| &record["benchmarks"][0]["pairs"]["ports"][end][key]))
}

fn calls(outcome: &RunOutput, start: &str) -> usize {
    let calls = outcome.file("calls");
    calls.lines().filter(|line| line.starts_with(start)).count()
}

#[test]
fn data_direct_uses_the_gpu_beside_its_function() {
    let outcome = grace("new", "").exits(0);
    assert_eq!(
        ["data_direct", "gpu", "link_gb_s"].map(|key| ports(&outcome, key)),
        [json!([true, true]), json!([1, 0]), json!([100.0, 100.0])]
    );
    // Each end registers a trial buffer, and then its real one.
    assert_eq!(
        [
            "register mlx5_0 direct /memfd:gpu1-pcie",
            "register mlx5_1 direct /memfd:gpu0-pcie",
            "register",
            "release"
        ]
        .map(|start| calls(&outcome, start)),
        [2, 2, 4, 4]
    );
    outcome.says_once("mlx5_0, gpu1, Data Direct) to rank 1");
}

#[test]
fn every_flow_of_a_load_uses_data_direct() {
    let outcome = grace("new", "--pattern bisection").exits(0);
    let record = outcome.record("r.json");
    assert_eq!(
        Vec::from_iter(rows(&record).iter().map(|row| &row["wrong"])),
        [0, 0]
    );
    let calls = outcome.file("calls");
    let registered = Vec::from_iter(calls.lines().filter(|line| line.starts_with("register")));
    assert!(
        registered.len() == 6 && registered.iter().all(|line| line.contains(" direct ")),
        "{calls}"
    );
}

#[test]
fn a_port_that_cannot_use_its_data_direct_says_why_and_is_not_held_to_its_line_rate() {
    for (run, severity, cause) in [
        (
            grace("old", ""),
            "warning",
            "libmlx5.so.1 is missing or too old",
        ),
        (
            grace("none", ""),
            "warning",
            "libmlx5.so.1 is missing or too old",
        ),
        (
            grace("new", "").env("NIC_REFUSES", "1"),
            "warning",
            "mlx5dv_reg_dmabuf_mr failed: Invalid argument",
        ),
        (
            grace("new", "").env("SIM_CUDA_VERSION", "12060"),
            "warning",
            "the GPU driver is too old",
        ),
        (
            grace("new", "--gpu 0,1"),
            "warning",
            "its GPU is not on the PCI switch",
        ),
        (
            grace("new", "").env("NCCL_IB_DATA_DIRECT", "0"),
            "info",
            "NCCL_IB_DATA_DIRECT switches it off",
        ),
        (
            grace("new", "--buffers host"),
            "info",
            "the buffers are in host memory",
        ),
    ] {
        let outcome = run.exits(0);
        assert_eq!(
            ["data_direct", "link_gb_s"].map(|key| ports(&outcome, key)),
            [json!([false, false]), json!([50.0, 50.0])]
        );
        let record = outcome.record("r.json");
        let mut findings = record["findings"].as_array().unwrap().iter();
        let finding = findings
            .find(|finding| finding["code"] == "no_data_direct")
            .unwrap();
        let message = finding["message"].as_str().unwrap();
        assert!(
            finding["severity"] == severity
                && message.starts_with("2 port(s)")
                && message.contains(cause),
            "{finding}"
        );
        assert!(calls(&outcome, "register") == 2 && !outcome.file("calls").contains("pcie"));
    }
}

#[test]
fn a_host_without_data_direct_hears_nothing_of_it() {
    for release in ["new", "old", "none"] {
        let outcome = pair(release, "").exits(0);
        assert_eq!(
            ["data_direct", "link_gb_s"].map(|key| ports(&outcome, key)),
            [json!([null, null]), json!([100.0, 100.0])]
        );
        assert!(!codes(&outcome.record("r.json")).contains("data_direct"));
        assert_eq!(
            calls(&outcome, "register mlx5_0 plain /memfd:gpu0-default"),
            1
        );
    }
}

#[test]
fn connections_obey_nccls_variables_and_flags_come_first() {
    let site = |flags| {
        pair("new", flags)
            .env("NCCL_IB_QPS_PER_CONNECTION", "4")
            .env("NCCL_IB_PKEY", "0x1")
    };
    let line = format!(
        "mpirun -np 1 env NCCL_IB_QPS_PER_CONNECTION=2 p2p_perf {PAIR} : -np 1 p2p_perf {PAIR}"
    );
    for (run, queue_pairs, partition, mtu) in [
        (site(""), 4, 1, 2048),
        (
            pair("new", "").file(
                "machine/etc/nccl.conf",
                "NCCL_IB_QPS_PER_CONNECTION=3\nNCCL_IB_PKEY=1\n",
            ),
            3,
            1,
            2048,
        ),
        (site("--queue-pairs 1 --pkey-index 0 -m 512"), 1, 0, 512),
        (with_libmlx5("new", Run::shell(&line)), 2, 0, 2048),
    ] {
        let outcome = run.exits(0);
        let record = outcome.record("r.json");
        assert_valid_rows(&record, 1);
        assert_eq!(
            record["benchmarks"][0]["pairs"]["queueing"]["queue_pairs"],
            queue_pairs
        );
        // Each end has one more queue pair, for control messages.
        assert_eq!(
            [format!("partition {partition}"), format!("mtu {mtu}")]
                .map(|start| calls(&outcome, &start)),
            [2 * (queue_pairs + 1); 2]
        );
    }
    let mpi = Run::host(2, &format!("p2p {PAIR}"))
        .env("NCCL_IB_QPS_PER_CONNECTION", "4")
        .env("NCCL_IB_PKEY", "1");
    mpi.exits(0).says_once(", 1 queue pair(s)");
}

#[test]
fn a_pair_uses_the_gpus_that_are_named() {
    for (list, gpus) in [("1", [1, 1]), ("00000000:1B:00.0,1a:00", [1, 0])] {
        let outcome = pair("new", &format!("--gpu {list}")).exits(0);
        assert_eq!(ports(&outcome, "gpu"), json!(gpus));
        for (nic, gpu) in gpus.into_iter().enumerate() {
            assert_eq!(
                calls(
                    &outcome,
                    &format!("register mlx5_{nic} plain /memfd:gpu{gpu}")
                ),
                1
            );
        }
    }
}

#[test]
fn options_that_cannot_be_obeyed_are_refused() {
    for (run, cause) in [
        (
            pair("new", "--mtu 4096"),
            "--mtu is 4096, but the active MTU of mlx5_0 is 2048",
        ),
        (
            pair("new", "--pkey-index 2"),
            "mlx5_0 has no partition key at index 2",
        ),
        (
            pair("new", "").env("NCCL_IB_PKEY", "0x8080"),
            "no partition key at index 32896",
        ),
        (
            pair("new", "--gpu 0,2"),
            "--gpu asks for 2, but this rank's GPUs are 0 (0000:1a:00), 1 (0000:1b:00)",
        ),
        (
            Run::host(2, "p2p --mtu 1024"),
            "the mpi backend cannot obey --mtu",
        ),
        (
            Run::gpu(2, "p2p --gpu 1"),
            "the nccl backend cannot obey --gpu",
        ),
    ] {
        run.exits(5).says_once(cause);
    }
    for (flags, cause) in [
        ("--mtu 1500", "expected 256, 512, 1024, 2048 or 4096"),
        ("--gpu first", "expected a GPU's index"),
        ("--gpu 0,1,2", "two GPUs at most"),
        ("--gpu 0 --pattern scan", "--gpu is for a pair"),
        (
            "--gpu 0 --buffers host",
            "--gpu needs buffers in GPU memory",
        ),
    ] {
        Run::host(1, &format!("p2p {flags}"))
            .exits(6)
            .says_once(cause);
    }
}

#[test]
fn efa_takes_no_huge_pages_unless_the_user_asks() {
    let setting = |run: Run| {
        // This machine's libfabric has no EFA device, but the variables are set before it is asked.
        let record = run.machine(&Tree::p5()).exits(5).record("r.json");
        record["transport"]["variables"]["FI_EFA_USE_HUGE_PAGE"].clone()
    };
    let run = || Run::host(2, &format!("p2p --buffers host {PAIR}"));
    assert_eq!(setting(run()), "0");
    assert_eq!(setting(run().env("FI_EFA_USE_HUGE_PAGE", "1")), Value::Null);
}
