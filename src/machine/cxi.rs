//! Slingshot's NICs, which have a class of their own in sysfs.

use super::Machine;
use crate::record::{Port, Wire};

const CLASS: &str = "sys/class/cxi";

impl Machine {
    pub(crate) fn cxi_ports(&self) -> Vec<Port> {
        let mut devices = self.names_in(CLASS);
        devices.retain(|device| self.has_folder(format!("{CLASS}/{device}/device")));
        Vec::from_iter(devices.into_iter().map(|device| self.cxi_port(device)))
    }

    fn cxi_port(&self, device: String) -> Port {
        // Resolve the link first, so that a capture has each file only once.
        let link = format!("{CLASS}/{device}/device");
        let folder = self.resolve(&link).unwrap_or(link.into());
        let property = |name| self.number::<u32>(folder.join("properties").join(name));
        let state = |link| if link == 1 { "ACTIVE" } else { "DOWN" };
        // The driver may report 0 for a link that is up.
        let mbit_s = property("speed").filter(|&mbit_s| mbit_s > 0);
        Port {
            number: 1,
            kind: Some(Wire::Slingshot),
            state: property("link").map(|link| state(link).into()),
            rate_gbit_s: mbit_s.map(|mbit_s| f64::from(mbit_s) / 1000.0),
            pci: Some(self.pci(&folder)).filter(|pci| !pci.address.is_empty()),
            access: self.access(format!("dev/{device}")),
            device,
            ..Port::default()
        }
    }
}
