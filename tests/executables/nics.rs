//! Which ports are the fabric, and which of their faults fail a host: `--nics`, `NCCL_IB_HCA`,
//! `--allow`, SR-IOV, bonds and links that go down.

use serde_json::{Value, json};

use crate::harness::{Run, codes};
use crate::proof::{all_reduce, on_hosts, seen};
use crate::trees::Kind::*;
use crate::trees::Tree;

/// `line` has variables, and then `doctor`'s flags after a `|`. The diagnosis must survive a capture.
fn doctor(tree: &Tree, line: &str, exit_code: i32) -> Value {
    let (variables, flags) = line.split_once('|').unwrap_or((line, ""));
    let doctor = format!("{variables} busbw doctor --format json {flags}");
    let line = format!("{doctor} --capture saved >first; {doctor} --sysroot saved");
    let outcome = Run::shell(&line).machine(tree).exits(exit_code);
    let record = outcome.record("first");
    assert_eq!(record["hosts"], outcome.record("stdout")["hosts"]);
    record
}

fn ports(record: &Value) -> impl Iterator<Item = &Value> {
    record["hosts"][0]["ports"].as_array().unwrap().iter()
}

fn fabric(record: &Value) -> String {
    let ports = ports(record).filter(|port| port["in_fabric"] == true);
    Vec::from_iter(ports.map(|port| port["device"].as_str().unwrap())).join(" ")
}

/// Two GPUs with a NIC each, and a slower NIC for storage beside the first.
fn with_storage() -> Tree {
    let tree = Tree::new("server", 2).nics(Infiniband, "mlx5_", 2, 400, 2);
    tree.nics(Infiniband, "mlx5_1", 1, 200, 1)
}

#[test]
fn a_list_has_the_syntax_of_nccl() {
    let uncabled = with_storage().port("mlx5_10", "state", "1: DOWN");
    for (tree, fault) in [(with_storage(), "port_slow"), (uncabled, "port_down")] {
        for (list, expected) in [
            ("=mlx5_0,mlx5_1", "mlx5_0 mlx5_1"),
            ("=mlx5_0:1,mlx5_1:1", "mlx5_0 mlx5_1"),
            ("^mlx5_10", "mlx5_0 mlx5_1"),
            ("^mlx5_10:1,mlx5_0:2", "mlx5_0 mlx5_1"),
            ("^mlx5_1", "mlx5_0"),
            ("^=mlx5_1", "mlx5_0 mlx5_10"),
            ("mlx5_0,mlx5_1", "mlx5_0 mlx5_1 mlx5_10"),
        ] {
            let fails = expected.contains("mlx5_10");
            for line in [format!("NCCL_IB_HCA={list}"), format!("|--nics {list}")] {
                let record = doctor(&tree, &line, fails.into());
                assert_eq!(fabric(&record), expected, "{line}");
                assert_eq!(codes(&record), if fails { fault } else { "" }, "{line}");
                assert_eq!(record["transport"]["nic_list"]["list"], list);
            }
        }
    }
    let configured = with_storage().with("etc/nccl.conf", "NCCL_IB_HCA=^mlx5_10\n");
    Run::shell("busbw doctor")
        .machine(&configured)
        .exits(0)
        .says_once("why: left out by NCCL_IB_HCA=^mlx5_10: mlx5_10:1\n");
}

#[test]
fn a_list_hides_no_fault_and_invents_none() {
    let spare_down = Tree::dgx().port("mlx5_10", "state", "1: DOWN");
    for (tree, line, count, findings, exit_code) in [
        (&spare_down, "NCCL_IB_HCA=mlx5", 8, "port_down", 0),
        (
            &spare_down,
            "NCCL_IB_HCA==mlx5_0,mlx5_10",
            2,
            "port_down",
            1,
        ),
        (&Tree::dgx(), "NCCL_IB_HCA=", 8, "", 0),
        (
            &Tree::dgx(),
            "NCCL_IB_HCA=mlx5_0,,mlx5_9",
            1,
            "nic_missing",
            0,
        ),
        (&Tree::dgx(), "|--nics mlx5_0,mlx5_9", 1, "nic_missing", 1),
        (
            &Tree::dgx(),
            "NCCL_IB_HCA=mlx4",
            8,
            "variable_conflict nic_missing",
            1,
        ),
        (&Tree::dgx(), "|--nics mlx4", 8, "transport_unavailable", 1),
        (&Tree::p6_b200(), "NCCL_IB_HCA=rdmap", 8, "", 0),
        (&Tree::p5(), "NCCL_IB_HCA=mlx5", 32, "", 0),
        (&Tree::gib(8), "|--nics ^mlx5_7", 7, "", 0),
    ] {
        let record = doctor(tree, line, exit_code);
        let found = (fabric(&record).split(' ').count(), codes(&record));
        assert_eq!(found, (count, findings.into()), "{line}");
    }
}

#[test]
fn leaving_out_a_port_makes_no_spare_a_fault() {
    let spare_down = Tree::dgx().port("mlx5_10", "state", "1: DOWN");
    let record = doctor(&spare_down, "NCCL_IB_HCA=^mlx5_2", 0);
    assert_eq!(fabric(&record).split(' ').count(), 7);
}

#[test]
fn a_bond_beside_a_gpu_makes_no_other_port_slow() {
    let tree = Tree::new("server", 2).nics(Roce, "rail", 2, 200, 2);
    let tree = tree.nics(Roce, "bond", 1, 200, 1);
    let record = doctor(&tree.bond("bond0", "802.3ad 4", "200000"), "", 0);
    assert!(!codes(&record).contains("port_slow"));
}

#[test]
fn network_only_keeps_its_shortest_abbreviation() {
    let output = Run::shell("memcpy_perf --n").exits(1);
    output.says_once("--network-only has no meaning here");
    let output = Run::shell("comm_ops_perf split -S -a --n").exits(1);
    output.says_once("both --share and --abort");
}

#[test]
fn nccl_gets_the_flags_ports_and_keeps_the_users_variable() {
    let env = |line| Run::shell(line).machine(&with_storage()).exits(0);
    env("NCCL_IB_HCA=mlx5_10 busbw env --nics ^mlx5_10").says_once("=mlx5_0:1,mlx5_1:1");
    let kept = env("NCCL_IB_HCA=^mlx5_10 busbw env");
    assert!(
        !kept.stdout.contains("export NCCL_IB_HCA") && kept.stderr.is_empty(),
        "{kept}"
    );

    let with_front_end = Tree::dgx().nics(Roce, "front", 1, 25, 0);
    let Some(run) = all_reduce(&with_front_end, "--nics front0") else {
        return;
    };
    let outcome = run.exits(0);
    let (transport, findings) = seen(&outcome);
    assert_eq!(
        (&transport[1], &*findings),
        (&json!("roce"), ""),
        "{outcome}"
    );
    assert_eq!(
        outcome.record("r.json")["transport"]["nic_list"],
        json!({"list": "front0", "source": "--nics"})
    );
}

#[test]
fn an_allowed_code_is_reported_and_fails_nothing() {
    let record = doctor(&with_storage(), "|--allow port_slow,mtu", 0);
    let finding = &record["findings"][0];
    assert_eq!(
        json!([
            finding["code"],
            finding["severity"],
            finding["allowed"],
            record["allowed"]
        ]),
        json!(["port_slow", "warning", true, ["port_slow", "mtu"]])
    );
    doctor(&with_storage(), "|--allow port_down", 1);

    let suite = |flags: &str, exit_code| {
        let line = format!(
            "mpirun -np 2 busbw suite -e 64K --skip scan,bisection,experts,copies --save r.json {flags}"
        );
        let tree = Tree::new("server", 0).nics(Infiniband, "mlx5_", 2, 400, 0);
        Run::shell(&line)
            .machine(&tree)
            .exits(exit_code)
            .record("r.json")
    };
    assert_ne!(suite("--expect nics=3", 1)["suspects"], json!([]));
    let record = suite("--expect nics=3 --allow inventory", 0);
    assert!(codes(&record).contains("inventory") && record["suspects"] == json!([]));
}

#[test]
fn bad_lists_and_codes_are_usage_errors() {
    for (flags, cause) in [
        ("doctor --allow port_dwon", "no finding has this code"),
        ("suite --allow mtu,wrong_data", "wrong data always fails"),
        ("suite --allow stalled", "did not finish"),
        ("suite --allow nccl_error", "did not finish"),
        ("suite --allow unjudged", "needs evidence"),
        ("doctor --nics ''", "expected NAME or NAME:PORT"),
        ("doctor --nics =^mlx5_0", "expected NAME or NAME:PORT"),
        ("doctor --nics mlx5_0:x", "expected NAME or NAME:PORT"),
        ("explain - --nics mlx5_0", "reads only a log"),
    ] {
        Run::shell(&format!("busbw {flags}"))
            .exits(2)
            .says_once(cause);
    }
}

#[test]
fn xdr_management_devices_are_no_ports() {
    // As in Mellanox/rdmamap#17: the same PCI device, a port for each plane, and no verbs node.
    let tree = Tree::new("server", 1).nics(Infiniband, "mlx5_", 1, 800, 1);
    let card = tree.card_folder("mlx5_0");
    let tree = (1..=4).fold(
        tree.link("sys/class/infiniband/smi0/device", &card),
        |tree, plane| {
            let folder = format!("sys/class/infiniband/smi0/ports/{plane}");
            tree.with(&format!("{folder}/link_layer"), "InfiniBand")
                .with(&format!("{folder}/state"), "4: ACTIVE")
                .with(&format!("{folder}/rate"), "200 Gb/sec (1X XDR)")
        },
    );
    let record = doctor(&tree, "", 0);
    assert_eq!((ports(&record).count(), codes(&record)), (1, "".into()));
}

#[test]
fn sr_iov_functions_count_once_for_each_physical_port() {
    let host = || Tree::new("server", 2).nics(Infiniband, "pf", 2, 400, 2);
    let with_functions = |tree: Tree, own: &[usize]| {
        (0..6).fold(tree, |tree, n| {
            tree.function(
                &format!("pf{}", n / 3),
                &format!("vf{n}"),
                1 + n % 3,
                own.contains(&n),
            )
        })
    };
    let pod = |own| with_functions(host().without("dev/infiniband"), own);
    for (tree, line, expected, findings) in [
        (pod(&[1, 5]), "", "vf1 vf5", ""),
        (pod(&[1, 2, 5]), "", "vf1 vf5", ""),
        (
            with_functions(host(), &[0, 1, 2, 3, 4, 5]),
            "",
            "pf0 pf1",
            "",
        ),
        (pod(&[1]), "", "pf1 vf1", "device_unusable"),
        (pod(&[1]), "|--nics vf1", "vf1", ""),
        (
            pod(&[1, 5]).port("vf5", "state", "1: DOWN"),
            "",
            "vf1 vf5",
            "port_down",
        ),
    ] {
        let record = doctor(&tree, line, (!findings.is_empty()).into());
        assert_eq!((&*fabric(&record), &*codes(&record)), (expected, findings));
    }
}

fn bonded(mode: &str) -> Tree {
    let tree = Tree::new("server", 2).nics(Roce, "bond", 2, 200, 2);
    tree.bond("bond0", mode, "200000")
        .bond("bond1", mode, "200000")
}

#[test]
fn a_bond_has_the_rate_of_its_members_and_a_dead_one_is_a_fault() {
    let lacp = || bonded("802.3ad 4");
    let member = |file: &str, text| lacp().with(&format!("sys/class/net/bond1b/{file}"), text);
    let under_vlan = lacp().port("bond1", "gid_attrs/ndevs/3", "bond1.7").link(
        &format!("{}/net/bond1a/master", lacp().card_folder("bond1")),
        "sys/class/net/bond1",
    );
    let only_ip = lacp().port("bond1", "gid_attrs/ndevs/3", "bond0");
    for (tree, rates, findings) in [
        (lacp(), [400.0, 400.0], ""),
        (under_vlan, [400.0, 400.0], ""),
        (only_ip, [200.0, 200.0], ""),
        (bonded("active-backup 1"), [200.0, 200.0], ""),
        (
            member("bonding_slave/mii_status", "down"),
            [400.0, 200.0],
            "bond_degraded",
        ),
        (
            member("bonding_slave/state", "backup"),
            [400.0, 200.0],
            "bond_degraded",
        ),
        (member("speed", "100000"), [400.0, 300.0], "bond_degraded"),
    ] {
        let record = doctor(&tree, "", (!findings.is_empty()).into());
        let found = json!(Vec::from_iter(
            ports(&record).map(|port| &port["rate_gbit_s"])
        ));
        assert_eq!((found, codes(&record)), (json!(rates), findings.into()));
    }
}

/// `check`'s exit code for an all-gather between two hosts like `host`, with one rank each.
fn check_rate(host: &Value, busbw_gb_s: f64, environment: Value, exit_code: i32) {
    let named = |name| {
        let mut host = host.clone();
        host["name"] = json!(name);
        host
    };
    let ranks = Vec::from_iter((0..2).map(|n| json!({"rank": n, "host": format!("n{n}")})));
    let row = json!({"bytes": 1u64 << 33, "time_us": 1e5, "busbw_gb_s": busbw_gb_s, "wrong": 0});
    let record = json!({
        "schema": 1, "status": "passed", "environment": environment, "ranks": ranks,
        "hosts": [named("n0"), named("n1")],
        "benchmarks": [{
            "name": "all_gather", "backend": "nccl", "group_size": 2, "rows": [row],
            "summary": {"failed_checks": 0},
        }],
    });
    let run = Run::shell("busbw check r.json").file("r.json", record.to_string());
    run.exits(exit_code);
}

#[test]
fn a_collective_may_use_a_whole_bond_and_must_if_it_has_the_queue_pairs() {
    let host = &doctor(&bonded("802.3ad 4"), "", 0)["hosts"][0];
    let two = || json!({"NCCL_IB_QPS_PER_CONNECTION": "2"});
    check_rate(host, 47.0, two(), 0);
    check_rate(host, 24.0, two(), 1);
    check_rate(host, 24.0, json!({}), 0);
    check_rate(host, 12.0, json!({}), 1);
}

/// Runs an all-reduce between two hosts, during which node2's counters keep rising by these steps.
/// Returns the messages of `link_flapped`, and the suspects.
fn flaps(tree: &Tree, flags: &str, steps: &[(&str, u64)], exit_code: i32) -> Option<[String; 2]> {
    let raise = |(path, step): &(&str, u64)| {
        format!("f=node2/sys/class/{path}; echo $((n * {step})) >$f.new; mv $f.new $f; ")
    };
    let raise = String::from_iter(steps.iter().map(raise));
    let command = format!(
        "if [[ $(hostname) == node2 ]]; then
            (while kill -0 $$; do n=$((n + 1)); {raise} sleep 0.02; done) &>/dev/null &
        fi
        exec all_reduce_perf -b 8 -e 4K -f 2 -n 20 --save r.json {flags}"
    );
    let tree = steps.iter().fold(tree.clone(), |tree, (path, _)| {
        tree.with(&format!("sys/class/{path}"), "0")
    });
    let record = on_hosts(&[&tree, &tree], &command)?
        .exits(exit_code)
        .record("r.json");
    let list = |key| record[key].as_array().unwrap().iter();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let flapped = list("findings").filter(|finding| finding["code"] == "link_flapped");
    let named =
        |suspect: &Value| format!("{} {};", text(&suspect["host"]), text(&suspect["device"]));
    Some([
        flapped.map(|finding| text(&finding["message"])).collect(),
        list("suspects").map(named).collect(),
    ])
}

#[test]
fn a_link_of_the_job_that_goes_down_is_a_fault() {
    let downed = [
        ("infiniband/mlx5_1/ports/1/counters/link_downed", 1),
        ("infiniband/mlx5_10/ports/1/counters/link_downed", 1),
    ];
    let member = [("net/bond1b/carrier_down_count", 1)];
    let interfaces = [
        ("net/eth0/statistics/tx_bytes", 1 << 20),
        ("net/eth0/carrier_changes", 2),
        ("net/eth1/statistics/tx_bytes", 64),
        ("net/eth1/carrier_down_count", 1),
        ("net/veth1f/statistics/tx_bytes", 1 << 20),
        ("net/veth1f/carrier_down_count", 1),
    ];
    let pod = Tree::new("no NIC", 1).with("sys/class/net/veth1f/brport/state", "3");
    let host = Tree::new("no NIC", 1).with("sys/class/net/eth0/device/vendor", "0x8086");
    let (dgx, bonded) = (Tree::dgx(), bonded("802.3ad 4"));
    for (tree, flags, steps, message, suspects) in [
        (
            &dgx,
            "",
            &downed[..],
            "mlx5_1:1 of host node2",
            "node2 mlx5_1;",
        ),
        (&dgx, "--allow link_flapped", &downed, "(allowed)", ""),
        (
            &bonded,
            "",
            &member,
            "bond1:1 (bond1b) of host node2",
            "node2 bond1;",
        ),
        (&pod, "", &interfaces, "eth0 of host node2", "node2 eth0;"),
        (&host, "", &interfaces, "eth0 of host node2", "node2 eth0;"),
    ] {
        let exit_code = if suspects.is_empty() { 0 } else { 7 };
        let Some([said, named]) = flaps(tree, flags, steps, exit_code) else {
            return;
        };
        assert!(
            said.contains(message) && named == suspects,
            "{said} {named}"
        );
    }
}
