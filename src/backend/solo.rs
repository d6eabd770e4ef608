//! What takes MPI's place in a build without it: a world of one process.

use super::channel::{Boxes, Channel, Nic};
use super::host::HostBuffers;
use super::process::exit_now;
use super::step::{Call, Frame, Place, Step};
use crate::error::{Error, Result};
use crate::record::{DataType, Op, Queueing};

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

    pub fn rest(&self) -> Result<()> {
        Ok(())
    }

    pub fn barrier_while(&self, _work: impl FnMut()) -> Result<()> {
        Ok(())
    }

    pub fn swap(&self, messages: &[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>> {
        Ok(messages
            .iter()
            .map(|(_, message)| message.clone())
            .collect())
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

    pub fn all_gather(&self, bytes: &[u8], _lengths: &[usize]) -> Result<Vec<u8>> {
        Ok(bytes.to_vec())
    }

    pub unsafe fn exchange(
        &self,
        from: u64,
        to: u64,
        _region_bytes: usize,
        sent: &[usize],
        _received: &[usize],
    ) -> Result<()> {
        // SAFETY: the caller vouches that these are two regions, and the length fits them.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, sent[0]) };
        Ok(())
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

pub struct SharedWindow {
    _memory: memmap2::MmapMut,
    pub members: Vec<u64>,
}

impl SharedWindow {
    pub fn new(_comm: Comm, bytes: usize) -> Result<Self> {
        let mut memory = super::host::reserve(bytes, "--num-tokens")?;
        Ok(Self {
            members: vec![memory.as_mut_ptr() as u64],
            _memory: memory,
        })
    }

    pub fn barrier(&self) -> Result<()> {
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        Ok(())
    }
}

#[expect(dead_code, reason = "one process has no peer")]
pub struct MpiNic {
    pub comm: Comm,
    pub blocks: bool,
}

impl Nic for MpiNic {
    unsafe fn channel(&mut self, _: Boxes, _: usize, _: Queueing) -> Result<Box<dyn Channel>> {
        Err(Error::bug("one process has no peer"))
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// With one rank, every collective is a copy.
pub struct Runner {
    buffers: HostBuffers,
    copies: Vec<(Place, Place, usize)>,
    frame: Frame,
}

impl Runner {
    pub fn new(_comm: Comm, buffers: HostBuffers) -> Self {
        Self {
            buffers,
            copies: Vec::new(),
            frame: Frame::default(),
        }
    }

    pub fn bytes(&mut self, frame: Frame, place: Place, count: usize) -> &mut [u8] {
        self.buffers.bytes(frame, place, count)
    }

    pub fn select(&mut self, _datatype: DataType, _op: Op) -> Result<()> {
        Ok(())
    }

    pub fn load(&mut self, steps: &[Step], frame: Frame, _max_shift: usize) -> Result<()> {
        self.frame = frame;
        self.copies.clear();
        for step in steps {
            match step {
                &(Step::Call(Call {
                    from, to, count, ..
                })
                | Step::Copy { from, to, count }) => {
                    self.copies.push((from, to, count));
                }
                Step::Puts { .. } => return Err(Error::bug("-H reached host memory")),
                Step::Exchange { sends, receives } => {
                    let pairs = sends.iter().zip(receives);
                    self.copies
                        .extend(pairs.map(|(from, to)| (from.place, to.place, to.count)));
                }
            }
        }
        Ok(())
    }

    pub fn run(&mut self, shift: usize) -> Result<()> {
        for &(from, to, count) in &self.copies {
            self.buffers
                .copy(self.frame.shifted(shift), from, to, count);
        }
        Ok(())
    }

    pub fn close(self) -> Result<()> {
        Ok(())
    }
}
