//! What `memcpy_perf` copies, on simulated GPUs whose clock follows a model: 50 GB/s to the host,
//! 400 to a peer, 1000 within a GPU, and 500 ns for a load.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{Run, RunOutput, codes, number};

pub fn copies(gpus: usize, processes: usize, arguments: &str) -> Run {
    let line = format!("memcpy -b 1 -i 1 --loopCount 2 --save r.json {arguments}");
    Run::gpu(processes, &line).env("SIM_GPUS", gpus.to_string())
}

pub fn case<'a>(record: &'a Value, name: &str) -> &'a Value {
    let mut cases = record["benchmarks"].as_array().unwrap().iter();
    cases.find(|case| case["name"] == name).unwrap()
}

/// Each sample's transfers, as `ISSUER:FROM>TO` with `*2` for twice the size, and their engine.
/// Every one must have been queued six times, four to warm up, while its stream was held.
fn transfers(outcome: &RunOutput, engine: &str) -> String {
    let mut counts = BTreeMap::new();
    for line in outcome
        .file("trace")
        .lines()
        .filter(|line| line.starts_with("copy "))
    {
        let line = line
            .replace("gpu", "")
            .replace("host", "H")
            .replace("multicast ", "M ");
        let [_, used, by, from, to, bytes, state] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}")
        };
        assert_eq!((used, state), (engine, "held"), "{outcome}");
        let size = match bytes {
            "1048576" => "",
            "2097152" => "*2",
            _ => panic!("{line}"),
        };
        *counts.entry(format!("{by}:{from}>{to}{size}")).or_insert(0) += 1;
    }
    let each = counts.into_iter().flat_map(|(transfer, count)| {
        assert_eq!(count % 6, 0, "{transfer}");
        vec![transfer; count / 6]
    });
    Vec::from_iter(each).join(" ")
}

/// Each row, as `ROW,COLUMN:SRC>DST=FIGURE`.
fn figures(case: &Value) -> String {
    let figure = |row: &Value| {
        let value = row["algbw_gb_s"]
            .as_f64()
            .unwrap_or_else(|| 1e3 * number(&row["time_us"]));
        assert_eq!(row["wrong"], 0);
        format!(
            "{},{}:{}>{}={value:.0}",
            row["cell"]["row"], row["cell"]["column"], row["src"], row["dst"]
        )
    };
    let all = Vec::from_iter(case["rows"].as_array().unwrap().iter().map(figure)).join(" ");
    all.replace('"', "").replace("gpu", "").replace("host", "H")
}

#[test]
fn each_case_of_two_gpus_moves_the_right_bytes_the_right_way_by_the_right_engine() {
    let (to_gpu, to_host) = ("0,0:H>0=50 0,1:H>1=50", "0,0:0>H=50 0,1:1>H=50");
    let (read, write) = ("0:1>0 1:0>1", "0:0>1 1:1>0");
    let (reads, writes) = ("0:1>0 0:1>0 1:0>1 1:0>1", "0:0>1 0:0>1 1:1>0 1:1>0");
    let duplex = "0,1:1>0=400 0,1:0>1=400 0,1:0>1=800 1,0:0>1=400 1,0:1>0=400 1,0:1>0=800";
    let (inward, outward) = ("0,0:all>0=400 0,1:all>1=400", "0,0:0>all=400 0,1:1>all=400");
    let local = "0,0:0>0=1000 0,1:1>1=1000";
    type Engines = &'static [(usize, &'static str)];
    let cases: [(Engines, &str, &str); 23] = [
        (&[(0, "ce"), (16, "sm"), (55, "tma")], "0:H>0 1:H>1", to_gpu),
        (
            &[(1, "ce"), (17, "sm"), (56, "tma")],
            "0:0>H 1:1>H",
            to_host,
        ),
        (&[(2, "ce")], "0:0>H*2 0:H>0 1:1>H*2 1:H>1", to_gpu),
        (&[(3, "ce")], "0:0>H 0:H>0*2 1:1>H 1:H>1*2", to_host),
        (&[(18, "both-ways")], "0:H>0 1:H>1", "0,0:H>0=25 0,1:H>1=25"),
        (&[(19, "both-ways")], "0:0>H 1:1>H", "0,0:0>H=25 0,1:1>H=25"),
        (
            &[(4, "ce"), (20, "sm"), (57, "tma")],
            read,
            "0,1:1>0=400 1,0:0>1=400",
        ),
        (
            &[(5, "ce"), (21, "sm"), (58, "tma")],
            write,
            "0,1:0>1=400 1,0:1>0=400",
        ),
        (&[(6, "ce"), (22, "sm"), (59, "tma")], reads, duplex),
        (&[(7, "ce"), (23, "sm"), (60, "tma")], writes, duplex),
        (
            &[(8, "ce"), (24, "sm")],
            "0:0>H 0:0>H*2 1:1>H 1:1>H*2",
            to_host,
        ),
        (
            &[(10, "ce"), (26, "sm")],
            "0:H>0 0:H>0*2 1:H>1 1:H>1*2",
            to_gpu,
        ),
        (
            &[(9, "ce")],
            "0:0>H 0:0>H*2 0:H>0*2 0:H>0*2 1:1>H 1:1>H*2 1:H>1*2 1:H>1*2",
            to_host,
        ),
        (
            &[(11, "ce")],
            "0:0>H*2 0:0>H*2 0:H>0 0:H>0*2 1:1>H*2 1:1>H*2 1:H>1 1:H>1*2",
            to_gpu,
        ),
        (
            &[(25, "both-ways")],
            "0:0>H 0:0>H 1:1>H 1:1>H",
            "0,0:0>H=25 0,1:1>H=25",
        ),
        (
            &[(27, "both-ways")],
            "0:H>0 0:H>0 1:H>1 1:H>1",
            "0,0:H>0=25 0,1:H>1=25",
        ),
        (&[(12, "ce"), (28, "sm")], write, inward),
        (&[(13, "ce"), (29, "sm")], read, outward),
        (&[(14, "ce"), (30, "sm")], write, outward),
        (&[(15, "ce"), (31, "sm")], read, inward),
        (&[(34, "ce"), (53, "sm"), (54, "tma")], "0:0>0 1:1>1", local),
        (&[(61, "read")], "0:0>0 1:1>1", local),
        (&[(62, "write")], "0:0>0 1:1>1", local),
    ];
    for (variants, moved, expected) in cases {
        for (index, engine) in variants {
            let outcome = copies(2, 1, &format!("-t {index}")).traced().exits(0);
            let record = outcome.record("r.json");
            assert_eq!(transfers(&outcome, engine), moved, "{outcome}");
            assert_eq!(figures(&record["benchmarks"][0]), expected, "{outcome}");
            assert_eq!(outcome.calls("exit with 0 objects"), 1);
        }
    }
}

#[test]
fn every_case_runs_or_is_waived_with_its_reason() {
    let all = Vec::from_iter((0..48).chain(53..71).map(|index| index.to_string())).join(" ");
    for (gpus, island, reason) in [
        (1, "8", "only one GPU"),
        (2, "1", "no peer access"),
        (4, "1", "no peer access"),
        (4, "2", ""),
        (4, "8", ""),
    ] {
        let outcome = copies(gpus, 1, &format!("-t {all}"))
            .env("SIM_PEERS", island)
            .traced()
            .exits(0);
        let record = outcome.record("r.json");
        assert_eq!(record["status"], "passed");
        for case in record["benchmarks"].as_array().unwrap() {
            let (name, waived) = (case["name"].as_str().unwrap(), case["waived"].as_str());
            let needs_peers = name.contains("device_to_device") || name.contains("one_");
            match reason {
                _ if name.starts_with("multinode") => {
                    assert!(waived.unwrap().contains("only one rank"))
                }
                _ if reason.is_empty() || !needs_peers => {
                    assert!(waived.is_none() && figures(case).contains('='), "{name}")
                }
                _ => assert!(waived.unwrap().contains(reason), "{name}"),
            }
        }
        outcome.says_once("waived cases 35-47, 64-70: there is only one rank");
        assert!(outcome.stderr.contains(reason));
        // One arena and one tally for each GPU; one pinned arena for each, and the gate.
        assert_eq!(
            (outcome.calls("cuMemAlloc"), outcome.calls("cuMemHostAlloc")),
            (2 * gpus, gpus + 1)
        );
        let of = |name| figures(case(&record, name));
        assert!(of("host_device_latency_sm").starts_with("0,0:H>0=500"));
        if reason.is_empty() {
            assert_eq!(
                of("device_to_device_latency_tma"),
                of("device_to_device_latency_sm")
            );
            assert!(outcome.calls("launch with bulk loads") > 0);
        }
        if island == "2" {
            assert_eq!(
                of("device_to_device_latency_sm"),
                "0,1:1>0=500 1,0:0>1=500 2,3:3>2=500 3,2:2>3=500"
            );
            assert!(
                outcome
                    .stdout
                    .contains("\n 2       N/A       N/A       N/A    400.00\n")
            );
        } else if reason.is_empty() {
            assert!(of("one_to_all_read_sm").ends_with("0,3:all>3=1200"));
        }
    }
    let old = copies(1, 1, "-t 53 54")
        .env("SIM_GPU_GENERATION", "8")
        .exits(0);
    old.says_once("waived device_local_copy_tma: bulk copies need")
        .says_once("SUM device_local_copy_sm 1000.00");
    let nothing = copies(1, 1, "-t 4").exits(0);
    assert_eq!(nothing.record("r.json")["status"], "inconclusive");
}

#[test]
fn a_fan_is_timed_to_its_last_finish() {
    let outcome = copies(4, 1, "-t 14").env("SIM_SLOW_GPU", "3").exits(0);
    assert!(figures(&outcome.record("r.json")["benchmarks"][0]).starts_with("0,0:0>all=480 "));
}

#[test]
fn multinode_cases_copy_between_the_ranks_gpus() {
    let duplex = |first: &str, second: &str| {
        format!(
            "0,1:{first}=400 0,1:{second}=400 0,1:0>1=800 1,0:{second}=400 1,0:{first}=400 1,0:1>0=800"
        )
    };
    let (read, write) = ("0:1>0 1:0>1", "0:0>1 1:1>0");
    let reads = "0:1>0 0:1>0 0:1>0 1:0>1 1:0>1 1:0>1";
    let writes = "0:0>1 0:0>1 0:0>1 1:1>0 1:1>0 1:1>0";
    let (pulled, pushed) = ("0,1:1>0=400 1,0:0>1=400", "0,1:0>1=400 1,0:1>0=400");
    for (cases, engine, moved, expected) in [
        (
            "35 37",
            "ce",
            reads,
            vec![pulled.into(), duplex("1>0", "0>1")],
        ),
        (
            "39 41",
            "sm",
            reads,
            vec![pulled.into(), duplex("1>0", "0>1")],
        ),
        (
            "36 38",
            "ce",
            writes,
            vec![pushed.into(), duplex("0>1", "1>0")],
        ),
        (
            "40 42",
            "sm",
            writes,
            vec![pushed.into(), duplex("0>1", "1>0")],
        ),
        (
            "64 66",
            "tma",
            reads,
            vec![pulled.into(), duplex("1>0", "0>1")],
        ),
        (
            "65 67",
            "tma",
            writes,
            vec![pushed.into(), duplex("0>1", "1>0")],
        ),
        ("68 69", "M", "0:0>M 0:0>M", vec!["0,0:0>all=400".into(); 2]),
        ("70", "reduce", "0:M>0", vec!["0,0:all>0=400".into()]),
        (
            "43",
            "sm",
            write,
            vec!["0,0:all>0=400 0,1:all>1=400".into()],
        ),
        ("44", "sm", read, vec!["0,0:0>all=400 0,1:1>all=400".into()]),
        (
            "45 46",
            "M",
            "0:0>M 0:0>M 1:1>M 1:1>M",
            vec![
                "0,0:0>all=400 0,1:1>all=400".into(),
                "0,0:all>all=800".into(),
            ],
        ),
    ] {
        let outcome = copies(2, 2, &format!("-j -t {cases}")).traced().exits(0);
        assert_eq!(transfers(&outcome, engine), moved, "{outcome}");
        let record = outcome.record("r.json");
        assert_eq!(
            Vec::from_iter(record["benchmarks"].as_array().unwrap().iter().map(figures)),
            expected
        );
        assert_eq!(outcome.calls("exit with 0 objects"), 2);
        let staged = if cases.contains("69") { 6 } else { 0 };
        assert_eq!(outcome.calls("launch with bulk loads"), staged);
    }
}

#[test]
fn a_bisection_row_is_labelled_with_its_real_direction() {
    let outcome = copies(4, 3, "-t 47 0").env("SIM_SLOW_GPU", "2").exits(0);
    outcome.says_once("\n             0\n0->1    400.00\n1->2    160.00\n2->0    160.00\n\n");
    outcome.says_once("): device 2: NVIDIA Simulated GPU (00000000:1c:00)\n\nRunning");
    // One process has measured the host's four GPUs.
    outcome.says_once("\n 0     50.00     50.00     20.00     50.00\n");
    let all = copies(4, 4, "-p multinode").exits(0).record("r.json");
    assert!(
        figures(case(&all, "multinode_device_to_device_all_to_one_write_sm"))
            .ends_with("0,3:all>3=1200")
    );
}

#[test]
fn multinode_cases_are_waived_where_they_cannot_run_and_fail_where_they_should() {
    let run = |gpus| copies(gpus, 2, "-t 35 45");
    let in_clique = |run: Run| run.env("SIM_FABRIC_STATE", "3");
    for (run, reason) in [
        (run(2).fault("no-imex", Some(1)), "has no IMEX channel"),
        (run(1), "more ranks than GPUs"),
        (run(2).env("SIM_GPU_GENERATION", "8"), "no fabric handles"),
        (
            run(2).env("SIM_MULTICAST", "0"),
            "waived multinode_device_to_device_broadcast_one_to_all_sm: the GPUs",
        ),
        (
            run(2).fault("no-import", Some(1)),
            "not in one NVLink domain",
        ),
        (
            in_clique(run(2)).env("SIM_CLIQUE_SIZE", "1"),
            "in 2 NVLink domains",
        ),
    ] {
        let outcome = run.exits(0);
        outcome.says_once(reason);
        assert!(outcome.record("r.json")["benchmarks"][1]["waived"].is_string());
    }
    in_clique(run(2))
        .fault("no-import", Some(1))
        .exits(1)
        .says_once("nvidia-imex-ctl");
}

#[test]
fn a_flipped_bit_or_a_copy_that_never_happened_is_caught_in_every_case() {
    let local = Vec::from_iter((0..35).chain(53..64).map(|index| index.to_string())).join(" ");
    for fault in ["flip", "drop"] {
        for (processes, arguments) in [(1, format!("-t {local}")), (2, "-p multinode".into())] {
            let outcome = copies(2, processes, &arguments)
                .fault(fault, Some(0))
                .exits(1);
            let record = outcome.record("r.json");
            assert_eq!(record["status"], "failed");
            for case in record["benchmarks"].as_array().unwrap() {
                assert!(
                    number(&case["summary"]["failed_checks"]) > 0.0,
                    "{}",
                    case["name"]
                );
            }
            assert!(!outcome.stdout.contains("SUM"), "{outcome}");
        }
    }
}

#[test]
fn a_mismatch_names_the_device_the_offset_and_both_values() {
    let outcome = copies(2, 1, "-t 5").fault("flip", Some(0)).exits(1);
    outcome.says_once("\n Invalid value when checking the pattern at Device 1\n");
    let pattern = r"gpu0 to gpu1: 1 wrong words in gpu1 of host \S+; the first, at offset 24, is 0x(\w+) where 0x(\w+) was";
    let values = regex::Regex::new(pattern)
        .unwrap()
        .captures(&outcome.stderr)
        .expect(&outcome.stderr);
    let [found, expected] = [1, 2].map(|group| u64::from_str_radix(&values[group], 16).unwrap());
    assert_eq!(found ^ expected, 4);
    assert!(outcome.record("r.json")["suspects"][0]["host"].is_string());

    let sum = copies(1, 1, "-t 62").fault("flip", None).exits(1);
    sum.says_once("device_local_write_sm, gpu0 to gpu0: the sum of the words in gpu0 of host");

    let unchecked = copies(2, 1, "-s -t 5")
        .fault("flip", None)
        .exits(0)
        .record("r.json");
    assert_eq!(unchecked["benchmarks"][0]["rows"][0]["wrong"], Value::Null);
}

#[test]
fn a_slow_gpu_is_flagged_with_the_evidence_and_healthy_ones_are_not() {
    let run = |gpus, cases: &str| copies(gpus, 1, &format!("-b 16 --loopCount 1 -s -t {cases}"));
    let record = run(4, "0 1 5")
        .env("SIM_SLOW_GPU", "2")
        .exits(0)
        .record("r.json");
    assert_eq!(
        codes(&record),
        "slow_host_link slow_peer_links nvlink_errors"
    );
    assert_eq!(record["status"], "inconclusive");
    let suspects = record["suspects"].as_array().unwrap();
    assert!(!suspects.is_empty() && suspects.iter().all(|suspect| suspect["device"] == "gpu2"));
    let finding = &record["findings"][0];
    assert!(
        finding["message"]
            .as_str()
            .unwrap()
            .contains("20.0 GB/s in host_to_device_memcpy_ce, 40% of its siblings' 50.0")
    );
    assert!(
        finding["evidence"]
            .as_str()
            .unwrap()
            .starts_with("gpu2: PCIe Gen5 x8 of Gen5 x16, throttled by heat, ")
    );

    let alone = run(1, "0").env("SIM_SLOW_GPU", "0").exits(0);
    alone.says_once("32% of PCIe Gen5 x16's 63.0");
    assert_eq!(alone.record("r.json")["suspects"][0]["device"], "gpu0");
    let by_design = run(1, "0")
        .env("SIM_PCIE_GENERATION", "6")
        .exits(0)
        .record("r.json");
    assert_eq!(
        (&*codes(&by_design), &by_design["suspects"]),
        ("slow_host_link", &json!([]))
    );
    assert_eq!(codes(&run(2, "0 34").exits(0).record("r.json")), "");
}

#[test]
fn memory_is_pinned_from_the_cpus_near_each_gpu() {
    for (flag, cpus) in [("", ["1", "0"]), ("-d", ["any", "any"])] {
        let run = copies(2, 1, &format!("{flag} -t 0")).traced();
        let run = run.file(
            "machine/sys/bus/pci/devices/0000:1a:00.0/local_cpulist",
            "1\n",
        );
        let outcome = run
            .file(
                "machine/sys/bus/pci/devices/0000:1b:00.0/local_cpulist",
                "0\n",
            )
            .exits(0);
        assert_eq!(
            outcome.record("r.json")["gpus"][0]["is_pinned_far"],
            flag == "-d"
        );
        for (gpu, cpu) in cpus.iter().enumerate() {
            assert_eq!(
                outcome.calls(&format!("cuMemHostAlloc gpu{gpu} cpu {cpu} 1048576")),
                1,
                "{}",
                outcome.file("trace")
            );
        }
    }
}

#[test]
fn a_long_sample_starts_before_the_queue_is_full_and_keeps_its_rate() {
    let outcome = copies(1, 1, "--loopCount 300 -t 0 32")
        .env("SIM_MULTIPROCESSORS", "7")
        .traced()
        .exits(0);
    assert_eq!(outcome.calls("copy ce gpu0 host gpu0 1048576 free"), 44);
    assert_eq!(outcome.calls("copy chase gpu0 host gpu0 142857 held"), 7);
    outcome
        .says_once("SUM host_to_device_memcpy_ce 50.00")
        .says_once("SUM host_device_latency_sm 500.00");
}

#[test]
fn trouble_with_a_gpu_ends_the_run_with_its_cause_and_keeps_the_finished_rows() {
    let stuck = copies(2, 1, "--stall-timeout 0.2 -t 0")
        .fault("hang", Some(1))
        .exits(1);
    let record = stuck
        .says_once("did not finish within 0.2 s")
        .record("r.json");
    assert_eq!(
        (&record["status"], &*figures(&record["benchmarks"][0])),
        (&json!("aborted"), "0,0:H>0=50")
    );

    copies(1, 1, "-t 0")
        .fault("blocking-launch", None)
        .exits(1)
        .says_once("CUDA_LAUNCH_BLOCKING");
    copies(1, 1, "-t 34")
        .env("SIM_GPU_MEMORY", "1000000")
        .exits(1)
        .says_once("for memcpy_perf, -b");
    let short =
        copies(2, 1, "-b 64 -t 9").file("machine/proc/meminfo", "MemAvailable: 102400 kB\n");
    short
        .exits(1)
        .says_once("need 512 MiB of host memory, and 100 MiB are available");
    let broken = |cases| copies(0, 1, cases).file("machine/dev/nvidia0", "");
    broken("")
        .exits(1)
        .says_once("cuInit returned CUDA error 100");
    broken("-t 48").exits(0);
}

#[test]
fn huge_pages_are_aligned_pinned_and_released() {
    let run = |mode| {
        let run = copies(2, 1, "-H -t 0 17 32").traced();
        run.file("machine/sys/kernel/mm/transparent_hugepage/enabled", mode)
            .exits(0)
    };
    let outcome = run("always [madvise] never\n");
    let record = outcome.record("r.json");
    assert_eq!(figures(&record["benchmarks"][1]), "0,0:0>H=50 0,1:1>H=50");
    assert_eq!(codes(&record), "");
    // The only remaining allocation is the gate.
    let calls = [
        "cuMemHostRegister 2097152 at 0",
        "cuMemHostAlloc",
        "exit with 0 objects",
    ];
    assert_eq!(calls.map(|call| outcome.calls(call)), [2, 1, 1]);
    assert_eq!(
        codes(&run("always madvise [never]\n").record("r.json")),
        "no_huge_pages"
    );
}

#[test]
fn a_pair_of_uuids_chooses_the_gpus() {
    let all = copies(4, 1, "-t 34").exits(0).record("r.json");
    let uuid = |gpu: usize| all["gpus"][gpu]["uuid"].as_str().unwrap();
    let pair = format!("--pair {} {}", uuid(3), &uuid(1)[4..].to_uppercase());
    let run = |ranks, cases: &str| copies(4, ranks, &format!("{pair} -t {cases}"));

    let record = run(1, "5 33 0").exits(0).record("r.json");
    assert_eq!(figures(&record["benchmarks"][0]), "1,3:1>3=400 3,1:3>1=400");
    assert_eq!(figures(&record["benchmarks"][1]), "1,3:3>1=500 3,1:1>3=500");
    assert_eq!(figures(&record["benchmarks"][2]).matches('=').count(), 4);

    let ranks = run(2, "36").traced().exits(0);
    assert_eq!(transfers(&ranks, "ce"), "1:1>3 3:3>1");
    assert_eq!(ranks.record("r.json")["ranks"][0]["gpu"]["uuid"], uuid(3));

    run(1, "0").exits(0).says_once("--pair has no effect");
    let apart = run(1, "5").env("SIM_PEERS", "2").exits(0);
    apart.says_once("the GPUs of --pair have no peer access");
    run(3, "36")
        .exits(1)
        .says_once("--pair takes one process or two");
    for ranks in [1, 2] {
        let missing = run(ranks, "5").env("SIM_GPUS", "2").exits(1);
        missing.says_once(&format!("--pair names {}, which is not among", uuid(3)));
    }
    let twice = copies(4, 1, &format!("--pair {0} {0}", uuid(0)));
    twice.exits(1).says_once("twice");
}

#[test]
fn a_sample_of_pairs_covers_every_gpu_and_names_a_slow_one() {
    let half = copies(4, 4, "-P 2 -t 36").traced().exits(0);
    assert_eq!(transfers(&half, "ce"), "0:0>2 1:1>3");
    half.says_once("\n 0       N/A       N/A    400.00       N/A\n");
    assert_eq!(half.record("r.json")["status"], "passed");

    let slow = copies(5, 5, "-b 16 --loopCount 1 -s -P 10 -t 36").env("SIM_SLOW_GPU", "2");
    let record = slow.exits(0).record("r.json");
    assert_eq!(
        record["benchmarks"][0]["rows"].as_array().unwrap().len(),
        10
    );
    let suspects = record["suspects"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(suspects.iter().map(|suspect| &suspect["device"])),
        ["gpu2"]
    );

    copies(3, 3, "-P 1 -t 36")
        .exits(0)
        .says_once("-P 1 measures only 2 of the 3 GPUs");
    let none = copies(2, 2, "-P 0 -t 36").exits(0);
    assert_eq!(
        none.says_once("-P 0 leaves no pair").record("r.json")["status"],
        "inconclusive"
    );
    copies(2, 2, "-P 3 -t 36")
        .exits(1)
        .says_once("2 ranks have 2");
}
