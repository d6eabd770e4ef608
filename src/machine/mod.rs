//! Local evidence, read below a root folder so that a saved tree can stand for a machine.
//!
//! Nothing here asks the network. A missing or unreadable file is an unknown, not an error.

mod counters;
mod gpus;
pub mod hostlist;
mod memory;
mod numa;
mod pci;
mod ports;
mod software;
mod switches;
mod system;
mod tree;

pub use self::counters::Counters;
pub use self::numa::NumaNode;
pub use self::switches::Switches;
pub use self::tree::Machine;
use crate::record::Host;

pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

impl Machine {
    /// What choosing a transport needs. `library_path` is the value of `LD_LIBRARY_PATH`.
    pub fn survey(&self, library_path: &str) -> Host {
        let gpu_interfaces = self.names_in("sys/class/net").into_iter().filter(|name| {
            const GOOGLE_GPU_MTU: u32 = 8244;
            name != "eth0"
                && self.number(format!("sys/class/net/{name}/mtu")) == Some(GOOGLE_GPU_MTU)
        });
        let apertures = self.names_in("dev/aperture_devices").into_iter();
        let apertures = apertures.map(|name| format!("dev/aperture_devices/{name}"));
        let apertures = apertures.filter(|path| self.has_folder(path) || self.has_file(path));
        Host {
            name: self
                .text("proc/sys/kernel/hostname")
                .unwrap_or_else(host_name),
            product: self.text("sys/class/dmi/id/product_name"),
            kernel: self.text("proc/sys/kernel/osrelease"),
            gpus: self.gpus(),
            ports: self.ports(),
            drivers: self.drivers(),
            software: self.software(library_path),
            limits: self.limits(),
            gpu_interfaces: gpu_interfaces.count(),
            aperture_devices: apertures.count(),
            gdrdrv: self.access("dev/gdrdrv"),
            imex_channel: self.imex_channel(),
            selected: None,
            reasons: Vec::new(),
        }
    }

    /// Add what only a diagnosis needs, and is slow to read.
    pub fn inspect(&self, host: &mut Host) {
        let ports = host.ports.iter_mut().filter_map(|port| port.pci.as_mut());
        for pci in ports.chain(host.gpus.iter_mut().map(|gpu| &mut gpu.pci)) {
            self.inspect_pci(pci);
        }
        for plugin in &mut host.software.plugins {
            plugin.has_gin = self.exports_gin(plugin);
        }
    }
}

#[cfg(test)]
fn tree(files: &[(&str, &str)]) -> (tempfile::TempDir, Machine) {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let machine = Machine::new(Some(folder.path()));
    (folder, machine)
}
