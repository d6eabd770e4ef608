//! Which network interfaces lead to other hosts.
//!
//! Open MPI uses every interface that has an address. If all hosts have the same address on one of
//! them, as on `docker0`, a rank connects to its own host and the job never starts.

use crate::machine::Machine;

/// How the names start of interfaces that lead only to a host's own containers and guests.
const LOCAL_BRIDGES: [&str; 9] = [
    "docker",
    "virbr",
    "podman",
    "cni-podman",
    "lxcbr",
    "lxdbr",
    "incusbr",
    "kube-ipvs",
    "nodelocaldns",
];
/// The names of IP interfaces on InfiniBand and on Slingshot start like this.
const ON_FABRIC: [&str; 2] = ["ib", "hsn"];

pub struct Interfaces {
    all: Vec<String>,
    /// Those with an IPv4 route, and so with an address.
    routed: Vec<String>,
    default_route: Option<String>,
}

impl Interfaces {
    /// Reads `/proc`, because `/sys` may show another network namespace.
    pub fn read(machine: &Machine) -> Self {
        let text = |file| machine.text(file).unwrap_or_default();
        let (devices, table) = (text("proc/net/dev"), text("proc/net/route"));
        let routes = table.lines().skip(1);
        let routes = Vec::from_iter(routes.map(|line| Vec::from_iter(line.split_whitespace())));
        // The columns are the interface, the destination, and later the metric and the mask. A route
        // that drops its packets has `*` for an interface.
        let routes = routes.iter().filter(|row| row.len() > 7 && row[0] != "*");
        let defaults = routes.clone().filter(|row| row[7] == "00000000");
        let best = defaults.min_by_key(|row| row[6].parse::<u32>().unwrap_or(u32::MAX));
        let names = devices.lines().filter_map(|line| line.split_once(':'));
        Self {
            all: names.map(|(name, _)| name.trim().into()).collect(),
            routed: routes.map(|row| row[0].into()).collect(),
            default_route: best.map(|row| row[0].into()),
        }
    }

    pub fn local_bridges(&self) -> Vec<&str> {
        let names = self.all.iter().map(String::as_str);
        names.filter(|name| self.is_local_bridge(name)).collect()
    }

    /// The interface that is most likely to reach the other hosts when the fabric is broken.
    /// `for_nccl` is `NCCL_SOCKET_IFNAME`: NCCL starts over TCP too, so what it names is known to work.
    pub fn between_hosts(&self, for_nccl: Option<&String>) -> Option<&str> {
        let names = self.routed.iter().map(String::as_str);
        let usable = names.filter(|&name| name != "lo" && !self.is_local_bridge(name));
        usable.min_by_key(|&name| {
            (
                for_nccl.is_some_and(|list| !is_listed(name, list)),
                !self.has_default_route(name),
                ON_FABRIC.iter().any(|start| name.starts_with(start)),
            )
        })
    }

    fn has_default_route(&self, name: &str) -> bool {
        self.default_route.as_deref() == Some(name)
    }

    fn is_local_bridge(&self, name: &str) -> bool {
        // Docker names the bridges of further networks after their ids.
        let is_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_bridge = LOCAL_BRIDGES.iter().any(|start| name.starts_with(start))
            || name.strip_prefix("br-").is_some_and(is_id);
        is_bridge && !self.has_default_route(name)
    }
}

/// NCCL's lists hold prefixes. A leading `^` inverts the list, and `=` asks for whole names.
fn is_listed(name: &str, list: &str) -> bool {
    let entries = list.trim_start_matches('^');
    let matches = |entry: &str| match entries.starts_with('=') {
        true => name == entry,
        false => name.starts_with(entry),
    };
    entries.trim_start_matches('=').split(',').any(matches) != list.starts_with('^')
}
