//! The loops that touch every byte of a buffer. They are a crate of their own so that tests, which
//! move gigabytes, can have them optimised without waiting for the rest to be.

pub mod pattern;
pub mod reference;
pub mod simd;
pub mod streaming;
pub mod tokens;
