//! What a benchmark reports as it goes. Measuring code sends these and never prints.

use serde::{Deserialize, Serialize};

use super::{
    Benchmark, Finding, GpuMemory, GpuState, GpuVersions, Host, Judgement, PairTotals,
    PortActivity, Rank, Row, Soak, Suspect, Transport,
};

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The latest state of the GPUs.
    Gpus(Vec<GpuState>),
    Placed {
        ranks: Vec<Rank>,
        versions: GpuVersions,
    },
    /// No communicator exists yet.
    Started(Box<Benchmark>),
    Connected {
        init_time_us: f64,
    },
    Row(Box<Row>),
    /// One round of a row that is still to come. It is shown, and not kept.
    Round(Box<Row>),
    /// Whole lines that the libraries of any rank have printed.
    Log(String),
    /// The latest state of the transport and of the ports' counters.
    Transport(Box<Transport>, Vec<PortActivity>),
    Finding(Finding),
    Suspect(Suspect),
    Totals(Box<PairTotals>),
    /// For long work that reports no rows until it ends.
    Progress {
        done: usize,
        total: usize,
    },
    Finished {
        gpu_memory: Option<GpuMemory>,
        library_warning: Option<String>,
    },
    /// From a suite: what it found on each host.
    Hosts(Vec<Host>),
    /// From a suite: a stage has ended.
    Stage(Judgement),
    /// From a suite: the soak's figures so far.
    Soak(Vec<Soak>),
    /// From a suite: give each collective so far the rate that its links should reach.
    ExpectRates {
        oversubscription: f64,
    },
}
