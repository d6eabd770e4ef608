//! A libfabric endpoint with one peer. Each connection has its channel endpoint, so closing it also
//! drops whatever a dead peer left unfinished. Messages and completions may come in any order.

mod open;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use libfabric_sys::*;
use serde::{Deserialize, Serialize};

use super::{Library, close, text};
use crate::backend::channel::{Channel, Counts, Work, decode, encode};
use crate::error::{Error, ErrorKind, Result};

/// Control messages are tagged and data is not, so neither can match the other's receive.
const CONTROL_TAG: u64 = 1;
const CONTROL_DEPTH: usize = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Address {
    name: Vec<u8>,
    /// The buffers' addresses, in the form that the provider needs for remote access.
    outbox: u64,
    inbox: u64,
    key: u64,
}

#[derive(Clone, Copy)]
enum Queue {
    Sending,
    Receiving,
    Control,
}

/// A provider may use the start of an operation's context until it completes.
#[repr(C)]
struct Context {
    provider_scratch: fi_context2,
    queue: Queue,
}

/// Room for the fields that later releases have added to a struct.
#[repr(C)]
#[derive(Default)]
struct Padded<T>(T, [u64; 8]);

pub struct FabricChannel {
    library: Library,
    endpoint: *mut fid_ep,
    completions: *mut fid_cq,
    addresses: *mut fid_av,
    region: *mut fid_mr,
    descriptor: *mut c_void,
    outbox: *mut c_void,
    inbox: *mut c_void,
    inline_bytes: usize,
    local: Address,
    peer: Address,
    destination: fi_addr_t,
    contexts: Vec<Context>,
    /// The free contexts of each queue. A queue has as many contexts as its depth.
    free: [Vec<*mut Context>; 3],
    /// The number of injected sends since the last poll. They produce no completion.
    injected: usize,
}

impl FabricChannel {
    /// Make a call with a free context of this queue. If the provider accepts the request, the
    /// context stays in use.
    #[inline]
    fn queue(
        &mut self,
        queue: Queue,
        function: &str,
        call: impl FnOnce(&Self, *mut c_void) -> isize,
    ) -> Result<bool> {
        let Some(&context) = self.free[queue as usize].last() else {
            return Ok(false);
        };
        let is_accepted = self.accepted(function, call(self, context.cast()))?;
        if is_accepted {
            self.free[queue as usize].pop();
        }
        Ok(is_accepted)
    }

    #[inline]
    fn accepted(&self, function: &str, status: isize) -> Result<bool> {
        if status == -(FI_EAGAIN as isize) {
            return Ok(false);
        }
        self.library.check(function, status).map(|()| true)
    }

    #[cold]
    fn bad_completion(&self) -> Error {
        let (queue, mut entry) = (self.completions, Padded::<fi_cq_err_entry>::default());
        let mut room = [0u8; 256];
        // SAFETY: the queue is live, and each buffer has at least the room that the call is told of.
        let detail = unsafe {
            op!(queue, ops.readerr(queue, (&raw mut entry).cast(), 0));
            let explain = (*(*queue).ops).strerror;
            text(explain.map_or(null(), |explain| {
                explain(
                    queue,
                    entry.0.prov_errno,
                    entry.0.err_data,
                    room.as_mut_ptr().cast(),
                    room.len() - 1,
                )
            }))
        };
        ErrorKind::Internal.error(
            format!("a completion had {}, and the provider says '{detail}'", self.library.describe(entry.0.err)),
            "Check that both ports are up, and that no firewall or security group lies between them.",
        )
    }
}

impl Channel for FabricChannel {
    fn address(&self) -> Vec<u8> {
        encode(&self.local)
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        self.peer = decode(peer)?;
        // Pad the name, because the provider reads the full length of one of its channel addresses.
        self.peer.name.resize(512, 0);
        let table = self.addresses;
        // SAFETY: the table is live, and there is one address and room for one answer.
        let inserted = unsafe {
            op!(
                table,
                ops.insert(
                    table,
                    self.peer.name.as_ptr().cast(),
                    1,
                    &mut self.destination,
                    0,
                    null_mut()
                )
            )
        };
        self.library.check(
            "fi_av_insert",
            if inserted == 0 {
                -(libc::EINVAL as isize)
            } else {
                inserted
            },
        )
    }

    fn post(&mut self, work: Work, bytes: usize, _following: usize) -> Result<bool> {
        let (endpoint, to) = (self.endpoint, self.destination);
        // SAFETY: the endpoint is live, and the bytes lie in the buffers of both ends. The calls
        // copy their descriptions, and a context is not used again before its completion.
        unsafe {
            match work {
                Work::Control => self.accepted(
                    "fi_tinject",
                    op!(
                        endpoint,
                        tagged.inject(endpoint, null(), 0, to, CONTROL_TAG)
                    ),
                ),
                Work::Send if bytes <= self.inline_bytes => {
                    let is_accepted = self.accepted(
                        "fi_inject",
                        op!(endpoint, msg.inject(endpoint, self.outbox, bytes, to)),
                    )?;
                    self.injected += usize::from(is_accepted);
                    Ok(is_accepted)
                }
                Work::Send => self.queue(Queue::Sending, "fi_send", |channel, context| {
                    op!(
                        endpoint,
                        msg.send(
                            endpoint,
                            channel.outbox,
                            bytes,
                            channel.descriptor,
                            to,
                            context
                        )
                    )
                }),
                Work::Read => self.queue(Queue::Sending, "fi_read", |channel, context| {
                    op!(
                        endpoint,
                        rma.read(
                            endpoint,
                            channel.inbox,
                            bytes,
                            channel.descriptor,
                            to,
                            channel.peer.outbox,
                            channel.peer.key,
                            context
                        )
                    )
                }),
                Work::Write | Work::WriteWithImm => {
                    self.queue(Queue::Sending, "fi_writemsg", |channel, context| {
                        let (local, mut descriptor) = (
                            iovec {
                                iov_base: channel.outbox,
                                iov_len: bytes,
                            },
                            channel.descriptor,
                        );
                        let remote = fi_rma_iov {
                            addr: channel.peer.inbox,
                            len: bytes,
                            key: channel.peer.key,
                        };
                        let message = fi_msg_rma {
                            msg_iov: &local,
                            desc: &mut descriptor,
                            iov_count: 1,
                            addr: to,
                            rma_iov: &remote,
                            rma_iov_count: 1,
                            context,
                            data: 0,
                        };
                        // Without `FI_DELIVERY_COMPLETE`, a write completes as soon as it is sent.
                        // Its data may then still be in an intermediate buffer.
                        let flags = FI_COMPLETION
                            | if work == Work::WriteWithImm {
                                FI_REMOTE_CQ_DATA
                            } else {
                                FI_DELIVERY_COMPLETE
                            };
                        op!(endpoint, rma.writemsg(endpoint, &message, flags.into()))
                    })
                }
            }
        }
    }

    fn expect(&mut self, work: Work, bytes: usize) -> Result<bool> {
        let endpoint = self.endpoint;
        // SAFETY: as in `post`.
        unsafe {
            match work {
                Work::Control => self.queue(Queue::Control, "fi_trecv", |_, context| {
                    op!(
                        endpoint,
                        tagged.recv(
                            endpoint,
                            null_mut(),
                            0,
                            null_mut(),
                            FI_ADDR_UNSPEC,
                            CONTROL_TAG,
                            0,
                            context
                        )
                    )
                }),
                Work::Send => self.queue(Queue::Receiving, "fi_recv", |channel, context| {
                    op!(
                        endpoint,
                        msg.recv(
                            endpoint,
                            channel.inbox,
                            bytes,
                            channel.descriptor,
                            FI_ADDR_UNSPEC,
                            context
                        )
                    )
                }),
                _ => Ok(true),
            }
        }
    }

    fn poll(&mut self, counts: &mut Counts) -> Result<()> {
        counts.done += std::mem::take(&mut self.injected);
        let (queue, mut entries) = (
            self.completions,
            [const { MaybeUninit::<fi_cq_data_entry>::uninit() }; 16],
        );
        // SAFETY: the queue is live, and there is room for this many entries of its format.
        let count = match unsafe {
            op!(
                queue,
                ops.read(queue, entries.as_mut_ptr().cast(), entries.len())
            )
        } {
            status if status == -(FI_EAGAIN as isize) => return Ok(()),
            status if status == -(FI_EAVAIL as isize) => return Err(self.bad_completion()),
            count => self
                .library
                .check("fi_cq_read", count)
                .map(|()| count as usize)?,
        };
        for entry in &entries[..count] {
            let entry = entry.as_ptr();
            // SAFETY: the call has written the entry. Unless it reports a write by the peer, its
            // context is one of ours.
            unsafe {
                if (*entry).flags & u64::from(FI_REMOTE_WRITE) != 0 {
                    counts.arrived += 1;
                    continue;
                }
                let context = (*entry).op_context.cast::<Context>();
                let queue = (*context).queue;
                self.free[queue as usize].push(context);
                match queue {
                    Queue::Sending => counts.done += 1,
                    Queue::Control => counts.control_messages += 1,
                    Queue::Receiving => {
                        (counts.arrived, counts.arrived_bytes) =
                            (counts.arrived + 1, counts.arrived_bytes + (*entry).len)
                    }
                }
            }
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        let objects = [
            self.endpoint.cast(),
            self.region.cast(),
            self.addresses.cast(),
            self.completions.cast(),
        ];
        // SAFETY: the endpoint goes first, and the others depend only on the domain.
        objects
            .into_iter()
            .try_for_each(|object| unsafe { close(self.library, object) })
    }
}
