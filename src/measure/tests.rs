//! Compares the loops of `crates/loops` with the reference implementation, on real payloads.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::pattern::*;
use super::simd::*;
use crate::measure::payload::{Content, Payload};
use crate::record::{DataType, Op};

/// Elements in a row, with up to 4,064 ranks.
const ROW: usize = 127 * 128;

fn patterns() -> impl Strategy<Value = Pattern> {
    let contents = [
        Content::Contribution(2),
        Content::Reduction,
        Content::Block(5),
    ];
    let choices = (
        select(&DataType::ALL[..]),
        select(&Op::ALL[..]),
        select(contents.to_vec()),
    );
    (
        choices,
        prop_oneof![3..200usize, 4000..9000usize],
        any::<u32>(),
    )
        .prop_map(|((datatype, op, content), ranks, seed)| {
            Payload {
                datatype,
                op,
                ranks,
                seed,
            }
            .pattern(content)
        })
}

proptest! {
    #![proptest_config(crate::seeded(1000))]
    #[test]
    fn vector_loops_match_the_reference_and_catch_a_flipped_bit(
        pattern in patterns(),
        first in prop_oneof![select(vec![0, 3, PIECE - 700, 1 << 33]), 0..5 * ROW],
        count in prop_oneof![5 => 1..100usize, 10 => 1..3000usize, 1 => ROW - 100..3 * ROW],
        victim: Index,
    ) {
        let width = pattern.width as usize;
        let mut storage = vec![0u64; count];
        let bytes = &mut bytemuck::cast_slice_mut(&mut storage)[..count * width];

        fill(bytes, pattern.inverted(), first);
        prop_assert_eq!(verify(bytes, pattern, first), Tally { wrong: count as u64, first: Some(0) });

        fill(bytes, pattern, first);
        for (index, found) in bytes.chunks(width).enumerate() {
            prop_assert_eq!(found, &pattern.element(first + index).to_le_bytes()[..width]);
        }
        prop_assert_eq!(verify(bytes, pattern, first), Tally::default());

        let victim = victim.index(count);
        bytes[victim * width] ^= if pattern.tolerance == 0 { 1 } else { 4 };
        prop_assert_eq!(verify(bytes, pattern, first), Tally { wrong: 1, first: Some(victim) });
    }
}

#[test]
fn a_floating_average_may_be_two_units_off_and_no_more() {
    let payload = Payload {
        datatype: DataType::Float,
        op: Op::Avg,
        ranks: 7,
        seed: 1,
    };
    let pattern = payload.pattern(Content::Reduction);
    let off_by = [-3, -2, 0, 2, 3].into_iter().enumerate();
    let found: Vec<u32> = off_by
        .map(|(i, off)| (pattern.element(i) as u32).wrapping_add_signed(off))
        .collect();
    let tally = verify(bytemuck::cast_slice(&found), pattern, 0);
    assert_eq!(
        tally,
        Tally {
            wrong: 2,
            first: Some(0)
        }
    );
}

fn noise() -> Pattern {
    Pattern {
        width: 8,
        ..Pattern::default()
    }
}

#[test]
fn the_sequence_does_not_repeat_where_an_index_would_wrap() {
    for wrap in [1 << 31, 1 << 32] {
        assert!((0..99).all(|i| noise().element(i) != noise().element(wrap + i)));
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]
    #[test]
    fn pieces_tile_the_same_sequence_from_any_start(first in 0..9 * PIECE, count in 0..4 * PIECE) {
        let mut covered = 0;
        for Piece { skipped, first: within, count, pattern } in noise().pieces(first, count) {
            prop_assert!(skipped == covered && count > 0 && within as usize + count <= PIECE);
            prop_assert_eq!(within as usize, (first + covered) % PIECE);
            let origin = noise().element(first + covered - within as usize);
            prop_assert_eq!(pattern.draw(Formula::Noise, false, 8, 0), origin);
            covered += count;
        }
        prop_assert_eq!(covered, count);
    }
}
