//! Expert-parallel dispatch and combine: the shape, the path taken, and each rank's figures.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Expert {
    /// Rank r has r fewer, and at least one.
    pub tokens: usize,
    pub hidden: usize,
    pub topk: usize,
    pub experts: usize,
    /// The ranks are this many groups, of `scale_up_ranks` each.
    pub scale_out_groups: usize,
    pub scale_up_ranks: usize,
    /// Null in an imported log.
    pub run: Option<ExpertRun>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExpertRun {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Dispatch,
    Combine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Variant {
    Plain,
    /// A row for each token and expert: DeepEP's expanded dispatch and reduced combine.
    Expanded,
    /// A dispatch that reuses an earlier one's routing.
    Cached,
}

/// What tells the rows of a phase apart, and what each rank measured.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Exchange {
    pub variant: Variant,
    pub ranks: Vec<RankExchange>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RankExchange {
    pub rank: usize,
    /// The mean time of the communication, which all three rates are over.
    pub time_us: f64,
    pub scale_up_bytes: usize,
    pub scale_out_gb_s: f64,
    pub scale_up_gb_s: f64,
    /// What really left or reached this rank through the network. Null in an imported log.
    pub network_bytes: Option<usize>,
    /// The local copy or reduction that follows the communication.
    pub tail_us: f64,
    pub tail_gb_s: f64,
}
