//! Making an endpoint with its queue, address table and memory region.

use std::ffi::c_void;
use std::ptr::null_mut;

use libfabric_sys::*;

use super::{Address, CONTROL_DEPTH, Context, FabricChannel, Padded, Queue};
use crate::backend::channel::{Channel, ChannelBuffers};
use crate::backend::fabric::FabricNic;
use crate::error::Result;
use crate::record::Queueing;

impl FabricChannel {
    /// # Safety
    /// As for `Nic::channel`.
    pub unsafe fn open(
        nic: &FabricNic,
        buffers: ChannelBuffers,
        queueing: Queueing,
    ) -> Result<Self> {
        // SAFETY: the description lasts as long as the NIC.
        let (sending, receiving) = unsafe { (*(*nic.info).tx_attr, *(*nic.info).rx_attr) };
        let depths = [
            (
                Queue::Sending,
                queueing
                    .depth
                    .min(sending.size.saturating_sub(CONTROL_DEPTH))
                    .max(1),
            ),
            (
                Queue::Receiving,
                (2 * queueing.depth)
                    .min(receiving.size.saturating_sub(CONTROL_DEPTH))
                    .max(1),
            ),
            (Queue::Control, CONTROL_DEPTH),
        ];
        let context = |queue| Context {
            provider_scratch: fi_context2::default(),
            queue,
        };
        let mut channel = Self {
            library: nic.library,
            endpoint: null_mut(),
            completions: null_mut(),
            addresses: null_mut(),
            region: null_mut(),
            descriptor: null_mut(),
            outbox: buffers.address as *mut c_void,
            inbox: (buffers.address + buffers.bytes as u64) as *mut c_void,
            inline_bytes: if buffers.gpu.is_some() {
                0
            } else {
                queueing.inline_bytes.min(sending.inject_size)
            },
            local: Address::default(),
            peer: Address::default(),
            destination: FI_ADDR_UNSPEC,
            contexts: depths
                .iter()
                .flat_map(|&(queue, depth)| (0..depth).map(move |_| context(queue)))
                .collect(),
            free: Default::default(),
            injected: 0,
        };
        for context in &mut channel.contexts {
            channel.free[context.queue as usize].push(context);
        }
        // SAFETY: the caller guarantees that the memory stays valid.
        match unsafe {
            channel
                .open_endpoint(nic, buffers)
                .and_then(|()| channel.register(nic, buffers))
        } {
            Ok(()) => Ok(channel),
            Err(error) => Box::new(channel).close().and(Err(error)),
        }
    }

    /// # Safety
    /// It is called once.
    unsafe fn open_endpoint(&mut self, nic: &FabricNic, buffers: ChannelBuffers) -> Result<()> {
        let (library, domain) = (self.library, nic.domain);
        let mut queue = fi_cq_attr {
            size: 2 * self.contexts.len().max(512),
            format: FI_CQ_FORMAT_DATA,
            ..Default::default()
        };
        let mut name = vec![0u8; 512];
        let mut length = name.len();
        // SAFETY: each object is used once it is open, and the name has the room that is stated.
        unsafe {
            let mut table = fi_av_attr {
                type_: (*(*nic.info).domain_attr).av_type,
                count: 2,
                ..Default::default()
            };
            library.check(
                "fi_cq_open",
                op!(
                    domain,
                    ops.cq_open(domain, &mut queue, &mut self.completions, null_mut())
                ),
            )?;
            library.check(
                "fi_av_open",
                op!(
                    domain,
                    ops.av_open(domain, &mut table, &mut self.addresses, null_mut())
                ),
            )?;
            library.check(
                "fi_endpoint",
                op!(
                    domain,
                    ops.endpoint(domain, nic.info, &mut self.endpoint, null_mut())
                ),
            )?;
            let endpoint = self.endpoint.cast::<fid>();
            library.check(
                "fi_ep_bind",
                op!(endpoint, ops.bind(endpoint, self.addresses.cast(), 0)),
            )?;
            library.check(
                "fi_ep_bind",
                op!(
                    endpoint,
                    ops.bind(
                        endpoint,
                        self.completions.cast(),
                        (FI_TRANSMIT | FI_RECV).into()
                    )
                ),
            )?;
            if buffers.gpu.is_some() && nic.provider == "efa" {
                // Without this option, EFA silently copies GPU memory through the host.
                let (option, value) = (FI_OPT_FI_HMEM_P2P as i32, FI_HMEM_P2P_REQUIRED as i32);
                library.check(
                    "fi_setopt",
                    op!(
                        self.endpoint,
                        ops.setopt(
                            endpoint,
                            FI_OPT_ENDPOINT as i32,
                            option,
                            (&raw const value).cast(),
                            size_of::<i32>()
                        )
                    ),
                )?;
            }
            library.check(
                "fi_enable",
                op!(
                    endpoint,
                    ops.control(endpoint, FI_ENABLE as i32, null_mut())
                ),
            )?;
            library.check(
                "fi_getname",
                op!(
                    self.endpoint,
                    cm.getname(endpoint, name.as_mut_ptr().cast(), &mut length)
                ),
            )?;
        }
        name.truncate(length);
        self.local.name = name;
        Ok(())
    }

    /// The memory is always registered, and every call passes its descriptor. Some providers
    /// require this, and all accept it.
    ///
    /// # Safety
    /// As for `Nic::channel`, and the endpoint is open.
    unsafe fn register(&mut self, nic: &FabricNic, buffers: ChannelBuffers) -> Result<()> {
        let (library, domain) = (self.library, nic.domain);
        let whole = iovec {
            iov_base: self.outbox,
            iov_len: 2 * buffers.bytes,
        };
        let access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        let mut request = Padded(
            fi_mr_attr {
                mr_iov: &whole,
                iov_count: 1,
                access: access.into(),
                requested_key: nic.keys,
                ..Default::default()
            },
            [0; 8],
        );
        if let Some(gpu) = buffers.gpu {
            // The provider then uses DMA-BUF or peer memory, whichever the machine has.
            (request.0.iface, request.0.device.cuda) = (FI_HMEM_CUDA, gpu as i32);
        }
        // SAFETY: the caller guarantees that the memory stays valid. The region is used only after
        // it is open.
        unsafe {
            let mode = (*(*nic.info).domain_attr).mr_mode as u32;
            library.check(
                "fi_mr_regattr",
                op!(
                    domain,
                    mr.regattr(
                        domain.cast(),
                        (&raw const request).cast(),
                        0,
                        &mut self.region
                    )
                ),
            )?;
            let region = self.region.cast::<fid>();
            if mode & FI_MR_ENDPOINT != 0 {
                library.check(
                    "fi_mr_bind",
                    op!(region, ops.bind(region, self.endpoint.cast(), 0)),
                )?;
                library.check(
                    "fi_mr_enable",
                    op!(region, ops.control(region, FI_ENABLE as i32, null_mut())),
                )?;
            }
            (self.descriptor, self.local.key) = ((*self.region).mem_desc, (*self.region).key);
            self.local.outbox = if mode & FI_MR_VIRT_ADDR != 0 {
                buffers.address
            } else {
                0
            };
        }
        self.local.inbox = self.local.outbox + buffers.bytes as u64;
        Ok(())
    }
}
