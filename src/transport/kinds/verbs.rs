//! NCCL's built-in verbs network, which InfiniBand and RoCE share.
//!
//! It cannot be selected. It is the observed wire when a log does not say which of the two it was.

use crate::error::Result;
use crate::machine::PluginSearch;
use crate::record::{Code, PluginKind, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Descriptor, LogEvidence};
use crate::transport::host_check::HostCheck;

pub const DESCRIPTOR: Descriptor = Descriptor {
    can_be_named: false,
    // The plugin of NVIDIA's HPC-X is optional. It adds SHARP.
    plugin: Some(PluginSearch {
        kind: PluginKind::Hpcx,
        folders: &["/opt/hpcx/nccl_rdma_sharp_plugin/lib"],
        files: &[],
        matches: |folder, _| folder.contains("sharp"),
        script: |_| None,
    }),
    check_plugin,
    network_names: &["IB"],
    identify: Some(identify),
    ..Descriptor::new(Wire::Verbs)
};

/// Limits NCCL to the chosen ports, and keeps other vendors' plugins out of its way.
pub fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    let host = settings.host;
    if settings.has_other_ports {
        // The `=` asks for exact names. Without it, mlx5_1 would also match mlx5_10.
        settings.require("NCCL_IB_HCA", &format!("={}", settings.ports.join(",")));
    }
    // Switching plugins off also loses SHARP. So with HPC-X, do it only if EFA could take over.
    let has_efa = host.plugin(PluginKind::Ofi).is_some()
        && host.ports.iter().any(|port| port.kind == Some(Wire::Efa));
    let has_foreign_plugin =
        !host.software.plugins.is_empty() && (host.plugin(PluginKind::Hpcx).is_none() || has_efa);
    if has_foreign_plugin && !settings.user.contains_key("NCCL_NET") {
        settings.set_default("NCCL_NET_PLUGIN", "none");
    }
    let is_ofi = |value: &str| value.contains("ofi");
    settings.conflict_if("NCCL_NET_PLUGIN", is_ofi, "needs none");
    settings.conflict_if("NCCL_TUNER_PLUGIN", is_ofi, "needs it unset");
    Ok(())
}

pub fn check_variables(settings: &mut SettingsBuilder) {
    settings.conflict_if("NCCL_IB_DISABLE", |value| value != "0", "needs it unset");
}

fn check_plugin(check: &mut HostCheck) {
    let host = check.host;
    let foreign = host
        .plugin(PluginKind::Other)
        .or(host.plugin(PluginKind::Tcpxo));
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
