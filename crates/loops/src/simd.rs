//! Fill and verify host memory. The loops are portable Rust that the compiler vectorises: for
//! NEON on aarch64, and on x86-64 a second time for AVX2, which is chosen at run time.

use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;

use super::pattern::{Formula, GROUP, Pattern, Piece};

/// The outcome of a comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub wrong: u64,
    /// The index of the first wrong element.
    pub first: Option<usize>,
}

/// Write the pattern's elements from `first` on. `bytes` must be aligned for them.
pub fn fill(bytes: &mut [u8], pattern: Pattern, first: usize) {
    vectorised(
        #[inline(always)]
        || fill_portably(bytes, pattern, first),
    );
}

/// Compare with what `fill` would write.
pub fn verify(bytes: &[u8], pattern: Pattern, first: usize) -> Tally {
    vectorised(
        #[inline(always)]
        || verify_portably(bytes, pattern, first),
    )
}

/// Run `work` with AVX2 if the CPU has it. This affects only the code that is inlined into `work`.
fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has AVX2.
        return unsafe { avx2(work) };
    }
    work()
}

#[inline(always)]
fn fill_portably(bytes: &mut [u8], pattern: Pattern, first: usize) {
    match pattern.width {
        1 => fill_words::<u8>(bytes, pattern, first),
        2 => fill_words::<u16>(bytemuck::cast_slice_mut(bytes), pattern, first),
        4 => fill_words::<u32>(bytemuck::cast_slice_mut(bytes), pattern, first),
        _ => fill_words::<u64>(bytemuck::cast_slice_mut(bytes), pattern, first),
    }
}

#[inline(always)]
fn verify_portably(bytes: &[u8], pattern: Pattern, first: usize) -> Tally {
    match pattern.width {
        1 => verify_words::<u8>(bytes, pattern, first),
        2 => verify_words::<u16>(bytemuck::cast_slice(bytes), pattern, first),
        4 => verify_words::<u32>(bytemuck::cast_slice(bytes), pattern, first),
        _ => verify_words::<u64>(bytemuck::cast_slice(bytes), pattern, first),
    }
}

trait Word:
    Pod + Ord + Into<u64> + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
    /// For each byte, its bits as words of all ones or all zeros.
    const MASKS: &[[Self; 8]; 256];

    fn truncate(bits: u64) -> Self;

    fn distance(self, other: Self) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {
            const MASKS: &[[Self; 8]; 256] = &{
                let (mut masks, mut bit) = ([[0; 8]; 256], 0);
                while bit < 8 * 256 {
                    masks[bit / 8][bit % 8] = ((bit / 8) >> (bit % 8) & 1) as Self * Self::MAX;
                    bit += 1;
                }
                masks
            };

            #[inline(always)]
            fn truncate(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn distance(self, other: Self) -> Self {
                self.abs_diff(other)
            }
        }
    )*};
}
words!(u8, u16, u32, u64);

#[inline(always)]
fn fill_words<W: Word>(words: &mut [W], pattern: Pattern, first: usize) {
    for piece in pattern.pieces(first, words.len()) {
        let mut groups = Groups::new(piece);
        let (head, rest) = words[piece.skipped..][..piece.count].split_at_mut(groups.head);
        let (body, tail) = rest.as_chunks_mut();
        if !head.is_empty() {
            head.copy_from_slice(&groups.next()[piece.first as usize % GROUP..][..head.len()]);
        }
        for group in body {
            *group = groups.next();
        }
        tail.copy_from_slice(&groups.next()[..tail.len()]);
    }
}

#[inline(always)]
fn verify_words<W: Word>(words: &[W], pattern: Pattern, first: usize) -> Tally {
    let (mut tally, tolerance) = (Tally::default(), W::truncate(pattern.tolerance.into()));
    for piece in pattern.pieces(first, words.len()) {
        let mut groups = Groups::new(piece);
        let (head, rest) = words[piece.skipped..][..piece.count].split_at(groups.head);
        let (body, tail) = rest.as_chunks::<GROUP>();
        let mut index = piece.skipped;
        if !head.is_empty() {
            let expected = &groups.next()[piece.first as usize % GROUP..];
            tally.add(index, head, expected, tolerance);
            index += head.len();
        }
        for found in body {
            let expected = groups.next();
            let mut differences = W::zeroed();
            for lane in 0..GROUP {
                differences = differences | found[lane] ^ expected[lane];
            }
            if differences != W::zeroed() {
                tally.add(index, found, &expected, tolerance);
            }
            index += GROUP;
        }
        tally.add(index, tail, &groups.next(), tolerance);
    }
    tally
}

impl Tally {
    /// `index` is that of the first element of `found`.
    #[inline(always)]
    fn add<W: Word>(&mut self, index: usize, found: &[W], expected: &[W], tolerance: W) {
        let is_wrong = |(found, expected): (&W, &W)| found.distance(*expected) > tolerance;
        let pairs = || found.iter().zip(expected);
        if pairs().fold(false, |any, pair| any | is_wrong(pair)) {
            self.wrong += pairs().filter(|&pair| is_wrong(pair)).count() as u64;
            let lane = || pairs().position(is_wrong);
            self.first = self.first.or_else(|| Some(index + lane()?));
        }
    }
}

/// Yields a piece's elements one group at a time, starting with the group that holds its first
/// element.
struct Groups<W> {
    pattern: Pattern,
    /// The elements of the piece that come before its first whole group.
    head: usize,
    /// The first two rows, reduced to the columns that the piece uses, in the order in which it
    /// uses them.
    rows: [Vec<[W; GROUP]>; 2],
    /// The next group's index in `rows`, and its number in the pattern.
    place: usize,
    number: u32,
}

impl<W: Word> Groups<W> {
    #[inline(always)]
    fn new(piece: Piece) -> Self {
        let (pattern, first) = (piece.pattern, piece.first as usize);
        let (columns, end) = (pattern.columns() as usize, first + piece.count);
        let groups = (end.div_ceil(GROUP) - first / GROUP).min(columns / GROUP);
        let column = (first - first % GROUP) % columns;
        let mut rows = [(); 2].map(|()| vec![[W::zeroed(); GROUP]; groups]);
        let needed = if end > columns { 2 } else { 1 };
        for (number, row) in rows.iter_mut().enumerate().take(needed) {
            let (words, start) = (row.as_flattened_mut(), number * columns);
            let (words, wrapped) = words.split_at_mut(words.len().min(columns - column));
            draw(words, &pattern, (start + column) as u32);
            draw(wrapped, &pattern, start as u32);
        }
        Self {
            pattern,
            head: (first.next_multiple_of(GROUP) - first).min(piece.count),
            rows,
            place: 0,
            number: (first / GROUP) as u32,
        }
    }

    #[inline(always)]
    fn next(&mut self) -> [W; GROUP] {
        let [upper, lower] = [&self.rows[0][self.place], &self.rows[1][self.place]];
        let choices = self.pattern.choices(self.number);
        self.number += 1;
        self.place += 1;
        if self.place == self.rows[0].len() {
            self.place = 0;
        }
        let masks = choices
            .to_le_bytes()
            .map(|byte| W::MASKS[usize::from(byte)]);
        let mut group = [W::zeroed(); GROUP];
        for (lane, &mask) in masks.as_flattened().iter().enumerate() {
            group[lane] = upper[lane] ^ (upper[lane] ^ lower[lane]) & mask;
        }
        group
    }
}

/// Elements of the first two rows, from `first` on.
fn draw<W: Word>(words: &mut [W], pattern: &Pattern, first: u32) {
    vectorised(
        #[inline(always)]
        || draw_portably(words, pattern, first),
    );
}

#[inline(always)]
fn draw_portably<W: Word>(words: &mut [W], pattern: &Pattern, first: u32) {
    #[inline(always)]
    fn each<W: Word>(words: &mut [W], pattern: &Pattern, formula: Formula, is_float: bool) {
        let mut index = 0u32;
        for word in words {
            *word = W::truncate(pattern.draw(formula, is_float, size_of::<W>(), index));
            index = index.wrapping_add(1);
        }
    }
    let pattern = &Pattern {
        start: pattern.start.wrapping_add(first),
        ..*pattern
    };
    // Each case has its own loop, so that no branch on the case is left inside it.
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
            draw_portably(&mut portable, pattern, 5);
            draw(&mut chosen, pattern, 5);
            let draws_alike = portable == chosen;
            let (width, first) = (size_of::<W>() as u32, 100_001);
            let pattern = Pattern { width, ..*pattern };
            fill_portably(bytemuck::cast_slice_mut(&mut portable), pattern, first);
            fill(bytemuck::cast_slice_mut(&mut chosen), pattern, first);
            let tally = verify_portably(bytemuck::cast_slice(&chosen), pattern, first);
            draws_alike && portable == chosen && tally.wrong == 0 && chosen[1..] != chosen[..998]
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
            modifier_mask: 15,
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
