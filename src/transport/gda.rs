//! What EFA-GDA needs. Without any one of these, NCCL takes its CPU proxy and says little.

use super::is_at_least;
use crate::record::{Access, Host, PluginKind};

pub const PLATFORMS: [&str; 3] = ["p5en.", "p6-b200.", "p6-b300."];

/// The conditions that are not known to hold.
pub fn missing(host: &Host) -> Vec<&'static str> {
    let (drivers, software) = (&host.drivers, &host.software);
    let has = |version: &Option<String>, oldest: &[u32]| {
        version.as_ref().is_some_and(|v| is_at_least(v, oldest))
    };
    let mapping = drivers
        .nvidia_options
        .as_ref()
        .is_some_and(|options| options.contains("PeerMappingOverride=1"));
    // A saved tree may have only a plain file for the plugin, so there its presence has to do.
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

pub fn has_dma_buf(host: &Host) -> Option<bool> {
    match (
        host.kernel
            .as_ref()
            .map(|kernel| is_at_least(kernel, &[5, 12])),
        host.drivers.nvidia_is_open,
    ) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        (kernel, module) => kernel.and(module),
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
