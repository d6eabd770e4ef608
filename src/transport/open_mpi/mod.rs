//! The few parameters of Open MPI that busbw sets. Whatever the user or the site has chosen is kept.

mod interfaces;
mod parameters;

use self::interfaces::Interfaces;
use self::parameters::{PREFIX, Parameters, Selection};
use super::Variables;
use crate::machine::Machine;

const INCLUDE: &str = "btl_tcp_if_include";
const EXCLUDE: &str = "btl_tcp_if_exclude";
/// Open MPI's default for `EXCLUDE`, which any other value replaces.
const NEVER_USED: &str = "127.0.0.1/8,sppp";
const TCP_AND_SHARED_MEMORY: [&str; 3] = ["self", "vader", "tcp"];
/// These collectives open the fabric themselves, whichever messaging layer is selected.
const FABRIC_COLLECTIVES: [&str; 2] = ["ucc", "hcoll"];

/// The network that MPI should use. It must be the same for every rank, so it cannot depend on the
/// state of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// The one that any other program would get.
    Usual,
    /// TCP over one interface, unless the site has chosen otherwise. It is for jobs that look for
    /// faults, which a broken fabric must not keep from starting.
    Management,
    /// TCP, because the user asked for it.
    Sockets,
}

/// The variables to add. There are none for another MPI.
pub fn variables(network: Network, user: &Variables) -> Variables {
    // MPI reads the real host, even if the rest of the run reads a saved tree.
    let machine = Machine::new(None);
    let parameters = Parameters::read(&machine, user);
    let derive = |parameters| derive(network, &parameters, &Interfaces::read(&machine), user);
    parameters.map(derive).unwrap_or_default()
}

fn derive(
    network: Network,
    parameters: &Parameters,
    interfaces: &Interfaces,
    user: &Variables,
) -> Variables {
    let mut wanted = match network {
        Network::Usual => Vec::new(),
        Network::Management => narrow_to_tcp(parameters),
        Network::Sockets => vec![
            ("pml", "ob1".into()),
            ("btl", TCP_AND_SHARED_MEMORY.join(",")),
            without_fabric_collectives(&[]),
        ],
    };
    // Open MPI refuses to have both.
    if parameters
        .get(INCLUDE)
        .or(parameters.get(EXCLUDE))
        .is_none()
    {
        let one = (network == Network::Management)
            .then(|| interfaces.between_hosts(user.get("NCCL_SOCKET_IFNAME")));
        let local = interfaces.local_bridges();
        match one.flatten() {
            Some(name) => wanted.push((INCLUDE, name.into())),
            None if local.is_empty() => {}
            None => wanted.push((EXCLUDE, format!("{NEVER_USED},{}", local.join(",")))),
        }
    }
    let named = wanted
        .into_iter()
        .map(|(name, value)| (format!("{PREFIX}{name}"), value));
    named.filter(|(name, _)| !user.contains_key(name)).collect()
}

/// Selects TCP from among the components that the site allows. It gives up if the site has ruled
/// TCP out, or has chosen a library for the fabric.
fn narrow_to_tcp(parameters: &Parameters) -> Vec<(&'static str, String)> {
    let [pml, btl, mtl, coll] =
        ["pml", "btl", "mtl", "coll"].map(|name| parameters.selection(name));
    if !pml.allows("ob1") || !btl.allows("tcp") || matches!(mtl, Selection::Only(_)) {
        return Vec::new();
    }
    let mut allowed = TCP_AND_SHARED_MEMORY.to_vec();
    // Open MPI 5 calls vader sm.
    allowed.retain(|&name| btl.allows(name) || (name == "vader" && btl.names("sm")));
    let mut wanted = vec![("pml", "ob1".into()), ("btl", allowed.join(","))];
    if let Selection::Except(excluded) = coll {
        wanted.push(without_fabric_collectives(&excluded));
    }
    wanted
}

fn without_fabric_collectives(excluded: &[&str]) -> (&'static str, String) {
    let more = FABRIC_COLLECTIVES
        .iter()
        .filter(|name| !excluded.contains(name));
    let all = Vec::from_iter(excluded.iter().chain(more).copied());
    ("coll", format!("^{}", all.join(",")))
}
