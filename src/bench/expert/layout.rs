//! The hops that a token takes, and where everything lies in a rank's memory.
//!
//! A rank has two allocations. The shared one is laid out alike on all ranks, since peers write
//! into it. Tokens go in stages, each with regions of its own, so that one can cross the network
//! while the one before is passed on.

use std::ops::Range;

use super::shape::{Shape, Topology};
use crate::backend::cuda::Peers;
use crate::measure::tokens::{COUNT_BYTES, Place, Target};
use crate::record::ExpertPath;

const PAGE: usize = 4096;

/// Member m is rank `first + m * stride`.
#[derive(Clone, Copy, Debug)]
pub struct Team {
    pub first: usize,
    pub stride: usize,
    pub size: usize,
    pub me: usize,
}

impl Team {
    pub fn rank(&self, member: usize) -> usize {
        self.first + member * self.stride
    }
}

/// What takes rows to the members that cannot be stored to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Exchange,
    Puts,
}

#[derive(Clone, Debug)]
pub struct Hop {
    pub team: Team,
    /// The members that rows are stored to.
    pub near: Range<usize>,
    pub carrier: Option<Carrier>,
    pub first_expert: usize,
    pub experts_each: usize,
    /// The rows that it takes.
    pub input: Regions,
    /// A dispatch leaves from the outbox and arrives in the inbox. A combine goes the other way.
    pub outbox: Regions,
    pub inbox: Regions,
    pub places: Area,
    /// Each has a `Target` by stage and member: for a dispatch, for a combine, and the outbox.
    pub forward: Area,
    pub back: Area,
    pub returned: Area,
}

/// Part of one of the two allocations.
#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub is_shared: bool,
    pub offset: usize,
    pub bytes: usize,
}

/// By stage and member.
#[derive(Clone, Copy, Debug)]
pub struct Regions {
    pub rows: Area,
    pub counts: Area,
    pub members: usize,
    pub capacity: usize,
    pub region_bytes: usize,
}

/// Where the allocations are.
#[derive(Clone, Debug)]
pub struct Bases {
    pub private: u64,
    /// The shared allocation of each rank of this one's team.
    pub team: Vec<u64>,
    pub rank: usize,
}

pub struct Layout {
    pub shape: Shape,
    pub stages: usize,
    pub tokens: Regions,
    pub hops: Vec<Hop>,
    /// What a dispatch delivers and a combine starts from, as one region.
    pub output: Regions,
    pub output_places: Area,
    pub output_starts: Area,
    pub output_table: Area,
    pub first_own_expert: usize,
    pub own_experts: usize,
    /// Laid out as the tokens.
    pub results: Area,
    pub biases: Vec<Area>,
    pub results_table: Area,
    pub flags: Area,
    /// For a barrier made of an exchange: what is sent, and what is received.
    pub knocks: [Area; 2],
    pub private_bytes: usize,
    pub shared_bytes: usize,
}

impl Area {
    pub fn part(self, index: usize, bytes: usize) -> Self {
        self.within(index * bytes, bytes)
    }

    pub fn within(self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes);
        Self {
            offset: self.offset + offset,
            bytes,
            ..self
        }
    }
}

impl Regions {
    /// Those of one stage.
    pub fn of(self, stage: usize) -> Self {
        Self {
            rows: self.rows.part(stage, self.members * self.region_bytes),
            counts: self.counts.part(stage, self.members * COUNT_BYTES),
            ..self
        }
    }

    pub fn region(self, index: usize) -> Area {
        self.rows.part(index, self.region_bytes)
    }

    pub fn number(self) -> usize {
        self.rows.bytes / self.region_bytes
    }
}

impl Bases {
    pub fn address(&self, area: Area) -> u64 {
        match area.is_shared {
            true => self.address_at(self.rank, area),
            false => self.private + area.offset as u64,
        }
    }

    fn address_at(&self, rank: usize, area: Area) -> u64 {
        assert!(area.is_shared && rank / self.team.len() == self.rank / self.team.len());
        self.team[rank % self.team.len()] + area.offset as u64
    }
}

#[derive(Default)]
struct Planner {
    /// Private, then shared.
    ends: [usize; 2],
}

impl Planner {
    fn take(&mut self, is_shared: bool, bytes: usize) -> Area {
        let end = &mut self.ends[usize::from(is_shared)];
        let offset = std::mem::replace(end, (*end + bytes).next_multiple_of(PAGE));
        Area {
            is_shared,
            offset,
            bytes,
        }
    }

    fn table(&mut self, entries: usize) -> Area {
        self.take(false, entries * size_of::<Target>())
    }

    fn places(&mut self, rows: Regions, topk: usize) -> Area {
        self.take(
            false,
            rows.number() * rows.capacity * topk * size_of::<Place>(),
        )
    }
}

impl Layout {
    /// `fullest` is the largest of any rank's census. The routing is known beforehand, so no region
    /// needs room for the worst case.
    pub fn new(
        shape: Shape,
        topology: &Topology,
        path: ExpertPath,
        stages: usize,
        fullest: [usize; 2],
        output_slots: usize,
    ) -> Self {
        let Topology {
            rank,
            ranks,
            group_size,
            team_size,
            ..
        } = *topology;
        let (own_experts, place, groups) =
            (shape.experts / ranks, rank % group_size, topology.groups());
        let mut planner = Planner::default();
        let regions =
            |planner: &mut Planner, is_shared, stages: usize, members: usize, capacity: usize| {
                let region_bytes = capacity * shape.row_room();
                Regions {
                    rows: planner.take(is_shared, stages * members * region_bytes),
                    counts: planner.take(is_shared, stages * members * COUNT_BYTES),
                    members,
                    capacity,
                    region_bytes,
                }
            };
        let tokens = regions(
            &mut planner,
            false,
            stages,
            1,
            shape.tokens.div_ceil(stages),
        );

        let rail = Team {
            first: place,
            stride: group_size,
            size: groups,
            me: rank / group_size,
        };
        let group = Team {
            first: rank - place,
            stride: 1,
            size: group_size,
            me: place,
        };
        let teams = [
            (groups > 1).then_some((rail, 0, fullest[0])),
            (groups == 1 || group_size > 1).then_some((
                group,
                group.first * own_experts,
                fullest[1],
            )),
        ];
        let mut hops: Vec<Hop> = Vec::new();
        for (team, first_expert, capacity) in teams.into_iter().flatten() {
            let near = match path {
                ExpertPath::Alltoall => 0..0,
                _ if team.stride > 1 => team.me..team.me + 1,
                _ => team.me - team.me % team_size..team.me - team.me % team_size + team_size,
            };
            let input = hops.last().map_or(tokens, |hop| hop.inbox);
            hops.push(Hop {
                team,
                carrier: match path {
                    ExpertPath::Alltoall => Some(Carrier::Exchange),
                    _ => (near.len() < team.size).then_some(Carrier::Puts),
                },
                near,
                first_expert,
                experts_each: own_experts * team.stride,
                input,
                outbox: regions(&mut planner, true, stages, team.size, capacity),
                inbox: regions(&mut planner, true, stages, team.size, capacity),
                places: planner.places(input, shape.topk),
                forward: planner.table(stages * team.size),
                back: planner.table(stages * team.size),
                returned: planner.table(stages * team.size),
            });
        }
        Self {
            shape,
            stages,
            tokens,
            output: Regions {
                counts: planner.take(false, own_experts * COUNT_BYTES),
                ..regions(&mut planner, false, 1, 1, output_slots.max(1))
            },
            output_places: planner.places(hops[hops.len() - 1].inbox, shape.topk),
            output_starts: planner.take(false, 4 * own_experts),
            output_table: planner.table(own_experts),
            hops,
            first_own_expert: rank * own_experts,
            own_experts,
            results: planner.take(false, tokens.rows.bytes),
            biases: (0..shape.biases)
                .map(|_| planner.take(false, tokens.rows.bytes))
                .collect(),
            results_table: planner.table(stages),
            flags: planner.take(true, Peers::flag_bytes(1, team_size)),
            knocks: [(); 2].map(|()| planner.take(false, ranks * COUNT_BYTES)),
            private_bytes: planner.ends[0],
            shared_bytes: planner.ends[1],
        }
    }

    /// The private allocation, and the shared one.
    pub fn wholes(&self) -> [Area; 2] {
        [(false, self.private_bytes), (true, self.shared_bytes)].map(|(is_shared, bytes)| Area {
            is_shared,
            offset: 0,
            bytes,
        })
    }

    /// Each table, with what it is to hold.
    pub fn tables(&self, bases: &Bases) -> Vec<(Area, Vec<Target>)> {
        let own = |area| [bases.address(area), 0];
        let results =
            (0..self.stages).map(|stage| own(self.results.part(stage, self.tokens.region_bytes)));
        let mut tables = vec![
            (self.results_table, results.collect()),
            (
                self.output_table,
                vec![own(self.output.rows); self.own_experts],
            ),
        ];
        for hop in &self.hops {
            let Team { size, me, .. } = hop.team;
            let target = |from: Regions, to: Regions, index: usize| {
                let (member, mine) = (index % size, index - index % size + me);
                match hop.near.contains(&member) {
                    true => [to.region(mine), to.counts.part(mine, COUNT_BYTES)]
                        .map(|area| bases.address_at(hop.team.rank(member), area)),
                    false => own(from.region(index)),
                }
            };
            let all = || 0..self.stages * size;
            tables.extend([
                (
                    hop.forward,
                    all()
                        .map(|index| target(hop.outbox, hop.inbox, index))
                        .collect(),
                ),
                (
                    hop.back,
                    all()
                        .map(|index| target(hop.inbox, hop.outbox, index))
                        .collect(),
                ),
                (
                    hop.returned,
                    all().map(|index| own(hop.outbox.region(index))).collect(),
                ),
            ]);
        }
        tables
    }
}
