//! One connection between two ranks, whichever library makes it.

use std::os::fd::BorrowedFd;

use crate::error::{Error, Result};
use crate::record::Queueing;

/// A channel's send buffer (the outbox) and receive buffer (the inbox). A message goes from the
/// start of the sender's outbox to the start of the receiver's inbox.
#[derive(Clone, Copy, Debug)]
pub struct ChannelBuffers<'a> {
    /// The address of the outbox. The inbox comes directly after it.
    pub address: u64,
    /// The size of each of the two buffers.
    pub bytes: usize,
    /// The GPU's index, if the buffers are in GPU memory.
    pub gpu: Option<usize>,
    pub dma_buf: Option<BorrowedFd<'a>>,
    /// `dma_buf` is mapped over PCIe, for the NIC's Data Direct function.
    pub data_direct: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Send,
    Write,
    /// An RDMA write with immediate data, which gives the peer a completion.
    WriteWithImm,
    /// An RDMA read from the peer's outbox.
    Read,
    /// An empty control message. It is never counted as data.
    Control,
}

/// The completions on a channel so far. A control message is counted only by its receiver, in
/// `control_messages`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The number of writes and reads whose data has arrived, plus the sends whose outbox can be
    /// used again.
    pub done: usize,
    /// The number of messages that have arrived. They may arrive in any order.
    pub arrived: usize,
    pub arrived_bytes: usize,
    pub control_messages: usize,
}

/// `post` and `expect` return false when their queue is full. Call `poll`, and then try again.
pub trait Channel {
    /// What the peer needs in order to connect.
    fn address(&self) -> Vec<u8>;

    fn connect(&mut self, peer: &[u8]) -> Result<()>;

    /// `following` is the number of requests that the caller will still post before it waits for
    /// all of them.
    fn post(&mut self, work: Work, bytes: usize, following: usize) -> Result<bool>;

    /// Post a receive for the peer's `Send`, `WriteWithImm` or `Control`.
    fn expect(&mut self, work: Work, bytes: usize) -> Result<bool>;

    fn poll(&mut self, counts: &mut Counts) -> Result<()>;

    /// Whatever is still queued is dropped.
    fn close(self: Box<Self>) -> Result<()>;
}

/// An open device.
pub trait Nic {
    /// # Safety
    /// The buffers must stay allocated until the channel is closed. Nothing else may use them while
    /// the channel has work in flight.
    unsafe fn channel(
        &mut self,
        buffers: ChannelBuffers,
        peer_rank: usize,
        queueing: Queueing,
    ) -> Result<Box<dyn Channel>>;

    fn close(self: Box<Self>) -> Result<()>;
}

pub(super) fn encode(address: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(address).unwrap_or_default()
}

pub(super) fn decode<T: serde::de::DeserializeOwned>(address: &[u8]) -> Result<T> {
    serde_json::from_slice(address).map_err(Error::bug)
}
