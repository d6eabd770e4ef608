//! Element types and reductions, under nccl-tests' names and in its order.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DataType {
    Int8,
    Uint8,
    Int32,
    Uint32,
    Int64,
    Uint64,
    Half,
    Float,
    Double,
    Bfloat16,
    F8e4m3,
    F8e5m2,
}

impl DataType {
    pub const ALL: [Self; 12] = [
        Self::Int8,
        Self::Uint8,
        Self::Int32,
        Self::Uint32,
        Self::Int64,
        Self::Uint64,
        Self::Half,
        Self::Float,
        Self::Double,
        Self::Bfloat16,
        Self::F8e4m3,
        Self::F8e5m2,
    ];

    /// Bytes in an element.
    pub const fn width(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 | Self::F8e4m3 | Self::F8e5m2 => 1,
            Self::Half | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float => 4,
            Self::Int64 | Self::Uint64 | Self::Double => 8,
        }
    }

    /// Stored fraction bits, or `None` for an integer.
    pub const fn mantissa_bits(self) -> Option<u32> {
        match self {
            Self::F8e5m2 => Some(2),
            Self::F8e4m3 => Some(3),
            Self::Bfloat16 => Some(7),
            Self::Half => Some(10),
            Self::Float => Some(23),
            Self::Double => Some(52),
            _ => None,
        }
    }

    pub const fn is_signed(self) -> bool {
        !matches!(self, Self::Uint8 | Self::Uint32 | Self::Uint64)
    }

    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8e4m3 | Self::F8e5m2)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// A sum in which the inputs of odd ranks are doubled first.
    Mulsum,
}

impl Op {
    pub const ALL: [Self; 6] = [
        Self::Sum,
        Self::Prod,
        Self::Max,
        Self::Min,
        Self::Avg,
        Self::Mulsum,
    ];

    /// What `mulsum` multiplies this rank's input by.
    pub const fn premultiplier(rank: usize) -> u32 {
        1 + (rank % 2) as u32
    }
}
