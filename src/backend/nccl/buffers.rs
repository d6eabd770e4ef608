//! A rank's two buffers in GPU memory.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Nccl;
use crate::backend::cuda::{Context, DeviceBuffer, Span};
use crate::backend::step::{Frame, Place, Side};
use crate::error::Result;

enum Allocation {
    /// From 2.19. Only such memory can be registered for NVLS and windows.
    Nccl(u64),
    Driver(DeviceBuffer),
}

pub struct GpuBuffers {
    nccl: Nccl,
    context: Context,
    sides: [Allocation; 2],
    bytes: usize,
}

impl GpuBuffers {
    pub fn new(nccl: Nccl, context: Context, bytes: usize) -> Result<Self> {
        // The driver refuses an empty allocation.
        let bytes = bytes.max(16);
        let allocate = || {
            if nccl.library.ncclMemAlloc.is_err() {
                return DeviceBuffer::new(context, bytes).map(Allocation::Driver);
            }
            context.make_current()?;
            let mut pointer = null_mut();
            // SAFETY: the pointer is to a pointer.
            unsafe { call!(nccl, ncclMemAlloc(&mut pointer, bytes))? };
            Ok(Allocation::Nccl(pointer as u64))
        };
        Ok(Self {
            nccl,
            context,
            sides: [allocate()?, allocate()?],
            bytes,
        })
    }

    pub fn whole(&self, side: Side) -> Span<'_> {
        match &self.sides[side as usize] {
            // SAFETY: the allocation lasts until `close`, which the borrow holds off.
            &Allocation::Nccl(address) => unsafe { Span::new(address, self.bytes) },
            Allocation::Driver(buffer) => buffer.span(),
        }
    }

    pub fn span(&self, frame: Frame, place: Place, count: usize) -> Span<'_> {
        self.whole(place.side)
            .slice(frame.range(place, count, self.bytes))
    }

    /// After the communicator that uses them has been closed.
    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        self.sides.into_iter().try_for_each(|side| match side {
            // SAFETY: `new` allocated it, and no span is left.
            Allocation::Nccl(address) => unsafe {
                call!(self.nccl, ncclMemFree(address as *mut c_void))
            },
            Allocation::Driver(buffer) => buffer.close(),
        })
    }
}
