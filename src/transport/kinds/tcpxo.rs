//! GPUDirect-TCPXO, also called FasTrak, on Google's A3 Mega machines.
//!
//! Its NICs are ordinary network interfaces, not RDMA ports.

use super::google::{self, is_google_machine};
use crate::error::Result;
use crate::machine::{Machine, PluginSearch};
use crate::record::Severity::{Error, Warning};
use crate::record::{Code, Host, PluginKind, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Auto, AutoInput, Descriptor};
use crate::transport::host_check::HostCheck;

pub const DESCRIPTOR: Descriptor = Descriptor {
    plugin: Some(PluginSearch {
        kind: PluginKind::Tcpxo,
        folders: &[
            "/usr/local/nvidia/lib64",
            "/var/lib/tcpxo/lib64",
            "/usr/local/tcpxo/lib64",
        ],
        signature: None,
        // Fast Socket is installed in the same folder, so only the script identifies this plugin.
        matches: |_, _| false,
        script: |folder| Some(format!("{folder}/nccl-env-profile.sh")),
    }),
    survey,
    other_nics: |host| has_hardware(host).then_some(host.gpu_interfaces),
    missing,
    auto,
    configure_nccl,
    check_plugin,
    network_names: &["FasTrak"],
    ..Descriptor::new(Wire::Tcpxo)
};

const NICS_PER_HOST: usize = 8;
/// The MTU of Google's GPU networks.
const GPU_NETWORK_MTU: u32 = 8244;
const APERTURES: &str = "/dev/aperture_devices";

fn survey(machine: &Machine, host: &mut Host) {
    let is_gpu_interface = |name: &String| {
        name != "eth0"
            && machine.number(format!("sys/class/net/{name}/mtu")) == Some(GPU_NETWORK_MTU)
    };
    let interfaces = machine.names_in("sys/class/net").into_iter();
    host.gpu_interfaces = interfaces.filter(is_gpu_interface).count();
    host.aperture_devices = machine
        .names_in(APERTURES)
        .into_iter()
        .map(|name| format!("{APERTURES}/{name}"))
        .filter(|path| machine.has_folder(path) || machine.has_file(path))
        .count();
}

fn has_hardware(host: &Host) -> bool {
    is_google_machine(host)
        && host.ports.is_empty()
        && (host.aperture_devices > 0 || host.gpu_interfaces >= NICS_PER_HOST)
}

fn missing(host: &Host) -> Option<String> {
    if host.plugin(PluginKind::Tcpxo).is_none() {
        Some("the TCPXO plugin and its profile".into())
    } else if host.aperture_devices == 0 && host.gpu_interfaces == 0 {
        Some("TCPXO's interfaces".into())
    } else {
        None
    }
}

fn auto(input: &AutoInput) -> Auto {
    let host = input.host;
    if input.port_kind.is_none() && is_google_machine(host) && missing(host).is_none() {
        Auto::Yes("this is a Google machine with the TCPXO plugin and its interfaces")
    } else {
        Auto::No
    }
}

fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    let host = settings.host;
    let Some(plugin) = host.plugin(PluginKind::Tcpxo) else {
        return Ok(());
    };
    let mut variables = google::script_variables(plugin, settings.machine)?;
    variables.insert("NCCL_LIB_DIR".into(), plugin.folder.clone());
    if host.aperture_devices > 0 {
        variables
            .entry("NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY".into())
            .or_insert(APERTURES.into());
    }
    google::configure(settings, plugin, &variables);
    Ok(())
}

fn check_plugin(check: &mut HostCheck) {
    let host = check.host;
    if host.selected == Some(Wire::Socket) && has_hardware(host) {
        check.report_missing_plugin(Error, "TCPXO", "/usr/local/nvidia/lib64");
    }
    if host.selected == Some(Wire::Tcpxo)
        && (host.aperture_devices < NICS_PER_HOST || host.gpu_interfaces < NICS_PER_HOST)
    {
        let evidence = format!(
            "{} interfaces, {} entries in /dev/aperture_devices",
            host.gpu_interfaces, host.aperture_devices
        );
        check.report_as(
            Warning,
            Code::TooFewNics,
            "TCPXO needs eight interfaces and their apertures",
            evidence,
            "Attach all eight GPU networks, and mount /dev/aperture_devices.",
        );
    }
}
