//! Whether GPUs that have NVLink used it.

use crate::record::{Code, Finding};
use crate::transport::log::{Fact, ParsedLog};

/// What is known of a job's NVLink apart from its log.
#[derive(Clone, Copy, Debug, Default)]
pub struct NvlinkFacts {
    /// The GPUs are of a model whose every pair in a host has NVLink.
    pub has_nvlink: bool,
    /// The job is on one machine, and NCCL logged a connection over the network all the same.
    pub connects_within_machine: bool,
}

/// Reports GPUs that have NVLink but did not use it. NCCL silently falls back to shared memory or
/// the network. That is normal for GPUs with only PCIe, so the GPU model or an NVSwitch must show
/// that every pair has NVLink.
pub fn fallback(log: &ParsedLog, facts: NvlinkFacts) -> Option<Finding> {
    if !facts.has_nvlink && !log.has(|fact| *fact == Fact::NvlsAvailable(true)) {
        return None;
    }
    let through_memory = log.seen(|fact| *fact == Fact::SharedMemory);
    let through_network = log
        .seen(|fact| matches!(fact, Fact::Connection { .. }))
        .filter(|_| facts.connects_within_machine);
    let (route, seen) = (through_memory.map(|seen| ("host memory", seen)))
        .or(through_network.map(|seen| ("the network", seen)))?;
    Some(seen.to_finding(
        Code::NvlinkFallback,
        &format!("the GPUs have NVLink, but traffic between them went through {route}"),
        "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and check nvidia-smi nvlink -s and Fabric Manager.",
    ))
}
