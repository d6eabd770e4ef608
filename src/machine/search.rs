//! What to look for on a machine. The transports supply it, so this layer need not know them.

use crate::record::{PluginKind, Wire};

/// If several entries of a list match, the first one wins.
pub struct Search<'a> {
    pub ports: Vec<(Wire, &'a PortSearch)>,
    pub plugins: Vec<&'a PluginSearch>,
    /// File names of shared libraries.
    pub libraries: Vec<&'a str>,
}

/// How to recognise a kind of RDMA port.
pub struct PortSearch {
    pub matches: fn(&PortIdentity) -> bool,
    /// Whether the port needs a routable address in its GID table.
    pub has_gids: bool,
}

/// What sysfs says of a port. An unknown value is empty.
pub struct PortIdentity<'a> {
    pub driver: &'a str,
    /// Vendor and device, like `15b3:1021`.
    pub pci_id: &'a str,
    /// In lower case, like `ethernet`.
    pub link_layer: &'a str,
}

/// How to find and recognise one of NCCL's network plugins.
pub struct PluginSearch {
    pub kind: PluginKind,
    /// Where the vendor installs it. These folders are usually not in the loader's path.
    pub folders: &'static [&'static str],
    /// Text that only this plugin's file contains, for when its path does not give it away.
    pub signature: Option<&'static str>,
    /// Whether the plugin with this folder and file name is of this kind.
    pub matches: fn(folder: &str, file: &str) -> bool,
    /// The path of the vendor's script of variables. If that file exists, it too proves the kind.
    pub script: fn(folder: &str) -> Option<String>,
}
