//! Counts the tokens and bytes that a rank sends and receives, from the routing alone.

use super::routing::Routing;
use super::shape::{MoeShape, Topology};
use crate::record::{DataType, Phase, Variant};

#[derive(Debug, Default)]
pub struct TokenCounts {
    /// The tokens that this rank receives, in order.
    pub received: Vec<usize>,
    /// The received tokens of each of this rank's experts.
    pub by_expert: Vec<Vec<usize>>,
    /// How many received tokens come from ranks that have the same position in their group as this
    /// rank.
    from_own_rail: usize,
    /// `to_groups` counts each of this rank's tokens once for every group that it goes to.
    /// `to_own_group` counts those that go to this rank's group.
    to_groups: usize,
    to_own_group: usize,
    /// The rows that this rank's tokens send in their first hop, and how many of those cross the
    /// network.
    first_hop: usize,
    over_network: usize,
    /// The most rows in any region of one stage: first for the hop between groups, then for the hop
    /// within a group.
    pub max_region_rows: [usize; 2],
}

/// The bytes that one operation moves on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteCounts {
    pub scale_out: usize,
    pub scale_up: usize,
    pub network: usize,
    /// Read and written by the local copy or reduction.
    pub tail: usize,
}

impl TokenCounts {
    pub fn new(shape: &MoeShape, topology: &Topology, routing: &Routing, stages: usize) -> Self {
        let Topology {
            rank,
            ranks,
            group_size,
            ..
        } = *topology;
        let (each, groups) = (routing.experts_per_rank, topology.groups());
        let stage_of = |source: usize| source % shape.tokens / shape.tokens.div_ceil(stages);
        let mut token_counts = Self {
            by_expert: vec![Vec::new(); each],
            ..Self::default()
        };

        let mut regions = vec![0; stages * group_size];
        for source in (0..ranks).flat_map(|sender| shape.sources_of(sender)) {
            let choices = routing.of(source);
            let mut is_received = false;
            for (_, id) in choices.used().filter(|(_, id)| id / each == rank) {
                token_counts.by_expert[id % each].push(source);
                is_received = true;
            }
            if is_received {
                let place = source / shape.tokens % group_size;
                token_counts.received.push(source);
                token_counts.from_own_rail += usize::from(place == rank % group_size);
                regions[stage_of(source) * group_size + place] += 1;
            }
        }
        token_counts.max_region_rows[1] = regions.into_iter().fold(1, usize::max);

        let mut regions = vec![0; stages * groups];
        for source in shape.sources_of(rank) {
            let choices = routing.of(source);
            for group in choices.buckets(each * group_size) {
                token_counts.to_groups += 1;
                token_counts.to_own_group += usize::from(group == rank / group_size);
                regions[stage_of(source) * groups + group] += 1;
            }
            let stride = if groups > 1 { group_size } else { 1 };
            for bucket in choices.buckets(each * stride) {
                token_counts.first_hop += 1;
                token_counts.over_network +=
                    usize::from(topology.is_remote[bucket * stride + rank % stride]);
            }
        }
        token_counts.max_region_rows[0] = regions.into_iter().fold(1, usize::max);
        if groups == 1 {
            (token_counts.to_groups, token_counts.to_own_group) = (0, 0);
        }
        token_counts
    }

    /// The slots of the expanded layout, with its padding.
    pub fn expanded_slots(&self, alignment: usize) -> usize {
        self.by_expert
            .iter()
            .map(|sources| sources.len().next_multiple_of(alignment))
            .sum()
    }

    pub fn bytes(
        &self,
        shape: &MoeShape,
        rank: usize,
        (phase, variant, datatype): (Phase, Variant, DataType),
        ignores_local: bool,
    ) -> ByteCounts {
        let (received, tokens) = (self.received.len(), shape.tokens_of(rank));
        let (counted, real) = match phase {
            Phase::Dispatch => (
                shape.counted_dispatch_bytes(datatype),
                shape.token_row(datatype).bytes,
            ),
            Phase::Combine => (shape.counted_combine_bytes(), shape.sum_row().bytes),
        };
        let unless_ignored = |all: usize, local: usize| all - if ignores_local { local } else { 0 };
        ByteCounts {
            scale_out: counted * unless_ignored(self.to_groups, self.to_own_group),
            scale_up: counted * unless_ignored(received, self.from_own_rail),
            network: real * self.over_network,
            tail: match (phase, variant) {
                (Phase::Combine, _) => {
                    counted * (self.first_hop + tokens) + shape.biases * tokens * 2 * shape.hidden
                }
                (_, Variant::Expanded) => {
                    counted * (received + self.by_expert.iter().map(Vec::len).sum::<usize>())
                }
                _ => 2 * counted * received,
            },
        }
    }
}

/// For each hop, the maximum over all ranks.
pub fn max_region_rows(all: Vec<[usize; 2]>) -> [usize; 2] {
    [0, 1].map(|hop| all.iter().map(|rows| rows[hop]).fold(1, usize::max))
}
