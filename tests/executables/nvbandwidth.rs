//! What `memcpy_perf` selects and prints, and the rules by which three public tools read it.

use regex::Regex;
use serde_json::Value;

use crate::harness::{Run, RunOutput, assert_close, codes, executables, number};
use crate::memcpy::{case, copies};

fn ran(outcome: &RunOutput) -> Vec<u64> {
    let record = outcome.record("r.json");
    let cases = record["benchmarks"].as_array().unwrap().iter();
    cases
        .map(|case| case["copy"]["index"].as_u64().unwrap())
        .collect()
}

fn as_nvbandwidth(arguments: &str) -> Run {
    let program = executables().join("memcpy_perf");
    Run::shell(&format!(
        "exec -a nvbandwidth {} -b 1 -i 1 --save r.json {arguments}",
        program.display()
    ))
}

#[test]
fn the_text_is_nvbandwidths() {
    let outcome = copies(
        2,
        1,
        "-t 0 device_to_device_bidirectional_memcpy_write_sm 35 99 nope",
    )
    .exits(1);
    let (head, body) = outcome.stdout.split_once("Device 0").unwrap();
    let expected = r"^nvbandwidth Version: v0.8\nBuilt from Git version: \S+\n\nNOTE: .*\nCUDA Runtime Version: 13000\nCUDA Driver Version: 13000\nDriver Version: 0.0-simulated\n\n\S+\n$";
    assert!(Regex::new(expected).unwrap().is_match(head), "{head}");
    let part = |part: &str, rate: f64| {
        format!(
            "memcpy SM GPU(row) <-> GPU(column) {part} bandwidth (GB/s)\n           0         1\n \
             0       N/A    {rate:.2}\n 1    {rate:.2}       N/A\n\n\
             SUM device_to_device_bidirectional_memcpy_write_sm_{} {:.2}\n\n",
            part.to_lowercase(),
            2.0 * rate
        )
    };
    let expected = [
        ": NVIDIA Simulated GPU (00000000:1a:00)\nDevice 1: NVIDIA Simulated GPU (00000000:1b:00)\n\n",
        "Running host_to_device_memcpy_ce.\nmemcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)\n",
        "           0         1\n 0     50.00     50.00\n\nSUM host_to_device_memcpy_ce 100.00\n\n",
        "Running device_to_device_bidirectional_memcpy_write_sm.\n",
        &part("Write1", 400.0),
        &part("Write2", 400.0),
        &part("Total", 800.0),
        "Waived: \nERROR: Testcase index 99 out of bound!\nERROR: Testcase nope not found!\n",
        "NOTE: The reported results",
    ];
    assert!(body.starts_with(&expected.concat()), "{outcome}");
    assert_eq!(
        codes(&outcome.record("r.json")),
        "waived unknown_case unknown_case"
    );

    let verbose = copies(1, 1, "-v --perfFormatter -i 2 -t 1 32").exits(0);
    verbose.says_once("ce.\n\tSample 0: Device 0 -> Host: 50.00 GB/s\n\tSample 1: Device 0 -> Host: 50.00 GB/s\nmemcpy CE");
    verbose.says_once(
        "&&&& PERF device_to_host_memcpy_ce 50.00 +GB/s\nMIN device_to_host_memcpy_ce 50.00\nMAX ",
    );
    verbose.says_once("&&&& PERF host_device_latency_sm 500.00 -ns\n");
}

#[test]
fn the_layouts_are_those_of_the_real_samples() {
    let samples = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/samples"));
    if !samples.is_dir() {
        return crate::skip::skip(format!("{} is not here", samples.display()));
    }
    let sample = |name| std::fs::read_to_string(samples.join(name)).unwrap();
    let blanked = |text: &str| {
        Regex::new(r" +\d+\.\d+")
            .unwrap()
            .replace_all(text, |figure: &regex::Captures| "#".repeat(figure[0].len()))
            .into_owned()
    };
    let table =
        |text: &str| blanked(&text[text.find("memcpy CE").unwrap()..text.find("SUM ").unwrap()]);
    assert_eq!(
        table(&copies(6, 1, "-t 4").exits(0).stdout),
        table(&sample("nvbandwidth-0.8-peer-read.txt"))
    );

    let real = sample("nvbandwidth-0.8.json");
    let document: Value = serde_json::from_str(&real).unwrap();
    let names = document["nvbandwidth"]["testcases"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|case| case["status"] == "Passed");
    let names = Vec::from_iter(names.map(|case| case["name"].as_str().unwrap()));
    let ours = copies(4, 1, &format!("-j -t {}", names.join(" ")))
        .exits(0)
        .stdout;
    let titles = |text: &str| {
        Vec::from_iter(
            text.lines()
                .filter(|line| line.contains("_description"))
                .map(String::from),
        )
    };
    assert_eq!(titles(&ours), titles(&real));
    let skeleton = |text: &str| {
        Vec::from_iter(text.lines().take(50).map(|line| {
            Regex::new(r#"( : |\t")[^:]+$|\t"\d: .*"#)
                .unwrap()
                .replace(line, "$1")
                .into_owned()
        }))
    };
    assert_eq!(skeleton(&ours), skeleton(&real));
}

/// The metrics that SuperBench would read.
fn superbench(text: &str) -> Vec<String> {
    let (running, title) = (
        Regex::new(r"^Running\s+(.+)\.$").unwrap(),
        Regex::new(r"^(memcpy|memory latency).*(\w{3})\(row\).*(\w{3})\(column\)").unwrap(),
    );
    let (mut name, mut kinds, mut header, mut metrics) =
        (None, None, None::<Vec<&str>>, Vec::new());
    for line in text.lines().map(str::trim) {
        let words = Vec::from_iter(line.split_whitespace());
        if let Some(found) = running.captures(line) {
            name = Some(found[1].to_owned());
        } else if let Some(found) = title.captures(line).filter(|_| name.is_some()) {
            kinds = Some([2, 3].map(|group| found[group].to_lowercase()));
        } else if line.starts_with("SUM ") {
            (name, kinds, header) = (None, None, None);
        } else if let (Some(name), Some([from, to]), true) = (
            &name,
            &kinds,
            line.starts_with(|c: char| c.is_ascii_digit()),
        ) {
            match &header {
                None => header = Some(words),
                Some(header) => metrics.extend(
                    header
                        .iter()
                        .zip(&words[1..])
                        .filter(|cell| *cell.1 != "N/A")
                        .map(|(column, value)| {
                            format!("{name}_{from}{}_{to}{column}={value}", words[0])
                        }),
                ),
            }
        }
    }
    metrics
}

#[test]
fn the_three_parsers_read_it() {
    let both = Run::shell(
        "memcpy_perf --bufferSize 1 --testcase 1 6 32 35 --testSamples 1 --useMean --disableAffinity 2>&1",
    );
    assert_eq!(
        superbench(&both.env("SIM_GPUS", "2").exits(0).stdout).join(" "),
        "device_to_host_memcpy_ce_cpu0_gpu0=50.00 device_to_host_memcpy_ce_cpu0_gpu1=50.00 \
         device_to_device_bidirectional_memcpy_read_ce_gpu0_gpu1=400.00 device_to_device_bidirectional_memcpy_read_ce_gpu1_gpu0=400.00 \
         host_device_latency_sm_cpu0_gpu0=500.00 host_device_latency_sm_cpu0_gpu1=500.00"
    );
    let list = Run::shell("memcpy_perf --list").exits(0);
    let names = Vec::from_iter(
        Regex::new(r"(?m)^(\d+), (\w+):\n\t\w.*\n\n")
            .unwrap()
            .captures_iter(&list.stdout)
            .map(|found| format!("{} {}", &found[1], &found[2])),
    );
    assert_eq!(
        (&*names[34], &*names[47], &*names[48], &*list.stderr),
        (
            "34 device_local_copy",
            "47 multinode_bisect_write_ce",
            "48 host_to_host_memcpy",
            ""
        )
    );

    // Azure's health check: after a header, words 2 and on of every line are figures.
    let merged = Run::shell("memcpy_perf -b 1 -i 10 -t 0 1 4 2>&1")
        .env("SIM_GPUS", "2")
        .exits(0)
        .stdout;
    let tests = Vec::from_iter(
        merged
            .split("NOTE: The")
            .next()
            .unwrap()
            .split("Running")
            .skip(1),
    );
    let figures = tests.iter().flat_map(|test| {
        test.lines()
            .filter(|line| !line.contains("memcpy"))
            .skip(1)
            .flat_map(|line| line.split_whitespace().skip(1))
    });
    assert_eq!(
        Vec::from_iter(figures).join(" "),
        "50.00 50.00 50.00 50.00 N/A 400.00 400.00 N/A"
    );

    // DCGM.
    let document: Value =
        serde_json::from_str(&copies(2, 1, "-j -v -t 7 35 nope").exits(1).stdout).unwrap();
    let root = &document["nvbandwidth"];
    assert!(
        root["CUDA Runtime Version"].is_u64()
            && root["Driver Version"].is_string()
            && root["git_version"].is_string()
    );
    assert_eq!(
        [0, 1, 2].map(|at| &root["testcases"][at]["status"]),
        ["Passed", "Waived", "ERROR"]
    );
    let duplex = &root["testcases"][0];
    assert_eq!(
        duplex["bandwidth_matrix"][5],
        serde_json::json!(["800", "N/A"])
    );
    assert_eq!(
        ["sum", "min", "max", "average"].map(|key| number(&duplex[key]).round()),
        [1600.0, 800.0, 800.0, 800.0]
    );
    assert_eq!(root["error"], "there is no test case 'nope'");
    assert!(
        !copies(1, 1, "-j -t 0")
            .fault("flip", None)
            .exits(1)
            .stdout
            .contains("Passed")
    );
}

#[test]
fn with_no_gpu_the_host_cases_run_and_the_rest_are_waived() {
    let outcome = copies(0, 1, "-i 3 --save r.csv").exits(0);
    outcome.says_once("waived cases 0-47, 53-70: no NVIDIA GPU was found");
    let record = outcome.record("r.json");
    assert_eq!(
        (&record["status"], ran(&outcome).len()),
        (&"passed".into(), 71)
    );
    assert_eq!(outcome.stdout.matches("\nSUM host_").count(), 5);
    let row = &case(&record, "host_to_host_memcpy")["rows"][0];
    assert_eq!(
        (&row["src"], &row["bytes"], &row["wrong"]),
        (&"numa0".into(), &(1 << 20).into(), &0.into())
    );
    let mut samples = Vec::from_iter(
        row["spread"]["samples"]
            .as_array()
            .unwrap()
            .iter()
            .map(number),
    );
    samples.sort_by(f64::total_cmp);
    assert_eq!((samples.len(), samples[1]), (3, number(&row["algbw_gb_s"])));
    assert_close(number(&row["time_us"]) * samples[1] * 1e3, 1048576.0);
    assert!(case(&record, "host_memory_latency")["rows"][0]["algbw_gb_s"].is_null());
    assert!(outcome.file("r.csv").contains(",numa0,numa0,"));

    let mean = copies(0, 1, "-m -i 3 -t 48").exits(0).record("r.json");
    let row = &mean["benchmarks"][0]["rows"][0];
    assert_close(
        row["spread"]["samples"]
            .as_array()
            .unwrap()
            .iter()
            .map(number)
            .sum(),
        3.0 * number(&row["algbw_gb_s"]),
    );
}

#[test]
fn host_cases_are_a_matrix_of_numa_nodes() {
    let nodes = [
        ("has_memory", "0,3,4"),
        ("node0/cpulist", "0"),
        ("node3/cpulist", "1"),
        ("node4/cpulist", ""),
    ];
    let run = nodes.iter().fold(
        copies(0, 1, "-t 48 host_memory_read"),
        |run, (file, text)| run.file(&format!("machine/sys/devices/system/node/{file}"), text),
    );
    let outcome = run.exits(0);
    assert_eq!(
        outcome
            .stdout
            .matches("(GB/s)\n           0         3\n 0 ")
            .count(),
        2
    );
    let record = outcome.record("r.json");
    let second = |name| ["src", "dst"].map(|end| &case(&record, name)["rows"][1][end]);
    assert_eq!(second("host_to_host_memcpy"), ["numa0", "numa3"]);
    assert_eq!(second("host_memory_read"), ["numa3", "numa0"]);
}

#[test]
fn scripts_for_nvbandwidth_get_its_cases_only() {
    let upstream = Vec::from_iter((0..48).chain([53, 54]).chain(57..71));
    assert_eq!(ran(&copies(1, 1, "").exits(0)), upstream);
    assert_eq!(
        ran(&copies(1, 1, "-p device_local host_to_d -p host_to_device").exits(0)),
        [0, 2, 16, 18, 34, 53, 54, 61, 62]
    );
    assert_eq!(ran(&copies(1, 1, "-p host_to_host").exits(0)), [48, 49]);
    assert_eq!(
        ran(&copies(0, 1, "-p host_to_").exits(0)),
        [0, 2, 10, 11, 16, 18, 26, 27, 48, 49, 55]
    );
    assert_eq!(ran(&as_nvbandwidth("").exits(1)), upstream);
    assert_eq!(ran(&as_nvbandwidth("-t 48").exits(0)), [48]);
}

#[test]
fn asking_only_for_gpus_where_there_are_none_fails() {
    let outcome = copies(0, 1, "-t 0 4").exits(1);
    assert_eq!(
        outcome
            .says_once("every case that was asked for needs a GPU")
            .record("r.json")["status"],
        "failed"
    );
    copies(0, 1, "")
        .env("BUSBW_REQUIRE_GPU", "1")
        .exits(1)
        .says_once("BUSBW_REQUIRE_GPU is set");
    copies(0, 2, "-t 35").exits(1).says_once("needs a GPU");
}

#[test]
fn bad_arguments_exit_with_1_and_name_the_cause() {
    for (arguments, cause) in [
        ("-b 0", "--bufferSize"),
        ("-b 1G", "--bufferSize"),
        ("-i 0", "--testSamples"),
        ("--loopCount 0", "--loopCount"),
        ("-t 0 -p host", "cannot be used with"),
        ("-p nothing", "did not match any testcases"),
        ("-P -2", "--targetNumPairs"),
        ("--pair 0 1", "expected a GPU's UUID"),
        ("-F yaml", "text, json, perf"),
        ("-F perf --format json", "cannot be used with"),
        ("-F perf -j", "would both print"),
        ("--force-le-variant", "logical endpoints"),
        ("--nothing", "--nothing"),
        ("--network-only", "no copy goes through a NIC"),
        ("--stall-timeout -1", "-1"),
        ("--save r.txt", "cannot tell the format"),
    ] {
        let outcome = copies(0, 1, arguments).exits(1);
        assert!(
            outcome.stderr.contains(cause) && outcome.stdout == "ERROR: Invalid Arguments\n",
            "{outcome}"
        );
    }
    copies(0, 1, "-j --format json")
        .exits(1)
        .says_once("would both print");
    let document: Value =
        serde_json::from_str(&copies(0, 1, "-j -p nothing").exits(1).stdout).unwrap();
    assert!(
        document["nvbandwidth"]["error"]
            .as_str()
            .unwrap()
            .contains("did not match")
    );
    crate::harness::record(&copies(0, 1, "--format json -t 48").exits(0).stdout);
}

#[test]
fn every_case_on_nvbandwidths_list_runs_by_default() {
    let names = |pattern, text: &str| {
        let pattern = Regex::new(pattern).unwrap();
        Vec::from_iter(pattern.captures_iter(text).map(|found| found[1].to_owned()))
    };
    let listed = |run: Run| {
        let list = run.exits(0);
        assert_eq!(list.stderr, "");
        names(r"\d+,\s+(\w+):", &list.stdout)
    };
    for (gpus, generation, count) in [("2", "9", 44), ("2", "8", 38), ("1", "9", 22)] {
        let run = |arguments| {
            as_nvbandwidth(arguments)
                .env("SIM_GPUS", gpus)
                .env("SIM_GPU_GENERATION", generation)
        };
        let list = listed(run("--list"));
        let ran = names(r"Running (\w+)\.", &run("--loopCount 1").exits(0).stdout);
        assert_eq!((list.len(), &list), (count, &ran));
    }
    // The list is the same without GPUs, and without peer access.
    let list = || as_nvbandwidth("--list");
    assert_eq!(listed(list()).len(), 44);
    assert_eq!(
        listed(list().env("SIM_GPUS", "2").env("SIM_PEERS", "1")).len(),
        44
    );
    assert_eq!(listed(list().env("OMPI_COMM_WORLD_SIZE", "2")).len(), 64);
}

#[test]
fn a_format_named_with_f_is_that_of_0_11() {
    let run = |flags| {
        copies(1, 1, &format!("{flags} -i 3 -t 0 34 32 71 nope"))
            .exits(1)
            .stdout
    };
    let text = run("-F text");
    for part in [
        "nvbandwidth Version: v0.11.0\n",
        "\nCUDA Runtime Version: 13.0 (13000)\nCUDA Driver Version (API): 13.0 (13000)\nDriver Version: ",
        "SUM host_to_device_memcpy_ce 50.00\nCOEFFICIENT_OF_VARIATION host_to_device_memcpy_ce 0.00\n\n",
        "memcpy CE local GPU(column) bandwidth (GB/s)\n           0\n 0   2000.00\n",
        "SUM host_device_latency_sm 500.00\n\nWaived device_to_device_latency_counted: busbw has no counted",
        "\nERROR nope: Testcase nope not found!\n",
    ] {
        assert!(text.contains(part), "{part}\n{text}");
    }
    assert_eq!(run("--format text"), text);
    assert!(run("").contains(
        "SUM device_local_copy 1000.00\nCOEFFICIENT_OF_VARIATION device_local_copy 0.00\n"
    ));

    let document: Value = serde_json::from_str(&run("-F json")).unwrap();
    let root = &document["nvbandwidth"];
    assert_eq!(
        [&root["Version Minor"], &root["CUDA Driver API Version"]],
        [11, 13000]
    );
    assert_eq!(root["testcases"][1]["bandwidth_matrix"][0][0], "2000");
    assert!(root["testcases"][3]["waiver_reason"].is_string());

    let perf = run("-F perf");
    let expected = "Devices: 1\n\
        &&&& PERF nvbandwidth/host_to_device_memcpy_ce/GPU0/GPU0 50 +GB/s\n\
        &&&& PERF nvbandwidth/device_local_copy/GPU0/GPU0 2000 +GB/s\n\
        &&&& PERF nvbandwidth/host_device_latency_sm/GPU0/GPU0 500 -ns\n\
        ERROR: there is no test case 'nope'\n&&&& nvbandwidth test FAILED\n";
    assert!(perf.ends_with(expected), "{perf}");
    let healthy = || copies(1, 1, "--format perf -t 0");
    assert!(
        healthy()
            .exits(0)
            .stdout
            .ends_with("+GB/s\n&&&& nvbandwidth test PASSED\n")
    );
    let wrong = healthy().fault("flip", None).exits(1).stdout;
    assert!(
        wrong.ends_with("FAILED\n") && !wrong.contains("PERF"),
        "{wrong}"
    );
}

#[test]
fn flags_that_both_tools_have_serve_the_scripts_of_each() {
    let both = as_nvbandwidth("--format json -t 34").env("SIM_GPUS", "1");
    let record = crate::harness::record(&both.exits(0).stdout);
    assert_eq!(
        number(&record["benchmarks"][0]["rows"][0]["algbw_gb_s"]).round(),
        1000.0
    );
    assert_eq!(record["nvbandwidth"]["testcases"][0]["status"], "Passed");

    let ours = format!("busbw {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(Run::shell("memcpy_perf --version").exits(0).stdout, ours);
    let theirs = as_nvbandwidth("--version").exits(0).stdout;
    assert!(theirs.starts_with("nvbandwidth Version: v0.8\nBuilt from Git version: busbw-"));
    let document: Value =
        serde_json::from_str(&as_nvbandwidth("--version -F json").exits(0).stdout).unwrap();
    assert_eq!(document["nvbandwidth"]["version"], "v0.11.0");

    let flags =
        "--use --disable --for table --p --force-raw-pointer --disablePerformanceCache -t 0";
    let outcome = copies(1, 1, flags).exits(0);
    let record = outcome.says_once("&&&& PERF host_to").record("r.json");
    let settings = &record["benchmarks"][0]["copy"]["settings"];
    assert_eq!([&settings["mean"], &settings["affinity"]], [true, false]);
}
