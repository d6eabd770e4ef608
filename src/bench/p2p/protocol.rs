//! The messages between rank 0's controller and every rank's worker.

use serde::{Deserialize, Serialize};

use super::memory::Mismatch;
use crate::error::Error;
use crate::record::PerIteration;

/// The ports of a flow's sender and receiver.
pub type Flow = [usize; 2];

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// In place of the last ones.
    Connect(Vec<Flow>),
    /// With a count for each flow: 0 leaves it out.
    Run {
        bytes: usize,
        counts: Vec<usize>,
    },
    Stop,
}

/// What one end of a flow has to say.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub flow: usize,
    pub seconds: Option<f64>,
    pub latency: Option<PerIteration>,
    pub mismatch: Option<Mismatch>,
    pub failure: Option<Error>,
}

/// What both ends of a flow have reported.
#[derive(Clone, Debug, Default)]
pub struct Measurement {
    pub count: usize,
    pub seconds: f64,
    pub latency: Option<Box<PerIteration>>,
    /// The first, of any run.
    pub mismatch: Option<Mismatch>,
    pub failure: Option<Box<Error>>,
}
