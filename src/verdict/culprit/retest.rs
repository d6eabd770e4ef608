//! Whether a suspect is still slow when it has the network to itself.

use super::grid::{Path, SLOW};
use crate::error::Result;
use crate::measure::stats::median;
use crate::record::Stage;

/// By chance, all of one set of this many fall below all of another once in 3,432 times.
const TRIES: usize = 7;
/// A gap that no noise explains needs fewer.
const GROSS: (usize, f64) = (3, 0.25);
/// A part that reaches this share even once can do its work.
const CLEARED: f64 = 0.92;

/// Measures paths at the same time, and returns each one's rate: 0 for a dead one.
pub type Probe<'a> = dyn FnMut(&[Path], Stage) -> Result<Vec<f64>> + 'a;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Sound,
    /// With its median rate, and that of the controls.
    Slow(f64, f64),
    /// It looks slow, but no more so than noise could make it.
    Unclear(f64, f64),
}

/// Measure the suspect and a sound control by turns, so that both meet the same noise. `trial`
/// gives the paths of each, for a try's number.
pub fn retest(probe: &mut Probe, trial: impl Fn(usize) -> [Vec<Path>; 2]) -> Result<Outcome> {
    let (mut own, mut controls) = (Vec::new(), Vec::new());
    let middle = |rates: &[f64]| median(rates.iter().copied()).unwrap_or(0.0);
    loop {
        let [suspect, control] = trial(own.len());
        own.push(middle(&probe(&suspect, Stage::Retest)?));
        controls.push(middle(&probe(&control, Stage::Control)?));
        let (best, worst_control) = (
            own.iter().copied().fold(0.0, f64::max),
            controls.iter().copied().fold(f64::MAX, f64::min),
        );
        let (rate, usual) = (middle(&own), middle(&controls));
        let is_gross = own.len() >= GROSS.0 && best < GROSS.1 * worst_control;
        // One disturbed control must not clear a suspect.
        if own.len() > 1 && usual > 0.0 && best >= CLEARED * usual {
            return Ok(Outcome::Sound);
        } else if is_gross || own.len() == TRIES {
            return Ok(match rate < SLOW * usual {
                true if best < worst_control.max(usual / 2.0) => Outcome::Slow(rate, usual),
                false if usual > 0.0 => Outcome::Sound,
                _ => Outcome::Unclear(rate, usual),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(own: [f64; TRIES], controls: [f64; TRIES]) -> (Outcome, usize) {
        let mut calls = 0;
        let mut probe = |_: &[Path], stage| {
            calls += 1;
            Ok(vec![
                if stage == Stage::Retest {
                    own
                } else {
                    controls
                }[(calls - 1) / 2],
            ])
        };
        (
            retest(&mut probe, |_| Default::default()).unwrap(),
            calls / 2,
        )
    }

    #[test]
    fn only_a_gap_that_noise_cannot_explain_convicts() {
        assert_eq!(outcome([7.0; 7], [10.0; 7]), (Outcome::Slow(7.0, 10.0), 7));
        assert_eq!(outcome([0.0; 7], [10.0; 7]), (Outcome::Slow(0.0, 10.0), 3));
        assert_eq!(outcome([9.5; 7], [10.0; 7]), (Outcome::Sound, 2));
        let dip = [10.0, 10.0, 0.5, 10.0, 10.0, 10.0, 10.0];
        assert_eq!(outcome([1.0; 7], dip).0, Outcome::Slow(1.0, 10.0));
        assert_eq!(outcome([7.0; 7], dip).0, Outcome::Unclear(7.0, 10.0));
        assert_eq!(outcome([0.0; 7], [0.0; 7]).0, Outcome::Unclear(0.0, 0.0));
    }
}
