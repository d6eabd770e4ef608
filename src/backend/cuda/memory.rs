//! Memory that GPUs use.

use std::marker::PhantomData;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUdeviceptr};

use super::{Context, Driver};
use crate::error::{ErrorKind, Result};

/// The first CUDA version that can map a DMA-BUF over PCIe.
const PCIE_MAPPING_CUDA: u32 = 12_080;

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
        // SAFETY: the allocation lasts until `close`, which cannot be called while it is borrowed.
        unsafe { Span::new(self.address, self.bytes) }
    }

    /// A DMA-BUF file through which a NIC can access the buffer, if the driver supports that. The
    /// buffer's size must be a whole number of host pages.
    pub fn dma_buf(&self) -> Option<OwnedFd> {
        let supported = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
        self.context
            .device
            .attribute(supported)
            .ok()
            .filter(|&has| has != 0)?;
        self.export(0).ok()
    }

    /// Like `dma_buf`, but the NIC goes through the GPU's PCIe link. On a Grace host it would
    /// otherwise go through the CPU.
    pub fn pcie_dma_buf(&self) -> Result<OwnedFd> {
        let flag = sys::CUmemRangeFlags::CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE;
        if Driver::load()?.cuda_version < PCIE_MAPPING_CUDA {
            return Err(ErrorKind::Unsupported.error(
                "the GPU driver is too old to map memory over PCIe",
                "Install a driver for CUDA 12.8 or later.",
            ));
        }
        self.export(flag as u64)
    }

    fn export(&self, flags: u64) -> Result<OwnedFd> {
        self.context.make_current()?;
        let (kind, mut file) = (
            sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
            -1,
        );
        // SAFETY: the handle of this kind is a descriptor, which on success is open and ours.
        unsafe {
            call!(cuMemGetHandleForAddressRange(
                (&raw mut file).cast(),
                self.address,
                self.bytes,
                kind,
                flags
            ))?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    /// This waits for all work that uses the buffer.
    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: `new` allocated it, and no span is left.
        unsafe { call!(cuMemFree_v2(self.address)) }
    }
}

/// Pinned host memory that every GPU can use at the same address. It is allocated on the calling
/// thread's NUMA node.
#[derive(Debug)]
pub struct PinnedBuffer {
    context: Context,
    pointer: *mut std::ffi::c_void,
    bytes: usize,
}

impl PinnedBuffer {
    pub fn new(context: Context, bytes: usize) -> Result<Self> {
        context.make_current()?;
        let mut pointer = std::ptr::null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the first argument points to a pointer.
        unsafe { call!(cuMemHostAlloc(&mut pointer, bytes, flags))? };
        Ok(Self {
            context,
            pointer,
            bytes,
        })
    }

    pub fn span(&self) -> Span<'_> {
        // SAFETY: the allocation lasts until `close`, which cannot be called while it is borrowed.
        unsafe { Span::new(self.pointer as CUdeviceptr, self.bytes) }
    }

    pub(super) fn pointer(&self) -> *mut std::ffi::c_void {
        self.pointer
    }

    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: `new` allocated it, and no span is left.
        unsafe { call!(cuMemFreeHost(self.pointer)) }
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
    /// GPUs can use the range for the span's lifetime.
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
