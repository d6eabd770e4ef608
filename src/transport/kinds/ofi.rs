//! aws-ofi-nccl, the plugin through which NCCL uses any libfabric provider.

use crate::machine::PluginSearch;
use crate::record::{Host, PluginKind, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::LogEvidence;

pub const PLUGIN: PluginSearch = PluginSearch {
    kind: PluginKind::Ofi,
    folders: &[
        "/opt/amazon/ofi-nccl/lib",
        "/opt/amazon/ofi-nccl/lib64",
        "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu",
        "/opt/amazon/ofi-nccl/lib/aarch64-linux-gnu",
        "/opt/aws-ofi-nccl/install/lib",
    ],
    files: &["libnccl-net-ofi.so", "libnccl-net-aws-ofi.so"],
    matches: |folder, file| file.contains("ofi") || folder.contains("ofi-nccl"),
    script: |_| None,
};

/// The plugin logs the same name whichever provider it uses.
pub const NETWORK_NAMES: &[&str] = &["Libfabric", "AWS Libfabric", "OFI"];

const SOCKET_PROVIDERS: [&str; 4] = ["tcp", "sockets", "udp", "net"];

/// `wire` if the plugin selected `provider`, but sockets if any process fell back to them.
pub fn identify(log: &LogEvidence, provider: &str, wire: Wire) -> Option<Wire> {
    if log
        .providers
        .iter()
        .any(|name| SOCKET_PROVIDERS.contains(name))
    {
        return Some(Wire::Socket);
    }
    log.providers.contains(&provider).then_some(wire)
}

/// Makes NCCL load the plugin, and the plugin use `provider`.
pub fn configure(settings: &mut SettingsBuilder, provider: &str) {
    let host = settings.host;
    settings.require("FI_PROVIDER", provider);
    if let Some(plugin) = host.plugin(PluginKind::Ofi) {
        // Name the plugin, or NCCL may find another vendor's libnccl-net.so first.
        if let Some(suffix) = plugin.file.strip_prefix("libnccl-net-") {
            settings.set_default("NCCL_NET_PLUGIN", suffix.trim_end_matches(".so"));
        } else if host.software.plugins.len() > 1 && takes_paths(host) == Some(true) {
            let path = format!("{}/{}", plugin.folder, plugin.file);
            settings.set_default("NCCL_NET_PLUGIN", &path);
        } else if host.software.plugins.len() > 1 {
            settings.prepend_library_folder(&plugin.folder);
        }
        settings.append_library_folder(&plugin.folder);
    }
    if takes_paths(host) == Some(false) {
        let need = "needs only the NAME of libnccl-net-NAME.so before NCCL 2.21";
        settings.conflict_if("NCCL_NET_PLUGIN", |value| value.ends_with(".so"), need);
    }
    add_libfabric_folder(settings);
}

/// A vendor's libfabric in `/opt` is usually not in the loader's path.
pub fn add_libfabric_folder(settings: &mut SettingsBuilder) {
    let folder = settings.host.software.libfabric_folder.as_ref();
    if let Some(folder) = folder.filter(|folder| folder.starts_with("/opt/")) {
        settings.append_library_folder(folder);
    }
}

/// Whether `NCCL_NET_PLUGIN` may be a path. Before 2.21, NCCL adds `libnccl-net-` and `.so` to it.
fn takes_paths(host: &Host) -> Option<bool> {
    host.software.nccl.map(|version| version >= 22_100)
}
