//! Chooses how many iterations are needed for a stable result.
//!
//! The ordinary timed loop runs with more and more iterations, and its last run is reported. The
//! result is therefore the same as with `-n` set to that count. Every rank passes in the slowest
//! rank's time, so all ranks make the same decisions.

pub const MIN_ITERATIONS: usize = 5;
const MAX_ITERATIONS: usize = 10_000;
const MAX_RUNS: usize = 8;
/// In a shorter run, the costs of starting and of the final wait distort the result.
const SHORTEST_RUN_S: f64 = 1e-3;
/// Two runs count as stable if they differ by at most this fraction.
const AGREEMENT: f64 = 0.02;
/// A run of this length has averaged out the noise, and is accepted unless `STALL` applies.
const LONG_RUN_S: f64 = 10e-3;
/// A long run is rejected if it is this many times slower than the previous one, because a stall
/// made it long.
const STALL: f64 = 1.5;

#[derive(Debug)]
pub struct IterationSearch {
    iterations: usize,
    previous_s: f64,
    runs: usize,
}

impl IterationSearch {
    /// `estimate_s` is the time of a single iteration. The statistics leave out `skipped`
    /// iterations, so the minimum count is raised by that many.
    pub fn new(estimate_s: f64, skipped: usize) -> Self {
        Self {
            iterations: filling_shortest_run(estimate_s).max(MIN_ITERATIONS + skipped),
            previous_s: estimate_s,
            runs: 0,
        }
    }

    pub fn iterations(&self) -> usize {
        self.iterations
    }

    /// Whether a run of `iterations()` that took `iteration_s` each is the one to report.
    pub fn accepts(&mut self, iteration_s: f64) -> bool {
        let run_s = iteration_s * self.iterations as f64;
        let ratio = iteration_s / self.previous_s;
        self.previous_s = iteration_s;
        self.runs += 1;
        let long = run_s >= LONG_RUN_S;
        let long_enough = run_s >= SHORTEST_RUN_S || self.iterations >= MAX_ITERATIONS;
        let agrees = long_enough && self.runs > 1 && (ratio - 1.0).abs() <= AGREEMENT;
        if agrees || (long && ratio <= STALL) || self.runs == MAX_RUNS {
            return true;
        }
        if !long {
            let doubled = (2 * self.iterations).min(MAX_ITERATIONS);
            self.iterations = (self.iterations.max(doubled)).max(filling_shortest_run(iteration_s));
        }
        false
    }
}

fn filling_shortest_run(iteration_s: f64) -> usize {
    ((SHORTEST_RUN_S / iteration_s).ceil() as usize).min(MAX_ITERATIONS)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The iteration count of each run, given each run's time per iteration.
    fn runs(estimate_s: f64, times_s: impl IntoIterator<Item = f64>) -> Vec<usize> {
        let mut pace = IterationSearch::new(estimate_s, 0);
        let mut counts = Vec::new();
        for time_s in times_s {
            counts.push(pace.iterations());
            if pace.accepts(time_s) {
                return counts;
            }
        }
        panic!("no run was accepted: {counts:?}");
    }

    #[test]
    fn small_sizes_get_more_iterations_and_large_ones_five() {
        assert_eq!(runs(6e-6, [3e-6; 9]), [167, 334]);
        assert_eq!(runs(0.1, [0.1; 9]), [5]);
    }

    #[test]
    fn noise_lengthens_the_run() {
        assert_eq!(runs(1e-3, [1e-3, 0.9e-3, 1e-3]), [5, 10, 20]);
    }

    #[test]
    fn a_run_that_a_stall_made_long_is_not_reported() {
        assert_eq!(runs(3e-6, [400e-6, 3e-6, 3e-6]), [334, 334, 668]);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn any_times_end_soon_with_at_least_five_iterations(
            exponents in prop::collection::vec(-9.0..1.0f64, MAX_RUNS + 1)
        ) {
            let mut times = exponents.iter().map(|&exponent| 10f64.powf(exponent));
            let counts = runs(times.next().unwrap(), times);
            prop_assert!(counts.iter().all(|n| (MIN_ITERATIONS..=MAX_ITERATIONS).contains(n)));
        }
    }
}
