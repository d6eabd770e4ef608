//! Which network interfaces lie under a port, or carried a job.

use super::Machine;
use super::bonds::INTERFACES;
use crate::record::{Port, PortActivity};

/// An interface carried the job if it moved this share of the busiest one's bytes. The share is
/// small because a link that keeps going down moves little.
const JOB_SHARE: f64 = 0.01;

impl Machine {
    /// The Ethernet interfaces whose links a RoCE port uses.
    pub fn interfaces_of(&self, port: &Port) -> Vec<String> {
        let Some(gids) = &port.gids else {
            return Vec::new();
        };
        if let Some(bond) = &port.bond {
            let members = bond.members.iter();
            return members.map(|member| member.interface.clone()).collect();
        }
        let own = port.pci.as_ref().map(|pci| pci.folder.join("net"));
        match own.map(|folder| self.names_in(folder)) {
            Some(own) if own.len() == 1 => own,
            _ => Vec::from_iter(gids.first().and_then(|gid| gid.interface.clone())),
        }
    }

    /// The interfaces that carried a job over sockets, going by their bytes.
    pub fn busy_interfaces(&self, activity: &[PortActivity]) -> Vec<String> {
        let has = |name: &str, entry| self.has_folder(format!("{INTERFACES}/{name}/{entry}"));
        let is_physical = |name: &str| has(name, "device");
        let bytes = |port: &PortActivity| {
            port.sent_bytes.unwrap_or(0) as f64 + port.received_bytes.unwrap_or(0) as f64
        };
        // A virtual port of a bridge leads to a container or a guest.
        let interfaces = Vec::from_iter(activity.iter().filter(|port| {
            !port.is_rdma() && (is_physical(&port.port) || !has(&port.port, "brport"))
        }));
        let most = interfaces
            .iter()
            .map(|port| bytes(port))
            .fold(0.0, f64::max);
        let busy = interfaces
            .into_iter()
            .filter(|port| bytes(port) > JOB_SHARE * most);
        let mut busy = Vec::from_iter(busy.map(|port| port.port.clone()));
        // Traffic between hosts has to cross a NIC. Only a container sees none.
        if busy.iter().any(|name| is_physical(name)) {
            busy.retain(|name| is_physical(name));
        }
        busy
    }
}
