//! Kernels, loaded into a context.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{Context, Stream};
use crate::error::Result;

pub(in crate::backend) struct Module {
    context: Context,
    handle: sys::CUmodule,
}

/// A kernel must not outlive its module.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Kernel(sys::CUfunction);

// SAFETY: driver handles may be used from any thread in which their context is current.
unsafe impl Send for Module {}
// SAFETY: as for `Module`.
unsafe impl Send for Kernel {}

impl Module {
    /// `ptx` ends in a zero byte.
    pub fn load(context: Context, ptx: &str) -> Result<Self> {
        assert!(ptx.ends_with('\0'));
        Self::load_binary(context, ptx.as_bytes())
    }

    /// `image` is a whole cubin.
    pub fn load_binary(context: Context, image: &[u8]) -> Result<Self> {
        context.make_current()?;
        let mut handle = null_mut();
        // SAFETY: either kind of image says where it ends.
        unsafe { call!(cuModuleLoadData(&mut handle, image.as_ptr().cast()))? };
        Ok(Self { context, handle })
    }

    /// Looking a kernel up also loads it. Loading it only at its first launch could wait for a
    /// kernel that is already running.
    pub fn kernel(&self, name: &CStr) -> Result<Kernel> {
        self.context.make_current()?;
        let mut function = null_mut();
        // SAFETY: the module is live, and the name is a C string.
        unsafe {
            call!(cuModuleGetFunction(
                &mut function,
                self.handle,
                name.as_ptr()
            ))?
        };
        Ok(Kernel(function))
    }

    /// None of its kernels may still be queued.
    pub fn close(self) -> Result<()> {
        self.context.make_current()?;
        // SAFETY: `load` created it.
        unsafe { call!(cuModuleUnload(self.handle)) }
    }
}

impl Kernel {
    /// # Safety
    /// As for `launch`, with `argument` as the only argument.
    pub unsafe fn launch_with<Argument>(
        self,
        stream: &Stream,
        blocks: usize,
        threads: usize,
        argument: &Argument,
    ) -> Result<()> {
        let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast()];
        // SAFETY: the caller guarantees that the argument is valid. It is only read.
        unsafe { self.launch(stream, blocks, threads, &mut arguments) }
    }

    /// # Safety
    /// The arguments point to values of the kernel's parameter types, which the call copies, and
    /// with them the kernel stays inside live memory.
    pub unsafe fn launch(
        self,
        stream: &Stream,
        blocks: usize,
        threads: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (blocks, threads, arguments) = (blocks as u32, threads as u32, arguments.as_mut_ptr());
        // SAFETY: the caller guarantees that the arguments are valid.
        unsafe {
            call!(cuLaunchKernel(
                self.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.current()?,
                arguments,
                null_mut()
            ))
        }
    }
}
