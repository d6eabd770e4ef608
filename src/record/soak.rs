//! What a suite keeps of a soak, however long it lasts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One measurement, over all its repeats. Times come from histograms with three significant digits.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Soak {
    /// The benchmark, size and case.
    pub name: String,
    pub repeats: u64,
    /// How many repeats had wrong data.
    pub corrupt: u64,
    /// How many repeats took over twice the median time.
    pub outliers: u64,
    pub median_time_us: f64,
    pub worst_time_us: f64,
    /// When the worst was reported, in seconds from the soak's start.
    pub worst_at_s: f64,
    /// The median in each tenth of the soak.
    pub trend_time_us: Vec<Option<f64>>,
    /// The median at the end over that at the start, less 1. Null with too few repeats.
    pub drift: Option<f64>,
    /// The same for the end's lower quartile and the start's upper one: what noise cannot explain.
    pub sure_drift: Option<f64>,
}
