//! A buffer's contents as a function of the index, so that nothing expected has to be stored.
//!
//! The sequence is laid out in rows. Each element of the first two is drawn from a hash of its own.
//! Each later one repeats one of the two in its column, as a pseudo-random bit says. All ranks take
//! the same bit, so the choice passes through a reduction, and one hash serves 32 elements.
//!
//! This is the reference. `kernels/payload.cu` has the same struct and the same arithmetic, and
//! `src/measure/payload.rs` chooses the fields.

/// How an element's magnitude comes about. `base` is pseudo-random, and `position` is how far the
/// rank lies after the element's leader, a role that passes from rank to rank.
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
    /// `base + reach` for the leader, and up to `reach` on the losing side of it for the others.
    Candidate,
    /// `(base * multiplier + addend) * reciprocal >> shift`, which covers every reduction.
    Reduced,
}

/// An element's "dress" turns a magnitude into a value that uses more of the type's bits. All
/// ranks' inputs wear the same one, so it passes through the reduction.
pub mod dress {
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
    pub dress_mask: u32,
    /// 0 for an integer.
    pub mantissa_bits: u32,
    /// By how many units in the last place an element may differ.
    pub tolerance: u32,
    /// Bytes in an element.
    pub width: u32,
}

/// Kernels index with 32 bits. Each stretch of this many elements has its own hash input, so the
/// pattern does not repeat where a 32-bit index would wrap.
pub const PIECE: usize = 1 << 30;
/// So many elements choose their rows by the bits of one hash.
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

/// A stretch of a pattern that a 32-bit index covers.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Elements before it.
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

    /// What to write where this pattern should arrive: an element left untouched is then wrong.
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

    /// Elements in a row: enough for every rank to lead in the first. It is an odd number of a GPU's
    /// cache lines, so that data which is a power of two out of place lands in other columns.
    pub fn columns(&self) -> u32 {
        128 * (self.ranks.div_ceil(32).max(127) | 1)
    }

    /// For each element of a piece's group, from the lowest bit up, the row that it is taken from.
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

    /// The bits of an element of a piece's first two rows, with rubbish above its width. The caller
    /// repeats three fields as arguments, so that a loop can pass constants and be vectorised.
    #[inline(always)]
    pub fn draw(&self, formula: Formula, is_float: bool, width: usize, index: u32) -> u64 {
        let x = self.start.wrapping_add(index);
        let hash = mix(x);
        let base = self.base_min.wrapping_add((hash >> 3) & self.base_mask);
        let leader = scale(x.wrapping_mul(GOLDEN), self.ranks, 32);
        let wrap = if self.rank < leader { self.ranks } else { 0 };
        let position = self.rank.wrapping_sub(leader).wrapping_add(wrap);
        let within_reach = position < self.reach;
        let mut dress = (hash | dress::WIDE) & self.dress_mask;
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
                dress = 0;
                1 + u32::from(within_reach)
            }
            Formula::Candidate => {
                let (winner, gap) = (base.wrapping_add(self.reach), position.min(self.reach));
                match self.maximum == dress & dress::NEGATIVE {
                    true => winner.wrapping_add(gap),
                    false => winner.wrapping_sub(gap),
                }
            }
            Formula::Reduced => {
                let total = base.wrapping_mul(self.multiplier).wrapping_add(self.addend);
                scale(total, self.reciprocal, self.shift)
            }
        };
        self.encode(is_float, width, magnitude, dress) ^ self.invert
    }

    #[inline(always)]
    fn encode(&self, is_float: bool, width: usize, magnitude: u32, dress: u32) -> u64 {
        let negative = dress & dress::NEGATIVE;
        let exponent = (dress & dress::EXPONENT) >> 1;
        let wide = dress & dress::WIDE != 0;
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
