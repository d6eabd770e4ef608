//! Assigns GPUs and loads NCCL. All processes agree on the result before they connect.

mod placement;

use self::placement::Claim;
use super::{BenchContext, host_rank};
use crate::backend::cuda::{Device, Driver};
use crate::backend::nccl::{CommProperties, Nccl};
use crate::backend::nvml;
use crate::error::{ErrorKind, Result};
use crate::record::{GpuVersions, Host, Rank};
use crate::transport::gda;

/// The GPUs and the NCCL library of this process.
pub struct Claimed {
    pub nccl: Nccl,
    pub devices: Vec<Device>,
    pub ranks: Vec<Rank>,
    pub versions: GpuVersions,
}

/// Every process calls this. `first` is the GPU that the user named.
pub fn claim(
    first: Option<usize>,
    wanted: usize,
    group: usize,
    ctx: BenchContext,
) -> Result<Claimed> {
    let job = ctx.job;
    let (driver, nccl) =
        job.agree(Driver::load().and_then(|driver| Ok((driver, Nccl::load()?))))?;
    let expected = job.broadcast(&nccl.version)?;
    job.agree(check_same_version(nccl.version, expected))?;
    let describe = |(lane, index)| {
        let device = driver.device(index)?;
        let rank = Rank {
            rank: job.rank() * wanted + lane,
            device: device.name()?,
            group,
            gpu: Some(device.describe()?),
            ..host_rank(job)
        };
        Ok((device, rank))
    };
    let indices = driver
        .device_count()
        .and_then(|visible| placement::indices(first, job.local_rank, wanted, visible));
    let (devices, ranks): (_, Vec<_>) =
        job.agree(indices.and_then(|indices| indices.enumerate().map(describe).collect()))?;
    check_unshared(&ranks, ctx)?;
    let versions = GpuVersions {
        nccl: Some(nccl.version),
        cuda: Some(driver.cuda_version),
        driver: (job.rank() == 0).then(nvml::driver_version).flatten(),
    };
    Ok(Claimed {
        nccl,
        devices,
        ranks,
        versions,
    })
}

/// Every process calls this. One process of each host compiles first, so that the others find the
/// result in the cache.
pub fn gin_kernels(nccl: Nccl, device: Device, ctx: BenchContext) -> Result<Vec<u8>> {
    let (job, build) = (ctx.job, || {
        nccl.gin_kernels(device.describe()?.compute_capability)
    });
    let first = (job.local_rank == 0).then(build).transpose();
    job.sleeping_barrier()?;
    let first = job.agree(first)?;
    job.agree(first.map_or_else(build, Ok))
}

pub fn check_windows(nccl: Nccl, properties: CommProperties) -> Result<()> {
    Err(if !nccl.has_device_api() {
        let cause = format!("NCCL {} does not give its windows' addresses", nccl.version);
        ErrorKind::Unsupported.error(cause, "Install NCCL 2.29.2 or later.")
    } else if !properties.has_windows {
        ErrorKind::Unsupported.error(
            "NCCL offers no windows for these GPUs",
            "They need peer access to each other; leave NCCL_P2P_DISABLE, NCCL_CUMEM_ENABLE and NCCL_WIN_ENABLE unset.",
        )
    } else {
        return Ok(());
    })
}

pub fn check_gin(nccl: Nccl, is_offered: bool, host: &Host) -> Result<()> {
    nccl.check_gin_release()?;
    match is_offered {
        true => Ok(()),
        false => Err(ErrorKind::Unsupported.error(
            "NCCL offers no GPU-initiated networking here",
            gda::remedy(host),
        )),
    }
}

fn check_same_version(local: u32, expected: u32) -> Result<()> {
    if local == expected {
        return Ok(());
    }
    Err(ErrorKind::Nccl.error(
        format!("NCCL's version code is {local} here, but {expected} for rank 0"),
        "Give every rank the same library: mpirun passes LD_LIBRARY_PATH only with -x.",
    ))
}

fn check_unshared(ranks: &[Rank], ctx: BenchContext) -> Result<()> {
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
    let all = ctx.job.gather(&claims)?.unwrap_or_default();
    ctx.job
        .agree_with_first(placement::check_unshared(&all.concat()).err())
}
