//! What the verdicts on the transport share.

use crate::verdict::nvlink::NvlinkFacts;

/// The remedy for traffic that took the wrong transport.
pub const RUN_DOCTOR: &str =
    "Run busbw doctor over these hosts, or pass --transport socket if sockets are meant.";

/// What is known of a job apart from its log.
#[derive(Clone, Debug, Default)]
pub struct JobFacts {
    /// Some group has ranks on two hosts, or was told to use the network anyway.
    pub needs_network: bool,
    /// Some host has a fabric, whether or not it can be used.
    pub has_fabric: bool,
    /// A host whose fabric is unusable, so that another RDMA network was selected.
    pub host_on_fallback_network: Option<String>,
    /// Hosts with a process whose log held nothing of NCCL's.
    pub hosts_without_log: Vec<String>,
    pub nvlink: NvlinkFacts,
    /// NVLS was available, but this version of NCCL does not log whether it was used.
    pub hides_nvls: bool,
}
