//! The host's side of NCCL's device API: windows, their peers' addresses, and device communicators.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;

use nccl_sys::{
    NCCL_API_MAGIC, NCCL_WIN_STRICT_ORDERING, ncclCommProperties_t, ncclDevCommRequirements_t,
    ncclGinConnectionType_t as Connection, ncclGinType_t, ncclWindow_t,
};

use super::comm::DeviceComm;
use super::{Comm, HEADER_VERSION, Nccl};
use crate::backend::cuda::Span;
use crate::backend::step::Side;
use crate::error::Result;

/// What a communicator offers to kernels.
#[derive(Clone, Copy, Debug, Default)]
pub struct CommProperties {
    /// The size of NCCL's LSA team: consecutive ranks that can load from and store to each other's
    /// memory.
    pub team: Option<usize>,
    pub has_windows: bool,
    pub has_multicast: bool,
    /// Whether the host can issue puts. NCCL reports this from 2.29.7.
    pub has_rma: Option<bool>,
    pub gin_to_all: bool,
    /// Whether GIN reaches the ranks that have the same index in their teams.
    pub gin_on_rail: bool,
}

/// A buffer that is registered for kernels. It lasts until its communicator is closed.
#[derive(Clone, Copy)]
pub struct Window {
    nccl: Nccl,
    pub(super) handle: ncclWindow_t,
}

// SAFETY: it is a GPU address.
unsafe impl Send for Window {}

#[derive(Clone, Copy, Debug)]
pub struct GinRequirements {
    pub signals: usize,
    /// NCCL takes this only as a hint.
    pub contexts: usize,
    pub is_railed: bool,
    pub traffic_class: Option<i32>,
}

impl Nccl {
    /// The host can ask for a peer's address from 2.29.2.
    pub fn has_device_api(self) -> bool {
        self.library.ncclGetLsaDevicePointer.is_ok()
    }
}

impl Comm {
    pub fn properties(&self) -> Result<CommProperties> {
        let (nccl, comm) = (self.nccl, self.handles.comm);
        self.context.make_current()?;
        // SAFETY: the communicator is live.
        let team = (nccl.library.ncclTeamLsa.as_ref().ok())
            .map(|team| unsafe { team(comm) }.nRanks as usize);
        let team = team.filter(|&team| team > 0 && self.ranks.is_multiple_of(team));
        if !nccl.has_device_api() {
            return Ok(CommProperties {
                team,
                ..CommProperties::default()
            });
        }
        // SAFETY: all zeros is a valid value, and NCCL writes only the fields of this version.
        let properties = unsafe {
            let mut properties = ncclCommProperties_t {
                size: size_of::<ncclCommProperties_t>(),
                magic: NCCL_API_MAGIC,
                version: nccl.version.min(HEADER_VERSION),
                ..std::mem::zeroed()
            };
            call!(nccl, ncclCommQueryProperties(comm, &mut properties))?;
            properties
        };
        let has = |kind| kind != ncclGinType_t::NCCL_GIN_TYPE_NONE;
        Ok(CommProperties {
            team,
            has_windows: properties.deviceApiSupport,
            has_multicast: properties.multimemSupport,
            has_rma: (nccl.version >= 22_907).then_some(properties.hostRmaSupport),
            gin_to_all: has(properties.ginType),
            gin_on_rail: has(properties.ginType) || has(properties.railedGinType),
        })
    }

    /// Call it in a group. The span must be a whole `Allocation`. `extra_window` then returns its
    /// window.
    pub fn register_extra_window(&mut self, span: Span) -> Result<()> {
        self.context.make_current()?;
        let (comm, window) = (self.handles.comm, &raw mut self.handles.extra_window);
        // A signal must not overtake its put's data on the PCI bus.
        let flags = NCCL_WIN_STRICT_ORDERING as c_int;
        let data = span.address() as *mut c_void;
        // SAFETY: the span is live, and the handle is in the box.
        unsafe {
            call!(
                self.nccl,
                ncclCommWindowRegister(comm, data, span.bytes(), window, flags)
            )
        }
    }

    pub fn extra_window(&self) -> Window {
        Window {
            nccl: self.nccl,
            handle: self.handles.extra_window,
        }
    }

    /// Call this only after `register` with symmetric registration.
    pub fn window(&self, side: Side) -> Window {
        Window {
            nccl: self.nccl,
            handle: self.handles.registered[side as usize].cast(),
        }
    }

    /// Call it in a group, once. Every rank takes part.
    pub fn create_device_comm(
        &mut self,
        multicast: bool,
        gin: Option<GinRequirements>,
    ) -> Result<()> {
        self.context.make_current()?;
        let needs = ncclDevCommRequirements_t {
            // NCCL copies this many bytes, even if its own struct is smaller. It uses defaults for
            // the rest.
            size: match gin {
                Some(_) => offset_of!(ncclDevCommRequirements_t, ginCustomStride),
                None => offset_of!(ncclDevCommRequirements_t, ginForceEnable),
            },
            magic: NCCL_API_MAGIC,
            // The version decides the layout of the result, and our kernels are built for the
            // loaded release.
            version: self.nccl.version,
            lsaMultimem: multicast,
            ginContextCount: gin.map_or(0, |gin| gin.contexts as c_int),
            ginSignalCount: gin.map_or(0, |gin| gin.signals as c_int),
            ginConnectionType: match gin.is_some_and(|gin| gin.is_railed) {
                true => Connection::NCCL_GIN_CONNECTION_RAIL,
                false => Connection::NCCL_GIN_CONNECTION_FULL,
            },
            ginTrafficClass: gin.and_then(|gin| gin.traffic_class).unwrap_or(c_int::MIN),
            // EFA-GDA supports neither of these two kinds of signal.
            ginStrongSignalsRequired: false,
            ginVaSignalsRequired: false,
            // SAFETY: all zeros is a valid value, and asks for nothing.
            ..unsafe { std::mem::zeroed() }
        };
        let comm = self.handles.comm;
        let device: *mut DeviceComm = self.handles.device.insert(DeviceComm([0; 4096]));
        // SAFETY: the requirements are copied at once, and the result is in the box.
        unsafe { call!(self.nccl, ncclDevCommCreate(comm, &needs, device.cast())) }
    }
}

impl Window {
    /// The address of each team member's buffer, as this GPU sees it.
    pub fn members(self, team: usize) -> Result<Vec<u64>> {
        let member = |member| {
            let mut pointer = null_mut();
            // SAFETY: the window is live, and the last argument points to a pointer.
            unsafe {
                call!(
                    self.nccl,
                    ncclGetLsaDevicePointer(self.handle, 0, member, &mut pointer)
                )?
            };
            Ok(pointer as u64)
        };
        (0..team as c_int).map(member).collect()
    }

    /// The window's multicast address. Call `create_device_comm` with `multicast` first.
    pub fn multicast(self) -> Result<u64> {
        let mut pointer = null_mut();
        // SAFETY: as in `members`.
        unsafe {
            call!(
                self.nccl,
                ncclGetLsaMultimemDevicePointer(self.handle, 0, &mut pointer)
            )?
        };
        Ok(pointer as u64)
    }
}
