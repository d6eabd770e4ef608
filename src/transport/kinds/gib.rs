//! gIB, Google's NCCL plugin for the RoCE ports of its machines.

use super::google::{self, is_google_machine};
use crate::error::Result;
use crate::machine::PluginSearch;
use crate::record::{Host, PluginKind, Severity, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Auto, AutoInput, Descriptor};
use crate::transport::host_check::HostCheck;

pub const DESCRIPTOR: Descriptor = Descriptor {
    plugin: Some(PluginSearch {
        kind: PluginKind::Gib,
        folders: &["/usr/local/gib/lib64", "/home/kubernetes/bin/gib/lib64"],
        signature: None,
        matches: |folder, _| parent(folder).ends_with("/gib"),
        script: |folder| Some(format!("{}/scripts/set_nccl_env.sh", parent(folder))),
    }),
    missing,
    auto,
    configure_nccl: configure,
    // Direct verbs traffic needs the traffic class, which only the plugin's script knows.
    configure_direct: configure,
    expected_ports,
    check_plugin,
    needs_peer_memory: true,
    network_names: &["gIB"],
    ..Descriptor::new(Wire::Gib)
};

fn parent(folder: &str) -> &str {
    folder.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn missing(host: &Host) -> Option<String> {
    let lacks_plugin = host.plugin(PluginKind::Gib).is_none();
    lacks_plugin.then(|| "the gIB plugin in /usr/local/gib".into())
}

fn auto(input: &AutoInput) -> Auto {
    let host = input.host;
    if input.port_kind == Some(Wire::Roce) && is_google_machine(host) && missing(host).is_none() {
        Auto::Yes("this is a Google machine with the gIB plugin")
    } else {
        Auto::No
    }
}

fn configure(settings: &mut SettingsBuilder) -> Result<()> {
    if let Some(plugin) = settings.host.plugin(PluginKind::Gib) {
        let variables = google::script_variables(plugin, settings.machine)?;
        google::configure(settings, plugin, &variables);
    }
    Ok(())
}

fn expected_ports(host: &Host) -> Option<(&'static str, usize)> {
    (host.selected == Some(Wire::Gib)).then_some(("a gIB machine", host.gpus.len()))
}

/// Plain RoCE still works without the plugin, so this is only a warning.
fn check_plugin(check: &mut HostCheck) {
    let host = check.host;
    if host.selected == Some(Wire::Roce)
        && is_google_machine(host)
        && missing(host).is_some()
        && !host.gpus.is_empty()
    {
        check.report_missing_plugin(Severity::Warning, "gIB", "/usr/local/gib");
    }
}
