//! Bonded RoCE ports. The RDMA device reports the rate of one member, and stays active while any
//! member is up.

use super::Machine;
use crate::record::{Bond, BondMember, Port};

pub(super) const INTERFACES: &str = "sys/class/net";

impl Machine {
    /// Gives each bonded port its bond, and the rate of all its members.
    pub(super) fn add_bonds(&self, ports: &mut [Port]) {
        let bonds = Vec::from_iter(ports.iter().map(|port| self.bond_of(port)));
        for (port, bond) in ports.iter_mut().zip(&bonds) {
            // If the members have RDMA devices of their own, only IP traffic is bonded.
            let is_only_port = |bond: &&Bond| {
                let all = bonds.iter().flatten();
                all.filter(|other| other.interface == bond.interface)
                    .count()
                    == 1
            };
            if let Some(bond) = bond.as_ref().filter(is_only_port) {
                let mut bond = bond.clone();
                for member in bond.members.iter_mut().filter(|member| member.up) {
                    member.rate_gbit_s = member.rate_gbit_s.or(port.rate_gbit_s);
                }
                port.rate_gbit_s = bond.total_gbit_s().or(port.rate_gbit_s);
                port.bond = Some(bond);
            }
        }
    }

    fn bond_of(&self, port: &Port) -> Option<Bond> {
        // Only RoCE ports have a table of addresses. A bond of IPoIB interfaces joins no RDMA ports.
        let of_addresses = port.gids.as_ref()?.iter();
        let of_addresses = of_addresses.filter_map(|gid| gid.interface.clone());
        // The address may belong to a VLAN above the bond, so also look from the card upwards.
        let own = port.pci.iter().flat_map(|pci| {
            let folder = pci.folder.join("net");
            let names = self.names_in(&folder).into_iter();
            names.map(move |name| folder.join(name).join("master"))
        });
        let masters =
            own.filter_map(|link| Some(self.resolve(link)?.file_name()?.to_str()?.to_owned()));
        of_addresses.chain(masters).find_map(|name| self.bond(name))
    }

    fn bond(&self, interface: String) -> Option<Bond> {
        let text = |file| self.text(format!("{INTERFACES}/{interface}/bonding/{file}"));
        let members = text("slaves")?;
        let mode = text("mode").and_then(|mode| mode.split(' ').next().map(String::from));
        let is_lacp = mode.as_deref() == Some("802.3ad");
        let members = members.split_whitespace();
        Some(Bond {
            members: members.map(|name| self.member(name, is_lacp)).collect(),
            mode,
            interface,
        })
    }

    fn member(&self, interface: &str, is_lacp: bool) -> BondMember {
        let text = |file| self.text(format!("{INTERFACES}/{interface}/{file}"));
        let is_down = ["bonding_slave/mii_status", "operstate"]
            .into_iter()
            .filter_map(text)
            .any(|state| state.ends_with("down"));
        // With LACP, a member outside the active aggregate has a link but carries nothing.
        let is_idle = is_lacp && text("bonding_slave/state").as_deref() == Some("backup");
        let mbit_s = text("speed").and_then(|speed| speed.parse::<u32>().ok());
        BondMember {
            interface: interface.into(),
            up: !is_down && !is_idle,
            rate_gbit_s: mbit_s
                .filter(|speed| (1..u32::MAX).contains(speed))
                .map(|speed| f64::from(speed) / 1e3),
        }
    }
}
