//! The fill and verify kernels of `kernels/payload.cu`.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute::*};

use super::{Context, DeviceBuffer, Span, Stream};
use crate::error::Result;
use crate::measure::pattern::{Pattern, Piece};

const PTX: &str = concat!(include_str!("../../../kernels/payload.ptx"), "\0");
/// By the logarithm of the element's width.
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
    context: Context,
    module: sys::CUmodule,
    fill: [sys::CUfunction; 4],
    verify: [sys::CUfunction; 4],
    max_blocks: usize,
    /// The kernels' `Tally`.
    tally: DeviceBuffer,
}

// SAFETY: driver handles may be used from any thread in which their context is current.
unsafe impl Send for PayloadKernels {}

impl PayloadKernels {
    pub fn load(context: Context) -> Result<Self> {
        context.make_current()?;
        let mut module = null_mut();
        // SAFETY: the text ends in a zero byte.
        unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))? };
        // Looking a kernel up loads it. Left until its launch, that could wait for NCCL's kernels.
        let functions = |names: [&CStr; 4]| -> Result<_> {
            let mut functions = [null_mut(); 4];
            for (function, name) in functions.iter_mut().zip(names) {
                // SAFETY: the module is live, and the name is a C string.
                unsafe { call!(cuModuleGetFunction(function, module, name.as_ptr()))? };
            }
            Ok(functions)
        };
        let multiprocessors = context
            .device
            .attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            context,
            module,
            fill: functions(FILL)?,
            verify: functions(VERIFY)?,
            max_blocks: multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR,
            tally: DeviceBuffer::new(context, 16)?,
        })
    }

    /// Queue the writing of the pattern's elements from `first` on.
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
        functions: &[sys::CUfunction; 4],
        stream: &Stream,
        span: Span,
        pattern: Pattern,
        first: usize,
    ) -> Result<()> {
        let width = pattern.width as usize;
        let function = functions[width.ilog2() as usize];
        for Piece {
            skipped,
            count,
            mut pattern,
        } in pattern.pieces(first, span.bytes() / width)
        {
            let blocks = (count * width)
                .div_ceil(16 * BLOCK_THREADS)
                .min(self.max_blocks) as u32;
            let mut data = span.address() + (skipped * width) as u64;
            let (mut count, mut tally) = (count as u32, self.tally.span().address());
            let mut arguments: [*mut c_void; 4] = [
                (&raw mut data).cast(),
                (&raw mut count).cast(),
                (&raw mut pattern).cast(),
                (&raw mut tally).cast(),
            ];
            let (threads, arguments) = (BLOCK_THREADS as u32, arguments.as_mut_ptr());
            // SAFETY: the arguments have the kernels' types (fill takes the first three) and are
            // copied by the call. The kernel stays inside the span.
            unsafe {
                call!(cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream.current()?,
                    arguments,
                    null_mut()
                ))?;
            }
        }
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        self.tally.close()?;
        self.context.make_current()?;
        // SAFETY: `load` created it, and freeing the tally has waited for its kernels.
        unsafe { call!(cuModuleUnload(self.module)) }
    }
}
