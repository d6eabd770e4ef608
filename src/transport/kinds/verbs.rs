//! NCCL's built-in verbs network, which InfiniBand and RoCE share.
//!
//! It cannot be selected. It is the observed wire when a log does not say which of the two it was.

use crate::error::Result;
use crate::machine::PluginSearch;
use crate::record::{Code, Host, Plugin, PluginKind, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Descriptor, LogEvidence};
use crate::transport::host_check::HostCheck;

pub const DESCRIPTOR: Descriptor = Descriptor {
    can_be_named: false,
    // The plugins of NVIDIA's HPC-X are optional. They add SHARP, and Spectrum-X's load balancing.
    plugin: Some(PluginSearch {
        kind: PluginKind::Hpcx,
        folders: &[
            "/opt/hpcx/nccl_rdma_sharp_plugin/lib",
            "/opt/hpcx/nccl_spectrum-x_plugin/lib",
        ],
        signature: Some("NCCL RDMA Plugin"),
        matches: |folder, file| {
            folder.contains("sharp") || folder.contains("spectrum-x") || file.contains("-spcx")
        },
        script: |_| None,
    }),
    check_plugin,
    // Those plugins use the same verbs devices. The first of them also calls itself `IBext`.
    network_names: &["IB", "NCCL RDMA Plugin", "SPCX"],
    identify: Some(identify),
    ..Descriptor::new(Wire::Verbs)
};

/// Where Google installs Fast Socket.
const FAST_SOCKET_FOLDER: &str = "/usr/local/nvidia/lib64";

/// Limits NCCL to the chosen ports, and keeps other vendors' plugins out of its way.
pub fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    if settings.has_other_ports {
        // The `=` asks for exact names. Without it, mlx5_1 would also match mlx5_10.
        settings.require("NCCL_IB_HCA", &format!("={}", settings.ports.join(",")));
    }
    if has_foreign_plugin(settings.host) && !settings.user.contains_key("NCCL_NET") {
        settings.set_default("NCCL_NET_PLUGIN", "none");
    }
    let is_ofi = |value: &str| value.contains("ofi");
    settings.conflict_if("NCCL_NET_PLUGIN", is_ofi, "needs none");
    settings.conflict_if("NCCL_TUNER_PLUGIN", is_ofi, "needs it unset");
    Ok(())
}

/// Whether the plugin of another fabric may take the traffic. One that busbw does not know is never
/// counted: it may be SHARP, and switching it off would slow the job.
fn has_foreign_plugin(host: &Host) -> bool {
    let is_foreign = |plugin: &Plugin| !matches!(plugin.kind, PluginKind::Hpcx | PluginKind::Other);
    match host.loaded_plugin() {
        Some(plugin) => is_foreign(plugin),
        // A job's script may still add the plugin's folder, and with EFA ports it would take over.
        None => {
            host.plugin(PluginKind::Ofi).is_some()
                && host.ports.iter().any(|port| port.kind == Some(Wire::Efa))
                && host.software.plugins.iter().all(is_foreign)
        }
    }
}

pub fn check_variables(settings: &mut SettingsBuilder) {
    settings.conflict_if("NCCL_IB_DISABLE", |value| value != "0", "needs it unset");
}

fn check_plugin(check: &mut HostCheck) {
    let host = check.host;
    let foreign = host.software.plugins.iter().find(|plugin| {
        plugin.kind == PluginKind::Tcpxo
            || (plugin.kind == PluginKind::Other && plugin.folder == FAST_SOCKET_FOLDER)
    });
    if let Some(plugin) =
        foreign.filter(|_| matches!(host.selected, Some(Wire::Infiniband | Wire::Roce)))
    {
        let message = "a plugin that may be Fast Socket or TCPXO would take NCCL off RDMA";
        check.report(
            Code::FastSocket,
            message,
            format!("{}/{}", plugin.folder, plugin.file),
            "Remove it, or set NCCL_NET_PLUGIN=none.",
        );
    }
}

fn identify(log: &LogEvidence) -> Option<Wire> {
    match log.link_layers[..] {
        [only] => Some(only),
        _ => Some(Wire::Verbs),
    }
}
