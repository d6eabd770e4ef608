//! What a rank sends and receives, worked out from the routing alone, and the bytes that makes.

use super::routing::Routing;
use super::shape::{Shape, Topology};
use crate::record::{DataType, Phase, Variant};

#[derive(Debug, Default)]
pub struct Census {
    /// The tokens that this rank receives, in order.
    pub received: Vec<usize>,
    /// The same, for each of its experts.
    pub by_expert: Vec<Vec<usize>>,
    /// Of those, from the ranks that have this one's place in their groups.
    from_own_rail: usize,
    /// Pairs of an own token and a group, and those of them with this rank's group.
    to_groups: usize,
    to_own_group: usize,
    /// The rows that own tokens make in their first hop, and those of them that cross the network.
    first_hop: usize,
    over_network: usize,
    /// The most rows in a region of one stage: of the hop between groups, and the hop within one.
    pub fullest: [usize; 2],
}

/// Of one operation on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes {
    pub scale_out: usize,
    pub scale_up: usize,
    pub network: usize,
    /// Read and written by the local copy or reduction.
    pub tail: usize,
}

impl Census {
    pub fn take(shape: &Shape, topology: &Topology, routing: &Routing, stages: usize) -> Self {
        let Topology {
            rank,
            ranks,
            group_size,
            ..
        } = *topology;
        let (each, groups) = (routing.experts_per_rank, topology.groups());
        let stage_of = |source: usize| source % shape.tokens / shape.tokens.div_ceil(stages);
        let mut census = Self {
            by_expert: vec![Vec::new(); each],
            ..Self::default()
        };

        let mut regions = vec![0; stages * group_size];
        for source in (0..ranks).flat_map(|sender| shape.sources_of(sender)) {
            let choices = routing.of(source);
            let mut is_received = false;
            for (_, id) in choices.used().filter(|(_, id)| id / each == rank) {
                census.by_expert[id % each].push(source);
                is_received = true;
            }
            if is_received {
                let place = source / shape.tokens % group_size;
                census.received.push(source);
                census.from_own_rail += usize::from(place == rank % group_size);
                regions[stage_of(source) * group_size + place] += 1;
            }
        }
        census.fullest[1] = regions.into_iter().fold(1, usize::max);

        let mut regions = vec![0; stages * groups];
        for source in shape.sources_of(rank) {
            let choices = routing.of(source);
            for group in choices.buckets(each * group_size) {
                census.to_groups += 1;
                census.to_own_group += usize::from(group == rank / group_size);
                regions[stage_of(source) * groups + group] += 1;
            }
            let stride = if groups > 1 { group_size } else { 1 };
            for bucket in choices.buckets(each * stride) {
                census.first_hop += 1;
                census.over_network +=
                    usize::from(topology.is_remote[bucket * stride + rank % stride]);
            }
        }
        census.fullest[0] = regions.into_iter().fold(1, usize::max);
        if groups == 1 {
            (census.to_groups, census.to_own_group) = (0, 0);
        }
        census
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
        shape: &Shape,
        rank: usize,
        (phase, variant, datatype): (Phase, Variant, DataType),
        ignores_local: bool,
    ) -> Bytes {
        let (received, tokens) = (self.received.len(), shape.tokens_of(rank));
        let (counted, real) = match phase {
            Phase::Dispatch => (
                shape.counted_dispatch_bytes(datatype),
                shape.token_row(datatype).bytes,
            ),
            Phase::Combine => (shape.counted_combine_bytes(), shape.sum_row().bytes),
        };
        let unless_ignored = |all: usize, local: usize| all - if ignores_local { local } else { 0 };
        Bytes {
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

/// The largest of every rank's.
pub fn fullest(all: Vec<[usize; 2]>) -> [usize; 2] {
    [0, 1].map(|hop| all.iter().map(|own| own[hop]).fold(1, usize::max))
}
