//! The kernels of `kernels/copy.cu`.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use super::module::{Kernel, Module};
use super::{Context, PinnedBuffer, Span, Stream};
use crate::error::{Error, Result};

const PTX: &str = concat!(include_str!("../../../kernels/copy.ptx"), "\0");
const PTX_SM90: &str = concat!(include_str!("../../../kernels/copy_sm90.ptx"), "\0");
const THREADS: usize = 256;
const TILE_BYTES: usize = 16 << 10;
const RESIDENT_BLOCKS: usize = 8;
/// The step is odd, so no two words of a sequence are equal. Its bits have no regular pattern.
const SEQUENCE_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKernel {
    Vectors,
    /// Copies the first half in one direction, and the second half in the other.
    BothWays,
    /// Uses bulk asynchronous copies. It needs sm_90 or later.
    Bulk,
    /// Stores into a multicast mapping. It needs sm_90 or later.
    Multicast,
    /// Like `Multicast`, but it loads with bulk copies.
    BulkMulticast,
    /// Sums the floats of a multicast mapping over its members. It needs sm_90 or later.
    Reduce,
}

pub struct CopyKernels {
    module: Module,
    /// In the order of `CopyKernel`.
    copies: Vec<Kernel>,
    hold: Kernel,
    /// The pointer-chase kernels. The first uses loads. The second uses bulk copies, and needs
    /// sm_90.
    chases: Vec<Kernel>,
    write_sequence: Kernel,
    sum_words: Kernel,
    pub multiprocessors: usize,
}

impl CopyKernels {
    pub fn load(context: Context) -> Result<Self> {
        let is_sm90 = context.device.describe()?.compute_capability >= 90;
        let module = Module::load(context, if is_sm90 { PTX_SM90 } else { PTX })?;
        let kernels = |common: &[&CStr], sm90: &[&CStr]| {
            let names = common.iter().chain(sm90.iter().filter(|_| is_sm90));
            Result::from_iter(names.map(|name| module.kernel(name)))
        };
        Ok(Self {
            copies: kernels(
                &[c"copy", c"copy_both_ways"],
                &[
                    c"copy_bulk",
                    c"copy_multicast",
                    c"copy_bulk_multicast",
                    c"reduce_multicast",
                ],
            )?,
            hold: module.kernel(c"hold")?,
            chases: kernels(&[c"chase"], &[c"chase_bulk"])?,
            write_sequence: module.kernel(c"write_sequence")?,
            sum_words: module.kernel(c"sum_words")?,
            multiprocessors: context.device.multiprocessors()?,
            module,
        })
    }

    /// `concurrent_copies` is the number of copies that this GPU runs at once. A single copy gets one block
    /// for each tile. Concurrent copies share the blocks that fit on the GPU equally, because
    /// otherwise the first copy would keep the others from starting.
    pub fn copy(
        &self,
        stream: &Stream,
        kind: CopyKernel,
        [from, to]: [Span; 2],
        concurrent_copies: usize,
    ) -> Result<()> {
        let bytes = from.bytes();
        assert!(bytes == to.bytes() && bytes.is_multiple_of(TILE_BYTES));
        let kernel = pick(&self.copies, kind as usize)?;
        let share = self.multiprocessors * (RESIDENT_BLOCKS / concurrent_copies).max(1);
        let blocks = (bytes / TILE_BYTES).min(if concurrent_copies > 1 {
            share
        } else {
            usize::MAX
        });
        let threads = if kind == CopyKernel::Bulk { 1 } else { THREADS };
        // SAFETY: the kernels copy this many vectors, in whole tiles, between the two spans.
        unsafe {
            launch(
                kernel,
                stream,
                blocks,
                threads,
                [to.address(), from.address(), bytes as u64 / 16],
            )
        }
    }

    /// Write words whose sum is `sequence_sum`.
    pub fn write_sequence(&self, stream: &Stream, to: Span) -> Result<()> {
        assert!(to.bytes().is_multiple_of(TILE_BYTES));
        let (blocks, vectors) = (to.bytes() / TILE_BYTES, to.bytes() as u64 / 16);
        let arguments = [to.address(), SEQUENCE_STEP, vectors];
        // SAFETY: the kernel writes this many vectors, in whole tiles.
        unsafe { launch(self.write_sequence, stream, blocks, THREADS, arguments) }
    }

    /// The sum, modulo 2^64, of the words that `write_sequence` writes.
    pub fn sequence_sum(bytes: usize) -> u64 {
        let words = bytes as u128 / 8;
        ((words * (words + 1) / 2) as u64).wrapping_mul(SEQUENCE_STEP)
    }

    /// Read every word of `from`, and write partial sums to `sums` for `total` to add up. The two
    /// spans have the same size.
    pub fn sum_words(&self, stream: &Stream, from: Span, sums: Span) -> Result<()> {
        assert!(from.bytes() == sums.bytes() && from.bytes().is_multiple_of(TILE_BYTES));
        let arguments = [sums.address(), from.address(), from.bytes() as u64 / 16];
        let blocks = self.summing_blocks(sums);
        // SAFETY: the kernel reads whole tiles, and each block writes less than a tile.
        unsafe { launch(self.sum_words, stream, blocks, THREADS, arguments) }
    }

    /// Add up the partial sums from `sum_words`, modulo 2^64.
    pub fn total(&self, stream: &Stream, sums: Span) -> Result<u64> {
        let bytes = stream.read(sums.slice(0..8 * THREADS * self.summing_blocks(sums)))?;
        let words = bytes.chunks_exact(8).map(bytemuck::pod_read_unaligned);
        Ok(words.fold(0, u64::wrapping_add))
    }

    /// Use only as many blocks as fit on the GPU at once. Each thread writes a sum, and that
    /// traffic is not counted in the result.
    fn summing_blocks(&self, span: Span) -> usize {
        (span.bytes() / TILE_BYTES).min(self.multiprocessors * RESIDENT_BLOCKS)
    }

    /// Block the stream until the gate opens or `timeout` has passed.
    pub fn hold(&self, stream: &Stream, gate: &Gate, timeout: Duration) -> Result<()> {
        // SAFETY: the gate has the kernel's two words.
        unsafe {
            launch(
                self.hold,
                stream,
                1,
                1,
                [gate.0.span().address(), timeout.as_nanos() as u64],
            )
        }
    }

    /// Make each word point `stride` bytes ahead, wrapping at the end, for a pointer chase.
    pub fn write_pointer_ring(&self, stream: &Stream, ring: Span, stride: usize) -> Result<()> {
        let next = |word: usize| ring.address() + ((8 * word + stride) % ring.bytes()) as u64;
        stream.write(
            bytemuck::cast_slice(&Vec::from_iter((0..ring.bytes() / 8).map(next))),
            ring,
        )
    }

    /// Each multiprocessor in turn makes this many loads, and leaves its last address in `last`.
    ///
    /// # Safety
    /// `ring` is as `write_pointer_ring` left it, and its address and stride are multiples of 16.
    pub unsafe fn chase(
        &self,
        stream: &Stream,
        ring: Span,
        last: Span,
        loads: usize,
        is_bulk: bool,
    ) -> Result<()> {
        assert!(last.bytes() >= 8);
        let kernel = pick(&self.chases, is_bulk.into())?;
        (0..self.multiprocessors as u64).try_for_each(|block| {
            let arguments = [ring.address(), last.address(), loads as u64, block];
            // SAFETY: every address in the ring lies in it.
            unsafe { launch(kernel, stream, self.multiprocessors, 1, arguments) }
        })
    }

    pub fn close(self) -> Result<()> {
        self.module.close()
    }
}

fn pick(kernels: &[Kernel], index: usize) -> Result<Kernel> {
    let kernel = kernels.get(index).copied();
    kernel.ok_or_else(|| Error::bug("this GPU has no such kernel"))
}

/// # Safety
/// As for `Kernel::launch`. Every parameter of these kernels is 64 bits wide.
unsafe fn launch<const N: usize>(
    kernel: Kernel,
    stream: &Stream,
    blocks: usize,
    threads: usize,
    mut values: [u64; N],
) -> Result<()> {
    let mut arguments = values
        .each_mut()
        .map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: the caller guarantees that the values are valid for the kernel.
    unsafe { kernel.launch(stream, blocks, threads, &mut arguments) }
}

/// A flag that blocks streams until the host opens it. It matches `Gate` in `kernels/copy.cu`, and
/// lies in memory that every GPU can access.
pub struct Gate(PinnedBuffer);

impl Gate {
    pub fn new(context: Context) -> Result<Self> {
        PinnedBuffer::new(context, 8).map(Self)
    }

    pub fn reset(&self) {
        self.words().iter().for_each(|word| word.store(0, SeqCst));
    }

    pub fn open(&self) {
        self.words()[0].store(1, SeqCst);
    }

    /// Whether a stream timed out before the gate was opened.
    pub fn timed_out(&self) -> bool {
        self.words()[1].load(SeqCst) != 0
    }

    fn words(&self) -> &[AtomicU32; 2] {
        // SAFETY: the buffer is eight aligned bytes of host memory, and GPUs use whole words of it.
        unsafe { &*self.0.pointer().cast() }
    }

    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}
