//! Whether a suspect is still slow when it has the network to itself.

use std::f64::consts::SQRT_2;

use super::grid::{Path, SLOW};
use crate::error::Result;
use crate::measure::stats::{median, spread};
use crate::record::Stage;

pub const TRIES: usize = 14;
/// After so many tries, a gap of so many standard deviations convicts. Where cores or links are
/// shared, rates have several modes, and a few tries can all fall into one.
const PROOFS: [(usize, f64); 2] = [(7, 6.0), (TRIES, 4.0)];
/// After so many tries, a suspect whose best is below this share needs no statistics.
const GROSS: (usize, f64) = (3, 0.2);
/// A part that reaches this share even once can do its work.
pub const CLEARED: f64 = 0.92;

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

        let mut turns = [
            (&mut own, suspect, Stage::Retest),
            (&mut controls, control, Stage::Control),
        ];
        // Neither always comes first.
        let first = turns[0].0.len() % 2;
        turns.rotate_left(first);
        for (rates, paths, stage) in turns {
            rates.push(middle(&probe(&paths, stage)?));
        }
        let (tries, rate, usual) = (own.len(), middle(&own), middle(&controls));
        let best = own.iter().copied().fold(0.0, f64::max);
        // One disturbed control neither clears a suspect nor hides it.
        let mut steady = controls.clone();
        steady.sort_by(f64::total_cmp);
        let steady = steady.split_off(usize::from(tries > GROSS.0));
        let noise = spread(own.clone())
            .stdev
            .hypot(spread(steady.clone()).stdev)
            / SQRT_2;
        let is_proven = |&(after, gap): &(usize, f64)| {
            tries == after && rate < SLOW * usual && best < steady[0] && usual - rate >= gap * noise
        };
        if tries > 1 && usual > 0.0 && best >= CLEARED * usual {
            return Ok(Outcome::Sound);
        } else if (tries >= GROSS.0 && best < GROSS.1 * steady[0]) || PROOFS.iter().any(is_proven) {
            return Ok(Outcome::Slow(rate, usual));
        } else if tries >= PROOFS[0].0 && usual > 0.0 && rate >= SLOW * usual {
            return Ok(Outcome::Sound);
        } else if tries == TRIES || (tries >= GROSS.0 && usual == 0.0) {
            return Ok(Outcome::Unclear(rate, usual));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rates repeat. Also returns the tries.
    fn outcome(own: &[f64], controls: &[f64]) -> (Outcome, usize) {
        let mut calls = 0;
        let mut probe = |_: &[Path], stage| {
            let rates = if stage == Stage::Retest {
                own
            } else {
                controls
            };
            calls += 1;
            Ok(vec![rates[(calls - 1) / 2 % rates.len()]])
        };
        (
            retest(&mut probe, |_| {
                [0, 1].map(|rail| vec![Path::between(rail, 0, 1, true)])
            })
            .unwrap(),
            calls / 2,
        )
    }

    #[test]
    fn only_a_gap_that_noise_cannot_explain_convicts() {
        assert_eq!(outcome(&[7.0], &[10.0]), (Outcome::Slow(7.0, 10.0), 7));
        assert_eq!(outcome(&[0.0], &[10.0]), (Outcome::Slow(0.0, 10.0), 3));
        assert_eq!(outcome(&[9.5], &[10.0]), (Outcome::Sound, 2));
        assert_eq!(outcome(&[8.8], &[10.0]), (Outcome::Sound, 7));
        let dip = [10.0, 10.0, 0.5, 10.0, 10.0, 10.0, 10.0];
        assert_eq!(outcome(&[7.0], &dip).0, Outcome::Slow(7.0, 10.0));
        assert_eq!(
            outcome(&[5.0, 6.5, 8.0], &[8.5, 10.0, 12.0]),
            (Outcome::Unclear(6.5, 10.0), 14)
        );
        assert_eq!(outcome(&[0.0], &[0.0]), (Outcome::Unclear(0.0, 0.0), 3));
    }
}
