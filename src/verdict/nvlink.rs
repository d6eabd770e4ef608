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

/// NCCL takes shared memory, or else the network, without a word. On GPUs with only PCIe that is
/// normal, so it takes evidence that every pair has NVLink: the model, or an NVSwitch.
pub fn fallback(reading: &ParsedLog, job: NvlinkFacts, needs_network: bool) -> Option<Finding> {
    if !job.has_nvlink && !reading.has(|fact| *fact == Fact::NvlsAvailable(true)) {
        return None;
    }
    let through_memory = reading.seen(|fact| *fact == Fact::SharedMemory);
    let through_network = reading
        .seen(|fact| matches!(fact, Fact::Connection { .. }))
        .filter(|_| job.connects_within_machine && !needs_network);
    let (route, seen) = (through_memory.map(|seen| ("host memory", seen)))
        .or(through_network.map(|seen| ("the network", seen)))?;
    Some(seen.to_finding(
        Code::NvlinkFallback,
        &format!("the GPUs have NVLink, but traffic between them went through {route}"),
        "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and check nvidia-smi nvlink -s and Fabric Manager.",
    ))
}
