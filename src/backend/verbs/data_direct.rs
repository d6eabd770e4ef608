//! Data Direct, through libmlx5. On a Grace host, a ConnectX-8 has a second PCI function beside its
//! GPU. Only memory that is registered for that function avoids the CPU's narrower link.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::mem::transmute;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use rdma_mummy_sys::{ibv_context, ibv_mr, ibv_pd};
use sideway::ibverbs::device_context::DeviceContext;
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::region::{Region, region_access};
use crate::error::{Error, ErrorKind, Result};

/// The symbol version of both functions.
const VERSION: &CStr = c"MLX5_1.25";
/// `MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT`
const ACCESS_DATA_DIRECT: c_int = 1;

/// `mlx5dv_get_data_direct_sysfs_path(context, buf, buf_len)`
type GetPath = unsafe extern "C" fn(*mut ibv_context, *mut c_char, usize) -> c_int;
/// `mlx5dv_reg_dmabuf_mr(pd, offset, length, iova, fd, access, mlx5_access)`
type Register =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int, c_int) -> *mut ibv_mr;

/// What libmlx5 says about a device.
#[derive(Clone, Debug)]
pub enum DataDirect {
    /// The folder of its Data Direct function, below `/sys`.
    At(String),
    Absent,
    /// The library or the kernel cannot tell.
    Unknown(Error),
}

#[derive(Clone, Copy)]
pub struct Library {
    get_path: GetPath,
    register: Register,
}

impl Library {
    pub fn load() -> Result<Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        // SAFETY: the library of this name is rdma-core's, where a symbol's version fixes its type.
        // It is never unloaded.
        let library = LIBRARY.get_or_init(|| unsafe {
            let handle = NonNull::new(libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW))?;
            let symbol = |name: &CStr| {
                NonNull::new(libc::dlvsym(
                    handle.as_ptr(),
                    name.as_ptr(),
                    VERSION.as_ptr(),
                ))
            };
            Some(Self {
                get_path: transmute::<NonNull<c_void>, GetPath>(symbol(
                    c"mlx5dv_get_data_direct_sysfs_path",
                )?),
                register: transmute::<NonNull<c_void>, Register>(symbol(c"mlx5dv_reg_dmabuf_mr")?),
            })
        });
        library.ok_or_else(|| {
            ErrorKind::Unsupported.error(
                "libmlx5.so.1 is missing or too old",
                "Install rdma-core 54 or later where busbw runs. A container needs its own.",
            )
        })
    }

    pub fn find(self, context: &DeviceContext) -> DataDirect {
        let mut path = [0u8; libc::PATH_MAX as usize];
        // SAFETY: the context is open, and the length is less than the buffer's. libmlx5 itself
        // refuses another vendor's device.
        let status = unsafe {
            (self.get_path)(
                context.context().as_ptr(),
                path.as_mut_ptr().cast(),
                path.len() - 1,
            )
        };
        match status {
            0 => {
                let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
                DataDirect::At(path.to_string_lossy().into_owned())
            }
            libc::ENODEV => DataDirect::Absent,
            _ => DataDirect::Unknown(failure(
                "mlx5dv_get_data_direct_sysfs_path",
                io::Error::from_raw_os_error(status),
            )),
        }
    }

    /// # Safety
    /// As for `Region::of_file`.
    pub unsafe fn register(
        self,
        domain: &Arc<ProtectionDomain>,
        address: u64,
        bytes: usize,
        file: BorrowedFd,
    ) -> Result<Region> {
        let (file, access) = (file.as_raw_fd(), region_access().into());
        // SAFETY: the domain is live, and the caller vouches for the memory. A region that the call
        // returns is new, and belongs to this domain.
        unsafe {
            let pd = domain.pd().as_ptr();
            let region = (self.register)(pd, 0, bytes, address, file, access, ACCESS_DATA_DIRECT);
            match NonNull::new(region) {
                Some(region) => Ok(Region::from_raw(domain, region)),
                None => Err(failure("mlx5dv_reg_dmabuf_mr", io::Error::last_os_error())),
            }
        }
    }
}

fn failure(function: &str, cause: io::Error) -> Error {
    ErrorKind::Unsupported.error(
        format!("{function} failed: {cause}"),
        "Check that the kernel's mlx5_ib module supports Data Direct, and look in the kernel's log.",
    )
}
