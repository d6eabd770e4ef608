//! What stands between a host's GPUs and the fabric, or each other.

use super::Exam;
use crate::record::Severity::Warning;
use crate::record::{Access, Code, Wire};
use crate::transport::{gda, is_at_least};

/// Virtual machines need access control and an IOMMU, and cannot change either.
const VIRTUAL_PRODUCTS: [&str; 5] = ["Google", "Virtual Machine", "Standard PC", "KVM", "VMware"];

impl Exam<'_> {
    pub(super) fn gpudirect(&mut self) {
        let host = self.host;
        let needs_peer_memory = matches!(
            host.selected,
            Some(Wire::Infiniband | Wire::Roce | Wire::Gib)
        );
        if needs_peer_memory
            && host.drivers.peer_memory.is_none()
            && gda::has_dma_buf(host) == Some(false)
        {
            let evidence = "no nvidia_peermem module, and no DMA-BUF, which needs Linux 5.12 and NVIDIA's open module";
            self.report(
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
        let is_metal = !on_aws && !host.is_product(&VIRTUAL_PRODUCTS);
        if let Some(bridge) = devices
            .iter()
            .find_map(|pci| pci.acs_bridges.first())
            .filter(|_| is_metal)
        {
            self.report(
                Code::Acs,
                "PCIe access control sends GPUDirect traffic through the CPU",
                format!("ACS is enabled at bridge {bridge}"),
                "With bare metal, switch ACS off. A virtual machine needs it: enable ATS.",
            );
        }
        // Grace reaches its GPUs only through a translating IOMMU.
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
        if let Some(pci) = translated.filter(|_| is_metal && !is_grace) {
            self.report(
                Code::Iommu,
                "the IOMMU translates the GPUs' traffic, which can halve its rate",
                format!("the group of {} is not of type identity", pci.address),
                "With bare metal and x86, boot with iommu=pt.",
            );
        }

        let options = host.drivers.nvidia_options.as_ref();
        if host.is_product(&["p6e-"])
            && host.selected == Some(Wire::Efa)
            && options.is_some_and(|options| !options.contains("GrdmaPciTopoCheckOverride: 1"))
        {
            let dropped = host
                .drivers
                .nvidia
                .as_ref()
                .is_some_and(|version| is_at_least(version, &[595]));
            let remedy = if dropped {
                "This driver has dropped the option: go back to R580."
            } else {
                "Set the module option NVreg_GrdmaPciTopoCheckOverride=1."
            };
            self.report(
                Code::PciTopologyCheck,
                "the GPU driver will refuse to share memory with EFA",
                "no GrdmaPciTopoCheckOverride: 1 in /proc/driver/nvidia/params",
                remedy,
            );
        }
    }

    pub(super) fn gpu_initiated(&mut self) {
        let host = self.host;
        let could = host.is_product(&gda::PLATFORMS);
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
            _ if could => Some((
                Warning,
                "the gdrdrv module is not loaded",
                "Install GDRCopy 2.5 or later.",
            )),
            _ => None,
        };
        if let Some((severity, evidence, remedy)) = problem {
            self.report_as(severity, Code::Gdrdrv, "without /dev/gdrdrv there is no GPU-initiated networking; collectives do not need it", evidence, remedy);
        }
        let missing = gda::missing(host);
        if could && !missing.is_empty() {
            let message = format!(
                "this instance can do EFA-GDA, but lacks or does not show {}",
                missing.join("; ")
            );
            self.report(
                Code::EfaGda,
                message,
                host.product.clone().unwrap_or_default(),
                "Until then, GPU-initiated work goes through a CPU proxy.",
            );
        }
    }

    pub(super) fn nvlink(&mut self) {
        let host = self.host;
        let fabrics = || {
            host.gpus
                .iter()
                .filter_map(|gpu| Some((&gpu.pci.address, gpu.nvlink.as_ref()?)))
        };
        if let Some((address, _)) = fabrics().find(|(_, fabric)| !fabric.ready) {
            self.report(
                Code::FabricManager,
                "a GPU has not joined its NVLink fabric",
                format!("NVML's fabric state of {address} is not a completed one"),
                "Start or restart Fabric Manager.",
            );
        }
        let mut cliques =
            Vec::from_iter(fabrics().filter_map(|(_, fabric)| fabric.clique.as_deref()));
        cliques.dedup();
        if cliques.len() > 1 {
            self.report(
                Code::SplitClique,
                "this host's GPUs are in different NVLink cliques",
                cliques.join(", "),
                "Check the NVLink partition.",
            );
        }
        if (!cliques.is_empty()
            || host.is_product(&["p6e-"])
            || host.imex_channel != Access::Unknown)
            && host.imex_channel != Access::Open
        {
            self.report(Code::Imex, "multi-node NVLink has no IMEX channel", "no channel in /dev/nvidia-caps-imex-channels opens", "Provide one (in Kubernetes, a ComputeDomain) and check nvidia-imex-ctl -N, or set NCCL_MNNVL_ENABLE=0.");
        }
    }
}
