//! Versions 5 and 6 of NCCL's interface for profiler plugins. They are the same in everything that
//! is declared here.
//!
//! NCCL's packages have no header for it, so this follows `src/include/plugin/profiler` of its
//! source. A member of the union ends with the last field that busbw reads.

use core::ffi::{c_char, c_int, c_void};

use crate::ncclResult_t;

/// Kinds of event, and bits of the mask.
pub const COLLECTIVE: u64 = 1 << 1;
pub const POINT_TO_POINT: u64 = 1 << 2;
pub const PROXY_OPERATION: u64 = 1 << 3;
/// From version 6.
pub const COPY_ENGINE: u64 = 1 << 12;

#[repr(C)]
pub struct Plugin {
    pub name: *const c_char,
    pub init: unsafe extern "C" fn(
        context: *mut *mut c_void,
        id: u64,
        mask: *mut c_int,
        name: *const c_char,
        nodes: c_int,
        ranks: c_int,
        rank: c_int,
        logger: *const c_void,
    ) -> ncclResult_t,
    pub start_event: unsafe extern "C" fn(
        context: *mut c_void,
        handle: *mut *mut c_void,
        event: *const Event,
    ) -> ncclResult_t,
    pub stop_event: extern "C" fn(handle: *mut c_void) -> ncclResult_t,
    pub record_event_state:
        extern "C" fn(handle: *mut c_void, state: c_int, arguments: *mut c_void) -> ncclResult_t,
    pub finalize: extern "C" fn(context: *mut c_void) -> ncclResult_t,
}

// SAFETY: nothing writes through the name.
unsafe impl Sync for Plugin {}

#[repr(C)]
pub struct Event {
    pub kind: u64,
    pub parent: *mut c_void,
    pub rank: c_int,
    pub details: Details,
}

#[repr(C)]
pub union Details {
    pub collective: Collective,
    pub point_to_point: PointToPoint,
    pub proxy_operation: ProxyOperation,
    pub copy_engine: CopyEngine,
}

/// The fields that begin a collective's event, whether it runs in kernels or on copy engines.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Call {
    pub sequence: u64,
    pub function: *const c_char,
    pub send: *const c_void,
    pub receive: *mut c_void,
    pub count: usize,
    pub root: c_int,
    pub datatype: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Collective {
    pub call: Call,
    pub channels: u8,
    pub warps: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CopyEngine {
    pub call: Call,
    pub sync: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PointToPoint {
    pub function: *const c_char,
    pub buffer: *mut c_void,
    pub datatype: *const c_char,
    pub count: usize,
    pub peer: c_int,
    pub channels: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProxyOperation {
    pub pid: c_int,
    pub channel: u8,
    pub peer: c_int,
    pub steps: c_int,
    pub chunk_bytes: c_int,
}
