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
    /// The flag that `sweep.timeout_s` came from.
    pub timeout_flag: &'static str,
}

/// How long an operation may take, and the flag that set it.
#[derive(Clone, Copy)]
pub struct TimeLimit {
    pub seconds: u64,
    flag: &'static str,
}

impl Plan {
    pub(super) fn time_limit(&self) -> Option<TimeLimit> {
        Some(TimeLimit {
            seconds: self.sweep.timeout_s?,
            flag: self.timeout_flag,
        })
    }
}

impl TimeLimit {
    pub fn error(self) -> Error {
        let Self { seconds, flag } = self;
        ErrorKind::Timeout.error(
            format!("an operation did not finish within {seconds} s ({flag})"),
            format!("Look for a rank or a link that has stopped, or raise {flag}."),
        )
    }
}
