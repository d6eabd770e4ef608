//! Memory that is registered with a NIC.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_mummy_sys as sys;
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::memory_region::{MemoryRegion, RegisterMemoryRegionError};
use sideway::ibverbs::protection_domain::ProtectionDomain;

pub fn remote_access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite | AccessFlags::RemoteRead
}

pub fn region_access() -> AccessFlags {
    remote_access() | AccessFlags::RelaxedOrdering
}

pub struct Region {
    pub local_key: u32,
    pub remote_key: u32,
    /// Dropping this ends the registration.
    _owner: Box<dyn std::any::Any>,
}

/// A region that sideway did not make, and so cannot own.
struct RawRegion {
    region: NonNull<sys::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
}

impl Drop for RawRegion {
    fn drop(&mut self) {
        // SAFETY: the region is live and ours alone, and its domain is dropped after it.
        unsafe { sys::ibv_dereg_mr(self.region.as_ptr()) };
    }
}

impl Region {
    /// # Safety
    /// The memory must stay allocated until the region is dropped.
    pub unsafe fn of_memory(
        domain: &Arc<ProtectionDomain>,
        address: u64,
        bytes: usize,
    ) -> Result<Self, RegisterMemoryRegionError> {
        // SAFETY: the caller guarantees that the memory stays valid.
        unsafe { domain.reg_mr(address as usize, bytes, region_access()) }.map(Self::of)
    }

    /// # Safety
    /// As for `of_memory`, and the DMA-BUF file must start at `address` and cover `bytes`.
    pub unsafe fn of_file(
        domain: &Arc<ProtectionDomain>,
        address: u64,
        bytes: usize,
        file: BorrowedFd,
    ) -> Option<Self> {
        // SAFETY: the caller guarantees that the memory stays valid, and that the file covers it.
        let region =
            unsafe { domain.reg_dmabuf_mr(0, bytes, address, file.as_raw_fd(), region_access()) };
        region.ok().map(Self::of)
    }

    /// # Safety
    /// The region is live, belongs to `domain`, and has no other owner.
    pub unsafe fn from_raw(domain: &Arc<ProtectionDomain>, region: NonNull<sys::ibv_mr>) -> Self {
        // SAFETY: the caller guarantees that the region is live.
        let keys = unsafe { region.as_ref() };
        Self {
            local_key: keys.lkey,
            remote_key: keys.rkey,
            _owner: Box::new(RawRegion {
                region,
                _domain: domain.clone(),
            }),
        }
    }

    fn of(region: Arc<MemoryRegion>) -> Self {
        Self {
            local_key: region.lkey(),
            remote_key: region.rkey(),
            _owner: Box::new(region),
        }
    }
}
