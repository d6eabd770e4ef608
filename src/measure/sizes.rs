//! The sizes of a sweep, and how much of a machine's memory they may take.

use std::iter::successors;

const GIB: usize = 1 << 30;

/// From `min` to `max` inclusive: times `factor` if that is above 1, otherwise plus `step`.
pub fn sweep(min: usize, max: usize, step: usize, factor: usize) -> impl Iterator<Item = usize> {
    let next = move |&size: &usize| {
        let next = match factor {
            0 | 1 => size.checked_add(step)?,
            _ => size.checked_mul(factor)?.max(1),
        };
        (next > size).then_some(next)
    };
    successors(Some(min), next).take_while(move |&size| size <= max)
}

/// nccl-tests' cap on `-e`. It leaves room for a third buffer that busbw does not need. busbw uses
/// the same cap so that both sweeps end at the same size.
pub fn gpu_cap(total_bytes: usize, checking: bool) -> usize {
    let reserve = (total_bytes.div_ceil(16 * GIB).min(4) + 1) * GIB;
    total_bytes.saturating_sub(reserve) / if checking { 3 } else { 2 }
}

/// The cap for each of `processes` that share a host: two buffers, and the same again for the
/// temporary copies that MPI's reductions make.
pub fn host_cap(available_bytes: usize, processes: usize) -> usize {
    const PROCESS_OVERHEAD: usize = 64 << 20;
    (available_bytes / processes).saturating_sub(PROCESS_OVERHEAD) / 4
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sweeps_multiply_or_add_and_always_end() {
        let sizes = |min, max, step, factor| sweep(min, max, step, factor).collect::<Vec<_>>();
        assert_eq!(sizes(8, 100, 1, 3), [8, 24, 72]);
        assert_eq!(sizes(8, 28, 10, 1), [8, 18, 28]);
        assert_eq!(sizes(0, 4, 1, 2), [0, 1, 2, 4]);
        assert_eq!(sizes(8, 8, 0, 1), [8]);
        assert_eq!(sizes(1 << 63, usize::MAX, 1, 2), [1 << 63]);
    }

    #[test]
    fn the_gpu_cap_is_that_of_nccl_tests() {
        assert_eq!(gpu_cap(80 * GIB, true), 25 * GIB);
        assert_eq!(gpu_cap(17 * GIB, false), 7 * GIB);
        assert_eq!(gpu_cap(GIB, true), 0);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]
        #[test]
        fn sizes_rise_within_their_bounds(min: usize, max: usize, step: usize, factor in 0..9usize) {
            let sizes: Vec<_> = sweep(min, max, step, factor).take(100).collect();
            prop_assert_eq!(sizes.first(), (min <= max).then_some(&min));
            prop_assert!(sizes.windows(2).all(|pair| pair[0] < pair[1] && pair[1] <= max));
        }
    }
}
