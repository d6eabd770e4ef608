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
    /// NCCL's choices are worth an operation that nccl-tests would not issue.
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
