//! Tests the sampling of pairs together with the verdict on them.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::Topology;
use crate::record::{
    Backend, Benchmark, Code, CopyCase, End, Family, Gpu, GpuState, Rank, Record, Row, Suspect,
};
use crate::verdict::copies;

/// Each GPU is a host, named by its rank. Returns the suspects, and whether anything is unjudged.
fn judged(
    gpus: usize,
    pairs: usize,
    is_slow: impl Fn(usize, usize) -> bool,
) -> (Vec<Suspect>, bool) {
    let row = |(a, b)| Row {
        bytes: 512 << 20,
        src: Some(End::Rank(a)),
        dst: Some(End::Rank(b)),
        algbw_gb_s: Some(if is_slow(a, b) { 400.0 } else { 780.0 } + ((7 * a + b) % 20) as f64),
        ..Row::default()
    };
    let name = "multinode_device_to_device_memcpy_write_ce";
    let record = Record {
        ranks: Vec::from_iter((0..gpus).map(|rank| Rank {
            host: rank.to_string(),
            gpu: Some(Gpu::default()),
            ..Rank::default()
        })),
        gpus: Vec::from_iter((0..gpus).map(|rank| GpuState {
            host: rank.to_string(),
            ..GpuState::default()
        })),
        benchmarks: vec![Benchmark {
            rows: Topology::sampled(gpus, pairs)
                .measured_pairs()
                .into_iter()
                .map(row)
                .collect(),
            ..Benchmark::new(
                name,
                Family::copies(name, CopyCase::default()),
                Backend::Cuda,
                gpus,
            )
        }],
        ..Record::default()
    };
    let (findings, suspects) = copies::judge(&record);
    (
        suspects,
        findings
            .iter()
            .any(|finding| finding.code == Code::Unjudged),
    )
}

fn named(suspects: &[Suspect]) -> BTreeSet<usize> {
    suspects
        .iter()
        .filter_map(|suspect| suspect.host.as_ref()?.parse().ok())
        .collect()
}

#[test]
fn a_gpu_is_not_blamed_for_its_partners() {
    let pairs = Topology::sampled(72, 8 * 72).measured_pairs();
    let partners = pairs.iter().filter(|pair| pair.0 == 0).map(|pair| pair.1);
    let slow = BTreeSet::from_iter(partners.take(6));
    let (suspects, _) = judged(72, 8 * 72, |a, b| slow.contains(&a) || slow.contains(&b));
    assert_eq!(named(&suspects), slow);
}

proptest! {
    #![proptest_config(crate::seeded(48))]
    #[test]
    fn eight_partners_name_exactly_the_slow_gpus_of_a_rack(
        slow in prop::collection::btree_set(0..72usize, 0..=6),
        sides in 1..4u8,
    ) {
        let is_slow = |a, b| (sides & 1 != 0 && slow.contains(&a)) || (sides & 2 != 0 && slow.contains(&b));
        let (suspects, is_unjudged) = judged(72, 8 * 72, is_slow);
        prop_assert_eq!((named(&suspects), suspects.len(), is_unjudged), (slow.clone(), slow.len(), false));
    }

    #[test]
    fn a_sample_with_fast_and_slow_pairs_never_passes_or_blames_a_link_for_its_gpu(
        slow in prop::collection::btree_set(0..16usize, 1..=8),
        pairs in 8..40usize,
    ) {
        let is_slow = |a, b| slow.contains(&a) || slow.contains(&b);
        let measured = Topology::sampled(16, pairs).measured_pairs();
        prop_assume!(measured.iter().any(|&(a, b)| !is_slow(a, b)));
        let (suspects, is_unjudged) = judged(16, pairs, is_slow);
        prop_assert!(is_unjudged || !suspects.is_empty());
        prop_assert!(suspects.iter().all(|suspect| suspect.path.is_none()));
        prop_assert!(named(&suspects).is_subset(&slow));
    }

    #[test]
    fn no_sample_that_covers_a_slow_gpu_passes_it_or_blames_another(gpus in 5..40usize, at: usize, more in 0..80usize) {
        let (slow, pairs) = (at % gpus, gpus.div_ceil(2) + more);
        let (suspects, is_unjudged) = judged(gpus, pairs, |a, b| a == slow || b == slow);
        prop_assert!(is_unjudged || !suspects.is_empty());
        prop_assert!(named(&suspects).iter().all(|&gpu| gpu == slow));
        for path in suspects.iter().filter_map(|suspect| suspect.path.as_ref()) {
            prop_assert!(path.iter().any(|end| end.host == slow.to_string()));
        }
        let (suspects, is_unjudged) = judged(gpus, pairs, |_, _| false);
        prop_assert!(suspects.is_empty() && !is_unjudged);
    }
}
