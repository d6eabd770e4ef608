//! Which experts each token chooses. It is a function of the seed and the token's number, so any
//! rank can work out any other's choices.

use serde::Serialize;

use super::shape::Shape;
use crate::measure::tokens::{MAX_TOPK, NOWHERE};

/// Tokens by which the imbalance is set.
const SAMPLE: usize = 4096;
/// Above this, finding experts outside rank 0 would take too many draws.
const MAX_FAVOUR: f64 = 0.99;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gating {
    pub seed: u64,
    /// Rank 0's received tokens over the mean of the others'.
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
    /// The chance that a draw is among rank 0's experts alone.
    favour: f64,
}

pub struct Choices {
    ids: [u32; MAX_TOPK],
    weights: [f32; MAX_TOPK],
    topk: usize,
}

/// SplitMix64.
pub struct Draws(u64);

impl Draws {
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

    /// From 0 up to 1, without the 1.
    pub fn fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

impl Routing {
    pub fn new(shape: &Shape, ranks: usize, gating: Gating) -> Self {
        let even = Self {
            gating,
            topk: shape.topk,
            experts: shape.experts,
            experts_per_rank: shape.experts / ranks,
            favour: 0.0,
        };
        if gating.unbalanced_ratio == 1.0 || ranks == 1 {
            return even;
        }
        let (mut low, mut high) = (0.0, MAX_FAVOUR);
        for _ in 0..12 {
            let favour = f64::midpoint(low, high);
            let mut received = vec![0; ranks];
            for source in 0..SAMPLE {
                let choices = Self { favour, ..even }.of(source);
                choices
                    .buckets(even.experts_per_rank)
                    .for_each(|rank| received[rank] += 1);
            }
            *(if imbalance(&received) > Some(gating.unbalanced_ratio) {
                &mut high
            } else {
                &mut low
            }) = favour;
        }
        Self {
            favour: high,
            ..even
        }
    }

    /// The best of uniform scores are distinct experts drawn evenly, so no score is made.
    pub fn of(&self, source: usize) -> Choices {
        let mut draws = Draws::new([self.gating.seed, source as u64]);
        let mut choices = Choices {
            ids: [NOWHERE; MAX_TOPK],
            weights: [0.0; MAX_TOPK],
            topk: self.topk,
        };
        for choice in 0..self.topk {
            choices.ids[choice] = loop {
                let is_favoured = draws.fraction() < self.favour;
                let id = draws.below(if is_favoured {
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
            match draws.fraction() < self.gating.masked_ratio {
                true => choices.ids[choice] = NOWHERE,
                false => choices.weights[choice] = (1.0 - draws.fraction()) as f32,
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

    /// The ranks or groups that the token goes to, when each has so many experts. Each comes once,
    /// at its last choice.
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

/// Of the tokens that each rank receives.
pub fn imbalance(received: &[usize]) -> Option<f64> {
    let (&first, others) = received.split_first()?;
    let mean = others.iter().sum::<usize>() as f64 / others.len() as f64;
    (!others.is_empty() && first > 0).then(|| first as f64 / mean)
}
