//! Choosing the flows of a retest: sound peers for the suspect, and sound pairs to hold it against.

use super::retest::{self, CLEARED, TRIES};
use super::{Case, Inquest, Outcome, Part, Path, SLOW, quantile};
use crate::error::Result;
use crate::measure::stats::median;
use crate::record::Stage;

/// Sound flows that are kept for each rail.
const CONTROLS: usize = 64;
/// Shared cores alone can make a factor of three.
const FAR_BETTER: f64 = 5.0;
/// Below this share of what a port does with others, a path has a fault of its own.
const OWN_FAULT: f64 = 0.5;
/// Tries with other peers, for a node that has been retested with only one.
const CROSS_CHECKS: usize = 4;

impl Inquest<'_, '_> {
    pub(super) fn find_controls(&mut self) {
        let sample = |rail: usize, shuns_weak: bool| {
            let is_weak = |path: Path| {
                shuns_weak
                    && [path.from, path.to]
                        .iter()
                        .any(|&node| self.weak[rail][node].is_some())
            };
            let sound = || {
                self.grid
                    .flows(rail)
                    .filter(|&(path, rate)| !self.is_slow(rail, rate) && !is_weak(path))
            };
            Vec::from_iter(
                sound()
                    .step_by(sound().count() / CONTROLS + 1)
                    .map(|(path, _)| path),
            )
        };
        // Among a few noisy nodes, all can look weak.
        let sample = |rail| {
            Some(sample(rail, true))
                .filter(|found| !found.is_empty())
                .unwrap_or_else(|| sample(rail, false))
        };
        self.controls = (0..self.grid.rails).map(sample).collect();
    }

    /// For each try, the paths of a node's ports (rail, and whether outward) to a peer outside the
    /// part. A slow flow has two ends, so the peer must have done far better with others, and the
    /// path not far worse than the node's others. Without such a peer there is no try, and the flows
    /// are left to be judged as paths.
    pub(super) fn with_sound_peers(
        &self,
        part: &[usize],
        ports: impl Fn(usize) -> (usize, Vec<(usize, bool)>),
    ) -> Vec<Vec<Path>> {
        let (grid, mut is_outside) = (self.grid, vec![true; self.grid.nodes]);
        part.iter().for_each(|&node| is_outside[node] = false);
        let trial = |attempt: usize| {
            let (node, ports) = ports(attempt);
            let &(rail, is_outward) = ports.first()?;
            let at_best = |node, is_outward| {
                quantile(
                    grid.of_port(rail, node, is_outward, |peer| is_outside[peer]),
                    0.75,
                )
            };
            let own = at_best(node, is_outward)?;
            let enough = (SLOW * self.usual[rail]).min(FAR_BETTER * own);
            let is_sound = |&peer: &usize| {
                is_outside[peer]
                    && !self.blamed[rail][peer]
                    && at_best(peer, !is_outward).is_some_and(|rate| rate > enough)
                    && grid
                        .get(Path::between(rail, node, peer, is_outward))
                        .is_none_or(|rate| rate >= OWN_FAULT * own)
            };
            let peer = (0..grid.nodes)
                .map(|step| (node + attempt * (grid.nodes / TRIES + 1) + step) % grid.nodes)
                .find(is_sound)?;
            Some(
                ports
                    .iter()
                    .map(|&(rail, is_outward)| Path::between(rail, node, peer, is_outward))
                    .filter(|path| self.has_ports(path))
                    .collect(),
            )
        };
        (0..TRIES).filter_map(trial).collect()
    }

    fn has_ports(&self, path: &Path) -> bool {
        self.has_port[path.rail][path.from] && self.has_port[path.rail][path.to]
    }

    /// With one peer, a slow node and a slow path look the same. Even a peer that seemed weak can
    /// show that the node is sound.
    fn reaches_with_others(&mut self, node: usize, tried: &[Path], rate: f64) -> Result<bool> {
        let with = |peer: usize| {
            let turned = |path: &Path| Path::between(path.rail, node, peer, path.from == node);
            let paths = Vec::from_iter(tried.iter().map(turned));
            let works = |path: &Path| self.has_ports(path) && self.grid.get(*path) != Some(0.0);
            (peer != node && paths != tried && paths.iter().all(works)).then_some(paths)
        };
        let others = Vec::from_iter((0..self.grid.nodes).filter_map(with).take(CROSS_CHECKS));
        for paths in others.iter().cycle().take(CROSS_CHECKS) {
            if median((self.probe)(paths, Stage::Retest)?).is_some_and(|own| own >= rate) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Retest a part with these paths in turn. Returns whether it is to blame.
    pub(super) fn open(
        &mut self,
        part: Part,
        rails: Vec<usize>,
        is_whole: bool,
        tries: Vec<Vec<Path>>,
    ) -> Result<bool> {
        let has_own = !self.controls[rails[0]].is_empty() && part != Part::Rail;
        let best_rail = (0..self.grid.rails)
            .filter(|&rail| !self.controls[rail].is_empty())
            .max_by(|&a, &b| self.usual[a].total_cmp(&self.usual[b]));
        let Some(controls) = (if has_own { Some(rails[0]) } else { best_rail })
            .filter(|_| !tries.is_empty())
            .map(|rail| &self.controls[rail])
        else {
            return Ok(false);
        };
        let trial = |attempt: usize| {
            let control = controls[attempt * (controls.len() / TRIES + 1) % controls.len()];
            // As many rails as the suspect has, since they may share their way to memory.
            let beside = rails
                .iter()
                .map(|&rail| Path { rail, ..control })
                .filter(|path| self.has_ports(path));
            [
                tries[attempt % tries.len()].clone(),
                if has_own {
                    beside.collect()
                } else {
                    vec![control]
                },
            ]
        };
        let trials = Vec::from_iter((0..TRIES).map(trial));
        let witnesses = trials[0]
            .iter()
            .flatten()
            .flat_map(|path| [path.from, path.to])
            .collect();
        let mut outcome = retest::retest(self.probe, |attempt| trials[attempt].clone())?;
        if let (&Part::Node(node), Outcome::Slow(rate, usual)) = (&part, outcome)
            && rate > 0.0
            && tries.iter().all(|paths| *paths == tries[0])
            && self.reaches_with_others(node, &tries[0], CLEARED * usual)?
        {
            outcome = Outcome::Sound;
        }
        self.cases.push(Case {
            part,
            rails,
            is_whole,
            outcome,
            witnesses,
        });
        Ok(matches!(outcome, Outcome::Slow(..)))
    }
}
