//! EFA with GPUDirect Async: GPUs post their transfers to the NIC themselves.
//!
//! If any requirement is missing, NCCL falls back to its CPU proxy and logs little about why.

use super::efa;
use crate::error::Result;
use crate::record::Severity::Warning;
use crate::record::{Access, Code, Host, PluginKind, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Auto, AutoInput, Descriptor};
use crate::transport::host_check::HostCheck;
use crate::transport::{has_dma_buf, is_at_least};

/// It has no network name of its own: `efa` tells the two apart in a log.
pub const DESCRIPTOR: Descriptor = Descriptor {
    libraries: &["libgdrapi.so.2"],
    missing: missing_as_text,
    auto,
    configure_nccl,
    check_gpus,
    // Unless the user named EFA-GDA, plain EFA is only a downgrade, which the benchmark reports.
    also_accepts: &[Wire::Efa],
    is_strict_when_named: true,
    ..Descriptor::new(Wire::EfaGda)
};

/// The instance types that support it.
pub const PLATFORMS: [&str; 3] = ["p5en.", "p6-b200.", "p6-b300."];

/// The requirements that the host does not meet, or is not known to meet.
fn missing(host: &Host) -> Vec<&'static str> {
    let (drivers, software) = (&host.drivers, &host.software);
    let has = |version: &Option<String>, oldest: &[u32]| {
        version.as_ref().is_some_and(|v| is_at_least(v, oldest))
    };
    let mapping = drivers
        .nvidia_options
        .as_ref()
        .is_some_and(|options| options.contains("PeerMappingOverride=1"));
    // Only `Machine::inspect` reads the plugin's symbols, and a saved tree may not have them. If
    // they are unknown, an installed plugin is enough.
    let has_gin = host
        .plugin(PluginKind::Ofi)
        .is_some_and(|plugin| plugin.has_gin != Some(false));
    let conditions = [
        (
            host.is_product(&PLATFORMS),
            "a p5en, p6-b200 or p6-b300 instance",
        ),
        (
            host.gdrdrv == Access::Open,
            "a /dev/gdrdrv that can be opened",
        ),
        (
            has(&drivers.gdrdrv, &[2, 5]) && !host.lacks("libgdrapi"),
            "GDRCopy 2.5, both module and library",
        ),
        (has(&drivers.efa, &[3, 3]), "the efa module 3.3.0"),
        (software.nccl >= Some(23_102), "NCCL 2.31.2"),
        (
            has_gin,
            "aws-ofi-nccl 1.21, which exports ncclGinPlugin_v14",
        ),
        (has(&software.libfabric_abi, &[1, 32]), "libfabric 2.6"),
        (
            has_dma_buf(host) == Some(true),
            "DMA-BUF: Linux 5.12 and NVIDIA's open module",
        ),
        (mapping, "the NVIDIA option PeerMappingOverride=1"),
    ];
    conditions
        .into_iter()
        .filter(|&(holds, _)| !holds)
        .map(|(_, condition)| condition)
        .collect()
}

fn missing_as_text(host: &Host) -> Option<String> {
    Some(missing(host).join("; ")).filter(|text| !text.is_empty())
}

fn auto(input: &AutoInput) -> Auto {
    if input.port_kind != Some(Wire::Efa) || !input.gpu_initiated {
        return Auto::No;
    }
    match missing_as_text(input.host) {
        None => Auto::Yes("all that EFA-GDA needs is here"),
        Some(missing) => Auto::Unavailable(format!("EFA-GDA lacks {missing}")),
    }
}

fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    efa::configure_nccl(settings)?;
    settings.require("NCCL_GIN_TYPE", "5");
    settings.require("NCCL_SYM_GIN_KERNELS_ENABLE", "0");
    Ok(())
}

/// A `/dev/gdrdrv` that is installed but unusable is reported on any host, with or without EFA.
fn check_gpus(check: &mut HostCheck) {
    let host = check.host;
    let is_capable = host.is_product(&PLATFORMS);
    let problem = match (host.gdrdrv, &host.drivers.gdrdrv) {
        (Access::Open, _) => None,
        (Access::Denied, _) => Some((
            Warning,
            "/dev/gdrdrv refuses to open",
            "A hostPath is not enough: set GDRCOPY_ENABLED=true for NVIDIA's device plugin.",
        )),
        (_, Some(_)) => Some((
            Warning,
            "gdrdrv is loaded, but there is no /dev/gdrdrv",
            "Under CDI, NVIDIA_GDRCOPY=enabled is ignored: set GDRCOPY_ENABLED=true for NVIDIA's device plugin. With Slurm, mount the node.",
        )),
        _ if is_capable => Some((
            Warning,
            "the gdrdrv module is not loaded",
            "Install GDRCopy 2.5 or later.",
        )),
        _ => None,
    };
    if let Some((severity, evidence, remedy)) = problem {
        let message =
            "without /dev/gdrdrv there is no GPU-initiated networking; collectives do not need it";
        check.report_as(severity, Code::Gdrdrv, message, evidence, remedy);
    }
    let missing = missing(host);
    if is_capable && !missing.is_empty() {
        let message = format!(
            "this instance can do EFA-GDA, but lacks or does not show {}",
            missing.join("; ")
        );
        check.report(
            Code::EfaGda,
            message,
            host.product.clone().unwrap_or_default(),
            "Until then, GPU-initiated work goes through a CPU proxy.",
        );
    }
}

/// What to try when NCCL offers no GPU-initiated networking, or only its proxy.
pub fn remedy(host: &Host) -> String {
    let missing = missing(host);
    match host.is_product(&PLATFORMS) && !missing.is_empty() {
        true => format!("This instance can do EFA-GDA once it has {}.", missing.join("; ")),
        false => "Check NCCL_GIN_TYPE, and run busbw doctor: it needs GPUDirect RDMA, and with EFA /dev/gdrdrv.".into(),
    }
}
