//! What the job's GPUs and libraries can do, settled among all processes before any connects.

use super::placement::{self, Claim};
use crate::backend::cuda::{Device, Driver};
use crate::backend::nccl::{Config, Nccl};
use crate::backend::nvml;
use crate::bench::Venue;
use crate::bench::collective::{Group, Offer, Plan, warn};
use crate::error::{ErrorKind, Result};
use crate::measure::sizes;
use crate::record::{Backend, DataType, GpuVersions, Rank, Registration};

pub struct Survey {
    pub nccl: Nccl,
    pub devices: Vec<Device>,
    pub config: Config,
    pub registration: Registration,
}

pub fn take(plan: &Plan, group: Group, venue: Venue) -> Result<(Survey, Offer)> {
    let (job, sweep) = (venue.job, &plan.sweep);
    let (driver, nccl) =
        job.agree(Driver::load().and_then(|driver| Ok((driver, Nccl::load()?))))?;
    let expected = job.broadcast(&nccl.version)?;
    job.agree(check_same_version(nccl.version, expected))?;
    let (devices, ranks) = job.agree(find_gpus(driver, plan, group, venue))?;
    check_unshared(&ranks, venue)?;

    let gpus = ranks.iter().filter_map(|rank| rank.gpu.as_ref());
    let own: Vec<_> = gpus
        .map(|gpu| (gpu.memory_bytes, gpu.compute_capability))
        .collect();
    let (memory_bytes, compute_capability) = job.decide(&own, |all| {
        let least = |a: (usize, u32), b: (usize, u32)| (a.0.min(b.0), a.1.min(b.1));
        all.into_iter()
            .flatten()
            .fold((usize::MAX, u32::MAX), least)
    })?;
    let has_fp8 = nccl.has_fp8() && compute_capability >= 90;
    let offer = Offer {
        backend: Backend::Nccl,
        ranks,
        versions: GpuVersions {
            nccl: Some(nccl.version),
            cuda: Some(driver.cuda_version),
            driver: (job.rank() == 0).then(nvml::driver_version).flatten(),
        },
        cap: job.agree(memory_cap(memory_bytes, sweep.check_rounds > 0))?,
        datatypes: job.agree(datatypes(sweep.datatype, has_fp8))?,
    };
    let survey = Survey {
        nccl,
        devices,
        config: Config {
            cta_policy: cta_policy(sweep.cta_policy, nccl, venue),
            max_peers: plan.collective.max_peers,
        },
        registration: registration(sweep.registration, nccl, venue),
    };
    Ok((survey, offer))
}

fn check_same_version(own: u32, expected: u32) -> Result<()> {
    if own == expected {
        return Ok(());
    }
    Err(ErrorKind::Nccl.error(
        format!("NCCL's version code is {own} here, but {expected} for rank 0"),
        "Give every rank the same library: mpirun passes LD_LIBRARY_PATH only with -x.",
    ))
}

fn find_gpus(
    driver: Driver,
    plan: &Plan,
    group: Group,
    venue: Venue,
) -> Result<(Vec<Device>, Vec<Rank>)> {
    let (job, wanted) = (venue.job, plan.sweep.ranks_per_process());
    let indices = placement::indices(
        plan.first_gpu,
        job.local_rank,
        wanted,
        driver.device_count()?,
    )?;
    let describe = |(lane, index)| {
        let device = driver.device(index)?;
        let rank = Rank {
            rank: job.rank() * wanted + lane,
            host: job.host.clone(),
            device: device.name()?,
            process: job.rank(),
            pid: std::process::id(),
            group: group.number,
            gpu: Some(device.describe()?),
        };
        Ok((device, rank))
    };
    indices.enumerate().map(describe).collect()
}

fn check_unshared(ranks: &[Rank], venue: Venue) -> Result<()> {
    let variable = |name| std::env::var(name).ok();
    let may_share = variable("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value == "1");
    let claim = |rank: &Rank| {
        Some(Claim {
            rank: rank.rank,
            host: rank.host.clone(),
            uuid: rank.gpu.as_ref().filter(|_| !may_share)?.uuid.clone(),
            host_id: variable("NCCL_HOSTID"),
        })
    };
    let claims: Vec<Claim> = ranks.iter().filter_map(claim).collect();
    let all = venue.job.gather(&claims)?.unwrap_or_default();
    venue
        .job
        .agree_with_first(placement::check_unshared(&all.concat()).err())
}

fn memory_cap(memory_bytes: usize, checking: bool) -> Result<usize> {
    match sizes::gpu_cap(memory_bytes, checking) {
        0 => Err(ErrorKind::Unsupported.error(
            format!("too little GPU memory: the smallest GPU has {memory_bytes} bytes"),
            "Use GPUs with more than 2 GiB, which NCCL needs for itself.",
        )),
        cap => Ok(cap),
    }
}

fn datatypes(asked: Option<DataType>, has_fp8: bool) -> Result<Vec<DataType>> {
    let usable = |datatype: &DataType| has_fp8 || !datatype.is_fp8();
    match asked {
        None => Ok(DataType::ALL.into_iter().filter(usable).collect()),
        Some(datatype) if usable(&datatype) => Ok(vec![datatype]),
        Some(_) => Err(ErrorKind::Unsupported.error(
            "8-bit floats need NCCL 2.24 and GPUs of compute capability 9.0",
            "Give -d another type.",
        )),
    }
}

const NEWER_NCCL: &str = "Install a newer NCCL to measure it.";

fn cta_policy(asked: Option<i32>, nccl: Nccl, venue: Venue) -> Option<i32> {
    let policy = asked?;
    if !nccl.has_cta_policy(policy) {
        let message = format!(
            "-x {policy} is ignored: NCCL {} lacks that policy",
            nccl.version
        );
        warn(venue, "flag_ignored", message, NEWER_NCCL);
        return None;
    }
    asked
}

fn registration(asked: Registration, nccl: Nccl, venue: Venue) -> Registration {
    let (granted, message) = match asked {
        Registration::Off => return asked,
        _ if !nccl.can_register() => (Registration::Off, "-R is ignored: it needs NCCL 2.19"),
        Registration::Symmetric if !nccl.has_windows() => (
            Registration::Local,
            "-R 2 is run as -R 1: it needs NCCL 2.27",
        ),
        _ => return asked,
    };
    warn(venue, "flag_ignored", message, NEWER_NCCL);
    granted
}
