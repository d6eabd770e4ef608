//! Moving data in a job of one process, where every transfer is a copy.

use super::channel::Nic;
use super::host::{HostBuffers, reserve};
use super::host_comm::{HostComm, SharedWindow, StepRunner};
use super::step::{Call, Frame, Place, Step};
use crate::error::{Error, Result};
use crate::record::{DataType, Op};

pub struct LocalComm;

impl HostComm for LocalComm {
    fn runner(&self, buffers: HostBuffers) -> Box<dyn StepRunner> {
        Box::new(Runner {
            buffers,
            copies: Vec::new(),
            frame: Frame::default(),
        })
    }

    fn shared_window(&self, bytes: usize) -> Result<Box<dyn SharedWindow>> {
        let mut memory = reserve(bytes, "--num-tokens")?;
        Ok(Box::new(Window {
            members: [memory.as_mut_ptr() as u64],
            _memory: memory,
        }))
    }

    unsafe fn all_to_all(
        &self,
        from: u64,
        to: u64,
        _region_bytes: usize,
        sent: &[usize],
        _received: &[usize],
    ) -> Result<()> {
        // SAFETY: the caller guarantees that the two regions do not overlap, and that the length
        // fits in them.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, sent[0]) };
        Ok(())
    }

    fn nic(&self, _blocking: bool) -> Result<Box<dyn Nic>> {
        Err(Error::bug("one process has no peer"))
    }
}

struct Window {
    _memory: memmap2::MmapMut,
    members: [u64; 1],
}

impl SharedWindow for Window {
    fn members(&self) -> &[u64] {
        &self.members
    }

    fn barrier(&self) -> Result<()> {
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

struct Runner {
    buffers: HostBuffers,
    copies: Vec<(Place, Place, usize)>,
    frame: Frame,
}

impl StepRunner for Runner {
    fn bytes(&mut self, frame: Frame, place: Place, count: usize) -> &mut [u8] {
        self.buffers.bytes(frame, place, count)
    }

    fn select(&mut self, _datatype: DataType, _op: Op) -> Result<()> {
        Ok(())
    }

    fn load(&mut self, steps: &[Step], frame: Frame, _max_shift: usize) -> Result<()> {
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

    fn run(&mut self, shift: usize) -> Result<()> {
        for &(from, to, count) in &self.copies {
            self.buffers
                .copy(self.frame.shifted(shift), from, to, count);
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
