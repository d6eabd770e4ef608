//! How NCCL chose to run an operation.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What NCCL chose for the group's first rank. What the release does not tell is null.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(!default)]
pub struct Tuning {
    /// NCCL's name for it, like `RING` or `NVLS`. Over symmetric windows, that of the kernel.
    pub algorithm: Option<String>,
    /// `LL`, `LL128` or `SIMPLE`.
    pub protocol: Option<String>,
    pub channels: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub implementation: Option<Implementation>,
    /// How copy engines wait for each other: `MC` by multicast, `UC` by unicast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync: Option<String>,
    /// In each block of the kernel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warps: Option<u32>,
    /// With `-U 1`, what NCCL hands to the network at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub net_chunk_bytes: Option<u32>,
}

/// The part of NCCL that ran the operation, as nccl-tests names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Implementation {
    #[serde(rename = "GEN")]
    General,
    #[serde(rename = "SYM")]
    Symmetric,
    #[serde(rename = "CE")]
    CopyEngine,
    #[serde(rename = "P2P")]
    PointToPoint,
}

impl Tuning {
    /// Fill the missing fields from another report of the same operation.
    pub fn or(self, other: Self) -> Self {
        Self {
            algorithm: self.algorithm.or(other.algorithm),
            protocol: self.protocol.or(other.protocol),
            channels: self.channels.or(other.channels),
            implementation: self.implementation.or(other.implementation),
            sync: self.sync.or(other.sync),
            warps: self.warps.or(other.warps),
            net_chunk_bytes: self.net_chunk_bytes.or(other.net_chunk_bytes),
        }
    }
}
