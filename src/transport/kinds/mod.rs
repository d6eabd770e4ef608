//! The table of transports. Each has one file here; `docs/add-transport.md` shows how to add one.

mod efa;
pub mod efa_gda;
mod gib;
mod infiniband;
mod roce;
mod slingshot;
mod socket;
mod tcpxo;
mod verbs;

// Code that several transports share.
mod google;
mod ofi;

use super::descriptor::{Descriptor, RdmaPorts};
use crate::record::Wire;

/// Every transport, in the order of `--help`. Where several match a port, a plugin or a host, the
/// first one wins.
pub static ALL: &[Descriptor] = &[
    efa::DESCRIPTOR,
    efa_gda::DESCRIPTOR,
    infiniband::DESCRIPTOR,
    roce::DESCRIPTOR,
    gib::DESCRIPTOR,
    tcpxo::DESCRIPTOR,
    slingshot::DESCRIPTOR,
    socket::DESCRIPTOR,
    verbs::DESCRIPTOR,
];

pub fn of(wire: Wire) -> &'static Descriptor {
    let found = ALL.iter().find(|kind| kind.wire == wire);
    found.expect("the table lists every wire")
}

/// The transports that `--transport` accepts.
pub fn named() -> impl Iterator<Item = Wire> {
    let named = ALL.iter().filter(|kind| kind.can_be_named);
    named.map(|kind| kind.wire)
}

/// Each kind of RDMA port.
pub fn rdma_ports() -> impl DoubleEndedIterator<Item = (Wire, &'static RdmaPorts)> {
    ALL.iter()
        .filter_map(|kind| Some((kind.wire, kind.ports.as_ref()?)))
}

/// Whether ports of this kind are verbs devices, as all are but Slingshot's.
pub fn is_verbs_device(kind: Wire) -> bool {
    (of(kind).ports.as_ref()).is_none_or(|ports| ports.is_verbs_device)
}

/// The transports that NCCL may mean by this name. Those that share a plugin share its name.
pub fn with_network_name(network: &str) -> impl Iterator<Item = &'static Descriptor> {
    let is_prefix = move |prefix: &&str| {
        let start = network.get(..prefix.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    ALL.iter()
        .filter(move |kind| kind.network_names.iter().any(is_prefix))
}

/// Whether a log that shows `observed` agrees with the choice of `selected`.
pub fn accepts(selected: Wire, observed: Wire) -> bool {
    observed == selected || of(selected).also_accepts.contains(&observed)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Reads the variants from the schema, so that a new one needs no change here.
    fn variants(schema: &Value) -> Vec<Wire> {
        if let Some(parts) = schema["oneOf"].as_array() {
            return parts.iter().flat_map(variants).collect();
        }
        let names = schema["enum"].as_array().cloned();
        let names = names.unwrap_or_else(|| vec![schema["const"].clone()]);
        serde_json::from_value(Value::Array(names)).unwrap()
    }

    #[test]
    fn the_table_lists_every_wire_once() {
        let mut wires = variants(schemars::schema_for!(Wire).as_value());
        let mut listed = Vec::from_iter(ALL.iter().map(|kind| kind.wire));
        wires.sort();
        listed.sort();
        assert_eq!(listed, wires);
    }

    #[test]
    fn the_table_agrees_with_the_record() {
        assert_eq!(Vec::from_iter(named()), Wire::NAMED);
        for kind in ALL {
            let has_ports = kind.wire.port_kind() == Some(kind.wire);
            assert_eq!(kind.ports.is_some(), has_ports, "{}", kind.wire);
        }
    }
}
