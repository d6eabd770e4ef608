//! GPU memory that processes share over multi-node NVLink, through fabric handles.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUmemGenericAllocationHandle};

use super::{Context, Device, Span, check};
use crate::error::{Error, Result};

const FABRIC: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_FABRIC;
const HANDLE_BYTES: usize = 64;
const NOT_PERMITTED: u32 = 800;
const NOT_SUPPORTED: u32 = 801;

/// Physical GPU memory, or a multicast object. A store to a multicast object reaches the memory of
/// every member.
pub struct Shareable {
    context: Context,
    handle: CUmemGenericAllocationHandle,
    pub bytes: usize,
}

pub struct Mapping {
    memory: Shareable,
    address: sys::CUdeviceptr,
}

impl Device {
    /// A driver older than CUDA 12.4 does not know this attribute, so an error means no.
    pub fn has_fabric_handles(self) -> bool {
        self.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)
            .is_ok_and(|has| has != 0)
    }

    pub fn has_multicast(self) -> bool {
        self.attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)
            .is_ok_and(|has| has != 0)
    }

    fn location(self) -> sys::CUmemLocation {
        sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.handle,
        }
    }
}

impl Shareable {
    /// Allocate at least `bytes`. Returns `None` if the driver gives no fabric handles, which means
    /// that it has no IMEX channel.
    pub fn allocate(context: Context, bytes: usize) -> Result<Option<Self>> {
        context.make_current()?;
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: FABRIC,
            location: context.device.location(),
            win32HandleMetaData: null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: 0,
                usage: 0,
                reserved: [0; 4],
            },
        };
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        let (mut granularity, mut handle) = (1, 0);
        // SAFETY: each pointer is to a value of the type that the call reads or writes.
        let status = unsafe {
            call!(cuMemGetAllocationGranularity(
                &mut granularity,
                &properties,
                recommended
            ))?;
            sys::cuMemCreate(
                &mut handle,
                bytes.next_multiple_of(granularity),
                &properties,
                0,
            )
        };
        if matches!(status as u32, NOT_PERMITTED | NOT_SUPPORTED) {
            return Ok(None);
        }
        check("cuMemCreate", status)?;
        Ok(Some(Self {
            context,
            handle,
            bytes: bytes.next_multiple_of(granularity),
        }))
    }

    /// Create a multicast object of at least `bytes`, for exactly `members` GPUs.
    pub fn multicast(context: Context, bytes: usize, members: usize) -> Result<Self> {
        context.make_current()?;
        let mut properties = sys::CUmulticastObjectProp {
            numDevices: members as u32,
            size: bytes,
            handleTypes: FABRIC.0.into(),
            flags: 0,
        };
        let recommended = sys::CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_RECOMMENDED;
        let (mut granularity, mut handle) = (1, 0);
        // SAFETY: as in `allocate`.
        unsafe {
            call!(cuMulticastGetGranularity(
                &mut granularity,
                &properties,
                recommended
            ))?;
            properties.size = bytes.next_multiple_of(granularity);
            call!(cuMulticastCreate(&mut handle, &properties))?;
        }
        Ok(Self {
            context,
            handle,
            bytes: properties.size,
        })
    }

    /// What another process needs for `import`.
    pub fn export(&self) -> Result<(Vec<u8>, usize)> {
        self.context.make_current()?;
        let mut token = vec![0u8; HANDLE_BYTES];
        // SAFETY: a fabric handle is this long.
        unsafe {
            call!(cuMemExportToShareableHandle(
                token.as_mut_ptr().cast(),
                self.handle,
                FABRIC,
                0
            ))?
        };
        Ok((token, self.bytes))
    }

    pub fn import(context: Context, (token, bytes): (Vec<u8>, usize)) -> Result<Self> {
        context.make_current()?;
        let mut token = <[u8; HANDLE_BYTES]>::try_from(token)
            .map_err(|_| Error::bug("a fabric handle has the wrong length"))?;
        let mut handle = 0;
        // SAFETY: as in `export`.
        unsafe {
            call!(cuMemImportFromShareableHandle(
                &mut handle,
                token.as_mut_ptr().cast(),
                FABRIC
            ))?
        };
        Ok(Self {
            context,
            handle,
            bytes,
        })
    }

    /// Add this GPU to a multicast object. Every member must join before any member binds or maps
    /// it.
    pub fn join(&self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: the object and the device are live.
        unsafe {
            call!(cuMulticastAddDevice(
                self.handle,
                self.context.device.handle
            ))
        }
    }

    pub fn map(self) -> Result<Mapping> {
        self.context.make_current()?;
        let access = sys::CUmemAccessDesc {
            location: self.context.device.location(),
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // A multicast object must be mapped at a multiple of its granularity, which divides this.
        let alignment = 1 << self.bytes.trailing_zeros().min(29);
        let mut address = 0;
        // SAFETY: the range is reserved for this mapping, and as long as the memory.
        unsafe {
            call!(cuMemAddressReserve(
                &mut address,
                self.bytes,
                alignment,
                0,
                0
            ))?;
            call!(cuMemMap(address, self.bytes, 0, self.handle, 0))?;
            call!(cuMemSetAccess(address, self.bytes, &access, 1))?;
        }
        Ok(Mapping {
            memory: self,
            address,
        })
    }

    /// Bind this GPU's `memory` to a multicast object, so that stores to the object reach it. The
    /// two have the same size.
    pub fn bind(&self, memory: &Self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: both are live, and the driver checks the size.
        unsafe {
            call!(cuMulticastBindMem(
                self.handle,
                0,
                memory.handle,
                0,
                self.bytes,
                0
            ))
        }
    }

    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: the handle is ours, and no mapping of it is left.
        unsafe { call!(cuMemRelease(self.handle)) }
    }
}

impl Mapping {
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the mapping lasts until `close`, which cannot be called while it is borrowed.
        unsafe { Span::new(self.address, self.memory.bytes) }
    }

    /// Undo `bind`. This is only for a multicast object that was bound.
    pub fn unbind(&self) -> Result<()> {
        let Shareable {
            context,
            handle,
            bytes,
        } = self.memory;
        context.make_current()?;
        // SAFETY: this is the range that `bind` bound.
        unsafe { call!(cuMulticastUnbind(handle, context.device.handle, 0, bytes)) }
    }

    /// No process may still have work queued that uses the memory.
    pub fn close(self) -> Result<()> {
        self.memory.context.make_current()?;
        // SAFETY: `map` made both, and no span is left.
        unsafe {
            call!(cuMemUnmap(self.address, self.memory.bytes))?;
            call!(cuMemAddressFree(self.address, self.memory.bytes))?;
        }
        self.memory.close()
    }
}
