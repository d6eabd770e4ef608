//! However a run ends early, its Record says why.

use serde_json::Value;

use crate::harness::{Run, RunOutput, eventually};
use crate::launchers::in_rig;
use crate::proof::on_hosts;
use crate::trees::Tree;

/// The errors of an aborted Record.
#[track_caller]
fn errors(output: &RunOutput, file: &str) -> Vec<Value> {
    let record = output.record(file);
    assert_eq!(record["status"], "aborted", "{output}");
    let findings = record["findings"].as_array().unwrap().iter();
    let errors = findings.filter(|finding| finding["severity"] == "error");
    errors.cloned().collect()
}

fn message(finding: &Value) -> &str {
    finding["message"].as_str().unwrap()
}

#[test]
fn another_ranks_error_is_in_the_saved_record_and_in_the_printed_one() {
    let run = Run::host(3, "all_reduce -b 8 -e 8 --save r.json --format json");
    let output = run.fault("call-error", Some(2)).exits(1);
    for file in ["r.json", "stdout"] {
        let [error] = &errors(&output, file)[..] else {
            panic!("{output}")
        };
        assert!(message(error).starts_with("MPI rank 2 (host "), "{error}");
        assert!(message(error).contains("MPI_Allreduce returned"), "{error}");
    }
}

#[test]
fn under_slurm_the_record_has_the_error_and_its_host() {
    let command = "srun -N 2 -n 2 --mpi=pmix -K all_reduce_perf -b 8 -e 8 --save r.json";
    let command = format!("bash -c '{command}; true'");
    let Some(run) = in_rig("slurm.sh", &command) else {
        return;
    };
    let run = run.env("SIM_GPUS", "1").fault("call-error", Some(1));
    let output = run.exits(0);
    let error = &errors(&output, "r.json")[0];
    assert!(
        error["code"] == "nccl_error" && error["host"] == "node2",
        "{error}"
    );
}

#[test]
fn a_rank_that_only_waited_is_not_blamed() {
    let tree = Tree::dgx();
    let command = "exec all_reduce_perf -b 8 -e 8 -T 2 --save r.json";
    let Some(run) = on_hosts(&[&tree, &tree], command) else {
        return;
    };
    let output = run.fault("hang", Some(1)).exits(4);
    let errors = errors(&output, "r.json");
    assert_eq!(errors.len(), 1, "{output}");
    assert!(errors[0]["host"].is_null(), "{output}");
    assert!(
        message(&errors[0]).ends_with("may be on any host"),
        "{output}"
    );
}

#[test]
fn a_timeout_in_the_suite_names_a_flag_that_the_suite_has() {
    let flags = "-e 1K --skip node,copies,scan,bisection --stall-timeout 8 --save r.json";
    let run = Run::shell(&format!("exec mpirun -np 2 busbw suite {flags}"));
    let output = run.env("SIM_GPUS", "2").fault("hang", Some(1)).exits(4);
    assert!(output.stderr.contains("raise --stall-timeout"), "{output}");
    assert!(!output.stderr.contains("-T"), "{output}");
}

fn signalled(wrapper: &str, signals: &[i32]) -> RunOutput {
    let line = format!("exec {wrapper} all_reduce_perf -b 8 -e 8 -N 0 -n 1000 --save r.json");
    let running = Run::shell(&line).start();
    eventually(|| running.path("r.json").exists().then_some(())).unwrap();
    signals.iter().for_each(|&signal| running.signal(signal));
    running.exits(128 + signals[signals.len() - 1])
}

#[test]
fn every_signal_that_ends_a_run_is_in_the_record() {
    for (signal, name) in [
        (libc::SIGHUP, "SIGHUP"),
        (libc::SIGUSR1, "SIGUSR1"),
        (libc::SIGUSR2, "SIGUSR2"),
    ] {
        let output = signalled("env --default-signal", &[signal]);
        assert!(message(&errors(&output, "r.json")[0]).ends_with(name));
    }
}

#[test]
fn under_nohup_a_hangup_ends_nothing() {
    let output = signalled("nohup", &[libc::SIGHUP, libc::SIGTERM]);
    assert!(message(&errors(&output, "r.json")[0]).ends_with("SIGTERM"));
}
