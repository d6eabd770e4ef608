//! Expected rates, and the verdicts on results.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The result of one check of a run, of a suite's stage, or of one rule of `check`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Judgement {
    pub name: String,
    pub outcome: Outcome,
    /// The evidence, or what was lacking, in one line.
    pub detail: String,
}

/// From the worst to the best.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Failed,
    /// It was asked for, and could not be judged.
    Inconclusive,
    /// It does not apply here, or was not asked for.
    NotTested,
    Passed,
}

impl Outcome {
    pub fn of(self, name: impl Into<String>, detail: impl Into<String>) -> Judgement {
        Judgement {
            name: name.into(),
            outcome: self,
            detail: detail.into(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Expected {
    /// What the ideal follows from, or why there is none.
    pub basis: String,
    pub ideal: Option<Ideal>,
    /// The slowest busbw at the largest size, over the ideal. Trees and NVLS can exceed 1.
    pub share: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Ideal {
    /// With the narrowest link at its line rate.
    pub busbw_gb_s: f64,
    /// The most that any algorithm could show.
    pub ceiling_gb_s: f64,
    /// The least that healthy hardware reaches.
    pub healthy_gb_s: f64,
    /// The same for a tree, where NCCL may have taken one that hides a slow network.
    pub healthy_tree_gb_s: Option<f64>,
    /// A smaller size cannot be expected to fill the links.
    pub least_bytes: usize,
}
