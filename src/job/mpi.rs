//! A job that MPI connects.

use super::coordinator::Coordinator;
use crate::backend::host_comm::HostComm;
use crate::backend::mpi::{self, Comm};
use crate::error::Result;

pub struct Mpi(Comm);

impl Mpi {
    pub fn start(has_threads: bool) -> Result<Self> {
        mpi::start(has_threads).map(Self)
    }
}

impl Coordinator for Mpi {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn barrier(&self) -> Result<()> {
        self.0.barrier()
    }

    fn barrier_while(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.0.barrier_while(work)
    }

    fn max(&self, value: f64) -> Result<f64> {
        self.0.max(value)
    }

    fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.0.broadcast(bytes)
    }

    fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>> {
        self.0.gather(bytes)
    }

    fn all_gather(&self, bytes: &[u8], lengths: &[usize]) -> Result<Vec<u8>> {
        self.0.all_gather(bytes, lengths)
    }

    fn exchange(&self, messages: &[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>> {
        self.0.exchange(messages)
    }

    fn split(&self, group: usize) -> Result<Box<dyn Coordinator>> {
        Ok(Box::new(Self(self.0.split(group)?)))
    }

    fn split_by_machine(&self) -> Result<Box<dyn Coordinator>> {
        Ok(Box::new(Self(self.0.split_by_host()?)))
    }

    fn signal(&self, peer: usize, code: u8) {
        self.0.signal(peer, code);
    }

    fn was_signalled(&self, peer: usize, code: u8) -> bool {
        self.0.was_signalled(peer, code)
    }

    fn host_comm(&self) -> Option<&dyn HostComm> {
        Some(&self.0)
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.0.close()
    }

    fn finish(&self) -> Result<()> {
        self.0.finalize()
    }

    fn abort(&self, code: u8) -> ! {
        self.0.abort(code)
    }
}
