//! What a worker needs from the library that moves its data.

use super::memory::Memory;
use super::protocol::Flow;
use super::task::Role;
use crate::error::Result;

/// This rank's end of a flow.
pub struct End {
    pub flow: usize,
    pub ports: Flow,
    pub port: usize,
    pub peer_rank: usize,
    pub memory: Memory,
}

#[derive(Clone)]
pub enum Timed {
    No,
    Seconds(f64),
    /// The time of each round trip, in microseconds.
    Trips(Vec<f64>),
}

/// A library that moves data. Every process makes each call. An outer error ends the job, and an
/// inner error affects only one end of a flow.
pub trait Engine {
    fn connect(&mut self, ends: &mut [End]) -> Result<Vec<Result<()>>>;

    /// It starts when all ranks are ready, and returns when all have finished.
    fn run(&mut self, ends: &[End], roles: &[Option<Role>]) -> Result<Vec<Result<Timed>>>;

    fn disconnect(&mut self) -> Result<()>;

    fn close(self: Box<Self>) -> Result<()>;
}
