//! GPU memory.

use std::marker::PhantomData;

use cudarc::driver::sys::CUdeviceptr;

use super::Context;
use crate::error::Result;

#[derive(Debug)]
pub struct DeviceBuffer {
    context: Context,
    address: CUdeviceptr,
    bytes: usize,
}

impl DeviceBuffer {
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        context.make_current()?;
        let mut address = 0;
        // SAFETY: the pointer is to a device address.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes))? };
        Ok(Self {
            context,
            address,
            bytes,
        })
    }

    pub fn span(&self) -> Span<'_> {
        // SAFETY: the allocation lasts until `close`, which the borrow holds off.
        unsafe { Span::new(self.address, self.bytes) }
    }

    /// It waits for the work that uses the buffer.
    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: `new` allocated it, and no span is left.
        unsafe { call!(cuMemFree_v2(self.address)) }
    }
}

/// A part of a live allocation.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    address: CUdeviceptr,
    bytes: usize,
    allocation: PhantomData<&'a ()>,
}

impl Span<'_> {
    /// # Safety
    /// The range is GPU memory for the span's lifetime.
    pub unsafe fn new(address: CUdeviceptr, bytes: usize) -> Self {
        Self {
            address,
            bytes,
            allocation: PhantomData,
        }
    }

    pub fn address(self) -> CUdeviceptr {
        self.address
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    pub fn slice(self, range: std::ops::Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Self {
            address: self.address + range.start as u64,
            bytes: range.len(),
            ..self
        }
    }
}
