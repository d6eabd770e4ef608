//! The messages between rank 0's controller and every rank's worker.

use serde::{Deserialize, Serialize};

use super::memory::InboxMismatch;
use crate::error::Error;
use crate::record::PerIteration;

/// The ports of a flow's sender and receiver.
pub type Flow = [usize; 2];

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Connect these flows, and disconnect the previous ones.
    Connect(Vec<Flow>),
    /// Run the connected flows. `counts` has the iterations of each flow, and 0 skips the flow.
    Run {
        bytes: usize,
        counts: Vec<usize>,
    },
    Stop,
}

/// The result at one end of a flow.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub flow: usize,
    pub seconds: Option<f64>,
    pub latency: Option<PerIteration>,
    pub mismatch: Option<InboxMismatch>,
    pub failure: Option<Error>,
}

/// What both ends of a flow have reported.
#[derive(Clone, Debug, Default)]
pub struct Measurement {
    pub count: usize,
    pub seconds: f64,
    pub latency: Option<Box<PerIteration>>,
    /// The first mismatch in any of the runs.
    pub mismatch: Option<InboxMismatch>,
    pub failure: Option<Box<Error>>,
}
