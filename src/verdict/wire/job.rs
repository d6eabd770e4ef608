//! What the verdicts on the transport share.

use crate::verdict::nvlink::NvlinkFacts;

/// The remedy for traffic that took the wrong transport.
pub const DOCTOR: &str =
    "Run busbw doctor over these hosts, or pass --transport socket if sockets are meant.";

/// What is known of a job apart from its log.
#[derive(Clone, Debug, Default)]
pub struct JobFacts {
    /// Some group has ranks on two hosts, or was told to use the network anyway.
    pub needs_network: bool,
    /// Some host has a fabric, whether or not it can be used.
    pub has_fabric: bool,
    /// A host whose fabric cannot be used, so that a lesser RDMA network was selected.
    pub makeshift: Option<String>,
    /// Hosts with a process whose log held nothing of NCCL's.
    pub unread: Vec<String>,
    pub nvlink: NvlinkFacts,
    /// NVLS was there to be used, and this NCCL does not say whether it was.
    pub hides_nvls: bool,
}
