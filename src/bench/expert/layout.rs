//! The hops that a token takes, and where everything lies in a rank's memory.
//!
//! A rank has a private allocation and a shared one. The shared one has the same layout on all
//! ranks, because peers write into it. Tokens move in pipeline stages, and each stage has its own
//! regions. One stage can then cross the network while the previous one is forwarded.

use std::ops::Range;

use super::shape::{MoeShape, Topology};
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

/// How rows reach the members whose memory this rank cannot store to directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteTransfer {
    Exchange,
    Puts,
}

#[derive(Clone, Debug)]
pub struct Hop {
    pub team: Team,
    /// The members whose memory this rank stores to directly.
    pub near: Range<usize>,
    pub remote_transfer: Option<RemoteTransfer>,
    pub first_expert: usize,
    pub experts_each: usize,
    /// The rows that this hop sends.
    pub input: Regions,
    /// A dispatch leaves from the outbox and arrives in the inbox. A combine goes the other way.
    pub outbox: Regions,
    pub inbox: Regions,
    pub places: Area,
    /// Tables with a `Target` for each stage and member. `forward` is for a dispatch, `back` is for
    /// a combine, and `returned` points into the outbox.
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

/// An array of regions of rows, with one region for each stage and member.
#[derive(Clone, Copy, Debug)]
pub struct Regions {
    pub rows: Area,
    pub counts: Area,
    pub members: usize,
    pub capacity: usize,
    pub region_bytes: usize,
}

/// The base addresses of the allocations.
#[derive(Clone, Debug)]
pub struct Bases {
    pub private: u64,
    /// The shared allocation of each rank of this one's team.
    pub team: Vec<u64>,
    pub rank: usize,
}

pub struct MemoryLayout {
    pub shape: MoeShape,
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
    /// The results of a combine. They have the same layout as `tokens`.
    pub results: Area,
    pub biases: Vec<Area>,
    pub results_table: Area,
    pub flags: Area,
    /// The send and receive buffers of an exchange that serves as a barrier.
    pub barrier_areas: [Area; 2],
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
    /// The regions of one stage.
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
struct Allocator {
    /// The bytes allocated so far: first private, then shared.
    ends: [usize; 2],
}

impl Allocator {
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

impl MemoryLayout {
    /// `max_region_rows` is the maximum over all ranks. The routing is known beforehand, so no
    /// region needs room for the worst case.
    pub fn new(
        shape: MoeShape,
        topology: &Topology,
        path: ExpertPath,
        stages: usize,
        max_region_rows: [usize; 2],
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
        let mut allocator = Allocator::default();
        let regions = |allocator: &mut Allocator,
                       is_shared,
                       stages: usize,
                       members: usize,
                       capacity: usize| {
            let region_bytes = capacity * shape.max_row_bytes();
            Regions {
                rows: allocator.take(is_shared, stages * members * region_bytes),
                counts: allocator.take(is_shared, stages * members * COUNT_BYTES),
                members,
                capacity,
                region_bytes,
            }
        };
        let tokens = regions(
            &mut allocator,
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
            (groups > 1).then_some((rail, 0, max_region_rows[0])),
            (groups == 1 || group_size > 1).then_some((
                group,
                group.first * own_experts,
                max_region_rows[1],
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
                remote_transfer: match path {
                    ExpertPath::Alltoall => Some(RemoteTransfer::Exchange),
                    _ => (near.len() < team.size).then_some(RemoteTransfer::Puts),
                },
                near,
                first_expert,
                experts_each: own_experts * team.stride,
                input,
                outbox: regions(&mut allocator, true, stages, team.size, capacity),
                inbox: regions(&mut allocator, true, stages, team.size, capacity),
                places: allocator.places(input, shape.topk),
                forward: allocator.table(stages * team.size),
                back: allocator.table(stages * team.size),
                returned: allocator.table(stages * team.size),
            });
        }
        Self {
            shape,
            stages,
            tokens,
            output: Regions {
                counts: allocator.take(false, own_experts * COUNT_BYTES),
                ..regions(&mut allocator, false, 1, 1, output_slots.max(1))
            },
            output_places: allocator.places(hops[hops.len() - 1].inbox, shape.topk),
            output_starts: allocator.take(false, 4 * own_experts),
            output_table: allocator.table(own_experts),
            hops,
            first_own_expert: rank * own_experts,
            own_experts,
            results: allocator.take(false, tokens.rows.bytes),
            biases: (0..shape.biases)
                .map(|_| allocator.take(false, tokens.rows.bytes))
                .collect(),
            results_table: allocator.table(stages),
            flags: allocator.take(true, Peers::flag_bytes(1, team_size)),
            barrier_areas: [(); 2].map(|()| allocator.take(false, ranks * COUNT_BYTES)),
            private_bytes: allocator.ends[0],
            shared_bytes: allocator.ends[1],
        }
    }

    /// The private allocation, and the shared one.
    pub fn allocations(&self) -> [Area; 2] {
        [(false, self.private_bytes), (true, self.shared_bytes)].map(|(is_shared, bytes)| Area {
            is_shared,
            offset: 0,
            bytes,
        })
    }

    /// Each table of targets, with the contents to write to it.
    pub fn tables(&self, bases: &Bases) -> Vec<(Area, Vec<Target>)> {
        let local_target = |area| [bases.address(area), 0];
        let results = (0..self.stages)
            .map(|stage| local_target(self.results.part(stage, self.tokens.region_bytes)));
        let mut tables = vec![
            (self.results_table, results.collect()),
            (
                self.output_table,
                vec![local_target(self.output.rows); self.own_experts],
            ),
        ];
        for hop in &self.hops {
            let Team { size, me, .. } = hop.team;
            let target = |from: Regions, to: Regions, index: usize| {
                let (member, mine) = (index % size, index - index % size + me);
                match hop.near.contains(&member) {
                    true => [to.region(mine), to.counts.part(mine, COUNT_BYTES)]
                        .map(|area| bases.address_at(hop.team.rank(member), area)),
                    false => local_target(from.region(index)),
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
                    all()
                        .map(|index| local_target(hop.outbox.region(index)))
                        .collect(),
                ),
            ]);
        }
        tables
    }
}
