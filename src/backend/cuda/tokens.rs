//! `kernels/expert.cu`: the steps of dispatch and combine.

use super::{Context, Kernel, Module, Stream};
use crate::error::Result;
use crate::measure::tokens;

const PTX: &str = concat!(include_str!("../../../kernels/expert.ptx"), "\0");
const THREADS: usize = 512;
/// This many blocks fit in the registers of one multiprocessor.
const RESIDENT: usize = 2;

pub struct TokenKernels {
    module: Module,
    route: Kernel,
    arrange: Kernel,
    fan_out: Kernel,
    fold: Kernel,
    /// The number of blocks that fills the GPU.
    pub all_blocks: usize,
}

impl TokenKernels {
    pub fn load(context: Context) -> Result<Self> {
        let module = Module::load(context, PTX)?;
        Ok(Self {
            route: module.kernel(c"route")?,
            arrange: module.kernel(c"arrange")?,
            fan_out: module.kernel(c"fan_out")?,
            fold: module.kernel(c"fold")?,
            module,
            all_blocks: RESIDENT * context.device.multiprocessors()?,
        })
    }

    /// # Safety
    /// As for `tokens::Kernel::run`, in memory that the stream's GPU can use.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        kernel: &tokens::Kernel,
        blocks: usize,
    ) -> Result<()> {
        use tokens::Kernel::*;
        // SAFETY: the caller guarantees that the kernel's arguments are valid.
        unsafe {
            match kernel {
                Route(job) => self.route.launch_with(stream, blocks, THREADS, job),
                Arrange(job) => self.arrange.launch_with(stream, 1, THREADS, job),
                FanOut(job) => self.fan_out.launch_with(stream, blocks, THREADS, job),
                Fold(job) => self.fold.launch_with(stream, blocks, THREADS, job),
            }
        }
    }

    pub fn close(self) -> Result<()> {
        self.module.close()
    }
}
