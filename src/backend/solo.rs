//! What takes MPI's place in a build without it: a world of one process.

use super::host::HostBuffers;
use super::process::exit_now;
use super::step::{Call, Frame, Step};
use crate::error::Result;
use crate::record::{DataType, Op};

#[derive(Clone, Copy, Debug)]
pub struct Comm;

pub fn start(_threads: bool) -> Result<Comm> {
    Ok(Comm)
}

pub fn library_version() -> Option<String> {
    None
}

impl Comm {
    pub fn rank(&self) -> usize {
        0
    }

    pub fn size(&self) -> usize {
        1
    }

    pub fn split(&self, _group: usize) -> Result<Self> {
        Ok(Self)
    }

    pub fn split_by_host(&self) -> Result<Self> {
        Ok(Self)
    }

    pub fn barrier(&self) -> Result<()> {
        Ok(())
    }

    pub fn max(&self, value: f64) -> Result<f64> {
        Ok(value)
    }

    pub fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        Ok(bytes)
    }

    pub fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>> {
        Ok(Some(vec![bytes]))
    }

    pub fn signal(&self, _peer: usize, _signal: u8) {}

    pub fn was_signalled(&self, _peer: usize, _signal: u8) -> bool {
        false
    }

    pub fn close(self) -> Result<()> {
        Ok(())
    }

    pub fn finalize(self) -> Result<()> {
        Ok(())
    }

    pub fn abort(&self, code: u8) -> ! {
        exit_now(code)
    }
}

/// With one rank, every collective is a copy.
pub struct Runner;

impl Runner {
    pub fn new(_comm: Comm) -> Self {
        Self
    }

    pub fn select(&mut self, _datatype: DataType, _op: Op) -> Result<()> {
        Ok(())
    }

    pub fn run(&mut self, step: &Step, buffers: &mut HostBuffers, frame: Frame) -> Result<()> {
        match step {
            &(Step::Call(Call {
                from, to, count, ..
            })
            | Step::Copy { from, to, count }) => {
                buffers.copy(frame, from, to, count);
            }
            Step::Exchange { sends, receives } => {
                for (send, receive) in sends.iter().zip(receives) {
                    buffers.copy(frame, send.place, receive.place, send.count);
                }
            }
        }
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        Ok(())
    }
}
