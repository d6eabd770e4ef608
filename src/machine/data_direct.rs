//! The PCI functions through which ConnectX-8 NICs reach their GPUs on a Grace host.

use std::path::Path;

use super::{Machine, pci};
use crate::record::Pci;

/// The id to which the kernel's `mlx5/data_direct.c` binds.
const FUNCTION_ID: &str = "15b3:2100";

impl Machine {
    pub fn has_data_direct(&self) -> bool {
        self.names_in(pci::DEVICES).iter().any(|address| {
            let folder = Path::new(pci::DEVICES).join(address);
            self.pci(&folder).id.as_deref() == Some(FUNCTION_ID)
        })
    }

    /// `path` is a device's folder as the kernel names it, without `/sys`.
    pub fn pci_at(&self, path: &str) -> Pci {
        self.pci(&Path::new("sys").join(path.trim_start_matches('/')))
    }
}
