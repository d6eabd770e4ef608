//! The settings and timers of `comm_ops_perf`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The settings of `comm_ops_perf`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommOps {
    pub operation: CommOperation,
    /// `-b`. Null is the whole job.
    pub first_ranks: Option<usize>,
    /// `-e`
    pub last_ranks: usize,
    /// `-s`
    pub sweep: RankStep,
    /// `-r`
    pub resize: RankStep,
    /// `-i`
    pub iterations: usize,
    /// `-w`
    pub warmup_iterations: usize,
    /// `-W`: all-reduces for each communicator.
    pub work_iterations: usize,
    /// `-R`. Null is one root for all ranks.
    pub root_every: Option<usize>,
    /// `-S`
    pub share: bool,
    /// `-a`
    pub abort: bool,
    /// `-F`: timed calls between two barriers.
    pub flush_interval: usize,
    /// `-c`
    pub check: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CommOperation {
    Init,
    Split,
    Shrink,
    Grow,
}

impl CommOperation {
    pub const ALL: [Self; 4] = [Self::Init, Self::Split, Self::Shrink, Self::Grow];

    /// The call that it is judged by.
    pub fn timer(self) -> Timer {
        match self {
            Self::Init => Timer::Init,
            Self::Split => Timer::Split,
            Self::Shrink => Timer::Shrink,
            Self::Grow => Timer::Grow,
        }
    }
}

/// From one number of ranks to another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RankStep {
    /// At least 1.
    Factor(f64),
    Step(f64),
    Fixed,
}

/// What a row of `comm_ops_perf` timed, in the order of its table.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Timer {
    MpiInit,
    MpiBarrier,
    MpiAllgatherv,
    /// The stream and buffers of the all-reduces.
    Allocate,
    Init,
    Split,
    Grow,
    /// Until the call returns. The first of a communicator also connects it.
    AllReduce,
    Finalize,
    Destroy,
    Abort,
    Shrink,
    CudaInit,
    StreamSynchronize,
}

/// The row's `time_us` is the mean over ranks and rounds, and its `spread` has each round's mean.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TimedCall {
    pub timer: Timer,
    /// The size of the sweep's step: of the parent for a split or shrink, of the result for a grow.
    pub ranks: usize,
    /// The most ranks that made the call in one round.
    pub callers: usize,
    /// The population standard deviation over ranks and rounds.
    pub stdev_us: f64,
}
