//! Checks that the verifier catches the faults that a library or a link can cause, for every type
//! and op. Most cases lie beyond the pattern's second row, where elements repeat earlier ones.

use proptest::prelude::*;

use super::tests::{every_payload, reduce_inputs};
use super::*;
use crate::measure::pattern::PIECE;
use crate::measure::simd::{fill, verify};

/// The number of elements that a fault affects.
const CHUNK: usize = 128;

fn row() -> usize {
    Pattern::default().columns() as usize
}

fn firsts() -> impl Strategy<Value = usize> {
    prop_oneof![1 => 0..2 * row(), 4 => 0..1usize << 34]
}

/// Shifts by whole rows are included, because only they keep an element in its column.
fn shifts() -> impl Strategy<Value = usize> {
    prop_oneof![
        1..300usize,
        1..1usize << 34,
        (0..34u32).prop_map(|power| 1 << power),
        (1..4usize).prop_map(|rows| rows * row()),
        (1..PIECE / row()).prop_map(|rows| rows * row()),
    ]
}

fn payloads(ranks: usize, seed: u32) -> impl Iterator<Item = Payload> {
    every_payload(ranks).map(move |payload| Payload { seed, ..payload })
}

fn elements(pattern: Pattern, first: usize, count: usize) -> Vec<u64> {
    let (width, mut storage) = (pattern.width as usize, vec![0u64; count]);
    let bytes = &mut bytemuck::cast_slice_mut(&mut storage)[..count * width];
    fill(bytes, pattern, first);
    bytes.chunks(width).map(number::from_bytes).collect()
}

fn wrong(found: &[u64], pattern: Pattern, first: usize) -> u64 {
    let (width, mut storage) = (pattern.width as usize, vec![0u64; found.len()]);
    let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut storage)[..found.len() * width];
    for (place, element) in bytes.chunks_mut(width).zip(found) {
        place.copy_from_slice(&element.to_le_bytes()[..width]);
    }
    verify(bytes, pattern, first).wrong
}

/// The wrong elements in the reduction of these ranks' inputs.
fn wrong_after(payload: &Payload, inputs: &[Vec<u64>], order: &[usize], first: usize) -> u64 {
    let reduce = |index| reduce_inputs(payload, order, |rank| inputs[rank][index], false);
    let result = Vec::from_iter((0..inputs[0].len()).map(reduce));
    wrong(&result, payload.pattern(Content::Reduction), first)
}

fn input(payload: &Payload, rank: usize, first: usize) -> Vec<u64> {
    // With some ops, a rank affects only one element out of `ranks`.
    let count = CHUNK / 4 * payload.ranks;
    elements(payload.pattern(Content::Contribution(rank)), first, count)
}

proptest! {
    #![proptest_config(crate::seeded(12))]
    #[test]
    fn a_fault_in_one_ranks_input_shows_in_the_reduction(
        order in (2..7usize).prop_flat_map(|n| Just(Vec::from_iter(0..n)).prop_shuffle()),
        seed: u32,
        first in firsts(),
        shift in shifts(),
    ) {
        let (victim, other) = (order[0], order[1]);
        for payload in payloads(order.len(), seed) {
            let healthy = Vec::from_iter((0..order.len()).map(|rank| input(&payload, rank, first)));
            let after = |order: &[usize]| wrong_after(&payload, &healthy, order, first);
            let with = |replacement| {
                let mut inputs = healthy.clone();
                inputs[victim] = replacement;
                wrong_after(&payload, &inputs, &order, first)
            };
            let earlier = Payload { seed: seed.wrapping_sub(1), ..payload };
            prop_assert_eq!(after(&order), 0, "healthy, {:?}", payload);
            prop_assert!(after(&order[1..]) > 0, "dropped, {payload:?}");
            prop_assert!(with(healthy[other].clone()) > 0, "another's, {payload:?}");
            prop_assert!(with(input(&earlier, victim, first)) > 0, "stale, {payload:?}");
            prop_assert!(with(input(&payload, victim, first + shift)) > 0, "shifted, {payload:?}");
            // Taking a rank twice gives the right maximum or minimum.
            if !matches!(payload.op, Op::Max | Op::Min) {
                prop_assert!(after(&[&order[..], &[victim]].concat()) > 0, "twice, {payload:?}");
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(100))]
    #[test]
    fn a_chunk_that_is_shifted_stale_or_another_ranks_is_wrong(
        ranks in 2..300usize,
        seed: u32,
        first in firsts(),
        shift in shifts(),
        [block, other] in [0..1000usize, 1000..2000],
    ) {
        for payload in payloads(ranks, seed) {
            let earlier = Payload { seed: seed.wrapping_sub(1), ..payload };
            // An 8-bit average of very many ranks is too small to vary.
            let is_constant = payload.op == Op::Avg && payload.datatype.width() == 1 && ranks > 64;
            for content in [Content::Block(block), Content::Reduction] {
                if is_constant && content == Content::Reduction {
                    continue;
                }
                let pattern = payload.pattern(content);
                let holds = |source, from, at| wrong(&elements(source, from, CHUNK), pattern, at);
                prop_assert_eq!(holds(pattern, first, first), 0);
                prop_assert!(holds(pattern, first + shift, first) > 0, "early {content:?}, {payload:?}");
                prop_assert!(holds(pattern, first, first + shift) > 0, "late {content:?}, {payload:?}");
                prop_assert!(holds(earlier.pattern(content), first, first) > 0, "stale {content:?}, {payload:?}");
            }
            let swapped = elements(payload.pattern(Content::Block(other)), first, CHUNK);
            let wrong = wrong(&swapped, payload.pattern(Content::Block(block)), first);
            prop_assert!(wrong > 9 * CHUNK as u64 / 10, "swapped, {payload:?}");
        }
    }

    #[test]
    fn any_flipped_bit_is_found(seed: u32, first in firsts(), victim in 0..CHUNK, bit in 0..64u32) {
        for payload in payloads(5, seed) {
            for pattern in [Content::Block(0), Content::Reduction].map(|content| payload.pattern(content)) {
                let (mut found, flip) = (elements(pattern, first, CHUNK), 1 << (bit % (8 * pattern.width)));
                found[victim] ^= flip;
                let is_wrong = flip > u64::from(pattern.tolerance);
                prop_assert_eq!(wrong(&found, pattern, first), u64::from(is_wrong), "{:?}", payload);
            }
        }
    }
}

/// Rows must neither repeat nor follow one another, or some shift would pass.
#[test]
fn any_two_rows_differ_in_about_half_their_columns() {
    let pattern = Pattern::noise(3);
    let rows = Vec::from_iter((0..40).map(|number| elements(pattern, number * row(), 1024)));
    for (number, one) in rows.iter().enumerate().skip(2) {
        for other in &rows[..number] {
            let differing = one.iter().zip(other).filter(|(a, b)| a != b).count();
            assert!((430..600).contains(&differing), "row {number}: {differing}");
        }
    }
    assert!(rows[0].iter().zip(&rows[1]).all(|(a, b)| a != b));
}

/// Only the largest input shows in a maximum. Later rows repeat earlier ones, so they add no new
/// winners.
#[test]
fn every_rank_wins_a_maximum_within_the_first_row() {
    for ranks in [2, 1000, 4064, 4097, 16_384, 50_000, 131_072] {
        let payload = Payload {
            datatype: DataType::Uint32,
            op: Op::Max,
            ranks,
            seed: ranks as u32,
        };
        let [input, result] =
            [Content::Contribution(0), Content::Reduction].map(|content| payload.pattern(content));
        let [input, result] =
            [input, result].map(|pattern| elements(pattern, 0, pattern.columns() as usize));
        // Rank 0's input is below the result by its distance from the winning rank.
        let mut has_won = vec![false; ranks];
        for (input, result) in input.iter().zip(result) {
            has_won[(result - input) as usize] = true;
        }
        assert!(!has_won.contains(&false), "{ranks} ranks");
    }
}
