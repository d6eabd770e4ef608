//! A device's place on the PCI bus, and the state of its link and bridges.

use std::path::Path;

use super::Machine;
use crate::record::Pci;

pub(super) const DEVICES: &str = "sys/bus/pci/devices";

/// Like `0000:1b:00.0`.
fn is_address(name: &str) -> bool {
    name.matches(':').count() == 2 && name.contains('.')
}

impl Machine {
    /// `folder` is the device's folder in sysfs, with all links resolved.
    pub(super) fn pci(&self, folder: &Path) -> Pci {
        let id = |name| {
            Some(
                self.text(folder.join(name))?
                    .to_lowercase()
                    .replace("0x", ""),
            )
        };
        let parts = folder.iter().filter_map(|part| part.to_str());
        let mut bridges = Vec::from_iter(parts.filter(|part| is_address(part)).map(String::from));
        Pci {
            address: bridges.pop().unwrap_or_default(),
            id: id("vendor")
                .zip(id("device"))
                .map(|(vendor, device)| format!("{vendor}:{device}")),
            bridges,
            numa_node: self.number(folder.join("numa_node")),
            folder: folder.into(),
            ..Pci::default()
        }
    }

    pub(super) fn inspect_pci(&self, pci: &mut Pci) {
        let folder = pci.folder.clone();
        // A virtual function reports 0, or 255 and 63 for "unknown".
        let width = |name| {
            self.number(folder.join(name))
                .filter(|width| (1..=32).contains(width))
        };
        (pci.link_width, pci.max_link_width) =
            (width("current_link_width"), width("max_link_width"));
        pci.iommu = self.text(folder.join("iommu_group/type"));
        // Skip the root port: its traffic goes through the root complex whatever its ACS setting
        // is.
        let switch_ports = folder
            .ancestors()
            .skip(1)
            .take(pci.bridges.len().saturating_sub(1));
        let redirecting = switch_ports.filter(|bridge| {
            self.bytes(bridge.join("config"))
                .is_some_and(|c| has_acs(&c))
        });
        pci.acs_bridges = redirecting
            .filter_map(|bridge| Some(bridge.file_name()?.to_str()?.into()))
            .collect();
    }
}

/// Whether a configuration space has access control switched on. Only root can read that far.
fn has_acs(config: &[u8]) -> bool {
    const FIRST_EXTENDED: usize = 0x100;
    const ACS: usize = 0x0d;
    const VALIDATE_OR_REDIRECT: usize = 0b1101;
    let word = |at: usize| {
        Some(usize::from(u16::from_le_bytes(
            *config.get(at..)?.first_chunk()?,
        )))
    };
    let next = |&at: &usize| Some(word(at + 2)? >> 4).filter(|&next| next >= FIRST_EXTENDED);
    // The limit guards against a list that loops.
    let mut capabilities = std::iter::successors(Some(FIRST_EXTENDED), next).take(1024);
    let control = capabilities
        .find(|&at| word(at) == Some(ACS))
        .and_then(|at| word(at + 6));
    control.is_some_and(|control| control & VALIDATE_OR_REDIRECT != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn access_control_is_found_down_the_list_of_capabilities() {
        let mut config = [0u8; 4096];
        config[0x100..0x104].copy_from_slice(&[0x01, 0, 0x01, 0x14]);
        config[0x140..0x148].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x5f, 0, 0, 0]);
        assert!(!has_acs(&config), "it is only capable");
        config[0x146] = 0x1d;
        assert!(has_acs(&config) && !has_acs(&config[..64]));
        config[0x103] = 0x10;
        assert!(!has_acs(&config), "the list is a loop");
    }
}
