//! A job of one process, which needs no connection.

use super::coordinator::Coordinator;
use crate::backend::host_comm::HostComm;
use crate::backend::local_comm::LocalComm;
use crate::backend::process::exit_now;
use crate::error::Result;

pub struct Single;

impl Coordinator for Single {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn barrier(&self) -> Result<()> {
        Ok(())
    }

    fn barrier_while(&self, _work: &mut dyn FnMut()) -> Result<()> {
        Ok(())
    }

    fn max(&self, value: f64) -> Result<f64> {
        Ok(value)
    }

    fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(bytes)
    }

    fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>> {
        Ok(Some(vec![bytes]))
    }

    fn all_gather(&self, bytes: &[u8], _lengths: &[usize]) -> Result<Vec<u8>> {
        Ok(bytes.to_vec())
    }

    fn exchange(&self, messages: &[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>> {
        Ok(messages.iter().map(|(_, bytes)| bytes.clone()).collect())
    }

    fn split(&self, _group: usize) -> Result<Box<dyn Coordinator>> {
        Ok(Box::new(Self))
    }

    fn split_by_machine(&self) -> Result<Box<dyn Coordinator>> {
        Ok(Box::new(Self))
    }

    fn signal(&self, _peer: usize, _code: u8) {}

    fn was_signalled(&self, _peer: usize, _code: u8) -> bool {
        false
    }

    fn host_comm(&self) -> Option<&dyn HostComm> {
        Some(&LocalComm)
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn abort(&self, code: u8) -> ! {
        exit_now(code)
    }
}
