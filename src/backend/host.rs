//! Buffers in host memory.

use memmap2::{Advice, MmapMut};

use super::step::{Frame, Place};
use crate::error::{ErrorKind, Result};

/// Map memory without touching it, in huge pages if possible. `flag` is the flag that sets the
/// size, for the error message.
pub fn reserve(bytes: usize, flag: &str) -> Result<MmapMut> {
    let buffer = MmapMut::map_anon(bytes.max(1)).map_err(|cause| {
        ErrorKind::Unsupported.error(
            format!("too little host memory for buffers of {bytes} bytes: {cause}"),
            format!("Lower {flag}, or raise the limit that `ulimit -v` shows."),
        )
    })?;
    // A failure does not matter, because small pages work too.
    let _ = buffer.advise(Advice::HugePage);
    Ok(buffer)
}

/// Write to every page. Untouched pages all share one page of zeros, so reading them is
/// unrealistically fast.
pub fn touch(buffer: &mut [u8]) {
    buffer.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
}

pub fn shared_memory_free() -> Option<usize> {
    // SAFETY: the path is a C string, and all zeros is a valid value for the call to fill in.
    unsafe {
        let mut usage: libc::statvfs = std::mem::zeroed();
        (libc::statvfs(c"/dev/shm".as_ptr(), &mut usage) == 0)
            .then(|| (usage.f_bavail * usage.f_frsize) as usize)
    }
}

/// A rank's two buffers.
pub struct HostBuffers {
    sides: [MmapMut; 2],
}

impl HostBuffers {
    pub fn new(bytes: usize) -> Result<Self> {
        let allocate = || {
            let mut buffer = reserve(bytes, "-e")?;
            touch(&mut buffer);
            Ok(buffer)
        };
        Ok(Self {
            sides: [allocate()?, allocate()?],
        })
    }

    pub fn bytes(&mut self, frame: Frame, place: Place, count: usize) -> &mut [u8] {
        let buffer = &mut self.sides[place.side as usize];
        let range = frame.range(place, count, buffer.len());
        &mut buffer[range]
    }

    /// The pointer is valid for `count` elements, for as long as the buffers live.
    pub(super) fn pointer(&mut self, frame: Frame, place: Place, count: usize) -> *mut u8 {
        let buffer = &mut self.sides[place.side as usize];
        let range = frame.range(place, count, buffer.len());
        buffer.as_mut_ptr().wrapping_add(range.start)
    }

    pub(super) fn copy(&mut self, frame: Frame, from: Place, to: Place, count: usize) {
        if from != to {
            let (from, to) = (
                self.pointer(frame, from, count),
                self.pointer(frame, to, count),
            );
            // SAFETY: both pointers are valid for `count` elements, and `copy` allows overlap.
            unsafe { std::ptr::copy(from, to, count * frame.width) };
        }
    }
}
