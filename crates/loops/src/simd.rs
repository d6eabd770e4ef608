//! Fill and verify host memory. The loops are portable Rust that the compiler vectorises: for
//! NEON on aarch64, and on x86-64 a second time for AVX2, which is chosen at run time.

use bytemuck::Pod;

use super::pattern::{Formula, Pattern};

/// Expected values are made this many at a time, few enough to stay in the first-level cache.
pub const BLOCK: usize = 1024;

/// The outcome of a comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub wrong: u64,
    /// The index of the first wrong element.
    pub first: Option<usize>,
}

/// Write the pattern's elements from `first` on. `bytes` must be aligned for them.
pub fn fill(bytes: &mut [u8], pattern: Pattern, first: usize) {
    match pattern.width {
        1 => fill_words::<u8>(bytes, pattern, first),
        2 => fill_words::<u16>(bytemuck::cast_slice_mut(bytes), pattern, first),
        4 => fill_words::<u32>(bytemuck::cast_slice_mut(bytes), pattern, first),
        _ => fill_words::<u64>(bytemuck::cast_slice_mut(bytes), pattern, first),
    }
}

/// Compare with what `fill` would write.
pub fn verify(bytes: &[u8], pattern: Pattern, first: usize) -> Tally {
    match pattern.width {
        1 => verify_words::<u8>(bytes, pattern, first),
        2 => verify_words::<u16>(bytemuck::cast_slice(bytes), pattern, first),
        4 => verify_words::<u32>(bytemuck::cast_slice(bytes), pattern, first),
        _ => verify_words::<u64>(bytemuck::cast_slice(bytes), pattern, first),
    }
}

trait Word: Pod + Eq + Into<u64> {
    fn truncate(bits: u64) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {
            #[inline(always)]
            fn truncate(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}
words!(u8, u16, u32, u64);

fn fill_words<W: Word>(words: &mut [W], pattern: Pattern, first: usize) {
    for piece in pattern.pieces(first, words.len()) {
        generate(&mut words[piece.skipped..][..piece.count], &piece.pattern);
    }
}

fn verify_words<W: Word>(words: &[W], pattern: Pattern, first: usize) -> Tally {
    let mut tally = Tally::default();
    let mut expected = [W::zeroed(); BLOCK];
    for (number, found) in words.chunks(BLOCK).enumerate() {
        let expected = &mut expected[..found.len()];
        fill_words(expected, pattern, first + number * BLOCK);
        if bytemuck::cast_slice::<W, u8>(found) == bytemuck::cast_slice::<W, u8>(expected) {
            continue;
        }
        for (index, (&found, &expected)) in found.iter().zip(&*expected).enumerate() {
            if found.into().abs_diff(expected.into()) > pattern.tolerance.into() {
                tally.wrong += 1;
                tally.first.get_or_insert(number * BLOCK + index);
            }
        }
    }
    tally
}

fn generate<W: Word>(words: &mut [W], pattern: &Pattern) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2<W: Word>(words: &mut [W], pattern: &Pattern) {
            generate_portably(words, pattern);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { avx2(words, pattern) };
    }
    generate_portably(words, pattern);
}

#[inline(always)]
fn generate_portably<W: Word>(words: &mut [W], pattern: &Pattern) {
    #[inline(always)]
    fn each<W: Word>(words: &mut [W], pattern: &Pattern, formula: Formula, is_float: bool) {
        let mut index = 0u32;
        for word in words {
            *word = W::truncate(pattern.bits(formula, is_float, size_of::<W>(), index));
            index = index.wrapping_add(1);
        }
    }
    // One loop for each case, with no choice left inside it.
    match (pattern.formula, pattern.mantissa_bits != 0) {
        (Formula::Noise, _) => each(words, pattern, Formula::Noise, false),
        (Formula::Addend, false) => each(words, pattern, Formula::Addend, false),
        (Formula::Addend, true) => each(words, pattern, Formula::Addend, true),
        (Formula::Factor, false) => each(words, pattern, Formula::Factor, false),
        (Formula::Factor, true) => each(words, pattern, Formula::Factor, true),
        (Formula::Candidate, false) => each(words, pattern, Formula::Candidate, false),
        (Formula::Candidate, true) => each(words, pattern, Formula::Candidate, true),
        (Formula::Reduced, false) => each(words, pattern, Formula::Reduced, false),
        (Formula::Reduced, true) => each(words, pattern, Formula::Reduced, true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_loop_matches_the_chosen_one() {
        fn same<W: Word>(pattern: &Pattern) -> bool {
            let (mut portable, mut chosen) = ([W::zeroed(); 999], [W::zeroed(); 999]);
            generate_portably(&mut portable, pattern);
            generate(&mut chosen, pattern);
            portable == chosen && chosen[1..] != chosen[..998]
        }
        use Formula::*;
        let common = Pattern {
            rank: 2,
            ranks: 5,
            reach: 3,
            base_min: 1,
            base_mask: 7,
            multiplier: 3,
            reciprocal: 1,
            dress_mask: 15,
            ..Pattern::default()
        };
        for formula in [Noise, Addend, Factor, Candidate, Reduced] {
            for mantissa_bits in [0, 3] {
                let pattern = Pattern {
                    formula,
                    mantissa_bits,
                    ..common
                };
                assert!(
                    [same::<u8>, same::<u16>, same::<u32>, same::<u64>]
                        .iter()
                        .all(|same| same(&pattern)),
                    "{pattern:?}"
                );
            }
        }
    }
}
