//! NCCL, loaded at run time. What a release can do is found by testing for its symbols.

/// Make an NCCL call and turn its status into a `Result`. A missing function is an error too.
macro_rules! call {
    ($nccl:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match &$nccl.library.$function {
            Ok(function) => {
                let _call = $crate::measure::heartbeat::Call::enter(&stringify!($function));
                $nccl.check(stringify!($function), function($($argument),*))
            }
            Err(_) => Err($nccl.missing_function(stringify!($function))),
        }
    };
}

mod buffers;
mod comm;
mod cubin;
mod device;
mod gin;
mod lifecycle;
pub mod profiler;
mod rma;
mod tuning_log;

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use nccl_sys::{ncclResult_t, ncclUniqueId};

pub use self::buffers::{Allocation, GpuBuffers};
pub use self::comm::{Comm, Config};
pub use self::device::{CommProperties, GinRequirements, Window};
pub use self::gin::{Gin, Puts};
pub use self::lifecycle::{CommFactory, PlainComm, UNIQUE_ID_BYTES};
pub use self::tuning_log::SUBSYSTEMS;
use super::process::load_failure;
use super::step::Capabilities;
use crate::error::{Error, ErrorKind, Result};

pub const HEADER_VERSION: u32 = nccl_sys::NCCL_VERSION_CODE;
const OLDEST_VERSION: u32 = 21_800;

static SETUP_WARNING: Mutex<Option<String>> = Mutex::new(None);

#[derive(Clone, Copy)]
pub struct Nccl {
    library: &'static nccl_sys::Nccl,
    pub version: u32,
}

/// What the ranks of a communicator must share before they can create it.
pub type UniqueId = Vec<u8>;

/// Formats a version code: 22105 becomes 2.21.5.
pub fn dotted(code: u32) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

impl Nccl {
    pub fn load() -> Result<Self> {
        // The library is never unloaded, because it runs threads of its own.
        static LIBRARY: OnceLock<std::result::Result<nccl_sys::Nccl, String>> = OnceLock::new();
        let library = LIBRARY.get_or_init(|| {
            // SAFETY: the library of this name is NCCL, which the bindings describe.
            unsafe { nccl_sys::Nccl::new("libnccl.so.2") }.map_err(|error| load_failure(&error))
        });
        let library = library.as_ref().map_err(|cause| {
            ErrorKind::Nccl.error(
                format!("NCCL cannot be loaded: {cause}"),
                "Install NCCL, and put the folder of libnccl.so.2 in LD_LIBRARY_PATH for every rank.",
            )
        })?;
        let (mut nccl, mut version) = (
            Self {
                library,
                version: 0,
            },
            0,
        );
        // SAFETY: the pointer is to an int.
        unsafe { call!(nccl, ncclGetVersion(&mut version))? };
        nccl.version = version as u32;
        if nccl.version < OLDEST_VERSION {
            let cause = format!("NCCL's version code is {version}, which is too old");
            return Err(ErrorKind::Nccl.error(cause, "Install NCCL 2.18 or later."));
        }
        Ok(nccl)
    }

    pub fn capabilities(self) -> Capabilities {
        let library = self.library;
        Capabilities::nccl(
            library.ncclAlltoAll.is_ok()
                && library.ncclGather.is_ok()
                && library.ncclScatter.is_ok(),
        )
    }

    pub fn can_register(self) -> bool {
        self.library.ncclCommRegister.is_ok()
    }

    pub fn has_windows(self) -> bool {
        self.library.ncclCommWindowRegister.is_ok()
    }

    /// New data types and CTA policies added no symbol to test for, so these check the version.
    pub fn has_fp8(self) -> bool {
        self.version >= 22_400
    }

    pub fn has_cta_policy(self, policy: i32) -> bool {
        self.version >= if policy > 1 { 22_800 } else { 22_700 }
    }

    pub fn unique_id(self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to an id.
        unsafe { call!(self, ncclGetUniqueId(&mut id))? };
        Ok(bytemuck::bytes_of(&id.internal).to_vec())
    }

    /// The calls between `group_start` and `group_end` take effect together, when the outermost
    /// group ends.
    pub fn group_start(self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { call!(self, ncclGroupStart()) }
    }

    pub fn group_end(self) -> Result<()> {
        // SAFETY: what the grouped calls point to is boxed or GPU memory, and still live.
        unsafe { call!(self, ncclGroupEnd()) }
    }

    pub fn grouped<T>(self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.group_start()?;
        let value = calls()?;
        self.group_end().map(|()| value)
    }

    /// Like `grouped`, for the calls that create communicators and windows. During those, NCCL
    /// warns about everything that it tries without success. Its last warning is remembered, so
    /// that it is not given as the cause of a later failure.
    pub fn set_up<T>(self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let value = self.grouped(calls)?;
        *SETUP_WARNING.lock().map_err(Error::bug)? = self.last_warning();
        Ok(value)
    }

    /// NCCL's last warning, unless it comes from a `set_up` that succeeded.
    pub fn new_warning(self) -> Option<String> {
        let from_setup = SETUP_WARNING.lock().ok()?.clone();
        self.last_warning()
            .filter(|warning| Some(warning) != from_setup.as_ref())
    }

    /// The process's last warning, which NCCL keeps even when its log is off.
    fn last_warning(self) -> Option<String> {
        let last_error = self.library.ncclGetLastError.as_ref().ok()?;
        // SAFETY: it ignores the communicator and returns a static buffer.
        Some(unsafe { text(last_error(null_mut())) }).filter(|text| !text.is_empty())
    }

    #[inline]
    fn check(self, function: &str, status: ncclResult_t) -> Result<()> {
        match status {
            ncclResult_t::ncclSuccess => Ok(()),
            _ => Err(self.failure(function, status)),
        }
    }

    #[cold]
    fn failure(self, function: &str, status: ncclResult_t) -> Error {
        let describe = self.library.ncclGetErrorString.as_ref();
        // SAFETY: it returns a static string for any code.
        let name = describe.map(|describe| unsafe { text(describe(status)) });
        let (name, detail) = (
            name.unwrap_or_default(),
            self.new_warning().unwrap_or_default(),
        );
        ErrorKind::Nccl.error(
            format!(
                "{function} returned NCCL error {} '{name} / {detail}'",
                status.0
            ),
            "Run again with NCCL_DEBUG=INFO to see NCCL's log.",
        )
    }

    #[cold]
    fn missing_function(self, function: &str) -> Error {
        let cause = format!("NCCL {} has no {function}", self.version);
        ErrorKind::Nccl.error(cause, "Install a newer NCCL.")
    }
}

/// Copy a C string, and join its lines into one.
///
/// # Safety
/// `text` is null or a C string.
unsafe fn text(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller guarantees that it is a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
