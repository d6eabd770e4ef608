//! Whether GPUs that have NVLink used it.

use super::wire::{Circumstances, sighted};
use crate::record::{Finding, Severity};
use crate::transport::log::{Fact, Reading};

pub const FALLBACK: &str = "nvlink_fallback";

/// NCCL takes shared memory, or else the network, without a word. On GPUs with only PCIe that is
/// normal, so it takes evidence that every pair has NVLink: the model, or an NVSwitch.
pub fn fallback(reading: &Reading, job: &Circumstances) -> Option<Finding> {
    if !job.has_nvlink && !reading.has(|fact| *fact == Fact::NvlsAvailable(true)) {
        return None;
    }
    let through_memory = reading.seen(|fact| *fact == Fact::SharedMemory);
    let through_network = reading
        .seen(|fact| matches!(fact, Fact::Connection { .. }))
        .filter(|_| job.connects_within_machine);
    let (route, seen) = (through_memory.map(|seen| ("host memory", seen)))
        .or(through_network.map(|seen| ("the network", seen)))?;
    Some(sighted(
        Severity::Warning,
        FALLBACK,
        &format!("the GPUs have NVLink, but traffic between them went through {route}"),
        "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and check nvidia-smi nvlink -s and Fabric Manager.",
        &seen,
    ))
}
