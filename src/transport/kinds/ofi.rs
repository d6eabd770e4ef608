//! aws-ofi-nccl, the plugin through which NCCL uses any libfabric provider.

use crate::machine::PluginSearch;
use crate::record::{Code, Host, Plugin, PluginKind, Severity, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::LogEvidence;
use crate::transport::host_check::HostCheck;

pub const PLUGIN: PluginSearch = PluginSearch {
    kind: PluginKind::Ofi,
    folders: &[
        "/opt/amazon/ofi-nccl/lib",
        "/opt/amazon/ofi-nccl/lib64",
        "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu",
        "/opt/amazon/ofi-nccl/lib/aarch64-linux-gnu",
        "/opt/amazon/aws-ofi-nccl/lib",
        "/opt/aws-ofi-nccl/install/lib",
        "/opt/aws-ofi-nccl/lib",
    ],
    signature: Some("NET/OFI "),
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

/// Makes NCCL load the plugin.
pub fn select_plugin(settings: &mut SettingsBuilder) {
    let host = settings.host;
    let plugins = &host.software.plugins;
    if takes_paths(host) == Some(false) {
        let need = "needs only the NAME of libnccl-net-NAME.so before NCCL 2.21";
        settings.conflict_if("NCCL_NET_PLUGIN", |value| value.ends_with(".so"), need);
    }
    let Some(plugin) = host.plugin(PluginKind::Ofi) else {
        return;
    };
    let path = format!("{}/{}", plugin.folder, plugin.file);
    if !plugins.iter().any(|other| other.is_named && may_be(other)) {
        let is_another = |value: &str| !value.eq_ignore_ascii_case("none");
        settings.conflict_if("NCCL_NET_PLUGIN", is_another, &format!("needs {path}"));
    }
    let is_loaded = (host.loaded_plugin()).is_some_and(|loaded| loaded.kind == PluginKind::Ofi);
    if plugin.on_loader_path && is_loaded {
        return;
    }
    // Name the plugin, or NCCL may find another vendor's libnccl-net.so first.
    let has_rival = plugins.iter().any(|other| other.kind != PluginKind::Ofi);
    if let Some(suffix) = plugin.file.strip_prefix("libnccl-net-") {
        settings.set_default("NCCL_NET_PLUGIN", suffix.trim_end_matches(".so"));
    } else if has_rival && takes_paths(host) == Some(true) {
        settings.set_default("NCCL_NET_PLUGIN", &path);
    } else if has_rival {
        settings.prepend_library_folder(&plugin.folder);
    }
    if !plugin.on_loader_path {
        settings.append_library_folder(&plugin.folder);
    }
}

/// A plugin that busbw does not know may be this one, or another that serves the same fabric.
fn may_be(plugin: &Plugin) -> bool {
    matches!(plugin.kind, PluginKind::Ofi | PluginKind::Other)
}

/// For a host whose fabric needs the plugin. `folder` is where it is usually installed.
pub fn check_plugin(check: &mut HostCheck, folder: &str) {
    let host = check.host;
    if host.gpus.is_empty() || host.plugin(PluginKind::Ofi).is_some() {
        return;
    }
    match host.loaded_plugin().filter(|plugin| may_be(plugin)) {
        Some(unknown) => check.report_as(
            Severity::Warning,
            Code::PluginMissing,
            "the fabric needs NCCL's aws-ofi-nccl plugin, and NCCL will load one that busbw does not know",
            format!("{}/{}", unknown.folder, unknown.file),
            "Run all_reduce_perf over two hosts: it verifies the transport.",
        ),
        None => check.report_missing_plugin(Severity::Error, "aws-ofi-nccl", folder),
    }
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
