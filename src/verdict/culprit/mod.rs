//! From a scan's rates to the parts that are at fault.
//!
//! The largest explanation is tried first: a rail, a switch, a host, a NIC, and last a single path.
//! Nothing is blamed before a retest has confirmed it, and only what is blamed explains a flow.

mod grid;
mod retest;
mod trials;

use std::collections::{BTreeMap, BTreeSet};

pub use self::grid::{Grid, Path, SLOW, quantile};
pub use self::retest::{Outcome, Probe};
use crate::error::Result;
use crate::record::Stage;

/// Slow paths that are measured again, in batches; at most so many of one node; and then alone.
const MAX_PATHS: usize = 8192;
const MAX_PATHS_OF_NODE: usize = 32;
const MAX_PATHS_ALONE: usize = 256;
/// Of a switch's nodes.
const SHARED: f64 = 0.9;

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
pub struct Case {
    pub part: Part,
    pub rails: Vec<usize>,
    /// Those are all the rails that it has.
    pub is_whole: bool,
    pub outcome: Outcome,
    /// Enough nodes to show it again: its own, and sound ones.
    pub witnesses: BTreeSet<usize>,
}

#[derive(Debug, Default)]
pub struct Inquiry {
    pub usual_gb_s: Option<f64>,
    pub cases: Vec<Case>,
    /// Slow paths that there was no time to retest.
    pub left_over: usize,
    /// A flow at the usual rate.
    pub typical: Option<Path>,
}

/// A port that is slow in this direction: whether that is outward.
type Weakness = Option<bool>;

struct Inquest<'a, 'b> {
    grid: &'a Grid,
    probe: &'a mut Probe<'b>,
    /// By rail: the rate that its flows are held against.
    usual: Vec<f64>,
    /// By rail, then node.
    has_port: Vec<Vec<bool>>,
    weak: Vec<Vec<Weakness>>,
    blamed: Vec<Vec<bool>>,
    /// By rail.
    controls: Vec<Vec<Path>>,
    /// Switches that are blamed for what crosses them: whether each node is below, and the rails.
    borders: Vec<(Vec<bool>, Vec<usize>)>,
    cases: Vec<Case>,
}

/// `switches` has a switch after those below it.
pub fn investigate(grid: &Grid, switches: &[Switch], probe: &mut Probe) -> Result<Inquiry> {
    let own = Vec::from_iter((0..grid.rails).map(|rail| grid.usual(rail)));
    let Some(fleet) = quantile(own.iter().flatten().copied().collect(), 0.5) else {
        return Ok(Inquiry::default());
    };
    let each_port = |answer: &dyn Fn(usize, usize) -> bool| {
        Vec::from_iter(
            (0..grid.rails)
                .map(|rail| Vec::from_iter((0..grid.nodes).map(|node| answer(rail, node)))),
        )
    };
    let mut inquest = Inquest {
        grid,
        probe,
        usual: vec![fleet; grid.rails],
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
        borders: Vec::new(),
        cases: Vec::new(),
    };
    inquest.find_controls();
    // Between two nodes, a slow port and a slow path look the same.
    if grid.nodes > 2 {
        inquest.rails(&own)?;
        inquest.find_weak_ports();
        inquest.find_controls();
        let switches = distinct(switches, grid.nodes);
        inquest.weak_switches(&switches)?;
        inquest.nodes()?;
        inquest.crossings(&switches)?;
    }
    let left_over = inquest.paths()?;
    let typical = (0..grid.rails)
        .filter(|&rail| inquest.usual[rail] == fleet)
        .find_map(|rail| inquest.controls[rail].first().copied());
    Ok(Inquiry {
        usual_gb_s: Some(fleet),
        cases: inquest.cases,
        left_over,
        typical,
    })
}

/// The largest first. Of switches over the same nodes the lowest is kept, and none over one or all.
fn distinct(switches: &[Switch], nodes: usize) -> Vec<(usize, &[usize])> {
    let mut seen = BTreeSet::new();
    let all = switches.iter().map(|switch| &switch.nodes[..]).enumerate();
    let mut kept = Vec::from_iter(
        all.filter(|(_, below)| (2..nodes).contains(&below.len()) && seen.insert(*below)),
    );
    kept.sort_by_key(|(_, below)| std::cmp::Reverse(below.len()));
    kept
}

impl Inquest<'_, '_> {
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

    fn rails(&mut self, own: &[Option<f64>]) -> Result<()> {
        for (rail, &usual) in own.iter().enumerate() {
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
            if self.open(Part::Rail, vec![rail], false, tries.collect())? {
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
            if weak.len() > 1 && weak.len() as f64 >= SHARED * members.len() as f64 {
                rails.push(rail);
                first = if first.is_empty() { weak } else { first };
            }
        }
        (rails, first)
    }

    /// The nodes take turns, so that a switch is not blamed for one of them.
    fn open_switch(
        &mut self,
        part: Part,
        below: &[usize],
        rails: &[usize],
        weak: &[(usize, bool)],
    ) -> Result<bool> {
        let is_whole = rails.len() == self.grid.rails;
        let tries = self.with_sound_peers(below, |attempt| {
            let (node, is_outward) = weak[attempt * (weak.len() / retest::TRIES + 1) % weak.len()];
            (node, rails.iter().map(|&rail| (rail, is_outward)).collect())
        });
        self.open(part, rails.to_vec(), is_whole, tries)
    }

    fn weak_switches(&mut self, switches: &[(usize, &[usize])]) -> Result<()> {
        for &(index, below) in switches {
            let (rails, weak) = self.shared(below, |rail, node| self.weak[rail][node]);
            if !rails.is_empty()
                && self.open_switch(Part::Switch(index, None), below, &rails, &weak)?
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
                let tries = self.with_sound_peers(&[node], |_| (node, group.to_vec()));
                if self.open(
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
            let is_tried = |case: &Case| matches!(case.part, Part::Switch(tried, _) if tried == index || Some(tried) == other);
            if rails.is_empty() || self.cases.iter().any(is_tried) {
                continue;
            }
            if self.open_switch(Part::Switch(index, other), below, &rails, &weak)? {
                self.borders.push((is_below, rails));
            }
        }
        Ok(())
    }

    fn is_explained(&self, Path { rail, from, to }: Path) -> bool {
        let crosses = |(is_below, rails): &(Vec<bool>, Vec<usize>)| {
            is_below[from] != is_below[to] && rails.contains(&rail)
        };
        self.blamed[rail][from] || self.blamed[rail][to] || self.borders.iter().any(crosses)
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
                self.open(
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
