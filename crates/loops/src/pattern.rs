//! A buffer's contents as a function of the index, so that nothing expected has to be stored.
//!
//! The sequence is laid out in rows. Each element of the first two rows is computed from its own
//! hash. Each later element repeats one of the two in its column, chosen by a pseudo-random bit.
//! All ranks use the same bit, so a reduction preserves the choice. One hash gives the bits for 32
//! elements.
//!
//! This is the reference. `kernels/payload.cu` has the same struct and the same arithmetic, and
//! `src/measure/payload.rs` chooses the fields.

/// How an element's magnitude is computed. `base` is pseudo-random. Each element has a leader rank,
/// which changes from element to element, and `position` is this rank's distance after the leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Formula {
    /// Arbitrary bits, for data that is only moved.
    #[default]
    Noise,
    /// `(base + position) * multiplier` for the first `reach` positions, otherwise 0.
    Addend,
    /// `base` for the leader, 2 for the rest of the first `reach` positions, otherwise 1.
    Factor,
    /// For max and min: `base + reach` for the leader. The other ranks get a value that loses by up
    /// to `reach`.
    Candidate,
    /// `(base * multiplier + addend) * reciprocal >> shift`, which covers every reduction.
    Reduced,
}

/// Modifiers turn a magnitude into a value that uses more of the type's bits. All ranks apply the
/// same modifiers to an element, so a reduction preserves them. `kernels/payload.cu` calls them
/// `dress`.
pub mod modifier {
    pub const NEGATIVE: u32 = 1;
    /// Floats: times 1, 2, 4 or 8.
    pub const EXPONENT: u32 = 6;
    /// 64-bit types: times a constant that repeats the magnitude in the other half of the word.
    pub const WIDE: u32 = 8;
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Pattern {
    /// Added to a float's bits, to move the exponent from `f32`'s bias to the type's own.
    pub rebias: u64,
    /// Flips bits of every element.
    pub invert: u64,
    pub formula: Formula,
    /// The hash input of element 0.
    pub start: u32,
    pub rank: u32,
    pub ranks: u32,
    pub reach: u32,
    pub base_min: u32,
    pub base_mask: u32,
    pub multiplier: u32,
    pub addend: u32,
    pub reciprocal: u32,
    pub shift: u32,
    /// 1 if the largest candidate wins, 0 if the smallest does.
    pub maximum: u32,
    pub modifier_mask: u32,
    /// 0 for an integer.
    pub mantissa_bits: u32,
    /// By how many units in the last place an element may differ.
    pub tolerance: u32,
    /// Bytes in an element.
    pub width: u32,
}

/// Kernels use 32-bit indices. Each piece of this many elements has its own hash input, so the
/// pattern does not repeat where a 32-bit index would wrap.
pub const PIECE: usize = 1 << 30;
/// One hash chooses the rows of this many elements, with one bit for each.
pub const GROUP: usize = 32;
/// 2^32 over the golden ratio: its multiples visit every rank within a few times `ranks` steps.
const GOLDEN: u32 = 0x9e37_79b9;

/// Chris Wellons' "lowbias32" hash.
#[inline(always)]
pub fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// A part of a pattern that is short enough for 32-bit indices.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The number of elements before this piece.
    pub skipped: usize,
    /// The index of its first element, in `pattern`.
    pub first: u32,
    pub count: usize,
    pub pattern: Pattern,
}

impl Pattern {
    /// Words of arbitrary bits, for data that is only moved.
    pub fn noise(seed: u32) -> Self {
        Self {
            start: mix(seed),
            width: 8,
            ..Self::default()
        }
    }

    /// The pattern with every bit flipped. Fill a receive buffer with it, so that an element that
    /// never arrives is found to be wrong.
    pub fn inverted(self) -> Self {
        Self {
            invert: !self.invert,
            ..self
        }
    }

    /// Elements `first..first + count` of the endless sequence.
    pub fn pieces(self, first: usize, count: usize) -> impl Iterator<Item = Piece> {
        let end = first + count;
        let numbers = first / PIECE..if count == 0 { 0 } else { end.div_ceil(PIECE) };
        numbers.map(move |number| {
            let from = first.max(number * PIECE);
            let start = mix(self.start ^ mix(number as u32));
            Piece {
                skipped: from - first,
                first: (from % PIECE) as u32,
                count: end.min((number + 1) * PIECE) - from,
                pattern: Self { start, ..self },
            }
        })
    }

    /// The number of elements in a row. It is large enough for every rank to be a leader in the
    /// first row. It is also an odd number of GPU cache lines, so that data which is misplaced by a
    /// power of two lands in other columns.
    pub fn columns(&self) -> u32 {
        128 * (self.ranks.div_ceil(32).max(127) | 1)
    }

    /// One bit for each element of a group, lowest bit first. The bit says which of the first two
    /// rows the element repeats.
    #[inline(always)]
    pub fn choices(&self, group: u32) -> u32 {
        let groups = self.columns() / GROUP as u32;
        match group {
            _ if group < groups => 0,
            _ if group < 2 * groups => !0,
            _ => mix(group.wrapping_sub(self.start)),
        }
    }

    /// The bits of one element of the endless sequence.
    pub fn element(self, index: usize) -> u64 {
        let Piece { first, pattern, .. } = self.pieces(index, 1).next().expect("one element");
        let row = pattern.choices(first / GROUP as u32) >> (first % GROUP as u32) & 1;
        let drawn = row * self.columns() + first % self.columns();
        let (width, is_float) = (self.width as usize, self.mantissa_bits != 0);
        pattern.draw(self.formula, is_float, width, drawn) & (u64::MAX >> (64 - 8 * width))
    }

    /// The bits of an element in a piece's first two rows. The bits above its width are arbitrary.
    /// Three fields are passed again as arguments, so that a loop can pass constants and be
    /// vectorised.
    #[inline(always)]
    pub fn draw(&self, formula: Formula, is_float: bool, width: usize, index: u32) -> u64 {
        let x = self.start.wrapping_add(index);
        let hash = mix(x);
        let base = self.base_min.wrapping_add((hash >> 3) & self.base_mask);
        let leader = scale(x.wrapping_mul(GOLDEN), self.ranks, 32);
        let wrap = if self.rank < leader { self.ranks } else { 0 };
        let position = self.rank.wrapping_sub(leader).wrapping_add(wrap);
        let within_reach = position < self.reach;
        let mut modifier = (hash | modifier::WIDE) & self.modifier_mask;
        let magnitude = match formula {
            Formula::Noise => {
                return (u64::from(hash.wrapping_mul(GOLDEN)) << 32 | u64::from(hash))
                    ^ self.invert;
            }
            Formula::Addend if within_reach => {
                base.wrapping_add(position).wrapping_mul(self.multiplier)
            }
            Formula::Addend => 0,
            Formula::Factor if position == 0 => base,
            Formula::Factor => {
                modifier = 0;
                1 + u32::from(within_reach)
            }
            Formula::Candidate => {
                let (winner, gap) = (base.wrapping_add(self.reach), position.min(self.reach));
                match self.maximum == modifier & modifier::NEGATIVE {
                    true => winner.wrapping_add(gap),
                    false => winner.wrapping_sub(gap),
                }
            }
            Formula::Reduced => {
                let total = base.wrapping_mul(self.multiplier).wrapping_add(self.addend);
                scale(total, self.reciprocal, self.shift)
            }
        };
        self.encode(is_float, width, magnitude, modifier) ^ self.invert
    }

    #[inline(always)]
    fn encode(&self, is_float: bool, width: usize, magnitude: u32, modifier: u32) -> u64 {
        let negative = modifier & modifier::NEGATIVE;
        let exponent = (modifier & modifier::EXPONENT) >> 1;
        let wide = modifier & modifier::WIDE != 0;
        match (is_float, width) {
            (true, _) if magnitude == 0 => 0,
            (true, 8) => {
                let value = f64::from(magnitude as i32) * if wide { 2_097_153.0 } else { 1.0 };
                let bits = value.to_bits().wrapping_add(self.rebias);
                bits.wrapping_add(u64::from(exponent) << 52) | u64::from(negative) << 63
            }
            (true, _) => {
                let single = (magnitude as i32 as f32).to_bits();
                let bits = single.wrapping_shr(23u32.wrapping_sub(self.mantissa_bits));
                let bits = bits.wrapping_add(self.rebias as u32);
                let bits = bits.wrapping_add(exponent.wrapping_shl(self.mantissa_bits));
                (bits | negative << (8 * width - 1)).into()
            }
            (false, 8) => {
                let value =
                    u64::from(magnitude) | u64::from(if wide { magnitude } else { 0 }) << 32;
                (value ^ u64::from(negative).wrapping_neg()).wrapping_add(negative.into())
            }
            (false, _) => (magnitude ^ negative.wrapping_neg())
                .wrapping_add(negative)
                .into(),
        }
    }
}

#[inline(always)]
fn scale(value: u32, factor: u32, shift: u32) -> u32 {
    u64::from(value)
        .wrapping_mul(factor.into())
        .wrapping_shr(shift) as u32
}
