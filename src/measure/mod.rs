//! Sizes, statistics, and payloads that can be verified. Nothing here knows of a library.

pub mod adaptive;
pub mod number;
pub mod pattern;
pub mod payload;
pub mod simd;
pub mod sizes;
pub mod stats;
pub mod streaming;
