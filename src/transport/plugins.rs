//! Finds the plugins that the user has named.

use super::builder::LOADER_PATH;
use super::{Variables, kinds};
use crate::machine::Machine;
use crate::record::Host;

/// Adds what the user's `NCCL_NET_PLUGIN` says to a host that has been surveyed.
pub fn add_named(machine: &Machine, host: &mut Host, user: &Variables) {
    machine.add_named_plugins(
        &mut host.software.plugins,
        user.get("NCCL_NET_PLUGIN"),
        user.get(LOADER_PATH).map_or("", String::as_str),
        &Vec::from_iter(kinds::ALL.iter().filter_map(|kind| kind.plugin.as_ref())),
    );
}
