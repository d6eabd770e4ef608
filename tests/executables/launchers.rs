//! Other ways to start a job: across hosts, under Slurm, and with the wrong MPI's launcher.

#[path = "../rigs/mod.rs"]
mod rigs;

pub use self::rigs::in_rig;
use crate::fixtures;
use crate::harness::Run;

#[test]
fn gpus_are_numbered_afresh_on_each_host_and_a_mismatch_names_its_host() {
    let forwarded = "-x LD_LIBRARY_PATH -x SIM_GPUS -x SIM_FOLDER -x SIM_FAULT -x SIM_FAULT_RANK";
    let Some(run) = in_rig(
        "hosts.sh 2",
        &format!("mpirun -np 4 {forwarded} all_reduce_perf -b 1K -e 1K"),
    ) else {
        return;
    };
    let outcome = run.env("SIM_GPUS", "2").fault("flip", Some(2)).exits(7);
    outcome
        .says_once(" node1 device  1")
        .says_once(" node2 device  0");
    assert!(
        outcome.stderr.contains("wrong data at rank 2 (host node2)"),
        "{outcome}"
    );
}

#[test]
fn srun_starts_one_job_over_two_hosts() {
    let command = "srun -N 2 -n 3 --mpi=pmix alltoall_perf -b 1K -e 1M -f 32 --save r.json";
    let Some(run) = in_rig("slurm.sh", command) else {
        return;
    };
    let record = run.passes().record("r.json");
    assert!(record["ranks"][0]["host"] == "node1" && record["ranks"][2]["host"] == "node2");
}

#[test]
fn another_mpis_launcher_is_noticed() {
    let mpich = fixtures::folder().join("tools/mpich/bin/mpiexec");
    let outcome = Run::shell(&format!(
        "exec {} -n 3 all_reduce_perf -b 8 -e 8",
        mpich.display()
    ))
    .exits(6);
    outcome.says_once("the launcher started 3 processes (PMI_SIZE), but the MPI job has 1");
    assert!(outcome.stdout.is_empty());
}

#[test]
fn a_batch_script_may_run_one_process() {
    Run::host(1, "all_reduce -b 8 -e 8")
        .env("SLURM_NTASKS", "8")
        .passes();
}
