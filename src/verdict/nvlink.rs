//! Whether GPUs that have NVLink used it.

use super::wire::{Circumstances, sighted};
use crate::record::{Finding, Severity};
use crate::transport::log::{Fact, Reading};

pub const FALLBACK: &str = "nvlink_fallback";

/// NCCL takes shared memory without a word. On GPUs with only PCIe that is normal, so it takes
/// evidence that every pair has NVLink: the model, or an NVSwitch.
pub fn fallback(reading: &Reading, job: &Circumstances) -> Option<Finding> {
    if !job.has_nvlink && !reading.has(|fact| *fact == Fact::NvlsAvailable(true)) {
        return None;
    }
    let seen = reading.seen(|fact| *fact == Fact::SharedMemory)?;
    Some(sighted(
        Severity::Warning,
        FALLBACK,
        "the GPUs have NVLink, but traffic between them went through host memory",
        "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and check nvidia-smi nvlink -s and Fabric Manager.",
        &seen,
    ))
}
