//! The wire between hosts: what was chosen, and what was seen.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Wire {
    Socket,
    Tcpxo,
    /// InfiniBand or RoCE, where a log does not say which.
    Verbs,
    Roce,
    Gib,
    Infiniband,
    Efa,
    EfaGda,
    Slingshot,
}

impl Wire {
    /// The wires that a user can name, in the order of the table in `transport::kinds`.
    pub const NAMED: [Self; 8] = [
        Self::Efa,
        Self::EfaGda,
        Self::Infiniband,
        Self::Roce,
        Self::Gib,
        Self::Tcpxo,
        Self::Slingshot,
        Self::Socket,
    ];

    /// The kind of RDMA port that it runs over.
    pub fn port_kind(self) -> Option<Self> {
        match self {
            Self::Efa | Self::EfaGda => Some(Self::Efa),
            Self::Roce | Self::Gib => Some(Self::Roce),
            Self::Infiniband | Self::Slingshot => Some(self),
            Self::Socket | Self::Tcpxo | Self::Verbs => None,
        }
    }
}

impl fmt::Display for Wire {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&super::spelling(self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PluginKind {
    Ofi,
    Gib,
    Tcpxo,
    Hpcx,
    /// One that its folder does not give away, such as Fast Socket.
    Other,
}

/// The wire between hosts. Unknown is null, never a guess.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(!default)]
pub struct Transport {
    /// `auto`, `inherit` or a transport's name.
    pub requested: Option<String>,
    /// What busbw chose from the machine.
    pub selected: Option<Wire>,
    /// What the library says it took. If any connection used sockets, it is `socket`.
    pub observed: Option<Wire>,
    /// Whether connections were seen on it.
    pub proven: bool,
    /// Whether every network connection went straight to GPU memory.
    pub gpudirect: Option<bool>,
    /// Whether connections were made over multi-node NVLink.
    pub mnnvl: Option<bool>,
    /// Whether the collective ran inside the NVSwitches.
    pub nvls: Option<bool>,
    /// NCCL's own name for the network.
    pub network: Option<String>,
    /// libfabric's provider.
    pub provider: Option<String>,
    /// The backend that NCCL assigned for GPU-initiated networking.
    pub gin: Option<String>,
    /// The list that limited rank 0's choice of ports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nic_list: Option<super::NicList>,
    /// Why rank 0 chose as it did.
    pub reasons: Vec<String>,
    /// What busbw set for rank 0. Other jobs will not have these.
    pub variables: BTreeMap<String, String>,
    /// A line of NCCL's log for each thing that it showed.
    pub evidence: Vec<String>,
    /// Each host's share of the fabric, where the Record has no `hosts`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Links>,
}

/// What the expected rates need to know of a host.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Links {
    pub host: String,
    pub product: Option<String>,
    pub gpus: usize,
    /// Its fabric's ports, the dead ones too.
    pub ports: usize,
    /// Of the fastest of them that is up.
    pub port_gbit_s: Option<f64>,
    /// Of one member, where those ports are bonds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member_gbit_s: Option<f64>,
    /// `--nics` or `NCCL_IB_HCA` keeps NCCL off other ports of the same kind.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unlisted_ports: bool,
    /// Hosts with the same one share NVLink.
    pub clique: Option<String>,
}

/// How a port's counters moved during the run. They count every user of the port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PortActivity {
    pub host: String,
    /// An RDMA port, like `mlx5_0:1`, or a network interface.
    pub port: String,
    /// Whether any counter of bytes or packets moved.
    pub carried_traffic: Option<bool>,
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub retransmissions: Option<u64>,
    pub errors: Option<u64>,
    pub congestion: Option<u64>,
    /// Each counter that moved, under the kernel's name and in its unit.
    pub counters: BTreeMap<String, u64>,
}

impl PortActivity {
    pub fn is_rdma(&self) -> bool {
        self.port.contains(':')
    }
}
