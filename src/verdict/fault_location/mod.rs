//! Locates faulty parts from the rates of a scan.
//!
//! The largest explanation is tried first: a rail, a switch, a host, a NIC, and last a single path.
//! A part is blamed only after a retest has confirmed it. Slow flows through a blamed part need no
//! other explanation.

mod grid;
mod retest;
mod trials;

use std::collections::{BTreeMap, BTreeSet};

pub use self::grid::{Grid, Path, SLOW, quantile};
pub use self::retest::{Probe, RetestResult};
use crate::error::Result;
use crate::record::Stage;

/// Limits on the slow paths that are measured again: in batches, for each node, and then one at a
/// time.
const MAX_PATHS: usize = 8192;
const MAX_PATHS_OF_NODE: usize = 32;
const MAX_PATHS_ALONE: usize = 256;
/// A switch is suspected if this share of its nodes is weak.
const SWITCH_WEAK_SHARE: f64 = 0.9;

#[derive(Clone, Debug)]
pub struct Switch {
    pub name: String,
    pub nodes: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Rail,
    /// By index. Where all nodes are under one or the other of two, either may be at fault.
    Switch(usize, Option<usize>),
    Node(usize),
    Path(usize, usize),
}

/// A part that was slow in the scan, and what its retest showed.
#[derive(Clone, Debug)]
pub struct RetestedPart {
    pub part: Part,
    pub rails: Vec<usize>,
    /// Whether `rails` has all of the part's rails.
    pub is_whole: bool,
    pub result: RetestResult,
    /// Enough nodes to reproduce the fault: some of the part's nodes, and healthy ones.
    pub nodes_to_reproduce: BTreeSet<usize>,
}

#[derive(Debug, Default)]
pub struct ScanDiagnosis {
    pub usual_gb_s: Option<f64>,
    pub retested: Vec<RetestedPart>,
    /// Slow paths that there was no time to retest.
    pub left_over: usize,
    /// A flow at the usual rate.
    pub typical: Option<Path>,
}

/// `None` for a healthy port. For a slow one, whether it is slow in sending.
type Weakness = Option<bool>;

struct FaultLocator<'a, 'b> {
    grid: &'a Grid,
    probe: &'a mut Probe<'b>,
    /// For each rail, the rate that its flows are compared with.
    usual: Vec<f64>,
    /// By rail, then node.
    has_port: Vec<Vec<bool>>,
    weak: Vec<Vec<Weakness>>,
    blamed: Vec<Vec<bool>>,
    /// By rail.
    controls: Vec<Vec<Path>>,
    /// Switches that are blamed for the flows that leave or enter them: whether each node is below,
    /// and the rails.
    slow_uplinks: Vec<(Vec<bool>, Vec<usize>)>,
    retested: Vec<RetestedPart>,
}

/// In `switches`, each switch must come after the switches below it.
pub fn locate(grid: &Grid, switches: &[Switch], probe: &mut Probe) -> Result<ScanDiagnosis> {
    let rail_rates = Vec::from_iter((0..grid.rails).map(|rail| grid.usual(rail)));
    let Some(typical_rate) = quantile(rail_rates.iter().flatten().copied().collect(), 0.5) else {
        return Ok(ScanDiagnosis::default());
    };
    let each_port = |answer: &dyn Fn(usize, usize) -> bool| {
        Vec::from_iter(
            (0..grid.rails)
                .map(|rail| Vec::from_iter((0..grid.nodes).map(|node| answer(rail, node)))),
        )
    };
    let mut locator = FaultLocator {
        grid,
        probe,
        usual: vec![typical_rate; grid.rails],
        has_port: each_port(&|rail, node| {
            (0..grid.nodes).any(|to| {
                grid.get(Path {
                    rail,
                    from: node,
                    to,
                })
                .is_some()
            })
        }),
        weak: vec![vec![None; grid.nodes]; grid.rails],
        blamed: each_port(&|_, _| false),
        controls: Vec::new(),
        slow_uplinks: Vec::new(),
        retested: Vec::new(),
    };
    locator.find_controls();
    // Between two nodes, a slow port and a slow path look the same.
    if grid.nodes > 2 {
        locator.rails(&rail_rates)?;
        locator.find_weak_ports();
        locator.find_controls();
        let switches = distinct(switches, grid.nodes);
        locator.weak_switches(&switches)?;
        locator.nodes()?;
        locator.crossings(&switches)?;
    }
    let left_over = locator.paths()?;
    let typical = (0..grid.rails)
        .filter(|&rail| locator.usual[rail] == typical_rate)
        .find_map(|rail| locator.controls[rail].first().copied());
    Ok(ScanDiagnosis {
        usual_gb_s: Some(typical_rate),
        retested: locator.retested,
        left_over,
        typical,
    })
}

/// The switches to test, the largest first. If several have the same nodes, only the lowest is
/// kept. A switch over one node or over all nodes cannot be told apart, and is left out.
fn distinct(switches: &[Switch], nodes: usize) -> Vec<(usize, &[usize])> {
    let mut seen = BTreeSet::new();
    let all = switches.iter().map(|switch| &switch.nodes[..]).enumerate();
    let mut kept = Vec::from_iter(
        all.filter(|(_, below)| (2..nodes).contains(&below.len()) && seen.insert(*below)),
    );
    kept.sort_by_key(|(_, below)| std::cmp::Reverse(below.len()));
    kept
}

impl FaultLocator<'_, '_> {
    fn is_slow(&self, rail: usize, rate: f64) -> bool {
        rate < SLOW * self.usual[rail]
    }

    /// A port is weak if it is slow with nearly every peer that counts.
    fn weakness(&self, rail: usize, node: usize, counts: impl Fn(usize) -> bool) -> Weakness {
        let at_best = |is_outward| {
            Some((
                quantile(self.grid.of_port(rail, node, is_outward, &counts), 0.75)?,
                is_outward,
            ))
        };
        let (rate, is_outward) = [true, false]
            .into_iter()
            .filter_map(at_best)
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.is_slow(rail, rate).then_some(is_outward)
    }

    fn find_weak_ports(&mut self) {
        for (rail, node) in
            (0..self.grid.rails).flat_map(|rail| (0..self.grid.nodes).map(move |node| (rail, node)))
        {
            self.weak[rail][node] = self
                .weakness(rail, node, |_| true)
                .filter(|_| !self.blamed[rail][node]);
        }
    }

    fn rails(&mut self, rail_rates: &[Option<f64>]) -> Result<()> {
        for (rail, &usual) in rail_rates.iter().enumerate() {
            let flows = Vec::from_iter(
                self.grid
                    .flows(rail)
                    .filter(|&(_, rate)| rate >= SLOW * usual.unwrap_or(0.0))
                    .map(|(path, _)| path),
            );
            if flows.is_empty() || usual.is_some_and(|usual| !self.is_slow(rail, usual)) {
                continue;
            }
            let tries = flows
                .iter()
                .step_by(flows.len() / retest::TRIES + 1)
                .map(|&path| vec![path]);
            if self.retest_part(Part::Rail, vec![rail], false, tries.collect())? {
                self.blamed[rail].fill(true);
            }
            self.usual[rail] = usual.unwrap_or(0.0);
        }
        Ok(())
    }

    /// The rails on which nearly all of these nodes are weak, and on the first, those nodes.
    fn shared(
        &self,
        below: &[usize],
        weakness: impl Fn(usize, usize) -> Weakness,
    ) -> (Vec<usize>, Vec<(usize, bool)>) {
        let (mut rails, mut first) = (Vec::new(), Vec::new());
        for rail in 0..self.grid.rails {
            let members = Vec::from_iter(
                below
                    .iter()
                    .copied()
                    .filter(|&node| self.has_port[rail][node] && !self.blamed[rail][node]),
            );
            let weak = Vec::from_iter(
                members
                    .iter()
                    .filter_map(|&node| Some((node, weakness(rail, node)?))),
            );
            if weak.len() > 1 && weak.len() as f64 >= SWITCH_WEAK_SHARE * members.len() as f64 {
                rails.push(rail);
                first = if first.is_empty() { weak } else { first };
            }
        }
        (rails, first)
    }

    /// The nodes take turns, so that a switch is not blamed for one of them.
    fn retest_switch(
        &mut self,
        part: Part,
        below: &[usize],
        rails: &[usize],
        weak: &[(usize, bool)],
    ) -> Result<bool> {
        let is_whole = rails.len() == self.grid.rails;
        let tries = self.with_healthy_peers(below, |attempt| {
            let (node, is_outward) = weak[attempt * (weak.len() / retest::TRIES + 1) % weak.len()];
            (node, rails.iter().map(|&rail| (rail, is_outward)).collect())
        });
        self.retest_part(part, rails.to_vec(), is_whole, tries)
    }

    fn weak_switches(&mut self, switches: &[(usize, &[usize])]) -> Result<()> {
        for &(index, below) in switches {
            let (rails, weak) = self.shared(below, |rail, node| self.weak[rail][node]);
            if !rails.is_empty()
                && self.retest_switch(Part::Switch(index, None), below, &rails, &weak)?
            {
                rails.iter().for_each(|&rail| {
                    below
                        .iter()
                        .for_each(|&node| self.blamed[rail][node] = true)
                });
            }
        }
        Ok(())
    }

    fn nodes(&mut self) -> Result<()> {
        for node in 0..self.grid.nodes {
            let ports = Vec::from_iter(
                (0..self.grid.rails)
                    .filter(|&rail| self.has_port[rail][node] && !self.blamed[rail][node]),
            );
            let weak = Vec::from_iter(
                ports
                    .iter()
                    .filter_map(|&rail| Some((rail, self.weak[rail][node]?))),
            );
            let mut groups = Vec::from_iter(weak.chunks(1));
            // NICs that share a slow way to memory are slow only together.
            if weak.len() > 1 {
                groups.insert(
                    if weak.len() == ports.len() {
                        0
                    } else {
                        weak.len()
                    },
                    &weak,
                );
            }
            for group in groups {
                let rails = Vec::from_iter(group.iter().map(|&(rail, _)| rail));
                if rails.iter().any(|&rail| self.blamed[rail][node]) {
                    continue;
                }
                let tries = self.with_healthy_peers(&[node], |_| (node, group.to_vec()));
                if self.retest_part(
                    Part::Node(node),
                    rails.clone(),
                    group.len() == ports.len(),
                    tries,
                )? {
                    rails
                        .iter()
                        .for_each(|&rail| self.blamed[rail][node] = true);
                }
            }
        }
        Ok(())
    }

    /// Switches whose nodes are fast among themselves, and slow with the rest.
    fn crossings(&mut self, switches: &[(usize, &[usize])]) -> Result<()> {
        for &(index, below) in switches.iter().rev() {
            let mut is_below = vec![false; self.grid.nodes];
            below.iter().for_each(|&node| is_below[node] = true);
            let counts = |rail: usize, node: usize, peer: usize| {
                !is_below[peer]
                    && !self.is_explained(Path {
                        rail,
                        from: node,
                        to: peer,
                    })
            };
            let (rails, weak) = self.shared(below, |rail, node| {
                self.weakness(rail, node, |peer| counts(rail, node, peer))
            });
            let is_the_rest = |other: &[usize]| {
                other.len() + below.len() == self.grid.nodes
                    && other.iter().all(|&node| !is_below[node])
            };
            let other = switches
                .iter()
                .find(|(_, other)| is_the_rest(other))
                .map(|&(other, _)| other);
            let is_tried = |retested: &RetestedPart| matches!(retested.part, Part::Switch(tried, _) if tried == index || Some(tried) == other);
            if rails.is_empty() || self.retested.iter().any(is_tried) {
                continue;
            }
            if self.retest_switch(Part::Switch(index, other), below, &rails, &weak)? {
                self.slow_uplinks.push((is_below, rails));
            }
        }
        Ok(())
    }

    fn is_explained(&self, Path { rail, from, to }: Path) -> bool {
        let crosses = |(is_below, rails): &(Vec<bool>, Vec<usize>)| {
            is_below[from] != is_below[to] && rails.contains(&rail)
        };
        self.blamed[rail][from] || self.blamed[rail][to] || self.slow_uplinks.iter().any(crosses)
    }

    /// Returns how many were left out.
    fn paths(&mut self) -> Result<usize> {
        let all = (0..self.grid.rails).flat_map(|rail| self.grid.flows(rail));
        let mut slow = Vec::from_iter(
            all.filter(|&(path, rate)| self.is_slow(path.rail, rate) && !self.is_explained(path)),
        );
        slow.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (count, mut taken) = (slow.len(), vec![0; self.grid.nodes]);
        slow.retain(|(path, _)| {
            let fits = taken[path.from].max(taken[path.to]) < MAX_PATHS_OF_NODE;
            [path.from, path.to]
                .iter()
                .for_each(|&node| taken[node] += usize::from(fits));
            fits
        });
        slow.truncate(MAX_PATHS);
        let mut left_over = count - slow.len();

        // Among millions of flows, noise alone makes thousands slow. One more look clears those.
        let mut still: BTreeMap<(usize, usize), BTreeMap<usize, (Path, f64)>> = BTreeMap::new();
        while !slow.is_empty() {
            let mut is_busy = vec![false; self.grid.nodes];
            let is_free = |(path, _): &mut (Path, f64)| {
                let is_free = !is_busy[path.from] && !is_busy[path.to];
                [path.from, path.to]
                    .iter()
                    .for_each(|&node| is_busy[node] |= is_free);
                is_free
            };
            let batch = Vec::from_iter(slow.extract_if(.., is_free).map(|(path, _)| path));
            for (&path, rate) in batch.iter().zip((self.probe)(&batch, Stage::Retest)?) {
                if self.is_slow(path.rail, rate) {
                    still
                        .entry((path.from.min(path.to), path.from.max(path.to)))
                        .or_default()
                        .entry(path.rail)
                        .or_insert((path, rate));
                }
            }
        }

        let mut pairs = Vec::from_iter(still);
        let worst = |rails: &BTreeMap<usize, (Path, f64)>| {
            rails.values().map(|path| path.1).fold(f64::MAX, f64::min)
        };
        pairs.sort_by(|a, b| worst(&a.1).total_cmp(&worst(&b.1)));
        left_over += pairs
            .drain(pairs.len().min(MAX_PATHS_ALONE)..)
            .map(|(_, rails)| rails.len())
            .sum::<usize>();
        for ((a, b), rails) in pairs {
            let common = (0..self.grid.rails)
                .filter(|&rail| self.has_port[rail][a] && self.has_port[rail][b])
                .count();
            let paths = Vec::from_iter(rails.into_values().map(|(path, _)| path));
            for group in paths.chunks(if paths.len() == common { common } else { 1 }) {
                self.retest_part(
                    Part::Path(a, b),
                    group.iter().map(|path| path.rail).collect(),
                    group.len() == common,
                    vec![group.to_vec()],
                )?;
            }
        }
        Ok(left_over)
    }
}
