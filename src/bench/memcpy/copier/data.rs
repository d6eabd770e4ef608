//! What a trial's regions hold before each sample, and the check of what they hold afterwards.

use super::super::catalogue::{Access, CopyPattern, TestCase};
use super::super::figures::{CopyMismatch, Difference};
use super::super::trial::{Place, Region, Trial};
use super::{GpuCopier, LocalTransfer, Worker};
use crate::backend::cuda::CopyKernels;
use crate::error::Result;
use crate::measure::pattern::Pattern;
use crate::measure::payload::{Content, Payload};
use crate::record::{DataType, End, Op};

const RING_STRIDE: usize = 128;

/// A source, a destination, and the pattern that the destination must hold after a transfer.
struct ExpectedCopy {
    transfer: usize,
    from: Region,
    to: Region,
    pattern: Pattern,
}

impl GpuCopier<'_> {
    pub(super) fn fill(&self, case: &TestCase, trial: &Trial) -> Result<()> {
        for ExpectedCopy {
            from, to, pattern, ..
        } in self.expected_copies(case, trial)
        {
            self.fill_with(to, pattern.inverted())?;
            match (case.pattern, self.owner(from)) {
                (CopyPattern::Multicast(Access::Read), _) => {
                    for &gpu in self.workers.keys() {
                        let terms = self.reduction(Content::Contribution(gpu));
                        self.fill_with(from.replica(gpu), terms)?;
                    }
                }
                (
                    CopyPattern::LocalOnly(Access::Read),
                    Some(Worker {
                        kernels,
                        setup_stream,
                        ..
                    }),
                ) => {
                    kernels.write_sequence(setup_stream, self.arenas.span(from)?)?;
                }
                (
                    _,
                    Some(Worker {
                        kernels,
                        setup_stream,
                        ..
                    }),
                ) if case.is_latency() => {
                    kernels.write_pointer_ring(
                        setup_stream,
                        self.arenas.span(from)?,
                        RING_STRIDE,
                    )?;
                }
                _ => self.fill_with(from, pattern)?,
            }
        }
        self.workers
            .values()
            .try_for_each(|worker| self.wait(&worker.setup_stream))
    }

    fn fill_with(&self, region: Region, pattern: Pattern) -> Result<()> {
        self.owner(region).map_or(Ok(()), |worker| {
            let span = self.arenas.span(region)?;
            worker.payload.fill(&worker.setup_stream, span, pattern, 0)
        })
    }

    /// Each mismatch, with its transfer's index.
    pub(super) fn check(
        &self,
        case: &TestCase,
        trial: &Trial,
        local_transfers: &[LocalTransfer],
    ) -> Result<Vec<(usize, CopyMismatch)>> {
        let mut mismatches = Vec::new();
        match case.pattern {
            CopyPattern::LocalOnly(verb) => {
                for local in local_transfers {
                    mismatches.extend(
                        self.check_sum(local, verb)?
                            .map(|found| (local.index, found)),
                    );
                }
            }
            _ if case.is_latency() => {
                for local in local_transfers {
                    mismatches.extend(self.check_chase(local)?.map(|found| (local.index, found)));
                }
            }
            _ => {
                for copy in self.expected_copies(case, trial) {
                    mismatches.extend(
                        self.check_copy(case, &copy)?
                            .map(|found| (copy.transfer, found)),
                    );
                }
            }
        }
        Ok(mismatches)
    }

    fn check_copy(
        &self,
        case: &TestCase,
        &ExpectedCopy { to, pattern, .. }: &ExpectedCopy,
    ) -> Result<Option<CopyMismatch>> {
        let Some(Worker {
            payload,
            setup_stream,
            ..
        }) = self.owner(to)
        else {
            return Ok(None);
        };
        let span = self.arenas.span(to)?;
        let Some(differences) = payload.verify(setup_stream, [(span, pattern, 0)])? else {
            return Ok(None);
        };
        let offset = (differences.lowest_address - span.address()) as usize;
        let (width, mut found) = (pattern.width as usize, [0; 8]);
        found[..width].copy_from_slice(&setup_stream.read(span.slice(offset..offset + width))?);
        Ok(Some(CopyMismatch {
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

    /// A read-only test leaves only sums to check. After a write-only test, the same kernel sums
    /// what was written.
    fn check_sum(&self, local: &LocalTransfer, verb: Access) -> Result<Option<CopyMismatch>> {
        let Worker {
            kernels,
            setup_stream,
            ..
        } = local.worker;
        let from = self.arenas.span(local.transfer.from)?;
        let to = self.arenas.span(local.transfer.to)?;
        let sums = match verb {
            Access::Read => to,
            Access::Write => kernels.sum_words(setup_stream, to, from).map(|()| from)?,
        };
        let expected = CopyKernels::sequence_sum(from.bytes());
        let found = kernels.total(setup_stream, sums)?;
        Ok((found != expected).then(|| CopyMismatch {
            host: self.host.clone(),
            device: End::gpu(local.transfer.by).to_string(),
            wrong: 1,
            difference: Difference::Sum,
            expected,
            found,
        }))
    }

    /// If the pointer chase ends at the right address, it has read the chain correctly.
    fn check_chase(&self, local: &LocalTransfer) -> Result<Option<CopyMismatch>> {
        let ring = self.arenas.span(local.transfer.from)?;
        let last = self.arenas.span(local.transfer.to)?.slice(0..8);
        let offset = local.loads() * RING_STRIDE % ring.bytes();
        let expected = ring.address() + offset as u64;
        let found = bytemuck::pod_read_unaligned(&local.worker.setup_stream.read(last)?);
        Ok((found != expected).then(|| CopyMismatch {
            host: self.host.clone(),
            device: format!("the pointers that gpu{} followed", local.transfer.by),
            wrong: 1,
            difference: Difference::Word { offset },
            expected,
            found,
        }))
    }

    /// Each transfer gets a different pattern, so that misdirected data cannot pass the check.
    fn expected_copies(&self, case: &TestCase, trial: &Trial) -> Vec<ExpectedCopy> {
        let mut expected_copies = Vec::new();
        for (index, transfer) in trial.transfers.iter().enumerate() {
            for [from, to] in transfer.expected_copies(self.topology.peers.len()) {
                let is_back = from.place != transfer.from.place;
                let pattern = match case.pattern {
                    CopyPattern::Multicast(Access::Read) => self.reduction(Content::Reduction),
                    _ => Pattern::noise(2 * index as u32 + u32::from(is_back)),
                };
                expected_copies.push(ExpectedCopy {
                    transfer: index,
                    from,
                    to,
                    pattern,
                });
            }
        }
        expected_copies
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

    fn owner(&self, region: Region) -> Option<&Worker> {
        self.workers.get(&region.place.owner()?)
    }
}
