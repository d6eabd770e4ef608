//! The GPUs of a case, and the pairs of them that are measured.

use crate::measure::pattern::mix;

#[derive(Clone, Debug)]
pub struct Topology {
    /// `peers[a][b]` is true if GPUs a and b can access each other's memory.
    pub peers: Vec<Vec<bool>>,
    /// If this is set, pairwise cases measure only these pairs.
    pub chosen: Option<Vec<(usize, usize)>>,
}

impl Topology {
    pub fn complete(gpus: usize) -> Self {
        Self {
            peers: (0..gpus)
                .map(|a| (0..gpus).map(|b| a != b).collect())
                .collect(),
            chosen: None,
        }
    }

    /// Choose `pairs` ordered pairs. The choice is the same for every rank and every run. In each
    /// round, every GPU is paired with the GPU at a fixed distance, so all GPUs are source and
    /// destination equally often. The first half of the first round already covers every GPU.
    pub fn sampled(gpus: usize, pairs: usize) -> Self {
        let mut distances = Vec::from_iter(1..gpus);
        // Shuffle the distances, so that a GPU's partners are not all on one host.
        distances.sort_by_key(|&distance| (distance != gpus / 2, mix(distance as u32)));
        let round = |distance| (0..gpus).map(move |gpu| (gpu, (gpu + distance) % gpus));
        let mut chosen = Vec::from_iter(distances.into_iter().flat_map(round).take(pairs));
        chosen.sort_unstable();
        Self {
            chosen: Some(chosen),
            ..Self::complete(gpus)
        }
    }

    pub fn peers_of(&self, gpu: usize) -> impl Iterator<Item = usize> {
        (0..self.peers.len()).filter(move |&peer| self.peers[gpu][peer])
    }

    /// All ordered pairs that have peer access.
    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.peers.len()).flat_map(|gpu| self.peers_of(gpu).map(move |peer| (gpu, peer)))
    }

    pub fn measured_pairs(&self) -> Vec<(usize, usize)> {
        let mut pairs = self
            .chosen
            .clone()
            .unwrap_or_else(|| self.pairs().collect());
        pairs.retain(|&(a, b)| self.peers[a][b]);
        pairs
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn a_sample_is_of_distinct_pairs_and_shared_out_evenly(gpus in 2..80usize, share in 0.0..1.1f64) {
            let all = gpus * (gpus - 1);
            for asked in [gpus.div_ceil(2), (share * all as f64) as usize] {
                let pairs = Topology::sampled(gpus, asked).measured_pairs();
                prop_assert_eq!(BTreeSet::from_iter(&pairs).len(), asked.min(all));
                for gpu in 0..gpus {
                    let rows = pairs.iter().filter(|pair| pair.0 == gpu).count();
                    let columns = pairs.iter().filter(|pair| pair.1 == gpu).count();
                    let even = pairs.len() / gpus..=pairs.len().div_ceil(gpus);
                    prop_assert!(even.contains(&rows) && even.contains(&columns));
                    prop_assert!(rows + columns > 0 || 2 * asked < gpus);
                }
            }
        }
    }
}
