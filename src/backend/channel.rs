//! One connection between two ranks, whichever library makes it.

use std::os::fd::BorrowedFd;

use crate::error::{Error, Result};
use crate::record::Queueing;

/// Messages go from the start of one end's outbox to the start of the other's inbox.
#[derive(Clone, Copy, Debug)]
pub struct Boxes<'a> {
    /// Of the outbox. The inbox follows it.
    pub address: u64,
    /// Of each.
    pub bytes: usize,
    /// The index of the GPU, if that is where they are.
    pub gpu: Option<usize>,
    pub dma_buf: Option<BorrowedFd<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Send,
    Write,
    /// A write that the peer is told of.
    Knock,
    /// From the peer's outbox.
    Read,
    /// An empty message, which is never mistaken for data.
    Note,
}

/// What has happened on a channel. A `Note` counts only as such, where it arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Writes and reads whose data is in place, and sends whose outbox is free again.
    pub done: usize,
    /// In any order.
    pub arrived: usize,
    pub arrived_bytes: usize,
    pub notes: usize,
}

/// Calls that queue return false when there is no room: poll, and try again.
pub trait Channel {
    /// What the peer needs in order to connect.
    fn address(&self) -> Vec<u8>;

    fn connect(&mut self, peer: &[u8]) -> Result<()>;

    /// `following` is how many more will be posted before the caller waits for all to be done.
    fn post(&mut self, work: Work, bytes: usize, following: usize) -> Result<bool>;

    /// Get ready for a `Send`, `Knock` or `Note` of the peer's.
    fn expect(&mut self, work: Work, bytes: usize) -> Result<bool>;

    fn poll(&mut self, counts: &mut Counts) -> Result<()>;

    /// Whatever is still queued is dropped.
    fn close(self: Box<Self>) -> Result<()>;
}

/// An open device.
pub trait Nic {
    /// # Safety
    /// The boxes stay allocated until the channel is closed, and are left alone while it has work.
    unsafe fn channel(
        &mut self,
        boxes: Boxes,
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
