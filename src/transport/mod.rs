//! Chooses the transport between hosts, sets its variables, and reads from NCCL's log what was
//! really used. `kinds` has a file for each transport, and the other modules read its table.

pub mod builder;
pub mod choice;
pub mod descriptor;
mod discovery;
pub mod fabric;
pub mod host_check;
pub mod kinds;
pub mod log;
pub mod logging;
pub mod nic_list;
mod open_mpi;
pub mod plugins;
pub mod settings;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::kinds::efa_gda as gda;
use crate::record::{Code, Host, Wire};

pub type Variables = BTreeMap<String, String>;

/// `--transport`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TransportMode {
    #[default]
    Auto,
    /// Choose and judge as `Auto` does, but set no variable.
    Inherit,
    Named(Wire),
}

impl fmt::Display for TransportMode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => out.write_str("auto"),
            Self::Inherit => out.write_str("inherit"),
            Self::Named(wire) => wire.fmt(out),
        }
    }
}

/// What the user asked of the transport.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransportRequest {
    pub mode: TransportMode,
    /// Keep traffic off NVLink and shared memory.
    pub network_only: bool,
    /// GPUs start the transfers themselves, so EFA-GDA is useful.
    pub gpu_initiated: bool,
    pub required: Vec<Feature>,
    /// `--nics`
    pub nics: Option<String>,
    /// `--allow`
    pub allowed: Vec<Code>,
}

/// `--require`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    Gpudirect,
    Nvls,
    Mnnvl,
}

/// Whether a version like `2.5.1-rc` is at least `oldest`. Text after the numbers is ignored.
pub fn is_at_least(version: &str, oldest: &[u32]) -> bool {
    let numbers = version
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|part| part.parse::<u32>().ok());
    numbers.chain([0; 3]).ge(oldest.iter().copied())
}

/// Whether the kernel and the GPU driver support DMA-BUF, if that is known.
pub fn has_dma_buf(host: &Host) -> Option<bool> {
    match (
        host.kernel
            .as_ref()
            .map(|kernel| is_at_least(kernel, &[5, 12])),
        host.drivers.nvidia_is_open,
    ) {
        (Some(false), _) | (_, Some(false)) => Some(false),
        (kernel, module) => kernel.and(module),
    }
}
