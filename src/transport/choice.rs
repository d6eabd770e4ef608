//! Chooses the transport of one host.

use serde::{Deserialize, Serialize};

use super::descriptor::{Auto, AutoInput};
use super::nic_list::NicFilter;
use super::{TransportMode, TransportRequest, fabric, kinds};
use crate::error::{ErrorKind, Result};
use crate::record::{Host, Ignored, NicListSource, Port, Wire};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Choice {
    pub wire: Wire,
    /// The names of the usable RDMA ports that the transport runs over.
    pub ports: Vec<String>,
    /// The host has a fabric, whether or not it can be used.
    pub has_fabric: bool,
    /// No fabric port is usable, so `ports` belong to another network, such as the storage network.
    pub is_fallback_network: bool,
    pub reasons: Vec<String>,
}

/// Takes the named transport, or chooses one. Call `fabric::mark` on `host` first.
pub fn choose(host: &Host, request: &TransportRequest) -> Result<Choice> {
    check_nics_flag(host)?;
    let TransportMode::Named(wire) = request.mode else {
        return Ok(automatic(host, request.gpu_initiated));
    };
    if let Some(missing) = missing(host, wire) {
        let cause = format!("--transport {wire} was asked for, but this host lacks {missing}");
        return Err(ErrorKind::Unsupported.error(cause, "Run busbw doctor there to see why."));
    }
    Ok(describe(
        host,
        wire,
        vec![format!("--transport {wire} was asked for")],
    ))
}

fn check_nics_flag(host: &Host) -> Result<()> {
    match &host.nic_list {
        Some(list) if list.source == NicListSource::Flag && NicFilter::of(host).is_none() => {
            let names = Vec::from_iter(host.ports.iter().map(Port::name));
            let cause = match names.is_empty() {
                true => format!("{list} was asked for, but this host has no RDMA port"),
                false => format!(
                    "{list} selects none of this host's ports: {}",
                    names.join(", ")
                ),
            };
            Err(ErrorKind::Unsupported.error(cause, "Name ports that busbw doctor lists there."))
        }
        _ => Ok(()),
    }
}

pub fn automatic(host: &Host, gpu_initiated: bool) -> Choice {
    let port_kind = fabric::best_kind(host, |port| is_usable(host, port));
    let input = AutoInput {
        host,
        port_kind,
        gpu_initiated,
    };
    let mut reasons = Vec::new();
    for kind in kinds::ALL {
        match (kind.auto)(&input) {
            Auto::No => {}
            Auto::Yes(reason) => return describe(host, kind.wire, vec![reason.into()]),
            Auto::Unavailable(reason) => reasons.push(reason),
        }
    }
    if host.ports.is_empty() {
        reasons.push("there is no RDMA device".into());
    } else if port_kind.is_none() {
        reasons.push("no RDMA port is up and can be opened".into());
    }
    describe(host, port_kind.unwrap_or(Wire::Socket), reasons)
}

pub fn is_usable(host: &Host, port: &Port) -> bool {
    port.is_usable() && missing_library(host, port).is_none()
}

/// The library that is needed to use the port, if it is not installed.
pub fn missing_library(host: &Host, port: &Port) -> Option<&'static str> {
    if !port.kind.is_none_or(kinds::is_verbs_device) {
        return None;
    }
    let of_kind = port
        .kind
        .and_then(|kind| kinds::of(kind).ports.as_ref()?.provider_library);
    let provider = of_kind.or((port.driver.as_deref() == Some("mlx5_core")).then_some("libmlx5"));
    ["libibverbs"]
        .into_iter()
        .chain(provider)
        .find(|library| host.lacks(library))
}

/// How many of a host's NICs can carry GPU traffic.
pub fn usable_nics(host: &Host) -> usize {
    other_nics(host).unwrap_or_else(|| host.fabric().filter(|port| is_usable(host, port)).count())
}

/// The number of NICs, if the host has a fabric that is not made of RDMA ports.
fn other_nics(host: &Host) -> Option<usize> {
    kinds::ALL.iter().find_map(|kind| (kind.other_nics)(host))
}

fn usable_ports(host: &Host, wire: Wire) -> Vec<&Port> {
    let members = wire
        .port_kind()
        .into_iter()
        .flat_map(|kind| fabric::members(host, kind));
    members.filter(|port| is_usable(host, port)).collect()
}

/// What the host lacks for this transport, if anything.
fn missing(host: &Host, wire: Wire) -> Option<String> {
    match wire.port_kind() {
        Some(kind) if usable_ports(host, wire).is_empty() => Some(format!("a usable {kind} port")),
        _ => (kinds::of(wire).missing)(host),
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
            .filter(|port| port.ignored.is_none() && is_usable(host, port))
            .map(Port::name);
        let others = Vec::from_iter(others.filter(|name| !names.contains(name)));
        if !others.is_empty() {
            reasons.push(format!(
                "left out as slower, fewer or farther from the GPUs: {}",
                others.join(", ")
            ));
        }
    }
    let unlisted = host.ports.iter();
    let unlisted = unlisted.filter(|port| port.ignored == Some(Ignored::NotListed));
    let unlisted = Vec::from_iter(unlisted.map(Port::name));
    if let Some(list) = host.nic_list.as_ref().filter(|_| !unlisted.is_empty()) {
        reasons.push(format!("left out by {list}: {}", unlisted.join(", ")));
    }
    Choice {
        wire,
        is_fallback_network: !ports.is_empty() && !ports.iter().any(|port| port.in_fabric),
        ports: names,
        has_fabric: host.fabric().next().is_some() || other_nics(host).is_some(),
        reasons,
    }
}
