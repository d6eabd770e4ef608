//! HPE Slingshot. NCCL uses it through aws-ofi-nccl and libfabric's `cxi` provider.

use super::ofi;
use crate::error::Result;
use crate::machine::PortSearch;
use crate::record::{PluginKind, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Descriptor, RdmaPorts};
use crate::transport::host_check::HostCheck;

pub const DESCRIPTOR: Descriptor = Descriptor {
    ports: Some(RdmaPorts {
        search: PortSearch {
            matches: |_| false,
            has_gids: false,
        },
        is_verbs_device: false,
        provider_library: None,
        all_in_fabric: true,
        is_often_unplugged: false,
        log_suffix: None,
    }),
    survey: |machine, host| host.ports.extend(machine.cxi_ports()),
    configure_nccl,
    configure_direct,
    check_plugin,
    network_names: ofi::NETWORK_NAMES,
    identify: Some(|log| ofi::identify(log, "cxi", Wire::Slingshot)),
    ..Descriptor::new(Wire::Slingshot)
};

/// What both HPE and CSCS set for every job with GPUs. The rest of their lists is tuning.
const PROVIDER_DEFAULTS: [(&str, &str); 3] = [
    ("FI_MR_CACHE_MONITOR", "userfaultfd"),
    ("FI_CXI_DISABLE_HOST_REGISTER", "1"),
    ("FI_CXI_DEFAULT_CQ_SIZE", "131072"),
];

/// `NCCL_NET` is not set, because the plugin's name differs between its releases. Nor is the folder
/// of a libfabric added: only the site's own has this provider.
fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    settings.require("FI_PROVIDER", "cxi");
    settings.set_default("NCCL_NET_GDR_LEVEL", "PHB");
    configure_provider(settings);
    // Sites build the plugin themselves, so prefer an unknown one that they load to an image's own.
    let loaded = settings.host.loaded_plugin();
    if loaded.is_none_or(|plugin| plugin.kind != PluginKind::Other) {
        ofi::select_plugin(settings);
    }
    Ok(())
}

fn configure_direct(settings: &mut SettingsBuilder) -> Result<()> {
    // The latency of a write is timed with immediate data, which is off by default.
    settings.set_default("FI_CXI_ENABLE_WRITEDATA", "1");
    configure_provider(settings);
    Ok(())
}

fn configure_provider(settings: &mut SettingsBuilder) {
    for (name, value) in PROVIDER_DEFAULTS {
        settings.set_default(name, value);
    }
}

fn check_plugin(check: &mut HostCheck) {
    if check.host.selected == Some(Wire::Slingshot) {
        ofi::check_plugin(check, "/opt/aws-ofi-nccl");
    }
}
