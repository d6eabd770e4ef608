//! Faults that keep a host's GPUs from reaching the fabric or each other.

use crate::record::{Access, Code};
use crate::transport::host_check::HostCheck;
use crate::transport::{has_dma_buf, kinds};

/// ACS and the IOMMU are not reported on these: a virtual machine needs both, and cannot change
/// them.
const VIRTUAL_PRODUCTS: [&str; 5] = ["Google", "Virtual Machine", "Standard PC", "KVM", "VMware"];

pub(super) fn check_gpudirect(check: &mut HostCheck) {
    let host = check.host;
    let needs_peer_memory = host
        .selected
        .is_some_and(|wire| kinds::of(wire).needs_peer_memory);
    if needs_peer_memory && host.drivers.peer_memory.is_none() && has_dma_buf(host) == Some(false) {
        let evidence = "no nvidia_peermem module, and no DMA-BUF, which needs Linux 5.12 and NVIDIA's open module";
        check.report(
            Code::NoGpudirect,
            "there is no GPUDirect RDMA, so data will go through host memory",
            evidence,
            "Load nvidia-peermem, or use NVIDIA's open module.",
        );
    }

    let nics = host.fabric().filter_map(|port| port.pci.as_ref());
    let devices = Vec::from_iter(nics.chain(host.gpus.iter().map(|gpu| &gpu.pci)));
    let on_aws = host
        .product
        .as_ref()
        .is_some_and(|product| product.ends_with("large"));
    let is_bare_metal = !on_aws && !host.is_product(&VIRTUAL_PRODUCTS);
    if let Some(bridge) = devices
        .iter()
        .find_map(|pci| pci.acs_bridges.first())
        .filter(|_| is_bare_metal)
    {
        check.report(
            Code::Acs,
            "PCIe access control sends GPUDirect traffic through the CPU",
            format!("ACS is enabled at bridge {bridge}"),
            "With bare metal, switch ACS off. A virtual machine needs it: enable ATS.",
        );
    }
    // Grace needs a translating IOMMU to reach its GPUs, so there it is not a fault.
    let is_grace = host.gpus.iter().any(|gpu| {
        gpu.nvlink
            .as_ref()
            .is_some_and(|fabric| fabric.clique.is_some())
    });
    let translated = devices.iter().find(|pci| {
        pci.iommu
            .as_ref()
            .is_some_and(|kind| kind.starts_with("DMA"))
    });
    if let Some(pci) = translated.filter(|_| is_bare_metal && !is_grace) {
        check.report(
            Code::Iommu,
            "the IOMMU translates the GPUs' traffic, which can halve its rate",
            format!("the group of {} is not of type identity", pci.address),
            "With bare metal and x86, boot with iommu=pt.",
        );
    }
}

pub(super) fn check_nvlink(check: &mut HostCheck) {
    let host = check.host;
    let fabrics = || {
        host.gpus
            .iter()
            .filter_map(|gpu| Some((&gpu.pci.address, gpu.nvlink.as_ref()?)))
    };
    if let Some((address, _)) = fabrics().find(|(_, fabric)| !fabric.ready) {
        check.report(
            Code::FabricManager,
            "a GPU has not joined its NVLink fabric",
            format!("NVML's fabric state of {address} is not a completed one"),
            "Start or restart Fabric Manager.",
        );
    }
    let mut cliques = Vec::from_iter(fabrics().filter_map(|(_, fabric)| fabric.clique.as_deref()));
    cliques.dedup();
    if cliques.len() > 1 {
        check.report(
            Code::SplitClique,
            "this host's GPUs are in different NVLink cliques",
            cliques.join(", "),
            "Check the NVLink partition.",
        );
    }
    if (!cliques.is_empty() || host.is_product(&["p6e-"]) || host.imex_channel != Access::Unknown)
        && host.imex_channel != Access::Open
    {
        check.report(
            Code::Imex,
            "multi-node NVLink has no IMEX channel",
            "no channel in /dev/nvidia-caps-imex-channels opens",
            "Provide one (in Kubernetes, a ComputeDomain) and check nvidia-imex-ctl -N, or set NCCL_MNNVL_ENABLE=0.",
        );
    }
}
