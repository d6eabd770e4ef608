//! `busbw serve`, with curl for a client.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Run, Running, eventually, record, rows};
use crate::{each, on_hosts};

struct Server {
    running: Running,
    url: String,
}

impl Server {
    fn run(flags: &str) -> Run {
        Run::shell(&format!("exec busbw serve --listen 127.0.0.1:0 {flags}"))
    }

    fn start(run: Run) -> Self {
        let running = run.start();
        let said = eventually(|| {
            let text = fs::read_to_string(running.path("stderr")).ok();
            text.filter(|text| text.ends_with('\n'))
        });
        let said = said.unwrap();
        let url = said
            .split_once("listening at ")
            .expect(&said)
            .1
            .trim()
            .into();
        Self { running, url }
    }

    fn curl(&self, route: &str, options: &[&str]) -> (u16, Value) {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "*", "-w", "%{stderr}%{http_code}"]);
        let output = curl
            .arg(format!("{}{route}", self.url))
            .args(options)
            .output()
            .unwrap();
        let status = String::from_utf8_lossy(&output.stderr);
        (
            status.parse().expect(&status),
            serde_json::from_slice(&output.stdout).unwrap(),
        )
    }

    fn post(&self, route: &str, body: impl ToString) -> (u16, Value) {
        self.curl(route, &["-H", JSON, "--data-raw", &body.to_string()])
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.running.terminate();
    }
}

const JSON: &str = "Content-Type: application/json";

#[test]
fn replies_have_the_samples_fields_and_the_record() {
    let server = Server::start(Server::run("").env("SIM_GPUS", "2"));
    assert_eq!(server.curl("/health", &[]), (200, json!({"status": "OK"})));

    let (status, reply) = server.post(
        "/nccl-test",
        json!({"e": "32", "g": 2, "cluster_type": "aws-gb200"}),
    );
    assert_eq!(
        (status, &reply["status"]),
        (200, &json!("success")),
        "{reply}"
    );
    assert_eq!(
        reply["parameters"],
        json!({"np": 0, "b": "8", "e": "32", "f": "2", "g": "2", "n": "20", "npernode": 1,
               "mnnvl": false, "debug": false, "cluster_type": "aws-gb200"})
    );
    let text = |reply: &Value, key: &str| reply[key].as_str().unwrap().to_owned();
    assert!(text(&reply, "command").contains("all_reduce_perf -b 8 -e 32 -f 2 -g 2 -n 20 "));
    assert!(text(&reply, "output").contains("# Out of bounds values : 0 OK"));
    let kept = record(&reply["record"].to_string());
    assert_eq!(
        (rows(&kept).len(), &kept["ranks"][1]["rank"]),
        (6, &json!(1))
    );

    let body = json!({"bufferSize": 1, "testSamples": 1, "testcase": "host_to_device_memcpy_ce"});
    let (_, reply) = server.post("/bandwidth-test", body);
    assert_eq!(reply["status"], "success", "{reply}");
    let cases = &reply["bandwidth_results"]["nvbandwidth"]["testcases"];
    assert_eq!(each(cases, "name"), "host_to_device_memcpy_ce");
    assert_eq!(rows(&record(&reply["record"].to_string())).len(), 2);

    // The executable exits with 0, although it has measured nothing.
    let (status, reply) = server.post("/bandwidth-test", json!({"testcasePrefix": "multinode"}));
    assert_eq!(
        (status, &reply["status"], &reply["exit_code"]),
        (200, &json!("failed"), &json!(0))
    );
    assert!(text(&reply, "error").contains("inconclusive"), "{reply}");
}

#[test]
fn wrong_data_and_a_missing_gpu_are_no_success() {
    let server = Server::start(Server::run("").env("SIM_GPUS", "2").fault("flip", None));
    let (status, reply) = server.post("/nccl-test", json!({"b": "1K", "e": "1K", "g": "2"}));
    assert_eq!(
        json!([
            status,
            reply["status"],
            reply["exit_code"],
            reply["record"]["status"]
        ]),
        json!([200, "failed", 7, "failed"])
    );
    let server = Server::start(Server::run("").env("BUSBW_REQUIRE_GPU", "1"));
    let (status, reply) = server.post("/bandwidth-test", "{}");
    assert!(status == 500 && reply["detail"].as_str().unwrap().contains("no NVIDIA GPU"));
}

#[test]
fn bad_requests_are_refused_by_name_and_start_nothing() {
    let server = Server::start(Server::run("--hostfile hosts").file("hosts", "localhost\n"));
    let huge = format!(r#"{{"b": "{}"}}"#, "8".repeat(20_000));
    let (nccl, copies) = ("/nccl-test", "/bandwidth-test");
    for (route, body, expected, detail) in [
        (nccl, r#"{"b": "8; touch run"}"#, 400, "b must be"),
        (nccl, r#"{"e": "$(touch run)"}"#, 400, "e must be"),
        (nccl, r#"{"e": "9999999P"}"#, 400, "e must be"),
        (nccl, r#"{"n": "1\n"}"#, 400, "n must be"),
        (nccl, r#"{"f": "010"}"#, 400, "f must be"),
        (nccl, r#"{"g": 1.5}"#, 400, "g must be"),
        (nccl, r#"{"np": -1}"#, 400, "np, unless"),
        (nccl, r#"{"np": 1, "npernode": 0}"#, 400, "npernode must"),
        (nccl, r#"{"np": 3, "npernode": 2}"#, 400, "it has 1 hosts"),
        (nccl, r#"{"np": "2"}"#, 422, "np: invalid type"),
        (nccl, r#"{"b": ["8"]}"#, 422, "b: expected"),
        (nccl, r#"{"npernod": 4}"#, 422, "npernod: unknown field"),
        (nccl, r#"{"cluster_type": "efa"}"#, 422, "aws-gb200"),
        (nccl, "[]", 422, "expected a map"),
        (nccl, "{", 422, "EOF"),
        (nccl, &huge, 413, "limit"),
        (
            copies,
            r#"{"testcase": "--save=run.json"}"#,
            400,
            "testcase must",
        ),
        (
            copies,
            r#"{"testcase": "0", "testcasePrefix": ":"}"#,
            400,
            "testcasePrefix must",
        ),
        (copies, r#"{"bufferSize": 0}"#, 400, "bufferSize must"),
        (
            copies,
            r#"{"testSamples": 100001}"#,
            400,
            "testSamples must",
        ),
        ("/other", "{}", 404, "the routes are"),
        ("/health", "{}", 405, "the routes are"),
    ] {
        let (status, reply) = server.post(route, body);
        let said = reply["detail"].as_str().unwrap_or_default();
        assert!(
            status == expected && said.contains(detail),
            "{body}: {status} {reply}"
        );
    }
    // A web page could send this request without a CORS preflight.
    assert_eq!(server.curl(nccl, &["-d", "{}"]).0, 415);
    let from_a_page = ["-H", JSON, "-H", "Origin: http://page.test", "-d", "{}"];
    assert_eq!(server.curl(nccl, &from_a_page).0, 403);
    let log = fs::read_to_string(server.running.path("stderr")).unwrap();
    assert!(!log.contains("running"), "{log}");

    let (status, reply) = Server::start(Server::run("")).post(nccl, json!({"np": 2}));
    assert!(status == 400 && reply["detail"].as_str().unwrap().contains("HOSTFILE"));
}

#[test]
fn a_token_guards_the_runs_and_not_the_health() {
    let run = Server::run("--token-file token");
    let server = Server::start(run.file("token", "\u{feff}0123456789abcdef\r\n"));
    assert_eq!(server.curl("/health", &[]).0, 200);
    for (offered, expected) in [
        ("", 401),
        ("Bearer ", 401),
        ("Bearer 0123456789abcde", 401),
        ("Bearer 0123456789abcdeg", 401),
        ("Basic 0123456789abcdef", 401),
        ("Bearer 0123456789abcdef", 422),
    ] {
        let header = format!("Authorization: {offered}");
        for route in ["/nccl-test", "/bandwidth-test"] {
            let (status, _) = server.curl(route, &["-H", JSON, "-H", &header, "-d", "[]"]);
            assert_eq!(status, expected, "{offered}");
        }
    }
    let short = Server::run("--token-file token").file("token", "\n");
    short.exits(2).says_once("16 or more");
    let health_only = Server::start(Server::run("--health-only"));
    assert_eq!(health_only.post("/nccl-test", "{}").0, 404);
}

const CLIENT: &str = r#"
    printf 'node2 slots=8\r\nnode3\r\n' >hosts
    start() { rm -f log; HOSTFILE=hosts busbw serve "$@" 2>log & server=$!; until_true grep -qs listening log; }
    post() { curl -sS -H 'Content-Type: application/json' -w '%{http_code}\n' -o "$1" -d "$2" "${3:-127.0.0.1:8000/nccl-test}"; }
    endless='{"np": 2, "e": "8", "n": "2000000000"}'
    has_ranks() { [[ $(pgrep -cx all_reduce_perf) == "$1" ]]; }
"#;

#[test]
fn only_loopback_is_open_without_a_word_and_ranks_spread_over_the_hosts() {
    let script = r#"
        code timeout 60 busbw serve --listen 0.0.0.0:8000
        start
        code curl -s node1:8000/health
        post nccl '{"np": 3, "npernode": 2, "e": "8", "mnnvl": true}'
        start --listen 10.78.0.1:8000 --behind-gateway
        until_true curl -s -o /dev/null node1:8000/health
        post copies '{"multinode": true, "np": 2, "bufferSize": 1, "testcase": "host_to_host_memcpy"}' node1:8000/bandwidth-test
        find "$RIG_DIR"/node?/var -type f"#;
    let Some(run) = on_hosts(3, &format!("{CLIENT}{script}")) else {
        return;
    };
    let outcome = run.exits(0);
    assert_eq!(
        outcome.says_once("could start jobs").stdout,
        "2\n7\n200\n200\n"
    );
    let reply = |name| serde_json::from_str::<Value>(&outcome.file(name)).unwrap();
    for (reply, hosts) in [
        (reply("nccl"), "node2 node2 node3"),
        (reply("copies"), "node2 node3"),
    ] {
        assert_eq!(reply["status"], "success", "{reply}");
        assert_eq!(each(&reply["record"]["ranks"], "host"), hosts);
    }
    assert_eq!(
        reply("nccl")["record"]["environment"]["NCCL_MNNVL_ENABLE"],
        "1"
    );
}

#[test]
fn one_run_at_a_time_and_no_rank_outlives_the_limit_or_the_server() {
    let script = r#"
        start --time-limit 2
        post late "$endless"
        until_true has_ranks 0
        post next '{"np": 3}'
        kill $server && wait $server

        start
        curl -s -H 'Content-Type: application/json' -d "$endless" 127.0.0.1:8000/nccl-test &
        until_true has_ranks 2
        kill $! && wait $! || true
        post busy '{}'
        kill $server && wait $server
        until_true has_ranks 0

        start
        post stopped "$endless" &
        until_true grep -rqsw pid "$RIG_DIR/node2/var"
        kill $server && wait"#;
    let Some(run) = on_hosts(3, &format!("{CLIENT}{script}")) else {
        return;
    };
    let outcome = run.exits(0);
    assert_eq!(outcome.stdout, "200\n400\n409\n200\n", "{outcome}");
    let reply = |name| serde_json::from_str::<Value>(&outcome.file(name)).unwrap();
    assert_eq!(reply("late")["status"], "timeout");
    let stopped = reply("stopped");
    assert_eq!(stopped["status"], "failed");
    assert_eq!(each(&stopped["record"]["ranks"], "host"), "node2 node3");
}
