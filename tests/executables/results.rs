//! The Record, the CSV and nccl-tests' own JSON.

use serde_json::{Value, json};

use crate::harness::{BACKENDS, Run, assert_close, number, record, rows};

fn keys(value: &Value) -> String {
    Vec::from_iter(value.as_object().unwrap().keys().map(String::as_str)).join(" ")
}

#[test]
fn every_output_shows_the_same_record() {
    let outcome = Run::gpu(
        2,
        "all_reduce -b 8 -e 1K -f 128 -g 2 -I 1 --format json --save r.json --save r.CSV",
    )
    .exits(0);
    let record = outcome.record("stdout");
    assert_eq!(record, outcome.record("r.json"));
    assert!(
        record["schema"] == 1 && record["status"] == "passed" && record["end_time"].is_string()
    );
    assert!(record["versions"]["nccl"] == 23207 && record["versions"]["driver"] == "0.0-simulated");
    assert!(record["ranks"][3]["process"] == 1 && record["ranks"][3]["gpu"]["pci"] == "0000:1d:00");
    assert!(
        number(&record["mpi_init_time_us"]) > 0.0
            && number(&record["benchmarks"][0]["init_time_us"]) > 0.0
    );
    assert!(record["transport"]["proven"] == false && record["sysroot"].is_string());

    let mut csv = csv::Reader::from_path(outcome.path("r.CSV")).unwrap();
    let lines: Vec<std::collections::HashMap<String, String>> =
        csv.deserialize().map(Result::unwrap).collect();
    assert_eq!(lines.len(), 4);
    for (line, row) in lines.iter().zip(rows(&record)) {
        assert!(line["status"] == "passed" && row["in_place"] == (line["in_place"] == "true"));
        for key in [
            "bytes",
            "time_us",
            "algbw_gb_s",
            "busbw_gb_s",
            "wrong",
            "slowest_rank",
        ] {
            assert_close(line[key].parse().unwrap(), number(&row[key]));
        }
        assert_close(
            line["p99_us"].parse().unwrap(),
            number(&row["per_iteration"]["p99_us"]),
        );
    }
    let left = std::fs::read_dir(outcome.path(""))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    assert_eq!(
        left.filter(|name| name.to_string_lossy().starts_with('.'))
            .count(),
        0
    );
}

#[test]
#[should_panic(expected = "fine")]
fn the_schema_rejects_what_is_no_record() {
    let mut spoilt = Run::host(1, "all_reduce -b 8 -e 8 --format json")
        .exits(0)
        .record("stdout");
    spoilt["status"] = json!("fine");
    record(&spoilt.to_string());
}

#[test]
fn the_time_is_combined_over_ranks_as_asked() {
    for (mode, share_of_fastest) in [(0, 1.0), (1, 0.5), (2, 1.0), (3, 0.0)] {
        let run = Run::host(
            2,
            &format!("all_reduce -b 8 -e 8 -n 1 -a {mode} --format json"),
        );
        let record = run
            .fault("slow", Some(1))
            .env("SIM_DELAY_US", "100000")
            .exits(0)
            .record("stdout");
        let row = &rows(&record)[0];
        let (fastest, slowest) = (
            number(&row["fastest_time_us"]),
            number(&row["slowest_time_us"]),
        );
        let share = if mode == 0 && row["slowest_rank"] == 0 {
            0.0
        } else {
            share_of_fastest
        };
        assert_close(
            number(&row["time_us"]),
            share * fastest + (1.0 - share) * slowest,
        );
    }
}

#[test]
fn only_relevant_variables_are_kept() {
    let outcome = Run::host(1, "all_reduce -b 8 -e 8 --save r.json -J j.json")
        .env("NCCL_IB_PKEY", "kept")
        .env("AWS_SECRET_ACCESS_KEY", "private")
        .env("NCCL_PLUGIN_TOKEN", "private")
        .passes();
    assert!(outcome.file("j.json").contains(r#""NCCL_IB_PKEY=kept""#));
    assert_eq!(
        outcome.record("r.json")["environment"]["NCCL_IB_PKEY"],
        "kept"
    );
    assert!(!(outcome.file("j.json") + &outcome.file("r.json")).contains("private"));
}

#[test]
fn the_j_document_is_that_of_nccl_tests() {
    let run = Run::gpu(
        2,
        "gather -b 1K -e 1K -f 2 -g 2 -n 4 -r 1 -I 1 -K 1 -J j.json",
    );
    let outcome = run.file("j.json", "older").file("j.json.0", "").passes();
    assert!(
        outcome
            .stdout
            .starts_with("# Writing JSON output to j.json.1\n")
            && outcome.file("j.json") == "older"
    );
    let text = outcome.file("j.json.1");
    assert!(
        !text.contains('\n') && text.contains(r#""nwrong":0.000000}"#),
        "{text}"
    );
    let document: Value = serde_json::from_str(&text).unwrap();
    let (config, result) = (&document["config"], &document["results"][0]);
    assert_eq!(
        keys(&document),
        "version start_time args env nccl_version config results out_of_bounds average_bus_bandwidth errors end_time"
    );
    assert_eq!(
        keys(result),
        "size count type redop root out_of_place out_of_place_per_iter in_place in_place_per_iter actual_iterations experiment_name"
    );
    assert!(
        config["per_iter_timing"] == "true"
            && config["step_factor"] == 2
            && config["devices"][1]["rank"] == 2
    );
    assert!(result["root"] == "     1" && result["redop"] == "none" && result["count"] == 64);
    assert_eq!(
        document["out_of_bounds"],
        json!({"count": 0, "okay": "true"})
    );
    assert!(
        document["average_bus_bandwidth"]["okay"] == "unchecked"
            && document["errors"] == json!([""])
    );

    let stats = &result["in_place_per_iter"];
    let samples = |list: &Value| Vec::from_iter(list.as_array().unwrap().iter().map(number));
    let [first, second] =
        [0, 1].map(|process| samples(&stats["per_process_max_times_us"][process]));
    let mut slowest = Vec::from_iter(first.iter().zip(&second).map(|(a, b)| a.max(*b)));
    assert_eq!((slowest.len(), &slowest), (4, &samples(&stats["times_us"])));
    slowest[1..].sort_by(f64::total_cmp);
    assert_eq!(
        ["min_us", "p50_us", "p99_us"].map(|key| number(&stats[key])),
        slowest[1..]
    );
}

/// Keys in order, and the kinds of their values.
fn outline(value: &Value) -> String {
    match value {
        Value::Object(map) => map
            .iter()
            .map(|(key, value)| format!("{key}({})", outline(value)))
            .collect(),
        Value::Array(items) => format!("[{}]", outline(&items[0])),
        Value::Number(number) if number.is_f64() => "float".into(),
        Value::Number(_) => "integer".into(),
        Value::String(_) => "string".into(),
        other => other.to_string(),
    }
}

#[test]
fn the_j_document_has_the_outline_of_a_real_one() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../shared/samples/nccl-json-v3-all_reduce.json"
    );
    let Ok(sample) = std::fs::read_to_string(path) else {
        return crate::skip::skip(format!("{path} is not here"));
    };
    let ours = Run::gpu(2, "all_reduce -b 8 -e 8 -f 2 -J j.json")
        .passes()
        .file("j.json");
    let [ours, sample] = [ours, sample].map(|text| outline(&serde_json::from_str(&text).unwrap()));
    assert_eq!(ours, sample);
}

#[test]
fn adaptive_ranks_agree_and_a_slow_operation_gets_five_iterations() {
    for backend in BACKENDS {
        let run = || {
            backend(
                3,
                "all_reduce -b 8 -e 64 -f 8 --adaptive -I 1 -K 2 --save r.json",
            )
        };
        for row in rows(&run().passes().record("r.json")) {
            assert!(number(&row["iterations"]) >= 7.0);
            assert_eq!(
                row["iterations"],
                row["per_iteration"]["times_us"].as_array().unwrap().len()
            );
        }
        let slow = run()
            .fault("slow", Some(1))
            .env("SIM_DELAY_US", "10000")
            .passes();
        assert!(
            rows(&slow.record("r.json"))
                .iter()
                .all(|row| row["iterations"] == 7)
        );
    }
}
