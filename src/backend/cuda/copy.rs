//! The kernels of `kernels/copy.cu`.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKernel {
    Vectors,
    /// The first half goes forth, and the second half comes back.
    BothWays,
    /// From sm_90 on.
    Bulk,
    /// From sm_90 on, into a multicast mapping.
    Multicast,
}

pub struct CopyKernels {
    module: Module,
    /// In the order of `CopyKernel`.
    copies: Vec<Kernel>,
    hold: Kernel,
    chase: Kernel,
    pub multiprocessors: usize,
}

impl CopyKernels {
    pub fn load(context: Context) -> Result<Self> {
        let is_sm90 = context.device.describe()?.compute_capability >= 90;
        let module = Module::load(context, if is_sm90 { PTX_SM90 } else { PTX })?;
        let names = [c"copy", c"copy_both_ways", c"copy_bulk", c"copy_multicast"];
        let names = &names[..if is_sm90 { 4 } else { 2 }];
        Ok(Self {
            copies: names
                .iter()
                .map(|name| module.kernel(name))
                .collect::<Result<_>>()?,
            hold: module.kernel(c"hold")?,
            chase: module.kernel(c"chase")?,
            multiprocessors: context.device.multiprocessors()?,
            module,
        })
    }

    /// `sharers` is how many copies this GPU makes at once. Alone, a copy gets a block for each
    /// tile. Otherwise it gets its share of those that fit, or the first would keep the others out.
    pub fn copy(
        &self,
        stream: &Stream,
        kind: CopyKernel,
        [from, to]: [Span; 2],
        sharers: usize,
    ) -> Result<()> {
        let bytes = from.bytes();
        assert!(bytes == to.bytes() && bytes.is_multiple_of(TILE_BYTES));
        let kernel = self.copies.get(kind as usize);
        let kernel = kernel.ok_or_else(|| Error::bug("this GPU has no such kernel"))?;
        let share = self.multiprocessors * (RESIDENT_BLOCKS / sharers).max(1);
        let blocks = (bytes / TILE_BYTES).min(if sharers > 1 { share } else { usize::MAX });
        let threads = if kind == CopyKernel::Bulk { 1 } else { THREADS };
        // SAFETY: the kernels copy this many vectors, in whole tiles, between the two spans.
        unsafe {
            launch(
                *kernel,
                stream,
                blocks,
                threads,
                [to.address(), from.address(), bytes as u64 / 16],
            )
        }
    }

    /// Nothing more runs in the stream until the gate opens, or `patience` has passed.
    pub fn hold(&self, stream: &Stream, gate: &Gate, patience: Duration) -> Result<()> {
        // SAFETY: the gate has the kernel's two words.
        unsafe {
            launch(
                self.hold,
                stream,
                1,
                1,
                [gate.0.span().address(), patience.as_nanos() as u64],
            )
        }
    }

    /// Make each word hold the address that is `stride` bytes further on, round and round.
    pub fn lay_ring(&self, stream: &Stream, ring: Span, stride: usize) -> Result<()> {
        let next = |word: usize| ring.address() + ((8 * word + stride) % ring.bytes()) as u64;
        stream.write(
            bytemuck::cast_slice(&Vec::from_iter((0..ring.bytes() / 8).map(next))),
            ring,
        )
    }

    /// Each multiprocessor in turn makes this many loads, and leaves its last address in `last`.
    ///
    /// # Safety
    /// `ring` is as `lay_ring` left it.
    pub unsafe fn chase(
        &self,
        stream: &Stream,
        ring: Span,
        last: Span,
        loads: usize,
    ) -> Result<()> {
        assert!(last.bytes() >= 8);
        (0..self.multiprocessors as u64).try_for_each(|block| {
            let arguments = [ring.address(), last.address(), loads as u64, block];
            // SAFETY: every address in the ring lies in it.
            unsafe { launch(self.chase, stream, self.multiprocessors, 1, arguments) }
        })
    }

    pub fn close(self) -> Result<()> {
        self.module.close()
    }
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
    // SAFETY: the caller vouches for the values.
    unsafe { kernel.launch(stream, blocks, threads, &mut arguments) }
}

/// The kernels' `Gate`, in memory that every GPU sees.
pub struct Gate(PinnedBuffer);

impl Gate {
    pub fn new(context: Context) -> Result<Self> {
        PinnedBuffer::new(context, 8).map(Self)
    }

    pub fn shut(&self) {
        self.words().iter().for_each(|word| word.store(0, SeqCst));
    }

    pub fn open(&self) {
        self.words()[0].store(1, SeqCst);
    }

    /// Whether a stream went on before the gate was opened.
    pub fn gave_up(&self) -> bool {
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
