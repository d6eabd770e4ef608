//! What a benchmark reports as it goes. Measuring code sends these and never prints.

use super::{Benchmark, Finding, GpuMemory, GpuVersions, PortActivity, Rank, Row, Transport};

#[derive(Debug)]
pub enum Event {
    /// The ranks are known; no communicator exists yet.
    Started {
        ranks: Vec<Rank>,
        versions: GpuVersions,
        benchmark: Benchmark,
    },
    Connected {
        init_time_us: f64,
    },
    Row(Row),
    /// Whole lines that the libraries of any rank have printed.
    Log(String),
    /// All that is known of it so far.
    Transport(Box<Transport>, Vec<PortActivity>),
    Finding(Finding),
    Finished {
        gpu_memory: Option<GpuMemory>,
        library_warning: Option<String>,
    },
}
