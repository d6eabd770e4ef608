//! Compares the closed forms with reductions that are done one term at a time, in the type itself.

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::measure::number::{decode, encode, integer};

/// Reduce in the order given, as NCCL does. Panics if a partial result is not exact.
fn reduce(payload: &Payload, index: usize, order: &[usize]) -> u64 {
    let input = |rank| payload.pattern(Content::Contribution(rank)).element(index);
    reduce_inputs(payload, order, input, true)
}

/// Without `is_exact`, partial results round and wrap, as those of a faulty reduction may.
pub(super) fn reduce_inputs(
    payload: &Payload,
    order: &[usize],
    input: impl Fn(usize) -> u64,
    is_exact: bool,
) -> u64 {
    let Payload { datatype, op, .. } = *payload;
    let premultiplier = |rank| {
        if op == Op::Mulsum {
            Op::premultiplier(rank)
        } else {
            1
        }
    };
    if datatype.mantissa_bits().is_none() {
        let bits = |value: i128| value as u64 & (u64::MAX >> (64 - 8 * datatype.width()));
        let fits = |value| {
            let stored = integer(datatype, bits(value));
            assert!(!is_exact || stored == value, "{value} overflows");
            stored
        };
        let term =
            |&rank: &usize| fits(integer(datatype, input(rank)) * i128::from(premultiplier(rank)));
        let total = order.iter().map(term).reduce(|a, b| {
            fits(match op {
                Op::Prod => a.wrapping_mul(b),
                Op::Max => a.max(b),
                Op::Min => a.min(b),
                _ => a + b,
            })
        });
        let divisor = if op == Op::Avg { payload.ranks } else { 1 };
        return bits(total.unwrap() / divisor as i128);
    }
    let round = |value| decode(datatype, encode(datatype, value));
    let stored = |value: f64| {
        assert!(
            !is_exact || op == Op::Avg || round(value) == value,
            "{value} is rounded"
        );
        round(value)
    };
    let factor = |rank| match op {
        Op::Avg => round(1.0 / payload.ranks as f64),
        _ => premultiplier(rank).into(),
    };
    let term = |&rank: &usize| stored(decode(datatype, input(rank)) * factor(rank));
    let total = order.iter().map(term).reduce(|a, b| {
        stored(match op {
            Op::Prod => a * b,
            Op::Max => a.max(b),
            Op::Min => a.min(b),
            _ => a + b,
        })
    });
    encode(datatype, total.unwrap())
}

fn passes(payload: &Payload, index: usize, order: &[usize]) -> bool {
    let result = payload.pattern(Content::Reduction);
    reduce(payload, index, order).abs_diff(result.element(index)) <= result.tolerance.into()
}

pub(super) fn every_payload(ranks: usize) -> impl Iterator<Item = Payload> {
    DataType::ALL.into_iter().flat_map(move |datatype| {
        Op::ALL.map(|op| Payload {
            datatype,
            op,
            ranks,
            seed: 7,
        })
    })
}

#[test]
fn every_type_and_op_is_exact_at_awkward_rank_counts() {
    for ranks in [1, 2, 3, 5, 8, 11, 65, 127, 129, 257, 1025, 4097, 40_000] {
        let order: Vec<_> = (0..ranks).collect();
        for payload in every_payload(ranks) {
            for index in 0..(2000 / ranks).max(1) {
                assert!(passes(&payload, index, &order), "{payload:?} at {index}");
            }
        }
    }
}

#[test]
fn only_a_floating_average_that_rounds_has_a_tolerance() {
    for payload in every_payload(3) {
        let inexact = payload.op == Op::Avg && payload.datatype.mantissa_bits().is_some();
        let tolerance = payload.pattern(Content::Reduction).tolerance;
        assert_eq!(tolerance, if inexact { 2 } else { 0 }, "{payload:?}");
    }
    for payload in [1, 2, 8, 64].into_iter().flat_map(every_payload) {
        let tolerance = payload.pattern(Content::Reduction).tolerance;
        assert_eq!(tolerance, 0, "{payload:?}");
    }
}

#[test]
fn a_rank_that_is_left_out_shows() {
    for ranks in [2, 3, 8, 24] {
        for payload in every_payload(ranks) {
            for lost in 0..ranks {
                let order: Vec<_> = (0..ranks).filter(|&rank| rank != lost).collect();
                let noticed = (0..400).any(|index| !passes(&payload, index, &order));
                assert!(noticed, "{payload:?} without rank {lost}");
            }
        }
    }
}

#[test]
fn every_element_of_a_float_sum_depends_on_every_rank() {
    let payload = Payload {
        datatype: DataType::Float,
        op: Op::Sum,
        ranks: 4096,
        seed: 1,
    };
    let mut order: Vec<_> = (0..4096).collect();
    order[9] = 10;
    assert!((0..20).all(|index| !passes(&payload, index, &order[1..])));
    let result = payload.pattern(Content::Reduction);
    let term = |rank, index| payload.pattern(Content::Contribution(rank)).element(index);
    assert!((0..999).all(|i| term(9, i) != term(10, i) && term(9, i) != result.element(i)));
}

#[test]
fn another_seed_or_block_gives_other_data() {
    for payload in every_payload(4) {
        let sample = |seed, content| {
            let pattern = Payload { seed, ..payload }.pattern(content);
            (0..64)
                .map(|index| pattern.element(index))
                .collect::<Vec<_>>()
        };
        assert_ne!(sample(1, Content::Reduction), sample(2, Content::Reduction));
        assert_ne!(sample(1, Content::Block(0)), sample(1, Content::Block(1)));
        assert_ne!(sample(1, Content::Block(1)), sample(2, Content::Block(0)));
    }
}

proptest! {
    #![proptest_config(crate::seeded(3000))]
    #[test]
    fn any_order_of_reduction_gives_the_expected_bits(
        datatype in select(&DataType::ALL[..]),
        op in select(&Op::ALL[..]),
        order in (1..300usize).prop_flat_map(|n| Just(Vec::from_iter(0..n)).prop_shuffle()),
        seed: u32,
        index in 0..1usize << 36,
    ) {
        let payload = Payload { datatype, op, ranks: order.len(), seed };
        prop_assert!(passes(&payload, index, &order));
    }
}
