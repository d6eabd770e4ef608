//! Host memory in transparent huge pages, which is allocated first and then pinned by the driver.

use cudarc::driver::sys::{self, CUdeviceptr};
use memmap2::MmapMut;

use super::{Context, Span};
use crate::backend::host;
use crate::error::Result;

/// The huge page size on x86-64, and on Arm with 4 KiB pages. Where huge pages are larger, they
/// still cover most of a large buffer.
const HUGE_PAGE: usize = 2 << 20;

/// Only its context's GPU may use this buffer. It is allocated on the calling thread's NUMA node.
pub struct RegisteredBuffer {
    context: Context,
    memory: MmapMut,
    /// Where the first whole huge page starts.
    offset: usize,
    address: CUdeviceptr,
    bytes: usize,
}

impl RegisteredBuffer {
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        context.make_current()?;
        let length = bytes.next_multiple_of(HUGE_PAGE);
        let mut memory = host::reserve(length + HUGE_PAGE, "-b")?;
        let offset = memory.as_ptr().align_offset(HUGE_PAGE);
        let pages = &mut memory[offset..offset + length];
        host::touch(pages);
        let (pointer, mut address) = (pages.as_mut_ptr().cast(), 0);
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the range is whole pages of our mapping, which lasts until `close`.
        unsafe {
            call!(cuMemHostRegister_v2(pointer, length, flags))?;
            call!(cuMemHostGetDevicePointer_v2(&mut address, pointer, 0))?;
        }
        Ok(Self {
            context,
            memory,
            offset,
            address,
            bytes,
        })
    }

    pub fn span(&self) -> Span<'_> {
        // SAFETY: the registration lasts until `close`, which cannot be called while it is
        // borrowed.
        unsafe { Span::new(self.address, self.bytes) }
    }

    /// No work that uses the buffer may still be queued.
    pub fn close(mut self) -> Result<()> {
        self.context.make_current()?;
        let pointer = self.memory[self.offset..].as_mut_ptr().cast();
        // SAFETY: `new` registered this address, and no span is left.
        unsafe { call!(cuMemHostUnregister(pointer)) }
    }
}
