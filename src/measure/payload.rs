//! Inputs whose reduction is known in closed form, at any rank count and in any order.
//!
//! Magnitudes are whole numbers, and their total stays in the range in which the type holds every
//! whole number exactly. So no partial result rounds, wraps or saturates. If a type is too narrow
//! for a term from every rank, different ranks contribute to different elements.

use super::number;
use super::pattern::{Formula, Pattern, mix, modifier};
use crate::record::{DataType, Op};

/// What a part of a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// This rank's input to the reduction.
    Contribution(usize),
    Reduction,
    /// Data that is only moved. Blocks with different numbers differ.
    Block(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Payload {
    pub datatype: DataType,
    pub op: Op,
    pub ranks: usize,
    pub seed: u32,
}

impl Payload {
    pub fn pattern(&self, content: Content) -> Pattern {
        match content {
            Content::Contribution(rank) => self.reduction(rank).0,
            Content::Reduction => self.reduction(0).1,
            Content::Block(number) => Pattern {
                start: mix(mix(self.seed).wrapping_add(number as u32)) ^ (number >> 32) as u32,
                width: self.datatype.width() as u32,
                ..Pattern::default()
            },
        }
    }

    /// The input of `rank`, and the result.
    fn reduction(&self, rank: usize) -> (Pattern, Pattern) {
        let (common, limit) = (self.common(rank), self.exact_limit());
        let ranks = common.ranks;
        let both = |formula, reach, bases: u32, base_min| {
            let input = Pattern {
                formula,
                reach,
                base_min,
                base_mask: (1 << bases.ilog2()) - 1,
                ..common
            };
            let formula = Formula::Reduced;
            (input, Pattern { formula, ..input })
        };
        match self.op {
            Op::Prod => {
                let reach = ranks.min(limit.ilog2() / 2 + 1);
                let (input, mut result) =
                    both(Formula::Factor, reach, (limit >> (reach - 1)) - 1, 2);
                result.multiplier = 1 << (reach - 1);
                (input, result)
            }
            Op::Max | Op::Min => {
                let reach = (ranks - 1).min(limit / 4);
                let (input, mut result) = both(Formula::Candidate, reach, limit - 2 * reach, 1);
                result.addend = reach;
                (input, result)
            }
            Op::Avg if common.mantissa_bits != 0 => {
                // With two fraction bits, 5/n would be within the tolerance of 3/n.
                let terms = if common.mantissa_bits > 2 { 2 } else { 1 };
                let (input, result) = both(Formula::Addend, ranks.min(terms), 1, 1);
                self.floating_average(input, result)
            }
            Op::Sum | Op::Avg | Op::Mulsum => {
                let reach = ranks.min(limit.isqrt());
                let positions = reach * (reach - 1) / 2;
                let (mut input, mut result) =
                    both(Formula::Addend, reach, (limit - positions) / reach, 1);
                (result.multiplier, result.addend) = (reach, positions);
                if self.op == Op::Mulsum {
                    // After the library's premultiplication every rank's term is doubled.
                    input.multiplier = 2 / Op::premultiplier(rank);
                    result.reciprocal = 2;
                }
                if self.op == Op::Avg {
                    // Exact division of totals below 2^31 (Granlund and Montgomery, 1994).
                    result.shift = 31 + ranks.next_power_of_two().ilog2();
                    result.reciprocal = (1u64 << result.shift).div_ceil(ranks.into()) as u32;
                }
                (input, result)
            }
        }
    }

    /// NCCL multiplies each input by a rounded 1/n and then sums, rounding at every step. With
    /// only the terms 1 and 2 the products are exact and the sum rounds once, which keeps the
    /// result within 2 ULP however many ranks there are.
    fn floating_average(&self, mut input: Pattern, mut result: Pattern) -> (Pattern, Pattern) {
        let encode = |value| number::encode(self.datatype, value);
        let share = 1.0 / self.ranks as f64;
        let total = if input.reach == 1 { 1.0 } else { 3.0 };
        let is_subnormal = encode(share) >> input.mantissa_bits == 0;
        if is_subnormal {
            // A subnormal cannot be scaled through its exponent, and the sign of a zero is not
            // predictable.
            input.modifier_mask = 0;
        }
        result.modifier_mask = input.modifier_mask;
        // The formula gives a magnitude of 1. Adding this difference turns its bits into those of
        // the average.
        let to_average = encode(total * share).wrapping_sub(encode(1.0));
        result.rebias = result.rebias.wrapping_add(to_average);
        // If 1/n is exact, nothing rounds. No tolerance is given then, because in FP8 it could hide
        // a wrong term.
        if is_subnormal || !self.ranks.is_power_of_two() {
            result.tolerance = 2;
        }
        (input, result)
    }

    fn common(&self, rank: usize) -> Pattern {
        let datatype = self.datatype;
        let mantissa_bits = datatype.mantissa_bits();
        let when = |condition, bits| if condition { bits } else { 0 };
        Pattern {
            rebias: match mantissa_bits {
                Some(bits @ ..=23) => number::encode(datatype, 1.0).wrapping_sub(127 << bits),
                _ => 0,
            },
            start: mix(self.seed),
            rank: rank as u32,
            ranks: self.ranks as u32,
            multiplier: 1,
            reciprocal: 1,
            maximum: (self.op == Op::Max).into(),
            modifier_mask: when(datatype.is_signed(), modifier::NEGATIVE)
                | when(mantissa_bits.is_some(), modifier::EXPONENT)
                | when(datatype.width() == 8 && self.op != Op::Avg, modifier::WIDE),
            mantissa_bits: mantissa_bits.unwrap_or(0),
            width: datatype.width() as u32,
            ..Pattern::default()
        }
    }

    /// The largest total of magnitudes. Twice it is below 2^31, which kernels rely on.
    fn exact_limit(&self) -> u32 {
        const CEILING: u32 = (1 << 30) - 1;
        // Doubling costs a float no precision, but uses one bit of an integer.
        let doubling = u32::from(self.op == Op::Mulsum);
        match (self.datatype, self.datatype.mantissa_bits()) {
            (DataType::Int8, _) => 127 >> doubling,
            (DataType::Uint8, _) => 255 >> doubling,
            (_, Some(bits @ ..=23)) => 2 << bits,
            _ => CEILING,
        }
    }
}

#[cfg(test)]
mod faults;
#[cfg(test)]
mod tests;
