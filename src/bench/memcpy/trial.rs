//! From a case to the copies that it makes and the figures that they give. No GPU is involved.

use std::collections::BTreeMap;

use super::catalogue::{Case, Engine, Shape, Verb};
use super::topology::Topology;
use crate::record::{Cell, End};

/// Of the chain that a latency case follows.
const RING_BYTES: usize = 2 << 20;

/// An allocation. GPUs have their index in the process, or in a multinode case their rank.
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
    /// One kernel moves the first half forth and the second half back.
    pub both_ways: bool,
}

/// How a figure comes from the transfers' times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Own(usize),
    /// The sum of each one's own rate.
    Sum,
    /// All the bytes, over the time from the common start to the last finish.
    Together,
}

#[derive(Clone, Debug)]
pub struct Figure {
    pub cell: Cell,
    pub reading: Reading,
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
    pub fn keeper(self) -> Option<usize> {
        match self {
            Self::Host(gpu) | Self::Gpu(gpu) | Self::Replica(gpu) => Some(gpu),
            Self::Multicast => None,
        }
    }

    pub fn end(self, case: &Case) -> End {
        match self {
            Self::Host(_) => End::Part("host".into()),
            Self::Gpu(gpu) | Self::Replica(gpu) if case.is_multinode() => End::Rank(gpu),
            Self::Gpu(gpu) | Self::Replica(gpu) => End::gpu(gpu),
            Self::Multicast => all(),
        }
    }
}

impl Region {
    /// Of multicast memory: the part that this GPU holds.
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
    pub fn legs(&self, gpus: usize) -> Vec<[Region; 2]> {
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
pub fn room(trials: impl Iterator<Item = Trial>) -> BTreeMap<Place, usize> {
    let mut room = BTreeMap::new();
    for region in trials
        .flat_map(|trial| trial.transfers)
        .flat_map(|transfer| [transfer.from, transfer.to])
    {
        let bytes = room.entry(region.place).or_default();
        *bytes = (region.offset + region.bytes).max(*bytes);
    }
    room
}

pub fn trials(case: &Case, topology: &Topology, bytes: usize) -> Vec<Trial> {
    let gpus = topology.peers.len();
    let draft = || Draft {
        case,
        bytes: if case.is_latency() { RING_BYTES } else { bytes },
        trial: Trial::default(),
        used: BTreeMap::new(),
    };
    let build = |fill: &dyn Fn(&mut Draft)| {
        let mut draft = draft();
        fill(&mut draft);
        draft.trial
    };
    let each_gpu = |fill: &dyn Fn(&mut Draft, usize)| {
        Vec::from_iter(
            (0..gpus)
                .map(|gpu| build(&|draft| fill(draft, gpu)))
                .filter(|trial| !trial.transfers.is_empty()),
        )
    };
    let each_pair = |fill: &dyn Fn(&mut Draft, usize, usize)| {
        Vec::from_iter(
            topology
                .measured_pairs()
                .into_iter()
                .map(|(row, column)| build(&|draft| fill(draft, row, column))),
        )
    };
    match case.shape {
        Shape::Host(verb, load) => each_gpu(&|draft, column| {
            let others = (0..gpus).filter(|&other| load.other_gpus && other != column);
            for gpu in std::iter::once(column).chain(others) {
                draft.with_host(gpu, verb, load.reverse);
            }
            draft.own(0, [0, 0, column]);
        }),
        Shape::HostLatency => each_gpu(&|draft, column| {
            draft.access(column, Verb::Read, Place::Host(column), 1);
            draft.own(0, [0, 0, column]);
        }),
        Shape::Local | Shape::LocalOnly(_) => each_gpu(&|draft, column| {
            draft.access(column, Verb::Write, Place::Gpu(column), 1);
            draft.own(0, [0, 0, column]);
        }),
        Shape::Pair(_) | Shape::PeerLatency | Shape::CountedLatency => {
            each_pair(&|draft, row, column| {
                let verb = if matches!(case.shape, Shape::Pair(Verb::Write) | Shape::CountedLatency)
                {
                    Verb::Write
                } else {
                    Verb::Read
                };
                draft.access(row, verb, Place::Gpu(column), 1);
                draft.own(0, [0, row, column]);
            })
        }
        Shape::Duplex(verb) => each_pair(&|draft, row, column| {
            // nvbandwidth's first matrix of writes is the column's within a host, but not between.
            let first = if verb == Verb::Write && !case.is_multinode() {
                column
            } else {
                row
            };
            for (matrix, by) in [first, row + column - first].into_iter().enumerate() {
                draft.access(by, verb, Place::Gpu(row + column - by), 1);
                draft.own(matrix, [matrix, row, column]);
            }
            let [src, dst] = [row, column].map(|gpu| Place::Gpu(gpu).end(case));
            draft.figure(Reading::Sum, [2, row, column], src, dst);
        }),
        Shape::AllToOne(verb) | Shape::OneToAll(verb) => each_gpu(&|draft, hub| {
            let hub_issues = matches!(case.shape, Shape::OneToAll(_));
            for peer in topology.peers_of(hub) {
                let (by, of) = if hub_issues { (hub, peer) } else { (peer, hub) };
                draft.access(by, verb, Place::Gpu(of), 1);
            }
            let mut ends = [Place::Gpu(hub).end(case), all()];
            ends.rotate_left(usize::from(hub_issues != (verb == Verb::Write)));
            let ([src, dst], reading) = (
                ends,
                if case.is_multinode() {
                    Reading::Sum
                } else {
                    Reading::Together
                },
            );
            draft.figure(reading, [0, 0, hub], src, dst);
        }),
        Shape::Broadcast => each_gpu(&|draft, column| {
            draft.access(column, Verb::Write, Place::Multicast, 1);
            draft.own(0, [0, 0, column]);
        }),
        Shape::AllBroadcast => vec![build(&|draft| {
            (0..gpus).for_each(|gpu| draft.access(gpu, Verb::Write, Place::Multicast, 1));
            draft.figure(Reading::Sum, [0, 0, 0], all(), all());
        })],
        Shape::Multicast(verb) => vec![build(&|draft| {
            draft.access(0, verb, Place::Multicast, 1);
            draft.own(0, [0, 0, 0]);
        })],
        Shape::Bisect => vec![build(&|draft| {
            for gpu in 0..gpus {
                draft.access(gpu, Verb::Write, Place::Gpu((gpu + gpus / 2) % gpus), 1);
                draft.own(gpu, [0, gpu, 0]);
            }
        })],
        Shape::Memory(_) => Vec::new(),
    }
}

struct Draft<'a> {
    case: &'a Case,
    bytes: usize,
    trial: Trial,
    used: BTreeMap<Place, usize>,
}

impl Draft<'_> {
    /// No two transfers share a region: one could then be served from the other's cache lines.
    fn access(&mut self, by: usize, verb: Verb, other: Place, times: usize) {
        let bytes = times * self.bytes;
        let [own, other] = [Place::Gpu(by), other].map(|place| {
            let used = self.used.entry(place).or_default();
            *used += bytes;
            Region {
                place,
                offset: *used - bytes,
                bytes,
            }
        });
        let (from, to) = if verb == Verb::Read {
            (other, own)
        } else {
            (own, other)
        };
        self.trial.transfers.push(Transfer {
            from,
            to,
            by,
            both_ways: false,
        });
    }

    /// The trial's first transfer is measured. The rest are twice as large, so as to outlast it.
    fn with_host(&mut self, gpu: usize, verb: Verb, reverse: bool) {
        let in_one_kernel = reverse && self.case.engine == Engine::Sm;
        let is_equal = in_one_kernel || self.trial.transfers.is_empty();
        self.access(gpu, verb, Place::Host(gpu), if is_equal { 1 } else { 2 });
        match self.trial.transfers.last_mut() {
            Some(transfer) if in_one_kernel => transfer.both_ways = true,
            _ if reverse => self.access(
                gpu,
                if verb == Verb::Read {
                    Verb::Write
                } else {
                    Verb::Read
                },
                Place::Host(gpu),
                2,
            ),
            _ => {}
        }
    }

    fn own(&mut self, index: usize, cell: [usize; 3]) {
        let Transfer { from, to, .. } = self.trial.transfers[index];
        self.figure(
            Reading::Own(index),
            cell,
            from.place.end(self.case),
            to.place.end(self.case),
        );
    }

    fn figure(&mut self, reading: Reading, [matrix, row, column]: [usize; 3], src: End, dst: End) {
        self.trial.figures.push(Figure {
            cell: Cell {
                matrix,
                row,
                column,
            },
            reading,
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
                            prop_assert!(region.place.keeper().is_none_or(|gpu| gpu == by || topology.peers[by][gpu]));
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
