//! GPU memory that NCCL can register.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::Nccl;
use crate::backend::cuda::{Context, DeviceBuffer, Span};
use crate::backend::step::{Frame, Place, Side};
use crate::error::Result;

enum Origin {
    /// From `ncclMemAlloc`, which came in NCCL 2.19. Only this memory can be registered for NVLS
    /// and windows.
    Nccl(u64),
    Driver(DeviceBuffer),
}

pub struct Allocation {
    nccl: Nccl,
    context: Context,
    origin: Origin,
    bytes: usize,
}

impl Allocation {
    pub fn new(nccl: Nccl, context: Context, bytes: usize) -> Result<Self> {
        // The driver refuses an empty allocation.
        let bytes = bytes.max(16);
        let origin = if nccl.library.ncclMemAlloc.is_err() {
            Origin::Driver(DeviceBuffer::new(context, bytes)?)
        } else {
            context.make_current()?;
            let mut pointer = null_mut();
            // SAFETY: the pointer is to a pointer.
            unsafe { call!(nccl, ncclMemAlloc(&mut pointer, bytes))? };
            Origin::Nccl(pointer as u64)
        };
        Ok(Self {
            nccl,
            context,
            origin,
            bytes,
        })
    }

    pub fn span(&self) -> Span<'_> {
        match &self.origin {
            // SAFETY: the allocation lasts until `close`, which cannot be called while it is
            // borrowed.
            &Origin::Nccl(address) => unsafe { Span::new(address, self.bytes) },
            Origin::Driver(buffer) => buffer.span(),
        }
    }

    /// Call this only after closing the communicator that uses the memory.
    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        match self.origin {
            // SAFETY: `new` allocated it, and no span is left.
            Origin::Nccl(address) => unsafe {
                call!(self.nccl, ncclMemFree(address as *mut c_void))
            },
            Origin::Driver(buffer) => buffer.close(),
        }
    }
}

/// A rank's two buffers.
pub struct GpuBuffers([Allocation; 2]);

impl GpuBuffers {
    pub fn new(nccl: Nccl, context: Context, bytes: usize) -> Result<Self> {
        let allocate = || Allocation::new(nccl, context, bytes);
        Ok(Self([allocate()?, allocate()?]))
    }

    pub fn whole(&self, side: Side) -> Span<'_> {
        self.0[side as usize].span()
    }

    pub fn span(&self, frame: Frame, place: Place, count: usize) -> Span<'_> {
        let whole = self.whole(place.side);
        whole.slice(frame.range(place, count, whole.bytes()))
    }

    pub fn close(self) -> Result<()> {
        self.0.into_iter().try_for_each(Allocation::close)
    }
}
