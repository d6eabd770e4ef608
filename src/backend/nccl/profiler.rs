//! The profiler plugin behind `-U`. It collects the tuning details that NCCL's log leaves out.
//!
//! NCCL finds the plugin in the executable (see `build.rs`). Its event mask is empty except around
//! one untimed operation. It never includes kernel events, because they change how NCCL launches.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nccl_sys::ncclResult_t;
use nccl_sys::profiler::{self, Event, Plugin};

use super::{Nccl, text};
use crate::record::{Implementation, Tuning};

pub const VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
/// This value of the variable makes NCCL look for the plugin in the executable.
pub const BUILT_IN: &str = "STATIC_PLUGIN";

const EVENTS: u64 = profiler::COLLECTIVE
    | profiler::POINT_TO_POINT
    | profiler::PROXY_OPERATION
    | profiler::COPY_ENGINE;

/// NCCL's event mask. A process has only one.
static MASK: AtomicPtr<c_int> = AtomicPtr::new(null_mut());
static SEEN: Mutex<Option<Tuning>> = Mutex::new(None);

#[used]
#[unsafe(export_name = "ncclProfiler_v5")]
static VERSION_5: Plugin = PLUGIN;

/// Version 6 adds events for copy engines.
#[used]
#[unsafe(export_name = "ncclProfiler_v6")]
static VERSION_6: Plugin = PLUGIN;

const PLUGIN: Plugin = Plugin {
    name: c"busbw".as_ptr(),
    init,
    start_event,
    stop_event: ignore,
    record_event_state: ignore_state,
    finalize: ignore,
};

impl Nccl {
    pub fn can_profile(self) -> bool {
        self.version >= 22_800
    }
}

/// Turn profiling on or off for later operations. It does nothing unless NCCL has loaded the
/// plugin.
pub fn switch(is_on: bool) {
    let mask = MASK.load(Ordering::Acquire);
    if !mask.is_null() {
        let events = if is_on { EVENTS as c_int } else { 0 };
        // SAFETY: it is a static of NCCL, which is never unloaded and reads it atomically.
        unsafe { AtomicI32::from_ptr(mask) }.store(events, Ordering::Relaxed);
    }
}

/// Returns what the plugin has recorded since the last call.
pub fn take() -> Tuning {
    seen().take().unwrap_or_default()
}

fn seen() -> MutexGuard<'static, Option<Tuning>> {
    SEEN.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn init(
    context: *mut *mut c_void,
    _id: u64,
    mask: *mut c_int,
    _name: *const c_char,
    _nodes: c_int,
    _ranks: c_int,
    _rank: c_int,
    _logger: *const c_void,
) -> ncclResult_t {
    MASK.store(mask, Ordering::Release);
    // SAFETY: NCCL gives a place for the context, which it only hands back.
    unsafe { *context = std::ptr::dangling_mut() };
    ncclResult_t::ncclSuccess
}

unsafe extern "C" fn start_event(
    _context: *mut c_void,
    handle: *mut *mut c_void,
    event: *const Event,
) -> ncclResult_t {
    // SAFETY: NCCL gives a place for the handle, and an event that lasts for the call.
    let tuning = unsafe {
        *handle = null_mut();
        describe(&*event)
    };
    if let Some(tuning) = tuning {
        let mut seen = seen();
        *seen = Some(seen.take().unwrap_or_default().or(tuning));
    }
    ncclResult_t::ncclSuccess
}

/// The other details come from the log. It recognises symmetric kernels, which these events report
/// as other algorithms.
///
/// # Safety
/// The event is NCCL's.
unsafe fn describe(event: &Event) -> Option<Tuning> {
    let positive = |number: u8| (number > 0).then_some(number.into());
    let (mut tuning, details) = (Tuning::default(), &event.details);
    // SAFETY: the kind says which member is set, and its strings are null or static.
    unsafe {
        match event.kind {
            _ if event.rank != 0 => return None,
            profiler::COLLECTIVE => tuning.warps = positive(details.collective.warps),
            profiler::POINT_TO_POINT => {
                tuning.implementation = Some(Implementation::PointToPoint);
                tuning.channels = positive(details.point_to_point.channels);
            }
            profiler::PROXY_OPERATION => {
                tuning.net_chunk_bytes = details.proxy_operation.chunk_bytes.try_into().ok();
            }
            profiler::COPY_ENGINE => {
                tuning.implementation = Some(Implementation::CopyEngine);
                tuning.sync = Some(text(details.copy_engine.sync)).filter(|sync| !sync.is_empty());
            }
            _ => return None,
        }
    }
    Some(tuning)
}

extern "C" fn ignore(_: *mut c_void) -> ncclResult_t {
    ncclResult_t::ncclSuccess
}

extern "C" fn ignore_state(_: *mut c_void, _: c_int, _: *mut c_void) -> ncclResult_t {
    ncclResult_t::ncclSuccess
}
