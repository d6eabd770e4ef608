//! The fill and verify kernels of `kernels/payload.cu`.

use std::ffi::{CStr, c_void};

use super::module::{Kernel, Module};
use super::{Context, DeviceBuffer, Span, Stream};
use crate::error::Result;
use crate::measure::pattern::{Pattern, Piece};

const PTX: &str = concat!(include_str!("../../../kernels/payload.ptx"), "\0");
/// The kernels are indexed by log2 of the element's width in bytes.
const FILL: [&CStr; 4] = [c"fill_8", c"fill_16", c"fill_32", c"fill_64"];
const VERIFY: [&CStr; 4] = [c"verify_8", c"verify_16", c"verify_32", c"verify_64"];
const BLOCK_THREADS: usize = 256;
/// Several waves of blocks, so that the last one leaves few multiprocessors idle.
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;

/// What the verify kernels have found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Differences {
    pub wrong: u64,
    pub lowest_address: u64,
}

pub struct PayloadKernels {
    module: Module,
    fill: Vec<Kernel>,
    verify: Vec<Kernel>,
    max_blocks: usize,
    /// Where the verify kernels count the differences. It matches `Tally` in `kernels/payload.cu`.
    tally: DeviceBuffer,
}

impl PayloadKernels {
    pub fn load(context: Context) -> Result<Self> {
        let module = Module::load(context, PTX)?;
        let kernels = |names: [&CStr; 4]| {
            names
                .iter()
                .map(|name| module.kernel(name))
                .collect::<Result<_>>()
        };
        Ok(Self {
            fill: kernels(FILL)?,
            verify: kernels(VERIFY)?,
            max_blocks: context.device.multiprocessors()? * BLOCKS_PER_MULTIPROCESSOR,
            tally: DeviceBuffer::new(context, 16)?,
            module,
        })
    }

    /// Queue a kernel that writes the pattern's elements, starting at element `first`.
    pub fn fill(&self, stream: &Stream, span: Span, pattern: Pattern, first: usize) -> Result<()> {
        self.launch(&self.fill, stream, span, pattern, first)
    }

    /// Compare each span with what `fill` would write there, and wait for the answer.
    pub fn verify<'a>(
        &self,
        stream: &Stream,
        parts: impl IntoIterator<Item = (Span<'a>, Pattern, usize)>,
    ) -> Result<Option<Differences>> {
        let tally = self.tally.span();
        stream.set(tally.slice(0..8), 0)?;
        stream.set(tally.slice(8..16), 0xff)?;
        for (span, pattern, first) in parts {
            self.launch(&self.verify, stream, span, pattern, first)?;
        }
        let [wrong, lowest_address]: [u64; 2] = bytemuck::pod_read_unaligned(&stream.read(tally)?);
        Ok((wrong != 0).then_some(Differences {
            wrong,
            lowest_address,
        }))
    }

    fn launch(
        &self,
        functions: &[Kernel],
        stream: &Stream,
        span: Span,
        pattern: Pattern,
        first: usize,
    ) -> Result<()> {
        let width = pattern.width as usize;
        let function = functions[width.ilog2() as usize];
        for Piece {
            skipped,
            mut first,
            count,
            mut pattern,
        } in pattern.pieces(first, span.bytes() / width)
        {
            let blocks = (count * width)
                .div_ceil(16 * BLOCK_THREADS)
                .min(self.max_blocks);
            let mut data = span.address() + (skipped * width) as u64;
            let (mut count, mut tally) = (count as u32, self.tally.span().address());
            let mut arguments: [*mut c_void; 5] = [
                (&raw mut data).cast(),
                (&raw mut first).cast(),
                (&raw mut count).cast(),
                (&raw mut pattern).cast(),
                (&raw mut tally).cast(),
            ];
            // SAFETY: the arguments have the kernels' types (fill takes the first four), and the
            // kernel stays inside the span.
            unsafe { function.launch(stream, blocks, BLOCK_THREADS, &mut arguments)? };
        }
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        // Freeing the buffer waits for the kernels, so the module can then be unloaded.
        self.tally.close()?;
        self.module.close()
    }
}
