use std::collections::BTreeSet;

use proptest::prelude::*;

use super::layout::Area;
use super::*;
use crate::measure::tokens::NOWHERE;
use crate::record::{Phase, Variant};

const FP8: (Phase, Variant, DataType) = (Phase::Dispatch, Variant::Plain, DataType::F8e4m3);

fn topology(rank: usize, hosts: usize, each: usize, is_hybrid: bool) -> Topology {
    Topology::new(
        rank,
        &Vec::from_iter((0..hosts * each).map(|rank| rank / each)),
        None,
        is_hybrid,
    )
}

fn near(found: usize, expected: f64) -> bool {
    (found as f64 / expected - 1.0).abs() < 0.01
}

#[test]
fn a_token_has_deepeps_bytes() {
    for (topk, expected) in [(6, [7464, 14408, 14360]), (8, [7488, 14432, 14368])] {
        let shape = MoeShape {
            topk,
            ..Plan::default().shape
        };
        let dispatch = |datatype| shape.counted_dispatch_bytes(datatype);
        assert_eq!(
            [
                dispatch(DataType::F8e4m3),
                dispatch(DataType::Bfloat16),
                shape.counted_combine_bytes()
            ],
            expected
        );
    }
}

/// From a log of two nodes of eight B300s: 53,498 tokens and 1064 us make 376 SU and 115 SO.
#[test]
fn the_bytes_are_those_of_a_published_run() {
    let Plan { shape, gating, .. } = Plan::training();
    let token_counts = TokenCounts::new(
        &shape,
        &topology(4, 2, 8, true),
        &Routing::new(&shape, 16, gating),
        1,
    );
    let bytes = token_counts.bytes(&shape, 4, FP8, false);
    assert_eq!(bytes.scale_up, token_counts.received.len() * 7488);
    assert!(near(bytes.scale_up, 400_593_024.0), "{bytes:?}");
    assert!(
        near(bytes.scale_out, 8188.0 * 1.993 * 7488.0) && near(bytes.scale_out, 115.0 * 1064e3),
        "{bytes:?}"
    );
    assert!(
        near(bytes.network, bytes.scale_out as f64 / 2.0),
        "{bytes:?}"
    );
}

#[test]
fn tokens_reach_as_many_groups_as_uniform_scores_would() {
    let Plan { shape, gating, .. } = Plan::training();
    for (groups, mean) in [(2, 1.993), (4, 3.614), (8, 5.295), (16, 6.523)] {
        let routing = Routing::new(&shape, groups, gating);
        let reached = (0..8192)
            .map(|source| routing.of(source).buckets(256 / groups).count())
            .sum();
        assert!(near(reached, 8192.0 * mean), "{groups}: {reached}");
    }
}

#[test]
fn the_imbalance_and_the_masked_share_are_those_asked_for() {
    let shape = MoeShape {
        topk: 4,
        ..Plan::default().shape
    };
    let routing = Routing::new(
        &shape,
        16,
        Gating {
            seed: 3,
            unbalanced_ratio: 2.5,
            masked_ratio: 0.25,
        },
    );
    let (mut received, mut used) = (vec![0; 16], 0);
    for choices in (10_000..30_000).map(|source| routing.of(source)) {
        choices.buckets(16).for_each(|rank| received[rank] += 1);
        used += choices.used().count();
    }
    let ratio = routing::imbalance(&received).unwrap();
    assert!(
        (ratio / 2.5 - 1.0).abs() < 0.06 && near(used, 60_000.0),
        "{ratio} {used}"
    );
}

#[test]
fn hosts_form_groups_only_in_equal_runs() {
    let of = |hosts: &[usize], team| {
        let topology = Topology::new(0, hosts, team, true);
        (
            topology.groups(),
            topology.is_remote.iter().filter(|&&is| is).count(),
        )
    };
    assert_eq!(of(&[0, 0, 2, 2], None), (2, 2));
    assert_eq!(of(&[0, 1, 0, 1], None), (1, 2));
    assert_eq!(of(&[0, 0, 0, 3], None), (1, 1));
    assert_eq!(of(&[0, 0, 2, 2], Some(4)), (1, 0));
}

prop_compose! {
    fn jobs()(hosts in 1..4usize, each in 1..4usize, experts_per_rank in 1..5usize, tokens in 1..40usize, topk in 1..9usize,
              seed: u64, masked_ratio in prop::sample::select(vec![0.0, 0.3, 1.0]))
        -> (usize, usize, MoeShape, Routing)
    {
        let experts = hosts * each * experts_per_rank;
        let shape = MoeShape { tokens, hidden: 96, topk: topk.min(experts), experts, alignment: 4, biases: 1 };
        let gating = Gating { seed, unbalanced_ratio: 1.0, masked_ratio };
        (hosts, each, shape, Routing::new(&shape, hosts * each, gating))
    }
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn a_tokens_experts_are_distinct_and_an_unused_choice_has_no_weight((_, _, shape, routing) in jobs()) {
        for choices in (0..shape.tokens).map(|source| routing.of(source)) {
            let ids = BTreeSet::from_iter(choices.used().map(|(_, id)| id));
            prop_assert!(ids.len() == choices.used().count() && ids.iter().all(|&id| id < shape.experts));
            for (&id, &weight) in choices.ids().iter().zip(choices.weights()) {
                prop_assert_eq!(id == NOWHERE, weight == 0.0);
            }
        }
    }

    #[test]
    fn bytes_are_one_copy_for_each_rank_and_node((hosts, each, shape, routing) in jobs(), is_hybrid: bool, ignores: bool) {
        let (ranks, experts_per_rank) = (hosts * each, routing.experts_per_rank);
        let pairs = |sender, each: usize| {
            let of = |source| Vec::from_iter(routing.of(source).used().map(|(_, id)| (source, id / each)));
            BTreeSet::from_iter(shape.sources_of(sender).flat_map(of))
        };
        let is_two_hop = is_hybrid && hosts > 1;
        let group = if is_two_hop { each } else { ranks };
        for rank in 0..ranks {
            let token_counts = TokenCounts::new(&shape, &topology(rank, hosts, each, is_hybrid), &routing, 1);
            let senders = (0..ranks).filter(|sender| !ignores || sender % group != rank % group);
            let received = senders.flat_map(|sender| pairs(sender, experts_per_rank)).filter(|pair| pair.1 == rank).count();
            let nodes = pairs(rank, experts_per_rank * each);
            let other_nodes = nodes.iter().filter(|pair| pair.1 != rank / each).count();
            let far_ranks = pairs(rank, experts_per_rank).iter().filter(|pair| pair.1 / each != rank / each).count();
            let (bytes, counted) = (token_counts.bytes(&shape, rank, FP8, ignores), 96 + 4 + 12 * shape.topk);
            prop_assert_eq!(bytes.scale_up, counted * received);
            prop_assert_eq!(bytes.scale_out, counted * usize::from(is_two_hop) * if ignores { other_nodes } else { nodes.len() });
            prop_assert_eq!(bytes.network, shape.token_row(FP8.2).bytes * if is_two_hop { other_nodes } else { far_ranks });
        }
    }

    #[test]
    fn areas_are_apart_and_shared_ones_lie_alike_on_every_rank((hosts, each, shape, _) in jobs(), is_hybrid: bool, stages in 1..4usize) {
        let areas = |rank| {
            let layout = MemoryLayout::new(shape, &topology(rank, hosts, each, is_hybrid), ExpertPath::Gin, stages, [3, 5], 7 + rank);
            let mut areas = vec![layout.tokens.rows, layout.output.rows, layout.output.counts, layout.output_places, layout.results, layout.flags];
            for hop in &layout.hops {
                areas.extend([hop.inbox.rows, hop.inbox.counts, hop.outbox.rows, hop.outbox.counts, hop.places, hop.forward]);
            }
            areas.extend(layout.allocations().map(|whole| Area { offset: whole.bytes, ..whole }));
            let mut spans = Vec::from_iter(areas.iter().map(|area| (area.is_shared, area.offset, area.offset + area.bytes)));
            spans.sort_unstable();
            spans
        };
        let (first, last) = (areas(0), areas(hosts * each - 1));
        prop_assert!(last.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].2 <= pair[1].1));
        prop_assert!(first.iter().filter(|span| span.0).eq(last.iter().filter(|span| span.0)));
    }
}
