//! AWS's Elastic Fabric Adapter. NCCL uses it through aws-ofi-nccl and libfabric.

use super::ofi;
use crate::error::Result;
use crate::machine::PortSearch;
use crate::record::{Code, Host, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Descriptor, LogEvidence, RdmaPorts};
use crate::transport::host_check::HostCheck;
use crate::transport::is_at_least;

pub const DESCRIPTOR: Descriptor = Descriptor {
    ports: Some(RdmaPorts {
        search: PortSearch {
            matches: |port| port.driver == "efa" || port.pci_id.starts_with("1d0f:efa"),
            has_gids: false,
        },
        is_verbs_device: true,
        provider_library: Some("libefa"),
        all_in_fabric: true,
        is_often_unplugged: false,
        log_suffix: None,
    }),
    plugin: Some(ofi::PLUGIN),
    libraries: &["libefa.so.1"],
    configure_nccl,
    configure_direct,
    expected_ports,
    check_plugin,
    check_gpus,
    network_names: ofi::NETWORK_NAMES,
    identify: Some(identify),
    also_accepts: &[Wire::EfaGda],
    ..Descriptor::new(Wire::Efa)
};

/// The number of EFA devices that AWS states for each instance type.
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

pub fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    settings.require("FI_PROVIDER", "efa");
    ofi::select_plugin(settings);
    ofi::add_libfabric_folder(settings);
    Ok(())
}

fn configure_direct(settings: &mut SettingsBuilder) -> Result<()> {
    // Otherwise two ranks of one host would use shared memory instead of their NICs.
    settings.require("FI_EFA_ENABLE_SHM_TRANSFER", "0");
    // Each endpoint would take huge pages, which a host or a pod may run out of.
    settings.set_default("FI_EFA_USE_HUGE_PAGE", "0");
    ofi::add_libfabric_folder(settings);
    Ok(())
}

fn expected_ports(host: &Host) -> Option<(&'static str, usize)> {
    let mut products = PORTS_BY_PRODUCT.into_iter();
    products.find(|(product, _)| host.is_product(&[product]))
}

fn check_plugin(check: &mut HostCheck) {
    if matches!(check.host.selected, Some(Wire::Efa | Wire::EfaGda)) {
        ofi::check_plugin(check, "/opt/amazon/ofi-nccl");
    }
}

/// On GB200 and GB300, the GPU driver shares memory with EFA only if its topology check is off.
fn check_gpus(check: &mut HostCheck) {
    let host = check.host;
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
        check.report(
            Code::PciTopologyCheck,
            "the GPU driver will refuse to share memory with EFA",
            "no GrdmaPciTopoCheckOverride: 1 in /proc/driver/nvidia/params",
            remedy,
        );
    }
}

fn identify(log: &LogEvidence) -> Option<Wire> {
    let wire = if log.used_gda {
        Wire::EfaGda
    } else {
        Wire::Efa
    };
    ofi::identify(log, "efa", wire)
}
