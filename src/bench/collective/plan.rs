//! What a collective benchmark has been asked to do.

use super::catalogue::Collective;
use super::flows::Flows;
use crate::error::{Error, ErrorKind};
use crate::record::Sweep;

#[derive(Clone, Debug)]
pub struct Plan {
    pub collective: &'static Collective,
    pub sweep: Sweep,
    /// For alltoallv.
    pub flows: Option<Flows>,
    pub report_traffic: bool,
    /// Whether to run an extra operation, which nccl-tests would not run, to learn which algorithm
    /// NCCL chooses.
    pub needs_tuning: bool,
    /// `NCCL_TESTS_DEVICE`
    pub first_gpu: Option<usize>,
}

pub fn timed_out(seconds: u64) -> Error {
    ErrorKind::Timeout.error(
        format!("an operation did not finish within {seconds} s (-T)"),
        "Look for a rank or a link that has stopped, or raise -T.",
    )
}
