//! An end's outbox and inbox, in host or GPU memory.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use memmap2::MmapMut;
use serde::{Deserialize, Serialize};

use crate::backend::channel::ChannelBuffers;
use crate::backend::cuda::{Context, DeviceBuffer, Driver, PayloadKernels, Span, Stream};
use crate::backend::host;
use crate::error::Result;
use crate::measure::pattern::Pattern;
use crate::measure::simd;

/// The driver exports only whole pages, and gives an allocation of this size pages of its own.
const GPU_PAGE: usize = 2 << 20;
/// Extra bytes at the end of the outbox and the inbox, for acknowledgements sent through NCCL.
const ACK_BYTES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Outbox,
    Inbox,
}

/// What a GPU's buffers share.
pub struct Gpu {
    pub index: usize,
    pub context: Context,
    pub stream: Stream,
    kernels: PayloadKernels,
}

pub struct Memory {
    kind: Kind,
    /// The size of the outbox, and of the inbox.
    bytes: usize,
    data_direct: bool,
}

enum Kind {
    Host(MmapMut),
    Gpu(DeviceBuffer, Option<OwnedFd>, Rc<Gpu>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InboxMismatch {
    pub wrong: u64,
    /// The offset of the first wrong element, in bytes.
    pub offset: usize,
    pub expected: u64,
    pub found: u64,
}

impl Gpu {
    pub fn open(index: usize) -> Result<Self> {
        let context = Driver::load()?.device(index)?.open()?;
        Ok(Self {
            index,
            context,
            stream: Stream::new(context)?,
            kernels: PayloadKernels::load(context)?,
        })
    }

    pub fn close(self) -> Result<()> {
        self.kernels.close()?;
        self.stream.close()
    }
}

impl Memory {
    /// Host memory comes from the calling thread's NUMA node. `data_direct` is only for a GPU.
    pub fn new(bytes: usize, gpu: Option<Rc<Gpu>>, data_direct: bool) -> Result<Self> {
        let bytes = (bytes + ACK_BYTES).next_multiple_of(GPU_PAGE / 2);
        let kind = if let Some(gpu) = gpu {
            let buffer = DeviceBuffer::new(gpu.context, 2 * bytes)?;
            let file = match data_direct.then(|| buffer.pcie_dma_buf()) {
                None => buffer.dma_buf(),
                Some(Ok(file)) => Some(file),
                Some(Err(error)) => return buffer.close().and(Err(error)),
            };
            Kind::Gpu(buffer, file, gpu)
        } else {
            let mut buffer = host::reserve(2 * bytes, "-e")?;
            host::touch(&mut buffer);
            Kind::Host(buffer)
        };
        Ok(Self {
            kind,
            bytes,
            data_direct,
        })
    }

    pub fn channel_buffers(&mut self) -> Result<ChannelBuffers<'_>> {
        let (bytes, data_direct) = (self.bytes, self.data_direct);
        Ok(match &mut self.kind {
            Kind::Host(buffer) => ChannelBuffers {
                address: buffer.as_mut_ptr() as u64,
                bytes,
                gpu: None,
                dma_buf: None,
                data_direct: false,
            },
            Kind::Gpu(buffer, file, gpu) => {
                // Libraries query the CUDA driver about the pointer, which needs a current context.
                gpu.context.make_current()?;
                ChannelBuffers {
                    address: buffer.span().address(),
                    bytes,
                    gpu: Some(gpu.index),
                    dma_buf: file.as_ref().map(AsFd::as_fd),
                    data_direct,
                }
            }
        })
    }

    /// The first `bytes` of the outbox or inbox, or its acknowledgement byte if `bytes` is `None`.
    /// Host memory has no span.
    pub fn span(&self, side: Side, bytes: Option<usize>) -> Option<Span<'_>> {
        let Kind::Gpu(buffer, ..) = &self.kind else {
            return None;
        };
        let start = side as usize * self.bytes + bytes.map_or(self.bytes - ACK_BYTES, |_| 0);
        Some(buffer.span().slice(start..start + bytes.unwrap_or(1)))
    }

    /// It returns when the bytes are in place.
    pub fn fill(&mut self, side: Side, bytes: usize, pattern: Pattern) -> Result<()> {
        let range = side as usize * self.bytes..side as usize * self.bytes + bytes;
        match &mut self.kind {
            Kind::Host(buffer) => simd::fill(&mut buffer[range], pattern, 0),
            Kind::Gpu(buffer, _, gpu) => {
                gpu.kernels
                    .fill(&gpu.stream, buffer.span().slice(range), pattern, 0)?;
                gpu.stream.synchronize()?;
            }
        }
        Ok(())
    }

    pub fn verify_inbox(&self, bytes: usize, pattern: Pattern) -> Result<Option<InboxMismatch>> {
        let (range, width) = (self.bytes..self.bytes + bytes, pattern.width as usize);
        let (wrong, offset, mut found) = match &self.kind {
            Kind::Host(buffer) => {
                let (inbox, tally) = (
                    &buffer[range.clone()],
                    simd::verify(&buffer[range], pattern, 0),
                );
                let Some(first) = tally.first else {
                    return Ok(None);
                };
                (
                    tally.wrong,
                    first * width,
                    inbox[first * width..][..width].to_vec(),
                )
            }
            Kind::Gpu(buffer, _, gpu) => {
                let inbox = buffer.span().slice(range);
                let Some(differences) = gpu.kernels.verify(&gpu.stream, [(inbox, pattern, 0)])?
                else {
                    return Ok(None);
                };
                let offset = (differences.lowest_address - inbox.address()) as usize;
                (
                    differences.wrong,
                    offset,
                    gpu.stream.read(inbox.slice(offset..offset + width))?,
                )
            }
        };
        found.resize(8, 0);
        Ok(Some(InboxMismatch {
            wrong,
            offset,
            expected: pattern.element(offset / width),
            found: bytemuck::pod_read_unaligned(&found),
        }))
    }

    pub fn close(self) -> Result<()> {
        match self.kind {
            Kind::Host(_) => Ok(()),
            Kind::Gpu(buffer, file, _) => {
                drop(file);
                buffer.close()
            }
        }
    }
}
