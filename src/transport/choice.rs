//! The transport that a host can use.

use serde::{Deserialize, Serialize};

use super::{TransportMode, TransportRequest, fabric, gda};
use crate::error::{ErrorKind, Result};
use crate::record::{Host, PluginKind, Port, Wire};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    pub wire: Wire,
    /// The usable ports that it runs over.
    pub ports: Vec<String>,
    /// The host has a fabric, whether or not it can be used.
    pub has_fabric: bool,
    /// None of the fabric can be used, and these ports are a lesser network.
    pub is_makeshift: bool,
    pub reasons: Vec<String>,
}

const GOOGLE: [&str; 1] = ["Google"];

/// `host` has been through `fabric::mark`.
pub fn choose(host: &Host, transport_request: &TransportRequest) -> Result<Choice> {
    let TransportMode::Named(wire) = transport_request.mode else {
        return Ok(automatic(host, transport_request.gpu_initiated));
    };
    if let Some(lack) = lack(host, wire) {
        let cause = format!("--transport {wire} was asked for, but this host lacks {lack}");
        return Err(ErrorKind::Unsupported.error(cause, "Run busbw doctor there to see why."));
    }
    Ok(describe(
        host,
        wire,
        vec![format!("--transport {wire} was asked for")],
    ))
}

pub fn automatic(host: &Host, gpu_initiated: bool) -> Choice {
    let can = |wire| lack(host, wire).is_none();
    let (wire, reason) = match fabric::best_kind(host, |port| is_usable(host, port)) {
        Some(Wire::Efa) if gpu_initiated && can(Wire::EfaGda) => {
            (Wire::EfaGda, Some("all that EFA-GDA needs is here".into()))
        }
        Some(Wire::Efa) if gpu_initiated => (
            Wire::Efa,
            lack(host, Wire::EfaGda).map(|lack| format!("EFA-GDA lacks {lack}")),
        ),
        Some(Wire::Roce) if host.is_product(&GOOGLE) && can(Wire::Gib) => (
            Wire::Gib,
            Some("this is a Google machine with the gIB plugin".into()),
        ),
        Some(kind) => (kind, None),
        None if host.is_product(&GOOGLE) && can(Wire::Tcpxo) => (
            Wire::Tcpxo,
            Some("this is a Google machine with the TCPXO plugin and its interfaces".into()),
        ),
        None if host.ports.is_empty() => (Wire::Socket, Some("there is no RDMA device".into())),
        None => (
            Wire::Socket,
            Some("no RDMA port is up and can be opened".into()),
        ),
    };
    describe(host, wire, Vec::from_iter(reason))
}

pub fn is_usable(host: &Host, port: &Port) -> bool {
    port.is_usable() && missing_library(host, port).is_none()
}

/// What libibverbs would need to drive the port, if it is not installed.
pub fn missing_library(host: &Host, port: &Port) -> Option<&'static str> {
    let provider = match port.driver.as_deref() {
        _ if port.kind == Some(Wire::Efa) => Some("libefa"),
        Some("mlx5_core") => Some("libmlx5"),
        _ => None,
    };
    ["libibverbs"]
        .into_iter()
        .chain(provider)
        .find(|library| host.lacks(library))
}

/// How many of a host's NICs can carry GPU traffic.
pub fn usable_nics(host: &Host) -> usize {
    // TCPXO's NICs are no RDMA ports.
    if is_tcpxo_machine(host) {
        return host.gpu_interfaces;
    }
    host.fabric().filter(|port| is_usable(host, port)).count()
}

/// Whether the hardware of TCPXO is there.
pub fn is_tcpxo_machine(host: &Host) -> bool {
    host.is_product(&GOOGLE)
        && host.ports.is_empty()
        && (host.aperture_devices > 0 || host.gpu_interfaces >= 8)
}

fn usable_ports(host: &Host, wire: Wire) -> Vec<&Port> {
    let members = wire
        .port_kind()
        .into_iter()
        .flat_map(|kind| fabric::members(host, kind));
    members.filter(|port| is_usable(host, port)).collect()
}

fn lack(host: &Host, wire: Wire) -> Option<String> {
    let lacks_plugin = |kind| host.plugin(kind).is_none();
    match wire {
        _ if wire.port_kind().is_some() && usable_ports(host, wire).is_empty() => {
            Some(format!("a usable {} port", wire.port_kind()?))
        }
        Wire::EfaGda => Some(gda::missing(host).join("; ")).filter(|missing| !missing.is_empty()),
        Wire::Gib if lacks_plugin(PluginKind::Gib) => {
            Some("the gIB plugin in /usr/local/gib".into())
        }
        Wire::Tcpxo if lacks_plugin(PluginKind::Tcpxo) => {
            Some("the TCPXO plugin and its profile".into())
        }
        Wire::Tcpxo if host.aperture_devices == 0 && host.gpu_interfaces == 0 => {
            Some("TCPXO's interfaces".into())
        }
        _ => None,
    }
}

fn describe(host: &Host, wire: Wire, mut reasons: Vec<String>) -> Choice {
    let ports = usable_ports(host, wire);
    let names = Vec::from_iter(ports.iter().map(|port| port.name()));
    if let Some(kind) = wire.port_kind() {
        let rate = fabric::total_rate(ports.iter().copied());
        reasons.insert(
            0,
            format!("{} usable {kind} port(s) carry {rate} Gb/s", ports.len()),
        );
        let others = host
            .ports
            .iter()
            .filter(|port| is_usable(host, port))
            .map(Port::name);
        let others = Vec::from_iter(others.filter(|name| !names.contains(name)));
        if !others.is_empty() {
            reasons.push(format!(
                "left out as slower, fewer or farther from the GPUs: {}",
                others.join(", ")
            ));
        }
    }
    Choice {
        wire,
        is_makeshift: !ports.is_empty() && !ports.iter().any(|port| port.in_fabric),
        ports: names,
        has_fabric: host.fabric().next().is_some() || is_tcpxo_machine(host),
        reasons,
    }
}
