//! Handles one request: starts the job, fetches its Record, and builds the reply.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::child::{self, CommandOutput};
use super::fields::{Ranks, RunSpec};
use super::{HttpError, HttpResult, Settings, hosts, log, read_text};
use crate::backend::cuda::Driver;
use crate::job::mpi_version;
use crate::machine::Machine;

/// Over ssh, Open MPI passes on only the variables that it is told to.
const FORWARDED: [&str; 10] = [
    "BUSBW_",
    "NCCL_",
    "OFI_",
    "FI_",
    "UCX_",
    "CUDA_",
    "RDMAV_",
    "PMIX_MCA_",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
];
/// The folder in which rank 0 saves the Record. It must exist on every host.
const RECORD_FOLDER: &str = "/var/tmp";
const FETCH_LIMIT: Duration = Duration::from_secs(30);

pub fn run(run_spec: &RunSpec, settings: &Settings, is_stopping: &AtomicBool) -> HttpResult<Value> {
    let placed = run_spec.ranks.map(|ranks| Placement::new(ranks, settings));
    let placement = placed.transpose()?;
    if placement.is_none() && settings.require_gpu && !has_gpu(settings) {
        return Err(HttpError::internal(
            "no NVIDIA GPU was found, and BUSBW_REQUIRE_GPU is set",
        ));
    }
    let saved = tempfile::Builder::new()
        .prefix("busbw-")
        .rand_bytes(16)
        .suffix(".json")
        .tempfile_in(RECORD_FOLDER)
        .map_err(HttpError::internal)?;

    let program = env::current_exe().map_err(HttpError::internal)?;
    let program = program.with_file_name(run_spec.program);
    let mut command = match &placement {
        Some(placement) => placement.mpirun(&run_spec.variables, program.into()),
        None => Command::new(program),
    };
    command.envs(run_spec.variables.iter().copied());
    command.args(&run_spec.arguments).arg("--save");
    let line = command_line(command.arg(saved.path()));
    log(&format!("running {line}"));
    let is_cancelled = || is_stopping.load(Ordering::Relaxed);
    let output = child::run(&mut command, settings.time_limit, is_cancelled).map_err(|cause| {
        let program = command.get_program().display();
        HttpError::internal(format!("cannot run {program}: {cause}"))
    })?;

    let here = std::fs::read_to_string(saved.path()).ok();
    let text = here
        .filter(|text| !text.is_empty())
        .or_else(|| placement?.fetch(saved.path()));
    let record = text.and_then(|text| serde_json::from_str(&text).ok());
    let mut reply = verdict(&output, record.as_ref(), settings, is_cancelled());
    log(&format!("ended: {reply}"));
    if run_spec.prints_document
        && let Ok(document) = serde_json::from_str(&output.stdout)
    {
        reply["bandwidth_results"] = document;
    }
    reply["command"] = line.into();
    reply["parameters"] = run_spec.parameters.clone();
    reply["output"] = (output.stdout + &output.stderr).into();
    reply["record"] = record.unwrap_or_default();
    Ok(reply)
}

/// Exit code 0 does not prove success: `memcpy_perf` also exits with 0 when it suspects a GPU, or
/// could run no case.
fn verdict(
    output: &CommandOutput,
    record: Option<&Value>,
    settings: &Settings,
    stopped: bool,
) -> Value {
    let error = match (
        output.code,
        record.and_then(|record| record["status"].as_str()),
    ) {
        (Some(0), Some("passed")) => return json!({"status": "success"}),
        (None, _) if !stopped => {
            let seconds = settings.time_limit.as_secs();
            let error = format!("the run was ended at the server's --time-limit of {seconds} s");
            return json!({"status": "timeout", "error": error});
        }
        (None, _) => "the run was ended because the server is stopping".into(),
        (Some(0), Some(status)) => format!("the Record is {status}; its findings say why"),
        (Some(0), None) => "the Record could not be brought back from rank 0".into(),
        (Some(code), _) => format!("Command failed with exit code {code}"),
    };
    json!({"status": "failed", "error": error, "exit_code": output.code})
}

fn has_gpu(settings: &Settings) -> bool {
    let by_driver = || Driver::load().and_then(Driver::device_count);
    Machine::new(settings.sysroot.as_deref()).has_gpu() || by_driver().is_ok_and(|count| count > 0)
}

fn command_line(command: &Command) -> String {
    let words = [command.get_program()].into_iter();
    let words = Vec::from_iter(
        words
            .chain(command.get_args())
            .map(|word| word.to_string_lossy()),
    );
    shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default()
}

struct Placement {
    /// Only the hosts that get a rank.
    hosts: Vec<String>,
    ranks: Ranks,
    is_open_mpi: bool,
}

impl Placement {
    fn new(ranks: Ranks, settings: &Settings) -> HttpResult<Self> {
        let library = mpi_version()
            .ok_or_else(|| HttpError::bad_value("np must be 0: this build has no MPI"))?;
        let file = settings.host_file.as_ref().ok_or_else(|| {
            HttpError::bad_value("np must be 0: the server has neither --hostfile nor HOSTFILE")
        })?;
        let unusable = |cause: String| {
            HttpError::bad_value(format!("the host file {}: {cause}", file.display()))
        };
        let text = read_text(file).map_err(|cause| unusable(cause.to_string()))?;
        let names = hosts::parse(&text).map_err(unusable)?;
        let needed = ranks.total.div_ceil(ranks.per_host);
        let hosts = names.get(..needed).ok_or_else(|| {
            unusable(format!(
                "it has {} hosts, and {} ranks at {} a host need {needed}",
                names.len(),
                ranks.total,
                ranks.per_host
            ))
        })?;
        Ok(Self {
            hosts: hosts.iter().map(ToString::to_string).collect(),
            ranks,
            is_open_mpi: library.contains("Open MPI"),
        })
    }

    fn mpirun(&self, variables: &[(&str, &str)], program: OsString) -> Command {
        let slots = self.ranks.per_host.min(self.ranks.total);
        let hosts = Vec::from_iter(self.hosts.iter().map(|host| format!("{host}:{slots}")));
        let mut command = Command::new("mpirun");
        command.args(["-np", &self.ranks.total.to_string()]);
        if self.is_open_mpi {
            command.args(["--allow-run-as-root", "--bind-to", "none"]);
            command.args(["--map-by", "slot", "--host", &hosts.join(",")]);
            let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
            let names = inherited
                .filter(|name| FORWARDED.iter().any(|start| name.starts_with(start)))
                .chain(variables.iter().map(|&(name, _)| name.into()));
            for name in std::collections::BTreeSet::from_iter(names) {
                command.args(["-x", &name]);
            }
        } else {
            command.args(["-hosts", &hosts.join(",")]);
        }
        command.arg(program);
        command
    }

    /// Read and remove a file on the first host. No other host is contacted, because one of them
    /// may be dead.
    fn fetch(self, file: &Path) -> Option<String> {
        let first = Self {
            hosts: self.hosts[..1].to_vec(),
            ranks: Ranks {
                total: 1,
                per_host: 1,
            },
            ..self
        };
        let mut command = first.mpirun(&[], "find".into());
        command.arg(file);
        command.args(["-exec", "cat", "{}", ";", "-delete"]);
        let output = child::run(&mut command, FETCH_LIMIT, || false).ok()?;
        Some(output.stdout)
    }
}
