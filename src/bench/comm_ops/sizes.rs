//! The sizes of a sweep, and which ranks a split, shrink or grow leaves together.

use std::ops::Range;

use crate::record::{CommOperation, CommOps, RankStep};

/// One step of the sweep. It runs on the job's first `ranks` ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub ranks: usize,
    /// The first `kept` ranks form one part of a split, remain after a shrink, or exist before a
    /// grow.
    pub kept: usize,
}

impl Size {
    /// The ranks of each communicator whose creation is timed.
    pub fn groups(self, operation: CommOperation) -> Vec<Range<usize>> {
        let Self { ranks, kept } = self;
        let (first, second) = match operation {
            CommOperation::Init | CommOperation::Grow => (0..ranks, 0..0),
            CommOperation::Split => (0..kept, kept..ranks),
            CommOperation::Shrink => (0..kept, 0..0),
        };
        Vec::from_iter([first, second].into_iter().filter(|part| !part.is_empty()))
    }
}

/// Sizes at which the operation cannot be made are left out.
pub fn sizes(settings: &CommOps, job_ranks: usize) -> Vec<Size> {
    let first = settings.first_ranks.unwrap_or(job_ranks).min(job_ranks);
    let sizes = sweep(first, settings.last_ranks.min(job_ranks), settings.sweep).map(|ranks| {
        let kept = kept(ranks, settings.resize);
        Size { ranks, kept }
    });
    let is_possible = |&Size { ranks, kept }: &Size| match settings.operation {
        CommOperation::Init => true,
        CommOperation::Split => ranks > 1,
        CommOperation::Shrink | CommOperation::Grow => (1..ranks).contains(&kept),
    };
    sizes.filter(is_possible).collect()
}

/// The sizes from `first` to `last`, rising or falling by at least one rank at each step.
fn sweep(first: usize, last: usize, step: RankStep) -> impl Iterator<Item = usize> {
    let rises = first < last;
    let next = move |&ranks: &usize| {
        let next = match (step, rises) {
            (RankStep::Fixed, _) => return None,
            (RankStep::Factor(factor), true) => ranks as f64 * factor,
            (RankStep::Factor(factor), false) => ranks as f64 / factor,
            (RankStep::Step(step), true) => ranks as f64 + step.round(),
            (RankStep::Step(step), false) => ranks as f64 - step.round(),
        };
        // nccl-tests rounds a 32-bit float. Doing the same gives the same sizes in half-way cases.
        let next = (next as f32).round() as usize;
        match rises {
            true => Some(next.max(ranks + 1)).filter(|&next| next <= last),
            false => Some(next.min(ranks - 1)).filter(|&next| next >= last),
        }
    };
    std::iter::successors(Some(first), next)
}

fn kept(ranks: usize, resize: RankStep) -> usize {
    let boundary = match resize {
        RankStep::Factor(factor) => ranks as f64 / factor,
        RankStep::Step(step) => ranks as f64 - step,
        RankStep::Fixed => ranks as f64,
    };
    boundary.ceil() as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use RankStep::{Factor, Fixed, Step};

    #[test]
    fn sweeps_have_the_sizes_of_nccl_tests() {
        let sizes = |first, last, step| Vec::from_iter(sweep(first, last, step));
        assert_eq!(sizes(72, 1, Factor(2.0)), [72, 36, 18, 9, 5, 3, 2, 1]);
        assert_eq!(sizes(1, 12, Factor(1.5)), [1, 2, 3, 5, 8, 12]);
        assert_eq!(sizes(32, 2, Step(8.0)), [32, 24, 16, 8]);
        assert_eq!(sizes(2, 4, Step(0.1)), [2, 3, 4]);
        assert_eq!(sizes(4, 4, Factor(2.0)), [4]);
        assert_eq!(sizes(2, 8, Fixed), [2]);
    }

    #[test]
    fn the_first_part_is_rounded_up() {
        let resizes = [Factor(2.0), Factor(1.5), Step(1.0), Step(9.0), Fixed];
        assert_eq!(resizes.map(|resize| kept(7, resize)), [4, 5, 6, 0, 7]);
    }

    fn any_step() -> impl Strategy<Value = RankStep> {
        prop_oneof![
            (1.0..4.0).prop_map(Factor),
            (0.01..20.0).prop_map(Step),
            Just(Factor(f64::MAX)),
            Just(Step(f64::MAX)),
            Just(Fixed),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_sweep_moves_one_way_within_its_bounds(first in 1..300usize, last in 1..300usize, step in any_step()) {
            let sizes = Vec::from_iter(sweep(first, last, step).take(301));
            prop_assert_eq!(sizes[0], first);
            prop_assert!(sizes.iter().all(|size| (first.min(last)..=first.max(last)).contains(size)));
            prop_assert!(sizes.is_sorted_by(|a, b| a.cmp(b) == first.cmp(&last) && a != b));
        }

        #[test]
        fn a_split_puts_each_rank_in_one_group(ranks in 2..300usize, resize in any_step()) {
            let size = Size { ranks, kept: kept(ranks, resize) };
            prop_assert!(size.groups(CommOperation::Split).into_iter().flatten().eq(0..ranks));
        }
    }
}
