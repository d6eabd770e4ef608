//! What is wrong with one host. An error means that the fabric is not what it should be; a
//! warning, that a job may be slow or fail.

mod gpus;

use crate::record::Severity::{self, Error, Warning};
use crate::record::{Access, Code, Finding, Host, Pci, PluginKind, Port, Wire};
use crate::transport::choice::{self, missing_library};

/// The fabric ports of a whole instance, as its vendor states them.
const PORTS_BY_PRODUCT: [(&str, usize); 9] = [
    ("p4d.24xlarge", 4),
    ("p4de.24xlarge", 4),
    ("p5.48xlarge", 32),
    ("p5e.48xlarge", 32),
    ("p5en.48xlarge", 16),
    ("p6-b200.48xlarge", 8),
    ("p6-b300.48xlarge", 16),
    ("p6e-gb200.36xlarge", 4),
    ("p6e-gb300r.36xlarge", 8),
];
/// `host` has its fabric marked and its transport selected.
pub fn findings(host: &Host) -> Vec<Finding> {
    let mut exam = Exam {
        host,
        findings: Vec::new(),
    };
    exam.ports();
    exam.fabric();
    exam.plugins();
    exam.limits();
    if !host.gpus.is_empty() {
        exam.gpudirect();
        exam.gpu_initiated();
        exam.nvlink();
    }
    exam.findings
}

struct Exam<'a> {
    host: &'a Host,
    findings: Vec<Finding>,
}

impl Exam<'_> {
    fn report(
        &mut self,
        code: Code,
        message: impl Into<String>,
        evidence: impl Into<String>,
        remedy: &str,
    ) {
        self.report_as(code.severity(), code, message, evidence, remedy);
    }

    fn report_as(
        &mut self,
        severity: Severity,
        code: Code,
        message: impl Into<String>,
        evidence: impl Into<String>,
        remedy: &str,
    ) {
        let finding = Finding::new(code, message, remedy)
            .with_severity(severity)
            .at(&self.host.name);
        self.findings.push(Finding {
            evidence: Some(evidence.into()),
            ..finding
        });
    }

    /// One finding for the fabric's ports that have the fault, and one for the others.
    fn report_ports(
        &mut self,
        code: Code,
        fault: &str,
        evidence: impl Fn(&Port) -> Option<String>,
        remedy: &str,
    ) {
        for (in_fabric, severity, role) in [(true, Error, "fabric"), (false, Warning, "other")] {
            let ports = self
                .host
                .ports
                .iter()
                .filter(|port| port.in_fabric == in_fabric);
            let (names, proofs): (Vec<_>, Vec<_>) = ports
                .filter_map(|port| Some((port.name(), evidence(port)?)))
                .unzip();
            if let Some(proof) = proofs.first() {
                let message = format!(
                    "{} {role} port(s) {fault}: {}",
                    names.len(),
                    names.join(", ")
                );
                self.report_as(
                    severity,
                    code,
                    message,
                    format!("{}: {proof}", names[0]),
                    remedy,
                );
            }
        }
    }

    fn ports(&mut self) {
        let host = self.host;
        self.report_ports(
            Code::PortDown,
            "are down, and NCCL will skip them without a word",
            |port| {
                port.state
                    .as_ref()
                    .filter(|_| !port.is_up())
                    .map(|state| format!("state {state}"))
            },
            "Check the cable and the switch port. INIT means that no subnet manager has answered.",
        );
        self.report_ports(Code::DeviceUnusable, "are visible, but cannot be opened", |port| match port.access {
                Access::Missing => Some("no node in /dev/infiniband".into()),
                Access::Denied => Some("its node in /dev/infiniband refuses to open".into()),
                Access::Open | Access::Unknown => None,
            }, "Load ib_uverbs. In a container, request the RDMA devices: mounting /dev is not enough.");
        self.report_ports(
            Code::LibraryMissing,
            "have no driver library",
            |port| missing_library(host, port).map(|library| format!("no {library}.so.1")),
            "Install rdma-core, which Debian has as libibverbs1 and ibverbs-providers.",
        );
        self.report_ports(
            Code::WrongGid,
            "have no routable RoCE v2 address",
            |port| {
                port.gids
                    .as_ref()
                    .filter(|gids| gids.is_empty() && port.is_up())
                    .map(|_| "the GID table has none".into())
            },
            "Give the port's interface an IP address, in this network namespace.",
        );
        self.report_ports(
            Code::PortUnknown,
            "are of a kind that busbw cannot use",
            |port| {
                port.kind
                    .is_none()
                    .then(|| format!("driver {}", port.driver.as_deref().unwrap_or("unknown")))
            },
            "Use --transport inherit with the vendor's NCCL plugin.",
        );
        self.report_ports(
            Code::PcieWidth,
            "have a narrowed PCIe link",
            |port| port.pci.as_ref().and_then(narrowed),
            "Reseat the card, or try another slot.",
        );
        for gpu in &host.gpus {
            if let Some(evidence) = narrowed(&gpu.pci) {
                let message = format!("GPU {} has a narrowed PCIe link", gpu.pci.address);
                self.report_as(
                    Warning,
                    Code::PcieWidth,
                    message,
                    evidence,
                    "Reseat the card, or try another slot.",
                );
            }
        }
    }

    fn fabric(&mut self) {
        let host = self.host;
        let up = || host.fabric().filter(|port| port.is_up());
        let best = up().filter_map(|port| port.rate_gbit_s).fold(0.0, f64::max);
        let slow = |port: &Port| {
            port.rate_gbit_s
                .filter(|&rate| port.in_fabric && port.is_up() && rate < best)
        };
        self.report_ports(
            Code::PortSlow,
            "run slower than their siblings",
            |port| slow(port).map(|rate| format!("{rate} Gb/s against {best}")),
            "Check the cable and the switch port.",
        );

        let mtus = Vec::from_iter(up().filter_map(|port| port.gids.as_ref()?.first()?.mtu));
        if let (Some(least), Some(most)) = (mtus.iter().min(), mtus.iter().max())
            && (least != most || *least < 4200)
        {
            let message = "the fabric's MTU is uneven, or too small for RoCE's 4096-byte packets";
            self.report(
                Code::Mtu,
                message,
                format!("MTU from {least} to {most}"),
                "Use the same jumbo MTU throughout.",
            );
        }

        let has_usable = |kind| {
            host.ports
                .iter()
                .any(|port| port.kind == Some(kind) && choice::is_usable(host, port))
        };
        if has_usable(Wire::Infiniband) && has_usable(Wire::Roce) {
            let message = "there are both InfiniBand and RoCE ports, and NCCL would take them all";
            self.report(
                Code::MixedLinkTypes,
                message,
                "link_layer differs between ports",
                "Give other jobs the NCCL_IB_HCA that busbw env prints.",
            );
        }

        let expected = PORTS_BY_PRODUCT
            .into_iter()
            .find(|(product, _)| host.is_product(&[product]));
        let on_google =
            (host.selected == Some(Wire::Gib)).then_some(("a gIB machine", host.gpus.len()));
        if let Some((product, ports)) = expected
            .or(on_google)
            .filter(|&(_, ports)| host.fabric().count() < ports)
        {
            let message = format!(
                "{product} has {ports} fabric ports, but only {} are here",
                host.fabric().count()
            );
            self.report(
                Code::TooFewNics,
                message,
                "/sys/class/infiniband",
                "Attach them all to the instance, and request them all for the job.",
            );
        }
    }

    fn plugins(&mut self) {
        let host = self.host;
        let lacks = |kind| host.plugin(kind).is_none() && !host.gpus.is_empty();
        let missing = match host.selected {
            Some(Wire::Efa | Wire::EfaGda) if lacks(PluginKind::Ofi) => {
                Some((Error, "aws-ofi-nccl", "/opt/amazon/ofi-nccl"))
            }
            Some(Wire::Roce) if host.is_product(&["Google"]) && lacks(PluginKind::Gib) => {
                Some((Warning, "gIB", "/usr/local/gib"))
            }
            Some(Wire::Socket) if choice::is_tcpxo_machine(host) => {
                Some((Error, "TCPXO", "/usr/local/nvidia/lib64"))
            }
            _ => None,
        };
        if let Some((severity, name, folder)) = missing {
            let message = format!("the fabric needs NCCL's {name} plugin, which was not found");
            self.report_as(
                severity,
                Code::PluginMissing,
                message,
                format!("nothing in {folder} or LD_LIBRARY_PATH"),
                "Install it, or mount it into the container.",
            );
        }
        if host.selected == Some(Wire::Tcpxo)
            && (host.aperture_devices < 8 || host.gpu_interfaces < 8)
        {
            let evidence = format!(
                "{} interfaces, {} entries in /dev/aperture_devices",
                host.gpu_interfaces, host.aperture_devices
            );
            self.report_as(
                Warning,
                Code::TooFewNics,
                "TCPXO needs eight interfaces and their apertures",
                evidence,
                "Attach all eight GPU networks, and mount /dev/aperture_devices.",
            );
        }
        let stranger = host
            .plugin(PluginKind::Other)
            .or(host.plugin(PluginKind::Tcpxo));
        if let Some(plugin) =
            stranger.filter(|_| matches!(host.selected, Some(Wire::Infiniband | Wire::Roce)))
        {
            let message = "a plugin that may be Fast Socket or TCPXO would take NCCL off RDMA";
            self.report(
                Code::FastSocket,
                message,
                format!("{}/{}", plugin.folder, plugin.file),
                "Remove it, or set NCCL_NET_PLUGIN=none.",
            );
        }
    }

    fn limits(&mut self) {
        let host = self.host;
        if let Some(bytes) = host.limits.locked_bytes.filter(|_| !host.ports.is_empty()) {
            let evidence = format!("Max locked memory is {bytes} bytes, without CAP_IPC_LOCK");
            self.report(
                Code::Memlock,
                "locked memory is limited, so registering buffers with a NIC can fail",
                evidence,
                "Set ulimit -l unlimited for the ranks, or give the container IPC_LOCK.",
            );
        }
        if let Some(bytes) = host.limits.shm_bytes.filter(|&bytes| bytes < 1 << 30) {
            self.report(
                Code::SmallShm,
                "/dev/shm is too small for NCCL",
                format!("{} MiB", bytes >> 20),
                "Give it at least 1 GiB: --shm-size, or an emptyDir in memory.",
            );
        }
    }
}

fn narrowed(pci: &Pci) -> Option<String> {
    let (width, most) = pci.link_width.zip(pci.max_link_width)?;
    (width < most).then(|| format!("x{width} of x{most}"))
}
