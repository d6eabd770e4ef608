//! The contents of rows. Each row is copied from one table of normally distributed values. The
//! offset depends on the token's number, so the receiver can compute the same row.

use std::f64::consts::TAU;

use float8::F8E4M3;
use half::bf16;

use super::routing::{Choices, SplitMix64};
use super::shape::{BLOCK, MoeShape, TokenRow};
use crate::measure::reference;
use crate::measure::tokens::MAX_TOPK;

const BLOCKS: usize = 512;
const FP8_MAX: f32 = 448.0;

pub struct Data {
    shape: MoeShape,
    values: Vec<bf16>,
    /// The first `BLOCKS` blocks of `values` in FP8. `scales` has the scale of each block.
    quantised: Vec<u8>,
    scales: Vec<f32>,
}

impl Data {
    pub fn new(shape: MoeShape, seed: u64) -> Self {
        let mut rng = SplitMix64::new([seed, u64::MAX]);
        let normal = |_| {
            let radius = (-2.0 * (1.0 - rng.fraction()).ln()).sqrt();
            bf16::from_f64(radius * (TAU * rng.fraction()).cos())
        };
        let values = Vec::from_iter((0..BLOCKS * BLOCK + shape.hidden).map(normal));
        let (mut quantised, mut scales) = (Vec::new(), Vec::new());
        for block in values.chunks(BLOCK).take(BLOCKS) {
            let scale = block
                .iter()
                .map(|value| value.to_f32().abs())
                .fold(1e-4, f32::max)
                / FP8_MAX;
            quantised.extend(
                block
                    .iter()
                    .map(|value| F8E4M3::from_f32(value.to_f32() / scale).to_bits()),
            );
            scales.push(scale);
        }
        Self {
            shape,
            values,
            quantised,
            scales,
        }
    }

    /// Write a token's row. Each `round` gives a different payload.
    pub fn token(
        &self,
        source: usize,
        choices: &Choices,
        round: u64,
        layout: TokenRow,
        row: &mut [u8],
    ) {
        let mut rng = SplitMix64::new([round, source as u64]);
        let (payload, rest) = row.split_at_mut(layout.scales_at);
        let (width, is_fp8) = (layout.datatype.width(), layout.datatype.is_fp8());
        let table = if is_fp8 {
            &self.quantised
        } else {
            bytemuck::cast_slice(&self.values)
        };
        rest.fill(0);
        for (index, part) in payload.chunks_mut(BLOCK * width).enumerate() {
            let block = rng.below(BLOCKS);
            place(part, 0, &table[block * BLOCK * width..][..part.len()]);
            if is_fp8 {
                place(rest, 4 * index, &[self.scales[block]]);
            }
        }
        place(row, layout.ids_at, choices.ids());
        place(row, layout.weights_at, choices.weights());
        place(row, layout.source_at, &[source as u32]);
    }

    /// An expert's output for a token.
    fn output(&self, source: usize, choice: usize) -> &[bf16] {
        let start = SplitMix64::new([!(choice as u64), source as u64]).below(BLOCKS * BLOCK);
        &self.values[start..][..self.shape.hidden]
    }

    fn bias(&self, source: usize, index: usize) -> &[bf16] {
        self.output(source, MAX_TOPK + index)
    }

    pub fn bias_row(&self, source: usize, index: usize, row: &mut [u8]) {
        row.fill(0);
        place(row, 0, self.bias(source, index));
    }

    /// What these experts return for a token: their sum, and the weights of their choices.
    pub fn expert_output(
        &self,
        source: usize,
        choices: &Choices,
        experts: &std::ops::Range<usize>,
        row: &mut [u8],
    ) {
        row.fill(0);
        let mut outputs = Vec::new();
        for (choice, _) in choices.used().filter(|(_, id)| experts.contains(id)) {
            outputs.push(self.output(source, choice));
            place(
                row,
                self.shape.sum_row().weights_at + 4 * choice,
                &[choices.weights()[choice]],
            );
        }
        place(row, 0, &reference::sum(&outputs, self.shape.hidden));
    }

    /// The expected result of a combine. `levels` has the number of experts per rank, and then per
    /// group if there are several groups. Each level adds its terms in the order of the choices. A
    /// partial sum takes the position of its last choice.
    pub fn combined(&self, source: usize, choices: &Choices, levels: &[usize], row: &mut [u8]) {
        let sum = |rows: Vec<&[bf16]>| reference::sum(&rows, self.shape.hidden);
        let mut terms = Vec::from_iter(
            choices
                .used()
                .map(|(choice, id)| (id, self.output(source, choice).to_vec())),
        );
        for &each in levels {
            let in_bucket = |bucket| {
                terms
                    .iter()
                    .filter(move |(id, _)| id / each == bucket)
                    .map(|(_, values)| &values[..])
            };
            terms = choices
                .buckets(each)
                .map(|bucket| (bucket * each, sum(in_bucket(bucket).collect())))
                .collect();
        }
        let biases = (0..self.shape.biases).map(|index| self.bias(source, index));
        row.fill(0);
        place(
            row,
            0,
            &sum(biases
                .chain(terms.iter().map(|(_, values)| &values[..]))
                .collect()),
        );
        place(row, self.shape.sum_row().weights_at, choices.weights());
    }
}

fn place<T: bytemuck::Pod>(row: &mut [u8], at: usize, values: &[T]) {
    row[at..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
}
