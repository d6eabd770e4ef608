//! What a trial's regions hold before each sample, and the check of what they hold afterwards.

use super::super::catalogue::{Case, Shape, Verb};
use super::super::figures::{Difference, Mismatch};
use super::super::trial::{Place, Region, Trial};
use super::{Issue, Rig, Worker};
use crate::backend::cuda::CopyKernels;
use crate::error::Result;
use crate::measure::pattern::Pattern;
use crate::measure::payload::{Content, Payload};
use crate::record::{DataType, End, Op};

const RING_STRIDE: usize = 128;

/// A region, and what it must hold after a transfer.
struct Leg {
    transfer: usize,
    from: Region,
    to: Region,
    pattern: Pattern,
}

impl Rig<'_> {
    pub(super) fn fill(&self, case: &Case, trial: &Trial) -> Result<()> {
        for Leg {
            from, to, pattern, ..
        } in self.legs(case, trial)
        {
            self.fill_with(to, pattern.inverted())?;
            match (case.shape, self.keeper(from)) {
                (Shape::Multicast(Verb::Read), _) => {
                    for &gpu in self.workers.keys() {
                        let terms = self.reduction(Content::Contribution(gpu));
                        self.fill_with(from.replica(gpu), terms)?;
                    }
                }
                (
                    Shape::LocalOnly(Verb::Read),
                    Some(Worker {
                        kernels, chores, ..
                    }),
                ) => {
                    kernels.write_sequence(chores, self.arenas.span(from)?)?;
                }
                (
                    _,
                    Some(Worker {
                        kernels, chores, ..
                    }),
                ) if case.is_latency() => {
                    kernels.write_pointer_ring(chores, self.arenas.span(from)?, RING_STRIDE)?;
                }
                _ => self.fill_with(from, pattern)?,
            }
        }
        self.workers
            .values()
            .try_for_each(|worker| self.wait(&worker.chores))
    }

    fn fill_with(&self, region: Region, pattern: Pattern) -> Result<()> {
        self.keeper(region).map_or(Ok(()), |worker| {
            let span = self.arenas.span(region)?;
            worker.payload.fill(&worker.chores, span, pattern, 0)
        })
    }

    /// Each mismatch, with its transfer's index.
    pub(super) fn check(
        &self,
        case: &Case,
        trial: &Trial,
        issues: &[Issue],
    ) -> Result<Vec<(usize, Mismatch)>> {
        let mut mismatches = Vec::new();
        match case.shape {
            Shape::LocalOnly(verb) => {
                for issue in issues {
                    mismatches.extend(
                        self.check_sum(issue, verb)?
                            .map(|found| (issue.index, found)),
                    );
                }
            }
            _ if case.is_latency() => {
                for issue in issues {
                    mismatches.extend(self.check_chase(issue)?.map(|found| (issue.index, found)));
                }
            }
            _ => {
                for leg in self.legs(case, trial) {
                    mismatches.extend(
                        self.check_leg(case, &leg)?
                            .map(|found| (leg.transfer, found)),
                    );
                }
            }
        }
        Ok(mismatches)
    }

    fn check_leg(&self, case: &Case, &Leg { to, pattern, .. }: &Leg) -> Result<Option<Mismatch>> {
        let Some(Worker {
            payload, chores, ..
        }) = self.keeper(to)
        else {
            return Ok(None);
        };
        let span = self.arenas.span(to)?;
        let Some(differences) = payload.verify(chores, [(span, pattern, 0)])? else {
            return Ok(None);
        };
        let offset = (differences.lowest_address - span.address()) as usize;
        let (width, mut found) = (pattern.width as usize, [0; 8]);
        found[..width].copy_from_slice(&chores.read(span.slice(offset..offset + width))?);
        Ok(Some(Mismatch {
            host: self.host.clone(),
            device: match (to.place, to.place.end(case)) {
                (Place::Host(gpu), _) => format!("the pinned memory of gpu{gpu}"),
                (_, End::Rank(rank)) => format!("the GPU of rank {rank}"),
                (_, End::Part(name)) => name,
            },
            wrong: differences.wrong,
            difference: Difference::Word { offset },
            expected: pattern.element(offset / width),
            found: u64::from_le_bytes(found),
        }))
    }

    /// A read leaves only sums behind. What a write has left is summed by the same kernel.
    fn check_sum(&self, issue: &Issue, verb: Verb) -> Result<Option<Mismatch>> {
        let Worker {
            kernels, chores, ..
        } = issue.worker;
        let from = self.arenas.span(issue.transfer.from)?;
        let to = self.arenas.span(issue.transfer.to)?;
        let sums = match verb {
            Verb::Read => to,
            Verb::Write => kernels.sum_words(chores, to, from).map(|()| from)?,
        };
        let expected = CopyKernels::sequence_sum(from.bytes());
        let found = kernels.total(chores, sums)?;
        Ok((found != expected).then(|| Mismatch {
            host: self.host.clone(),
            device: End::gpu(issue.transfer.by).to_string(),
            wrong: 1,
            difference: Difference::Sum,
            expected,
            found,
        }))
    }

    /// A walk that ends at the right address has read the chain right.
    fn check_chase(&self, issue: &Issue) -> Result<Option<Mismatch>> {
        let ring = self.arenas.span(issue.transfer.from)?;
        let last = self.arenas.span(issue.transfer.to)?.slice(0..8);
        let offset = issue.loads() * RING_STRIDE % ring.bytes();
        let expected = ring.address() + offset as u64;
        let found = bytemuck::pod_read_unaligned(&issue.worker.chores.read(last)?);
        Ok((found != expected).then(|| Mismatch {
            host: self.host.clone(),
            device: format!("the pointers that gpu{} followed", issue.transfer.by),
            wrong: 1,
            difference: Difference::Word { offset },
            expected,
            found,
        }))
    }

    /// Each has data that no other transfer has.
    fn legs(&self, case: &Case, trial: &Trial) -> Vec<Leg> {
        let mut legs = Vec::new();
        for (index, transfer) in trial.transfers.iter().enumerate() {
            for [from, to] in transfer.legs(self.topology.peers.len()) {
                let is_back = from.place != transfer.from.place;
                let pattern = match case.shape {
                    Shape::Multicast(Verb::Read) => self.reduction(Content::Reduction),
                    _ => Pattern::noise(2 * index as u32 + u32::from(is_back)),
                };
                legs.push(Leg {
                    transfer: index,
                    from,
                    to,
                    pattern,
                });
            }
        }
        legs
    }

    /// Floats whose sum is exact in whatever order the switch adds them.
    fn reduction(&self, content: Content) -> Pattern {
        let payload = Payload {
            datatype: DataType::Float,
            op: Op::Sum,
            ranks: self.topology.peers.len(),
            seed: 1,
        };
        payload.pattern(content)
    }

    fn keeper(&self, region: Region) -> Option<&Worker> {
        self.workers.get(&region.place.keeper()?)
    }
}
