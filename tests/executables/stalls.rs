//! The watchdog, and other ways in which a job is ended from outside, on real processes.

use std::fs;

use serde_json::Value;

use crate::harness::{BACKENDS, Run, RunOutput, Running, codes, eventually, record, rows};
use crate::launchers::in_rig;

/// Long enough for a busy machine to start MPI.
const STALL_TIMEOUT: &str = "--stall-timeout 4";
const ENDLESS: &str = "all_reduce -b 8 -e 8 -N 0 --save r.json";

const A_ROW: &str = "/benchmarks/0/rows/0";

/// The processes' ids, once that part of the Record has been saved.
fn under_way(running: &Running, part: &str) -> Vec<i32> {
    let saved = eventually(|| {
        let record = record(&fs::read_to_string(running.path("r.json")).ok()?);
        record.pointer(part).is_some().then_some(record)
    });
    let saved = saved.unwrap();
    let ranks = saved["ranks"].as_array().unwrap().iter();
    Vec::from_iter(ranks.map(|rank| rank["pid"].as_i64().unwrap() as i32))
}

fn signal(pid: i32, signal: i32) {
    // SAFETY: the process belongs to a job that this test started, and that is still running.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

/// Returns the Record.
#[track_caller]
fn ended_cleanly(outcome: &RunOutput, pids: &[i32], part: &str) -> Value {
    let is_gone = |pid: &i32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"));
        stat.ok().is_none_or(|stat| stat.contains(") Z "))
    };
    assert!(eventually(|| pids.iter().all(is_gone).then_some(())).is_some());
    for entry in fs::read_dir(outcome.path("")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let is_litter = [".busbw", "vader", "osc_sm"].map(|start| name.starts_with(start));
        assert!(!is_litter.contains(&true), "{name} is left");
    }
    let record = outcome.record("r.json");
    assert!(record["status"] != "passed" && record.pointer(part).is_some());
    record
}

fn stop(run: Run, rank: usize, part: &str, code: i32) -> (RunOutput, Value) {
    let running = run.env("OMPI_MCA_btl_vader_backing_directory", ".").start();
    let pids = under_way(&running, part);
    signal(pids[rank], libc::SIGSTOP);
    let outcome = running.exits(code);
    outcome.says_once(&format!("error: rank {rank} (host "));
    assert!(
        outcome
            .stderr
            .contains(") stopped answering, and the others waited")
    );
    let record = ended_cleanly(&outcome, &pids, part);
    assert_eq!(record["status"], "aborted", "{outcome}");
    assert!(codes(&record).ends_with("rank_stopped"), "{record}");
    assert_eq!(record["suspects"][0]["host"], record["ranks"][rank]["host"]);
    (outcome, record)
}

#[test]
fn a_rank_that_stops_is_named_with_the_step_that_the_others_wait_in() {
    let run = Run::host(3, &format!("{ENDLESS} {STALL_TIMEOUT}"));
    let (outcome, _) = stop(run, 1, A_ROW, 4);
    assert!(outcome.stderr.contains(" in MPI_"), "{outcome}");
    assert!(outcome.stderr.contains("during all_reduce of 8 bytes"));
    outcome.says_once("Test timeout");
}

#[test]
fn rank_0_is_named_too_and_its_rows_are_kept_and_printed() {
    let run = Run::gpu(3, &format!("{ENDLESS} {STALL_TIMEOUT} --format json"));
    let (outcome, saved) = stop(run, 0, A_ROW, 4);
    let printed = outcome.record("stdout");
    assert!(printed["suspects"] == saved["suspects"] && !rows(&printed).is_empty());
}

#[test]
fn a_wait_with_a_deadline_of_its_own_still_names_the_rank_that_stopped() {
    let run = Run::host(2, &format!("{ENDLESS} -T 1"));
    let outcome = run.fault("stop", Some(1)).exits(4);
    outcome.says_once("error: rank 1 (host");
    assert!(codes(&outcome.record("r.json")).ends_with("rank_stopped"));
}

#[test]
fn every_kind_of_benchmark_is_watched() {
    let save = format!("--save r.json {STALL_TIMEOUT}");
    let shape = "--num-tokens 64 --hidden 256 --num-experts 8 --num-topk 2";
    std::thread::scope(|scope| {
        for (command, code) in [
            ("p2p --backend mpi -b 8 -e 1M -n 1000000".to_owned(), 4),
            (format!("dispatch_combine {shape} --iters 1000000"), 4),
            ("memcpy -b 16 -i 100000".to_owned(), 1),
        ] {
            let run = Run::host(2, &format!("{command} {save}"));
            scope.spawn(move || stop(run, usize::from(code == 4), "/benchmarks/0", code));
        }
    });
}

#[test]
fn ranks_that_are_all_alive_say_where_they_wait_and_blame_nobody() {
    let run = Run::host(3, &format!("{ENDLESS} {STALL_TIMEOUT}"));
    let outcome = run.fault("hang", Some(1)).exits(4);
    outcome
        .says_once("all ranks are alive")
        .says_once("ranks 0-2 (host");
    outcome.says_once("in MPI_Allreduce during all_reduce of 8 bytes");
    let record = outcome.record("r.json");
    assert!(record["status"] == "aborted" && record["suspects"][0].is_null());
}

#[test]
fn a_slow_run_that_advances_is_left_alone() {
    std::thread::scope(|scope| {
        for backend in BACKENDS {
            // Each timed loop takes longer than the stall timeout.
            let run = backend(2, "all_reduce -b 8 -e 8 -w 0 -n 16 --stall-timeout 3");
            scope.spawn(|| {
                run.fault("slow", None)
                    .env("SIM_DELAY_US", "400000")
                    .passes()
            });
        }
    });
}

#[test]
fn ranks_that_cannot_start_mpi_report_themselves_and_leave_no_earlier_pass() {
    let script = format!(
        "[ $OMPI_COMM_WORLD_RANK != 2 ] || exec sleep 280; exec all_reduce_perf --save r.json {STALL_TIMEOUT}"
    );
    let run = Run::shell("exec mpirun -np 3 sh script").file("script", script);
    let outcome = run.file("r.json", r#"{"status": "passed"}"#).exits(4);
    outcome
        .says_once("error: rank 0 (host")
        .says_once("error: rank 1 (host");
    let place = "in MPI_Init_thread during the start of the job";
    assert_eq!(outcome.stderr.matches(place).count(), 2, "{outcome}");
    assert_eq!(outcome.record("r.json")["status"], "aborted");
}

#[test]
fn a_shutdown_that_hangs_takes_back_the_pass() {
    let run = Run::host(
        2,
        &format!("all_reduce -b 8 -e 8 --save r.json {STALL_TIMEOUT}"),
    );
    let outcome = run.fault("hang-at-end", Some(1)).exits(4);
    outcome.says_once("in MPI_Finalize during the shutdown");
    assert_eq!(ended_cleanly(&outcome, &[], A_ROW)["status"], "aborted");
}

#[test]
fn a_doctor_that_a_device_keeps_waiting_gives_up() {
    let run = Run::shell("busbw doctor --stall-timeout 0.1").env("SIM_GPUS", "1");
    let outcome = run
        .env("BUSBW_SYSROOT", "")
        .fault("hang-nvml", None)
        .exits(4);
    outcome.says_once("during the survey of this host");
}

/// The launcher uses the first host's link too, so the other ranks cannot report that host's loss.
#[test]
fn a_host_that_is_cut_off_is_named() {
    for (host, said) in [
        (3, "error: ranks 4-5 (host node3) stopped answering"),
        (
            1,
            "error: ranks 0-1 (host node1) lost contact with all 2 other hosts",
        ),
    ] {
        // mpirun would wait for its daemon on that host, so the link is restored once the verdict
        // is written.
        let script = format!(
            "link() {{ nsenter -t 1 -n ip link set node{host} $1; }}
            mpirun -np 6 {} --stall-timeout 6 & 
            until grep -qs time_us r.json && grep -q wrong r.json; do sleep 0.1; done
            link down
            until grep -q aborted r.json; do sleep 0.1; done
            link up
            wait $!",
            ENDLESS.replace("all_reduce", "all_reduce_perf"),
        );
        let Some(run) = in_rig("hosts.sh 3", "bash script") else {
            return;
        };
        let outcome = run.file("script", script).exits(4);
        outcome.says_once(said);
        let suspects = &ended_cleanly(&outcome, &[], A_ROW)["suspects"];
        assert!(suspects[0]["host"] == format!("node{host}") && suspects[1].is_null());
    }
}

#[test]
#[ignore = "64 ranks take minutes on a small machine"]
fn one_of_64_ranks_is_named() {
    let run = Run::host(64, &format!("{ENDLESS} --stall-timeout 60"));
    stop(run, 41, A_ROW, 4);
}

#[test]
fn a_signal_or_a_killed_rank_ends_the_job_with_its_rows_saved() {
    for (rank, sent, said) in [
        (0, libc::SIGINT, "stopped by SIGINT"),
        (0, libc::SIGTERM, "stopped by SIGTERM"),
        (1, libc::SIGKILL, "signal 9"),
        (0, libc::SIGKILL, "signal 9"),
    ] {
        let run = Run::host(2, ENDLESS).env("OMPI_MCA_btl_vader_backing_directory", ".");
        let running = run.start();
        let pids = under_way(&running, A_ROW);
        signal(pids[rank], sent);
        let outcome = running.exits(128 + sent);
        ended_cleanly(outcome.says_once(said), &pids, A_ROW);
    }
}

#[test]
fn a_full_disk_ends_the_run_and_leaves_the_last_whole_file() {
    let script = "mkdir disk; mount -t tmpfs -o size=64k disk disk
        all_reduce_perf -b 8 -e 8 -N 0 --save disk/r.json >/dev/null &
        until grep -qs wrong disk/r.json; do sleep 0.05; done
        while kill -0 $!; do cat /dev/zero >>disk/filler; sleep 0.05; done 2>/dev/null
        wait $!; code=$?; cp -r disk/. .; exit $code";
    // The rig has mounts of its own.
    let Some(run) = in_rig("hosts.sh 1", "bash script") else {
        return;
    };
    let outcome = run.file("script", script).exits(1);
    outcome.says_once("cannot write disk/r.json: no storage space");
    ended_cleanly(&outcome, &[], A_ROW);
}
