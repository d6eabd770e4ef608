//! A channel over MPI's point-to-point messages. It has sends, but no RDMA reads or writes.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use mpi::ffi;

use super::{CONTROL_TAG, Comm, int};
use crate::backend::channel::{Channel, ChannelBuffers, Counts, Nic, Work};
use crate::error::Result;
use crate::record::Queueing;

pub struct MpiNic {
    pub comm: Comm,
    /// Use blocking calls, as latency-sensitive programs do, because MPI has faster paths for them.
    pub blocking: bool,
}

struct MpiChannel {
    comm: Comm,
    peer: c_int,
    blocking: bool,
    outbox: *mut c_void,
    inbox: *mut c_void,
    depth: usize,
    /// Messages between two ranks stay in order, so only the oldest request of each queue is
    /// tested.
    sends: VecDeque<ffi::MPI_Request>,
    receives: VecDeque<ffi::MPI_Request>,
    control: VecDeque<ffi::MPI_Request>,
    /// The size of each expected message.
    bytes: usize,
    /// With blocking calls: the number of messages sent since the last poll, and the number still
    /// to be received.
    sent: usize,
    awaited: usize,
}

impl Nic for MpiNic {
    unsafe fn channel(
        &mut self,
        buffers: ChannelBuffers,
        peer_rank: usize,
        queueing: Queueing,
    ) -> Result<Box<dyn Channel>> {
        let requests = || VecDeque::with_capacity(queueing.depth.max(2));
        Ok(Box::new(MpiChannel {
            comm: self.comm,
            peer: int(peer_rank)?,
            blocking: self.blocking,
            outbox: buffers.address as *mut c_void,
            inbox: (buffers.address + buffers.bytes as u64) as *mut c_void,
            depth: queueing.depth,
            sends: requests(),
            receives: requests(),
            control: requests(),
            bytes: 0,
            sent: 0,
            awaited: 0,
        }))
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Channel for MpiChannel {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _peer: &[u8]) -> Result<()> {
        Ok(())
    }

    fn post(&mut self, work: Work, bytes: usize, _following: usize) -> Result<bool> {
        let (count, peer, comm) = (int(bytes)?, self.peer, self.comm.handle);
        // SAFETY: the bytes lie in the outbox, which outlasts the requests.
        unsafe {
            let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
            if work == Work::Control {
                call!(MPI_Isend(
                    null_mut(),
                    0,
                    byte,
                    peer,
                    CONTROL_TAG,
                    comm,
                    &mut request
                ))?;
                call!(MPI_Request_free(&mut request))?;
            } else if self.blocking {
                call!(MPI_Send(self.outbox, count, byte, peer, 0, comm))?;
                self.sent += 1;
            } else if self.sends.len() < self.depth {
                call!(MPI_Isend(
                    self.outbox,
                    count,
                    byte,
                    peer,
                    0,
                    comm,
                    &mut request
                ))?;
                self.sends.push_back(request);
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn expect(&mut self, work: Work, bytes: usize) -> Result<bool> {
        let (requests, tag) = match work {
            Work::Control => (&mut self.control, CONTROL_TAG),
            _ if self.blocking => {
                (self.bytes, self.awaited) = (bytes, self.awaited + 1);
                return Ok(true);
            }
            _ if self.receives.len() == self.depth => return Ok(false),
            _ => {
                self.bytes = bytes;
                (&mut self.receives, 0)
            }
        };
        // SAFETY: as in `post`. Receives overlap, but all of them bring the same bytes.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Irecv(
                self.inbox,
                int(bytes)?,
                ffi::RSMPI_UINT8_T,
                self.peer,
                tag,
                self.comm.handle,
                &mut request
            ))?;
            requests.push_back(request);
        }
        Ok(true)
    }

    fn poll(&mut self, counts: &mut Counts) -> Result<()> {
        let arrived = if self.awaited > 0 {
            // SAFETY: the bytes lie in the inbox.
            unsafe {
                call!(MPI_Recv(
                    self.inbox,
                    self.bytes as c_int,
                    ffi::RSMPI_UINT8_T,
                    self.peer,
                    0,
                    self.comm.handle,
                    ffi::RSMPI_STATUS_IGNORE
                ))?
            };
            self.awaited -= 1;
            1
        } else {
            counts.done += finished(&mut self.sends)?;
            counts.control_messages += finished(&mut self.control)?;
            finished(&mut self.receives)?
        };
        counts.done += std::mem::take(&mut self.sent);
        counts.arrived += arrived;
        counts.arrived_bytes += arrived * self.bytes;
        Ok(())
    }

    /// Requests are left pending only after an error. That ends the job, so nothing is freed here.
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

fn finished(requests: &mut VecDeque<ffi::MPI_Request>) -> Result<usize> {
    let before = requests.len();
    while let Some(request) = requests.front_mut() {
        // SAFETY: the request is live, and the buffers outlast the channel.
        if !unsafe { super::is_complete(request)? } {
            break;
        }
        requests.pop_front();
    }
    Ok(before - requests.len())
}
