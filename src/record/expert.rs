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
pub struct ExpertRun {
    pub path: ExpertPath,
    /// Why that path was taken.
    pub reason: String,
    /// As rank 0's device communicator has them.
    pub gin: Option<GinBackend>,
    pub contexts: Option<usize>,
    /// The thread blocks of each kernel.
    pub blocks: Option<usize>,
    /// The tokens are sent in this many parts, so that the hops overlap.
    pub stages: usize,
    pub alignment: usize,
    pub biases: usize,
    pub seed: u64,
    pub masked_ratio: f64,
    /// The measured ratio: rank 0's received tokens over the mean of the others'.
    pub unbalanced_ratio: Option<f64>,
    pub ignores_local_traffic: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExpertPath {
    /// Pack, exchange, unpack.
    #[default]
    Alltoall,
    /// Stores into the peers' memory.
    Window,
    /// Puts that the GPU starts between nodes, and stores within one.
    Gin,
}

/// What posts a GPU's puts to the NIC.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum GinBackend {
    /// A thread of the processor.
    Proxy,
    Gdaki,
    Gpi,
    EfaGda,
    Unknown,
}

/// DeepEP's name for it.
pub fn operation_name(phase: Phase, variant: Variant) -> &'static str {
    match (phase, variant) {
        (Phase::Dispatch, Variant::Plain) => "dispatch",
        (Phase::Dispatch, Variant::Expanded) => "expanded dispatch",
        (Phase::Dispatch, Variant::Cached) => "cached dispatch",
        (Phase::Combine, Variant::Expanded) => "reduced combine",
        (Phase::Combine, _) => "combine",
    }
}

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

/// The details of a row of dispatch or combine.
#[derive(Clone, Debug)]
pub struct ExpertRow {
    pub phase: Phase,
    pub method: Option<String>,
    pub scale_out_gb_s: Option<f64>,
    pub scale_up_gb_s: Option<f64>,
    pub network_gb_s: Option<f64>,
    pub exchange: Option<Exchange>,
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
