//! What busbw changes in Open MPI's settings, and what it leaves to the site.

use crate::harness::{Run, RunOutput};
use crate::launchers::in_rig;
use crate::trees::Tree;

const USER_FILE: &str = ".openmpi/mca-params.conf";
/// UCX then runs over TCP, where it has no fabric.
const WITH_UCX: &str = "pml = ucx\npml_ucx_tls = any\npml_ucx_devices = any\n";
const ALL_REDUCE: &str = "all_reduce_perf -b 8 -e 8 -n 1 --stall-timeout 60 --save r.json";
/// Its Record lists its variables, although it cannot open the ports of a tree.
const PAIR: &str = "p2p_perf --stall-timeout 60 --save r.json";

/// Two hosts that have Docker, a second network that is cut, and no settings but those of files.
fn on_docker_hosts(command: &str) -> Option<Run> {
    let script = format!(
        "unset OMPI_MCA_pml OMPI_MCA_btl OMPI_MCA_btl_tcp_if_include
        for k in 1 2; do
            for interface in docker0=172.17.0.1/16 ${{CUT:+ib0=10.79.0.$k/24}}; do
                ip -n node$k link add ${{interface%=*}} type bridge
                ip -n node$k addr add ${{interface#*=}} dev ${{interface%=*}}
                ip -n node$k link set ${{interface%=*}} up
            done
        done
        exec mpirun -N 1 $(compgen -e | grep -E '^(SIM|NCCL|LD|BUSBW|UCX)_' | sed 's/^/-x /') {command}"
    );
    let run = in_rig("hosts.sh", "2 bash script")?;
    let run = run.env("SIM_GPUS", "1").env("UCX_NET_DEVICES", "eth0");
    Some(run.file("script", script))
}

fn set_for_mpi(outcome: &RunOutput) -> String {
    let record = outcome.record("r.json");
    let variables = record["transport"]["variables"].as_object().unwrap();
    let pairs = variables.iter().filter_map(|(name, value)| {
        Some(format!(
            "{}={}",
            name.strip_prefix("OMPI_MCA_")?,
            value.as_str()?
        ))
    });
    Vec::from_iter(pairs).join(" ")
}

#[test]
fn a_collective_starts_beside_docker_and_keeps_the_sites_settings() {
    const NO_DOCKER: &str = "btl_tcp_if_exclude=127.0.0.1/8,sppp,docker0";
    for (site, expected) in [
        ("", NO_DOCKER),
        (WITH_UCX, NO_DOCKER),
        // Open MPI would refuse a list of interfaces to exclude beside this one.
        ("# ours\nbtl_tcp_if_include = eth0\n", ""),
    ] {
        let Some(run) = on_docker_hosts(ALL_REDUCE) else {
            return;
        };
        let run = run.machine(&Tree::new("Docker", 1)).file(USER_FILE, site);
        assert_eq!(set_for_mpi(&run.passes()), expected);
    }
}

#[test]
fn doctor_and_the_suite_start_beside_docker_when_the_fabric_is_cut() {
    let Some(doctor) = on_docker_hosts("busbw doctor --format json") else {
        return;
    };
    let outcome = doctor.env("CUT", "1").env("NCCL_SOCKET_IFNAME", "^lo");
    let record = outcome.exits(0).record("stdout");
    assert_eq!(record["hosts"].as_array().unwrap().len(), 2);

    let suite = on_docker_hosts("busbw suite --stall-timeout 60 --save r.json").unwrap();
    let suite = suite
        .env("CUT", "1")
        .machine(&Tree::p5().without("dev/infiniband"));
    let outcome = suite.exits(1);
    assert_eq!(
        set_for_mpi(&outcome),
        "btl=self,vader,tcp btl_tcp_if_include=eth0 coll=^ucc,hcoll pml=ob1"
    );
    assert!(outcome.file("r.json").contains("device_unusable"));
}

#[test]
fn tcp_is_selected_only_from_what_the_site_allows() {
    for (site, expected) in [
        (
            "btl = ^vader,openib,ofi,uct\ncoll = ^han\n",
            "btl=self,tcp btl_tcp_if_include=eth0 coll=^han,ucc,hcoll pml=ob1",
        ),
        (&format!("{WITH_UCX}btl_tcp_if_exclude = lo\n"), ""),
    ] {
        let Some(run) = on_docker_hosts(PAIR) else {
            return;
        };
        let run = run.machine(&Tree::roce()).file(USER_FILE, site);
        assert_eq!(set_for_mpi(&run.exits(5)), expected);
    }
}
