//! Chooses between GPU memory and host memory. A machine with broken GPUs must fail, not pass by
//! measuring host memory.

use crate::backend::cuda::Driver;
use crate::error::{ErrorKind, Result};
use crate::job::Job;
use crate::machine::Machine;
use crate::record::{Backend, Code, Finding};
use crate::run::request::Options;

/// The note that tells the user why a run measures host memory.
pub fn host_memory_note(options: &Options, uses_mpi: bool) -> Finding {
    let reason = match options.backend {
        Some(backend) => format!("{} was given", flag(backend)),
        None => "no NVIDIA GPU was found".into(),
    };
    let how = if uses_mpi { " through MPI" } else { "" };
    Finding::new(
        Code::HostMemory,
        format!("{reason}, so this run measures host memory{how}"),
        "Set BUSBW_REQUIRE_GPU=1 to make that an error.",
    )
}

fn flag(host_backend: Backend) -> &'static str {
    if host_backend == Backend::Mpi {
        "--backend mpi"
    } else {
        "--buffers host"
    }
}

/// Whether the run is to use GPUs. It is the same for every process.
pub fn has_gpus(options: &Options, machine: &Machine, job: &Job) -> Result<bool> {
    let backend = job.agree(choose(options, machine))?;
    let others_have_gpus = job.decide(&backend, |all| all.contains(&Backend::Nccl))?;
    job.agree(match backend {
        Backend::Mpi if others_have_gpus => Err(ErrorKind::Unsupported.error(
            "no NVIDIA GPU was found here, though other ranks have one",
            "Check this host with lspci and nvidia-smi, or leave it out.",
        )),
        Backend::Mpi if options.transport_request.network_only => Err(ErrorKind::Usage.error(
            "--network-only needs GPUs, and this run measures host memory through MPI",
            "Leave it out, and start one rank for each host.",
        )),
        _ => Ok(()),
    })?;
    Ok(backend == Backend::Nccl)
}

pub fn choose(options: &Options, machine: &Machine) -> Result<Backend> {
    // Under WSL and some sandboxes only the driver knows of the GPUs.
    let driver_has_gpus = || {
        Driver::load()
            .and_then(Driver::device_count)
            .is_ok_and(|count| count > 0)
    };
    let cause = match options.backend {
        Some(Backend::Nccl) => return Ok(Backend::Nccl),
        None if machine.has_gpu() || driver_has_gpus() => return Ok(Backend::Nccl),
        _ if !options.require_gpu => return Ok(Backend::Mpi),
        None => "no NVIDIA GPU was found in /dev or the PCI bus".into(),
        Some(backend) => format!("{} measures host memory", flag(backend)),
    };
    Err(ErrorKind::Unsupported.error(
        format!("BUSBW_REQUIRE_GPU is set, but {cause}"),
        "Give the job GPUs, or unset the variable to measure host memory.",
    ))
}
