//! RDMA ports. Their kind comes from the driver and the link layer, because device names are not
//! reliable.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use super::Machine;
use super::search::{PortIdentity, Search};
use crate::record::{Access, Gid, Port};

pub(super) const DEVICES: &str = "sys/class/infiniband";
const VERBS: &str = "sys/class/infiniband_verbs";
/// The search of a GID table ends after this many empty entries in a row. Tables have hundreds of
/// entries, but fill from the start.
const GID_GAP: usize = 32;

impl Machine {
    pub(super) fn ports(&self, search: &Search) -> Vec<Port> {
        let owner = |node: String| Some((self.text(format!("{VERBS}/{node}/ibdev"))?, node));
        let nodes: HashMap<_, _> = self.names_in(VERBS).into_iter().filter_map(owner).collect();
        let mut ports = Vec::new();
        for device in self.rdma_devices() {
            let folder = self.resolve(format!("{DEVICES}/{device}/device"));
            let common = Port {
                driver: folder.as_ref().and_then(|folder| self.driver(folder)),
                firmware: self.text(format!("{DEVICES}/{device}/fw_ver")),
                physical_function: folder.as_ref().and_then(|folder| {
                    let parent = self.resolve(folder.join("physfn"))?;
                    Some(parent.file_name()?.to_str()?.into())
                }),
                pci: folder.map(|folder| self.pci(&folder)),
                access: match nodes.get(&device) {
                    Some(node) => self.access(format!("dev/infiniband/{node}")),
                    None if nodes.is_empty() && self.has_verbs_node() => Access::Unknown,
                    None => Access::Missing,
                },
                device,
                ..Port::default()
            };
            ports.extend(
                self.port_numbers(&common.device)
                    .map(|number| self.port(number, common.clone(), search)),
            );
        }
        self.add_bonds(&mut ports);
        ports
    }

    /// The devices that can carry data. An XDR NIC also has a device like `smi0`, with a port for
    /// each plane, which only the subnet manager uses.
    pub(super) fn rdma_devices(&self) -> Vec<String> {
        let mut devices = self.names_in(DEVICES);
        devices.retain(|name| !name.starts_with("smi"));
        devices
    }

    pub(super) fn port_numbers(&self, device: &str) -> impl Iterator<Item = u32> + use<> {
        self.names_in(format!("{DEVICES}/{device}/ports"))
            .into_iter()
            .filter_map(|name| name.parse().ok())
    }

    fn has_verbs_node(&self) -> bool {
        let is_node = |name: &String| {
            name.starts_with("uverbs") && self.has_file(format!("dev/infiniband/{name}"))
        };
        self.names_in("dev/infiniband").iter().any(is_node)
    }

    fn driver(&self, folder: &std::path::Path) -> Option<String> {
        let stated = self
            .lines(folder.join("uevent"), &["DRIVER="])
            .unwrap_or_default();
        let linked = || {
            Some(
                self.locate(folder.join("driver"))
                    .read_link()
                    .ok()?
                    .file_name()?
                    .to_str()?
                    .into(),
            )
        };
        stated
            .trim()
            .strip_prefix("DRIVER=")
            .map(String::from)
            .or_else(linked)
    }

    fn port(&self, number: u32, common: Port, search: &Search) -> Port {
        let folder = format!("{DEVICES}/{}/ports/{number}", common.device);
        let text = |name| self.text(format!("{folder}/{name}"));
        let pci_id = common.pci.as_ref().and_then(|pci| pci.id.as_deref());
        let link_layer = text("link_layer").unwrap_or_default().to_lowercase();
        let identity = PortIdentity {
            driver: common.driver.as_deref().unwrap_or_default(),
            pci_id: pci_id.unwrap_or_default(),
            link_layer: &link_layer,
        };
        let found = search
            .ports
            .iter()
            .find(|(_, port)| (port.matches)(&identity));
        let rate = text("rate").and_then(|rate| rate.split_whitespace().next()?.parse().ok());
        Port {
            number,
            kind: found.map(|&(kind, _)| kind),
            state: text("state")
                .and_then(|state| Some(state.rsplit(':').next()?.trim().to_uppercase())),
            rate_gbit_s: rate.filter(|rate: &f64| (0.1..1e6).contains(rate)),
            gids: found
                .filter(|(_, port)| port.has_gids)
                .and_then(|_| self.gids(&folder)),
            ..common
        }
    }

    /// The port's routable RoCE v2 addresses, IPv4 first. Entries of other network namespaces read
    /// as zero or cannot be read.
    fn gids(&self, port: &str) -> Option<Vec<Gid>> {
        let indices = self.names_in(format!("{port}/gids"));
        indices.first()?;
        let (mut gids, mut gap) = (Vec::new(), 0);
        for index in indices.iter().filter_map(|index| index.parse().ok()) {
            let text = |folder| self.text(format!("{port}/{folder}/{index}"));
            let address = text("gids")
                .and_then(|text| text.parse().ok())
                .unwrap_or(Ipv6Addr::UNSPECIFIED);
            gap = if address.is_unspecified() { gap + 1 } else { 0 };
            if gap == GID_GAP {
                break;
            }
            let routable = gap == 0 && !address.is_unicast_link_local();
            if routable && text("gid_attrs/types").is_none_or(|kind| kind.contains("v2")) {
                let interface = text("gid_attrs/ndevs");
                gids.push(Gid {
                    index,
                    ipv4: address.to_ipv4_mapped().is_some(),
                    mtu: interface
                        .as_ref()
                        .and_then(|name| self.number(format!("sys/class/net/{name}/mtu"))),
                    interface,
                });
            }
        }
        gids.sort_by_key(|gid| !gid.ipv4);
        Some(gids)
    }
}
