//! Which experts each token chooses. It is a function of the seed and the token's number, so any
//! rank can work out any other's choices.

use serde::Serialize;

use super::shape::MoeShape;
use crate::measure::tokens::{MAX_TOPK, NOWHERE};

/// How many tokens are sampled to calibrate the imbalance.
const SAMPLE: usize = 4096;
/// With a larger bias, it would take too many random draws to find experts outside rank 0.
const MAX_RANK_0_BIAS: f64 = 0.99;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gating {
    pub seed: u64,
    /// The number of tokens that rank 0 receives, divided by the mean of the other ranks.
    pub unbalanced_ratio: f64,
    /// A choice's chance of being unused.
    pub masked_ratio: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    gating: Gating,
    topk: usize,
    experts: usize,
    pub experts_per_rank: usize,
    /// The probability that a random draw picks only among rank 0's experts.
    rank_0_bias: f64,
}

pub struct Choices {
    ids: [u32; MAX_TOPK],
    weights: [f32; MAX_TOPK],
    topk: usize,
}

/// A small pseudo-random number generator.
pub struct SplitMix64(u64);

impl SplitMix64 {
    pub fn new(keys: [u64; 2]) -> Self {
        Self(Self(Self(keys[0]).next() ^ keys[1]).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    /// A uniform number in [0, 1).
    pub fn fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

impl Routing {
    pub fn new(shape: &MoeShape, ranks: usize, gating: Gating) -> Self {
        let even = Self {
            gating,
            topk: shape.topk,
            experts: shape.experts,
            experts_per_rank: shape.experts / ranks,
            rank_0_bias: 0.0,
        };
        if gating.unbalanced_ratio == 1.0 || ranks == 1 {
            return even;
        }
        let (mut low, mut high) = (0.0, MAX_RANK_0_BIAS);
        for _ in 0..12 {
            let rank_0_bias = f64::midpoint(low, high);
            let mut received = vec![0; ranks];
            for source in 0..SAMPLE {
                let choices = Self {
                    rank_0_bias,
                    ..even
                }
                .of(source);
                choices
                    .buckets(even.experts_per_rank)
                    .for_each(|rank| received[rank] += 1);
            }
            *(if imbalance(&received) > Some(gating.unbalanced_ratio) {
                &mut high
            } else {
                &mut low
            }) = rank_0_bias;
        }
        Self {
            rank_0_bias: high,
            ..even
        }
    }

    /// The choices of one token. The top k of uniform scores are k distinct experts drawn
    /// uniformly, so this draws the experts directly and computes no scores.
    pub fn of(&self, source: usize) -> Choices {
        let mut rng = SplitMix64::new([self.gating.seed, source as u64]);
        let mut choices = Choices {
            ids: [NOWHERE; MAX_TOPK],
            weights: [0.0; MAX_TOPK],
            topk: self.topk,
        };
        for choice in 0..self.topk {
            choices.ids[choice] = loop {
                let is_favoured = rng.fraction() < self.rank_0_bias;
                let id = rng.below(if is_favoured {
                    self.experts_per_rank
                } else {
                    self.experts
                }) as u32;
                if !choices.ids[..choice].contains(&id) {
                    break id;
                }
            };
        }
        for choice in 0..self.topk {
            match rng.fraction() < self.gating.masked_ratio {
                true => choices.ids[choice] = NOWHERE,
                false => choices.weights[choice] = (1.0 - rng.fraction()) as f32,
            }
        }
        choices
    }
}

impl Choices {
    pub fn ids(&self) -> &[u32] {
        &self.ids[..self.topk]
    }

    pub fn weights(&self) -> &[f32] {
        &self.weights[..self.topk]
    }

    /// Each choice that is in use, with its expert.
    pub fn used(&self) -> impl Iterator<Item = (usize, usize)> {
        let ids = self.ids().iter().enumerate();
        ids.filter(|(_, id)| **id != NOWHERE)
            .map(|(choice, &id)| (choice, id as usize))
    }

    /// The ranks or groups that the token goes to, if each has `experts_each` experts. Each is
    /// listed once, at the position of its last choice.
    pub fn buckets(&self, experts_each: usize) -> impl Iterator<Item = usize> {
        let buckets = move || self.used().map(move |(_, id)| id / experts_each);
        let is_last = move |&(index, bucket): &(usize, usize)| {
            !buckets().skip(index + 1).any(|later| later == bucket)
        };
        buckets()
            .enumerate()
            .filter(is_last)
            .map(|(_, bucket)| bucket)
    }
}

/// Rank 0's count divided by the mean of the others. `received` has the number of tokens that each
/// rank receives.
pub fn imbalance(received: &[usize]) -> Option<f64> {
    let (&first, others) = received.split_first()?;
    let mean = others.iter().sum::<usize>() as f64 / others.len() as f64;
    (!others.is_empty() && first > 0).then(|| first as f64 / mean)
}
