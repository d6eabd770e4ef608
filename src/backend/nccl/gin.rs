//! The kernels of `kernels/gin.cu`: one issues puts from the GPU, and one waits for the peers'
//! puts.

use super::{Comm, Window};
use crate::backend::cuda::{DeviceBuffer, Kernel, Module, Stream, WaitLimit};
use crate::error::{Error, Result};
use crate::record::GinBackend;

const THREADS: usize = 128;

/// A put to each member that is not in `near`. The member's region of `from` goes to the sender's
/// region of `to`.
#[derive(Clone, Debug, Default)]
pub struct Puts {
    pub from_offset: usize,
    pub to_offset: usize,
    pub region_bytes: usize,
    pub row_bytes: usize,
    /// The address of each member's row count. If it is `None`, each member gets one row.
    pub counts: Option<u64>,
    /// Set this to send the counts too. It holds their offsets at the sender and at the receiver.
    pub count_offsets: Option<[usize; 2]>,
    pub first_rank: usize,
    pub rank_stride: usize,
    pub members: usize,
    pub me: usize,
    pub near: std::ops::Range<usize>,
    pub signal: usize,
}

#[repr(C)]
struct PutArguments {
    comm: u64,
    windows: [u64; 2],
    sizes: [u64; 4],
    counts: u64,
    count_offsets: [u64; 2],
    numbers: [u32; 9],
}

#[repr(C)]
struct WaitArguments {
    comm: u64,
    awaited: u64,
    wait_limit: WaitLimit,
    numbers: [u32; 5],
}

pub struct Gin {
    module: Module,
    put: Kernel,
    wait: Kernel,
    comm: DeviceBuffer,
    /// The value that each signal must reach, indexed by signal and then by context.
    awaited: DeviceBuffer,
    pub contexts: usize,
    pub backend: GinBackend,
}

impl Gin {
    /// Call `create_device_comm` first, with the same number of signals.
    pub fn load(comm: &Comm, cubin: &[u8], signals: usize, stream: &Stream) -> Result<Self> {
        let device = comm
            .handles
            .device
            .as_ref()
            .ok_or_else(|| Error::bug("there is no device communicator"))?;
        let module = Module::load_binary(comm.context, cubin)?;
        let copy = DeviceBuffer::new(comm.context, device.0.len())?;
        stream.write(&device.0, copy.span())?;
        // Ask a kernel for the backend and the number of contexts. Only code built for this NCCL
        // release knows where the communicator stores them.
        let answer = DeviceBuffer::new(comm.context, 8)?;
        let mut addresses = [copy.span().address(), answer.span().address()];
        let mut arguments = addresses
            .each_mut()
            .map(|address| std::ptr::from_mut(address).cast());
        // SAFETY: it reads the communicator, and writes two words.
        unsafe {
            module
                .kernel(c"gin_describe")?
                .launch(stream, 1, 1, &mut arguments)?
        };
        let [backend, contexts]: [u32; 2] =
            bytemuck::pod_read_unaligned(&stream.read(answer.span())?);
        answer.close()?;
        let awaited = DeviceBuffer::new(comm.context, 4 * signals * contexts as usize)?;
        stream.set(awaited.span(), 0)?;
        Ok(Self {
            put: module.kernel(c"gin_put")?,
            wait: module.kernel(c"gin_await")?,
            module,
            comm: copy,
            awaited,
            contexts: contexts as usize,
            backend: match backend {
                2 => GinBackend::Proxy,
                3 => GinBackend::Gdaki,
                4 => GinBackend::Gpi,
                5 => GinBackend::EfaGda,
                _ => GinBackend::Unknown,
            },
        })
    }

    /// # Safety
    /// The regions and counts lie in the windows, and the signal is one of those asked for.
    pub unsafe fn put(&self, stream: &Stream, windows: [Window; 2], puts: &Puts) -> Result<()> {
        let arguments = PutArguments {
            comm: self.comm.span().address(),
            windows: windows.map(|window| window.handle as u64),
            sizes: [
                puts.from_offset,
                puts.to_offset,
                puts.region_bytes,
                puts.row_bytes,
            ]
            .map(|size| size as u64),
            counts: puts.counts.unwrap_or(0),
            count_offsets: puts
                .count_offsets
                .unwrap_or_default()
                .map(|offset| offset as u64),
            numbers: [
                puts.count_offsets.is_some().into(),
                puts.first_rank,
                puts.rank_stride,
                puts.members,
                puts.me,
                puts.near.start,
                puts.near.len(),
                puts.signal,
                self.contexts,
            ]
            .map(|number| number as u32),
        };
        // SAFETY: the caller guarantees that the arguments are valid.
        unsafe {
            self.put
                .launch_with(stream, self.contexts, THREADS, &arguments)
        }
    }

    /// Block the stream until the other members' matching `puts` have arrived. With `flushes`, also
    /// wait until all of this GPU's puts have been sent.
    pub fn wait(
        &self,
        stream: &Stream,
        puts: &Puts,
        flushes: bool,
        wait_limit: WaitLimit,
    ) -> Result<()> {
        let row = 4 * self.contexts;
        let arguments = WaitArguments {
            comm: self.comm.span().address(),
            awaited: self
                .awaited
                .span()
                .slice(puts.signal * row..(puts.signal + 1) * row)
                .address(),
            wait_limit,
            numbers: [
                puts.members - puts.near.len(),
                puts.count_offsets.is_some().into(),
                puts.signal,
                self.contexts,
                flushes.into(),
            ]
            .map(|number| number as u32),
        };
        // SAFETY: it uses only this struct's memory, and the buffer in which it reports a timeout.
        unsafe { self.wait.launch_with(stream, self.contexts, 1, &arguments) }
    }

    pub fn close(self) -> Result<()> {
        self.comm.close()?;
        self.awaited.close()?;
        self.module.close()
    }
}
