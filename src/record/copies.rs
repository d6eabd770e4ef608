//! What `memcpy_perf` adds to a Record.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Gpu, NvlinkFabric};

/// nvbandwidth's flags. The plan and the Record share this type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CopySettings {
    /// `-b`
    pub buffer_bytes: usize,
    /// `-i`
    pub samples: usize,
    /// `--loopCount`: copies in a sample.
    pub loops: usize,
    /// `-m`: the mean of the samples, not their median.
    pub mean: bool,
    /// Off with `-s`.
    pub verify: bool,
    /// Off with `-d`.
    pub affinity: bool,
    /// `-H`
    #[serde(default)]
    pub huge_pages: bool,
    /// `-P`: how many pairs a multinode case measures. Null for all.
    #[serde(default)]
    pub pairs: Option<usize>,
}

/// One of nvbandwidth's test cases, or of ours.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CopyCase {
    /// Null if no case has the name that was asked for.
    pub index: Option<usize>,
    pub settings: CopySettings,
    pub is_latency: bool,
    /// The tables that its rows are cells of.
    pub matrices: Vec<Matrix>,
}

/// How a case copies. A file does not state this, but nvbandwidth's names do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyKind {
    pub uses_copy_engine: bool,
    /// The data stays in one GPU's memory.
    pub is_local: bool,
    /// Several copies run at the same time.
    pub is_concurrent: bool,
}

impl CopyKind {
    pub(super) fn of_name(name: &str) -> Self {
        let is_concurrent = |word| matches!(word, "all" | "bidirectional" | "bisect");
        Self {
            uses_copy_engine: name.ends_with("_ce"),
            is_local: name.contains("local"),
            is_concurrent: name.split('_').any(is_concurrent),
        }
    }
}

/// The details of a copy's row.
#[derive(Clone, Debug)]
pub struct CopyRow {
    pub cell: Cell,
    pub method: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Matrix {
    /// As on its `SUM` line.
    pub name: String,
    pub title: String,
    pub rows: Vec<String>,
    pub columns: Vec<String>,
}

/// A row's place in its case's tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Cell {
    pub matrix: usize,
    pub row: usize,
    pub column: usize,
}

/// A GPU that took part in copies.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GpuState {
    pub host: String,
    pub name: String,
    #[serde(flatten)]
    pub gpu: Gpu,
    pub numa_node: Option<u32>,
    /// Its pinned memory was taken from CPUs that are not all near it.
    #[serde(default)]
    pub is_pinned_far: bool,
    /// Null without NVML.
    pub health: Option<GpuHealth>,
}

/// What NVML said of a GPU, each time that it had just been copying.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GpuHealth {
    /// The best that was seen: an idle GPU slows its link down.
    pub link: Option<PcieLink>,
    /// The best that the GPU and its slot allow.
    pub max_link: Option<PcieLink>,
    /// Why its clocks were held down.
    pub throttling: Vec<String>,
    /// Over all its links, since the driver was loaded.
    pub nvlink_errors: Option<u64>,
    /// The NVLink errors that occurred during the run.
    pub new_nvlink_errors: Option<u64>,
    pub nvlink: Option<NvlinkFabric>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct PcieLink {
    pub generation: u32,
    pub width: u32,
}

impl PcieLink {
    /// One way, after line coding and before packet headers.
    pub fn gb_s(self) -> Option<f64> {
        const PER_LANE: [f64; 6] = [0.25, 0.5, 0.985, 1.969, 3.938, 7.563];
        Some(PER_LANE.get(self.generation.checked_sub(1)? as usize)? * f64::from(self.width))
    }
}

impl std::fmt::Display for PcieLink {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "Gen{} x{}", self.generation, self.width)
    }
}

impl GpuHealth {
    pub fn absorb(&mut self, later: Self) {
        self.link = self.link.max(later.link);
        self.throttling.extend(later.throttling);
        self.throttling.sort();
        self.throttling.dedup();
        if let (Some(before), Some(now)) = (self.nvlink_errors, later.nvlink_errors) {
            *self.new_nvlink_errors.get_or_insert(0) += now.saturating_sub(before);
            self.nvlink_errors = Some(now);
        }
    }
}
