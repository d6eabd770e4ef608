//! Lists the copies that a case makes, and the figures that they give. This needs no GPU.

use std::collections::BTreeMap;

use super::catalogue::{Access, CopyPattern, Engine, TestCase};
use super::topology::Topology;
use crate::record::{Cell, End};

/// The size of the ring of pointers that a latency case follows.
const RING_BYTES: usize = 2 << 20;

/// An allocation. A GPU is identified by its index in the process, or by its rank in a multinode
/// case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Pinned memory near this GPU.
    Host(usize),
    Gpu(usize),
    Multicast,
    /// This GPU's share of the multicast memory.
    Replica(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub place: Place,
    pub offset: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: Region,
    pub to: Region,
    /// The GPU that issues it.
    pub by: usize,
    /// One kernel copies the first half from `from` to `to`, and the second half in the other
    /// direction.
    pub both_ways: bool,
}

/// How a figure comes from the transfers' times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RateFormula {
    Single(usize),
    /// The sum of the rates of all transfers.
    Sum,
    /// All the bytes, over the time from the common start to the last finish.
    Together,
}

#[derive(Clone, Debug)]
pub struct Figure {
    pub cell: Cell,
    pub formula: RateFormula,
    pub src: End,
    pub dst: End,
}

/// Transfers that run at the same time.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub transfers: Vec<Transfer>,
    pub figures: Vec<Figure>,
}

impl Place {
    /// The GPU that fills and checks it.
    pub fn owner(self) -> Option<usize> {
        match self {
            Self::Host(gpu) | Self::Gpu(gpu) | Self::Replica(gpu) => Some(gpu),
            Self::Multicast => None,
        }
    }

    pub fn end(self, case: &TestCase) -> End {
        match self {
            Self::Host(_) => End::Part("host".into()),
            Self::Gpu(gpu) | Self::Replica(gpu) if case.is_multinode() => End::Rank(gpu),
            Self::Gpu(gpu) | Self::Replica(gpu) => End::gpu(gpu),
            Self::Multicast => all(),
        }
    }
}

impl Region {
    /// The part of a multicast region that this GPU holds.
    pub fn replica(self, gpu: usize) -> Self {
        Self {
            place: Place::Replica(gpu),
            ..self
        }
    }
}

fn all() -> End {
    End::Part("all".into())
}

impl Transfer {
    /// The bytes that count towards its rate.
    pub fn bytes(&self) -> usize {
        self.from.bytes / if self.both_ways { 2 } else { 1 }
    }

    /// Each source, with a region that must equal it afterwards.
    pub fn expected_copies(&self, gpus: usize) -> Vec<[Region; 2]> {
        let half = |region: Region, number| Region {
            offset: region.offset + number * self.bytes(),
            bytes: self.bytes(),
            ..region
        };
        match self.to.place {
            _ if self.both_ways => vec![
                [half(self.from, 0), half(self.to, 0)],
                [half(self.to, 1), half(self.from, 1)],
            ],
            Place::Multicast => (0..gpus)
                .map(|gpu| [self.from, self.to.replica(gpu)])
                .collect(),
            _ => vec![[self.from, self.to]],
        }
    }
}

/// How large each place must be for any of these trials.
pub fn allocation_sizes(trials: impl Iterator<Item = Trial>) -> BTreeMap<Place, usize> {
    let mut allocation_sizes = BTreeMap::new();
    for region in trials
        .flat_map(|trial| trial.transfers)
        .flat_map(|transfer| [transfer.from, transfer.to])
    {
        let bytes = allocation_sizes.entry(region.place).or_default();
        *bytes = (region.offset + region.bytes).max(*bytes);
    }
    allocation_sizes
}

pub fn trials(case: &TestCase, topology: &Topology, bytes: usize) -> Vec<Trial> {
    let gpus = topology.peers.len();
    let builder = || TrialBuilder {
        case,
        bytes: if case.is_latency() { RING_BYTES } else { bytes },
        trial: Trial::default(),
        used: BTreeMap::new(),
    };
    let build = |fill: &dyn Fn(&mut TrialBuilder)| {
        let mut builder = builder();
        fill(&mut builder);
        builder.trial
    };
    let each_gpu = |fill: &dyn Fn(&mut TrialBuilder, usize)| {
        Vec::from_iter(
            (0..gpus)
                .map(|gpu| build(&|builder| fill(builder, gpu)))
                .filter(|trial| !trial.transfers.is_empty()),
        )
    };
    let each_pair = |fill: &dyn Fn(&mut TrialBuilder, usize, usize)| {
        Vec::from_iter(
            topology
                .measured_pairs()
                .into_iter()
                .map(|(row, column)| build(&|builder| fill(builder, row, column))),
        )
    };
    match case.pattern {
        CopyPattern::Host(verb, load) => each_gpu(&|builder, column| {
            let others = (0..gpus).filter(|&other| load.other_gpus && other != column);
            for gpu in std::iter::once(column).chain(others) {
                builder.with_host(gpu, verb, load.reverse);
            }
            builder.single_figure(0, [0, 0, column]);
        }),
        CopyPattern::HostLatency => each_gpu(&|builder, column| {
            builder.access(column, Access::Read, Place::Host(column), 1);
            builder.single_figure(0, [0, 0, column]);
        }),
        CopyPattern::Local | CopyPattern::LocalOnly(_) => each_gpu(&|builder, column| {
            builder.access(column, Access::Write, Place::Gpu(column), 1);
            builder.single_figure(0, [0, 0, column]);
        }),
        CopyPattern::Pair(_) | CopyPattern::PeerLatency | CopyPattern::CountedLatency => {
            each_pair(&|builder, row, column| {
                let verb = if matches!(
                    case.pattern,
                    CopyPattern::Pair(Access::Write) | CopyPattern::CountedLatency
                ) {
                    Access::Write
                } else {
                    Access::Read
                };
                builder.access(row, verb, Place::Gpu(column), 1);
                builder.single_figure(0, [0, row, column]);
            })
        }
        CopyPattern::Duplex(verb) => each_pair(&|builder, row, column| {
            // In nvbandwidth's first matrix of writes, the column's GPU writes within a host, but
            // the row's GPU writes in a multinode case.
            let first = if verb == Access::Write && !case.is_multinode() {
                column
            } else {
                row
            };
            for (matrix, by) in [first, row + column - first].into_iter().enumerate() {
                builder.access(by, verb, Place::Gpu(row + column - by), 1);
                builder.single_figure(matrix, [matrix, row, column]);
            }
            let [src, dst] = [row, column].map(|gpu| Place::Gpu(gpu).end(case));
            builder.figure(RateFormula::Sum, [2, row, column], src, dst);
        }),
        CopyPattern::AllToOne(verb) | CopyPattern::OneToAll(verb) => each_gpu(&|builder, hub| {
            let hub_issues = matches!(case.pattern, CopyPattern::OneToAll(_));
            for peer in topology.peers_of(hub) {
                let (by, of) = if hub_issues { (hub, peer) } else { (peer, hub) };
                builder.access(by, verb, Place::Gpu(of), 1);
            }
            let mut ends = [Place::Gpu(hub).end(case), all()];
            ends.rotate_left(usize::from(hub_issues != (verb == Access::Write)));
            let ([src, dst], formula) = (
                ends,
                if case.is_multinode() {
                    RateFormula::Sum
                } else {
                    RateFormula::Together
                },
            );
            builder.figure(formula, [0, 0, hub], src, dst);
        }),
        CopyPattern::Broadcast => each_gpu(&|builder, column| {
            builder.access(column, Access::Write, Place::Multicast, 1);
            builder.single_figure(0, [0, 0, column]);
        }),
        CopyPattern::AllBroadcast => vec![build(&|builder| {
            (0..gpus).for_each(|gpu| builder.access(gpu, Access::Write, Place::Multicast, 1));
            builder.figure(RateFormula::Sum, [0, 0, 0], all(), all());
        })],
        CopyPattern::Multicast(verb) => vec![build(&|builder| {
            builder.access(0, verb, Place::Multicast, 1);
            builder.single_figure(0, [0, 0, 0]);
        })],
        CopyPattern::Bisect => vec![build(&|builder| {
            for gpu in 0..gpus {
                builder.access(gpu, Access::Write, Place::Gpu((gpu + gpus / 2) % gpus), 1);
                builder.single_figure(gpu, [0, gpu, 0]);
            }
        })],
        CopyPattern::Memory(_) => Vec::new(),
    }
}

struct TrialBuilder<'a> {
    case: &'a TestCase,
    bytes: usize,
    trial: Trial,
    used: BTreeMap<Place, usize>,
}

impl TrialBuilder<'_> {
    /// Add a transfer. Each gets its own regions, so that it cannot be served from another's cache
    /// lines.
    fn access(&mut self, by: usize, verb: Access, other: Place, size_factor: usize) {
        let bytes = size_factor * self.bytes;
        let [local, other] = [Place::Gpu(by), other].map(|place| {
            let used = self.used.entry(place).or_default();
            *used += bytes;
            Region {
                place,
                offset: *used - bytes,
                bytes,
            }
        });
        let (from, to) = if verb == Access::Read {
            (other, local)
        } else {
            (local, other)
        };
        self.trial.transfers.push(Transfer {
            from,
            to,
            by,
            both_ways: false,
        });
    }

    /// Only the trial's first transfer is measured. The others are twice as large, so that they run
    /// until it has ended.
    fn with_host(&mut self, gpu: usize, verb: Access, reverse: bool) {
        let in_one_kernel = reverse && self.case.engine == Engine::Sm;
        let is_equal = in_one_kernel || self.trial.transfers.is_empty();
        self.access(gpu, verb, Place::Host(gpu), if is_equal { 1 } else { 2 });
        match self.trial.transfers.last_mut() {
            Some(transfer) if in_one_kernel => transfer.both_ways = true,
            _ if reverse => self.access(
                gpu,
                if verb == Access::Read {
                    Access::Write
                } else {
                    Access::Read
                },
                Place::Host(gpu),
                2,
            ),
            _ => {}
        }
    }

    fn single_figure(&mut self, index: usize, cell: [usize; 3]) {
        let Transfer { from, to, .. } = self.trial.transfers[index];
        self.figure(
            RateFormula::Single(index),
            cell,
            from.place.end(self.case),
            to.place.end(self.case),
        );
    }

    fn figure(
        &mut self,
        formula: RateFormula,
        [matrix, row, column]: [usize; 3],
        src: End,
        dst: End,
    ) {
        self.trial.figures.push(Figure {
            cell: Cell {
                matrix,
                row,
                column,
            },
            formula,
            src,
            dst,
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::catalogue::CASES;
    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(32))]
        #[test]
        fn regions_are_apart_and_reachable_and_each_cell_is_measured_once(gpus in 2..7usize, links: u64) {
            for case in CASES {
                let mut topology = Topology::complete(gpus);
                for (a, b) in Topology::complete(gpus).pairs().filter(|_| !case.is_multinode()) {
                    topology.peers[a][b] = links >> (8 * a.min(b) + a.max(b)) & 1 == 1;
                }
                let (matrices, mut cells) = (case.matrices(&Vec::from_iter(0..gpus)), Vec::new());
                for trial in trials(case, &topology, 1 << 20) {
                    let mut regions: Vec<Region> = Vec::new();
                    for Transfer { from, to, by, .. } in trial.transfers {
                        for region in [from, to] {
                            let is_apart = |old: &Region| old.place != region.place || old.offset + old.bytes <= region.offset || region.offset + region.bytes <= old.offset;
                            prop_assert!(regions.iter().all(is_apart), "{case:?}");
                            prop_assert!(region.place.owner().is_none_or(|gpu| gpu == by || topology.peers[by][gpu]));
                            regions.push(region);
                        }
                    }
                    for Figure { cell, .. } in trial.figures {
                        let matrix = &matrices[cell.matrix];
                        prop_assert!(cell.row < matrix.rows.len() && cell.column < matrix.columns.len() && !cells.contains(&cell));
                        cells.push(cell);
                    }
                }
            }
        }
    }
}
