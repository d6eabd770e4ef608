//! Tells the machine what the transports need it to look for.

use super::kinds;
use crate::machine::{Machine, Search};
use crate::record::Host;

// This method is here because `machine` is an earlier layer, which cannot read the table.
impl Machine {
    /// Reads all that choosing a transport needs. `library_path` is the value of `LD_LIBRARY_PATH`.
    pub fn survey(&self, library_path: &str) -> Host {
        let all = || kinds::ALL.iter();
        let search = Search {
            ports: kinds::rdma_ports()
                .map(|(kind, ports)| (kind, &ports.search))
                .collect(),
            plugins: all().filter_map(|kind| kind.plugin.as_ref()).collect(),
            libraries: all().flat_map(|kind| kind.libraries).copied().collect(),
        };
        let mut host = self.read_host(library_path, &search);
        all().for_each(|kind| (kind.survey)(self, &mut host));
        host
    }
}
