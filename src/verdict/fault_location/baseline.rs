//! The rate of a healthy flow: the fastest rate that holds up when it is repeated.

use super::grid::{Grid, SLOW, near, quantile};
use super::retest::{Probe, RetestResult, retest};
use crate::error::Result;
use crate::record::Stage;

/// How many of the fastest flows are measured again.
const CANDIDATES: usize = 16;
/// A flow is a candidate if it is this many times as fast as most.
const FASTER: f64 = 1.18;

#[derive(Clone, Copy, Debug)]
pub struct Baseline {
    pub gb_s: f64,
    /// Most flows are slower than this.
    pub is_rare: bool,
}

impl Baseline {
    /// The rate of most flows. `None` if no flow has worked.
    pub fn of_most(grid: &Grid) -> Option<Self> {
        let rails = (0..grid.rails).filter_map(|rail| grid.usual(rail));
        Some(Self {
            gb_s: quantile(rails.collect(), 0.5)?,
            is_rare: false,
        })
    }

    /// The rate of the fastest flows, if a retest shows that most flows are slower. Both kinds run
    /// alone, so neither luck nor the load of the scan can raise the baseline.
    pub fn or_fastest(self, grid: &Grid, probe: &mut Probe) -> Result<Self> {
        let flows = || (0..grid.rails).flat_map(|rail| grid.flows(rail));
        let mut fastest = Vec::from_iter(flows().filter(|flow| flow.1 > FASTER * self.gb_s));
        fastest.sort_by(|a, b| b.1.total_cmp(&a.1));
        fastest.truncate(CANDIDATES);
        for (path, rate) in &mut fastest {
            *rate = rate.min(probe(&[*path], Stage::Control)?[0]);
        }
        let best = fastest.iter().map(|flow| flow.1).fold(0.0, f64::max);
        fastest.retain(|flow| flow.1 > (FASTER * self.gb_s).max(SLOW * best));
        if fastest.is_empty() {
            return Ok(self);
        }
        let most = near(flows(), self.gb_s);
        let trial = |attempt: usize| {
            [
                most[attempt % most.len()],
                fastest[attempt % fastest.len()].0,
            ]
            .map(|path| vec![path])
        };
        Ok(match retest(probe, trial)? {
            // After an unclear result the parts' own retests decide, and nothing is overlooked.
            RetestResult::Slow(_, rate) | RetestResult::Unclear(_, rate) if rate > self.gb_s => {
                Self {
                    gb_s: rate.min(best),
                    is_rare: true,
                }
            }
            _ => self,
        })
    }
}
