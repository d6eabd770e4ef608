//! Memory that the ranks of one host share, and an all-to-all in whole cache lines.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{Ordering::SeqCst, fence};

use mpi::ffi;

use super::huge_pages::AlignedMapping;
use super::{Comm, int};
use crate::backend::host_comm::SharedWindow;
use crate::error::Result;
use crate::measure::tokens::LINE;

pub struct Window {
    comm: Comm,
    handle: ffi::MPI_Win,
    /// The address of each rank's part in this process. Each is aligned to a cache line.
    members: Vec<u64>,
    /// The huge-page mappings that `members` points into. Other members point into the window
    /// itself.
    _mappings: Vec<AlignedMapping>,
}

impl Window {
    /// Every rank of `comm` calls this. All of them must be on one host.
    pub fn new(comm: Comm, bytes: usize) -> Result<Self> {
        // SAFETY: each pointer is to a value of the type that the call writes, and no rank uses
        // another's part before they have synchronised again.
        unsafe {
            let (mut local_part, mut handle): (*mut c_void, _) = (null_mut(), std::mem::zeroed());
            // MPI promises no alignment, so allocate one more cache line.
            let (size, no_hints) = ((bytes + LINE) as ffi::MPI_Aint, ffi::RSMPI_INFO_NULL);
            call!(MPI_Win_allocate_shared(
                size,
                1,
                no_hints,
                comm.handle,
                (&raw mut local_part).cast(),
                &mut handle
            ))?;
            let member = |rank| {
                let mut start: *mut c_void = null_mut();
                call!(MPI_Win_shared_query(
                    handle,
                    int(rank)?,
                    &mut 0,
                    &mut 0,
                    (&raw mut start).cast()
                ))?;
                Ok((start as u64).next_multiple_of(LINE as u64))
            };
            let mut members: Vec<_> = (0..comm.size).map(member).collect::<Result<_>>()?;
            let mut mappings = Vec::new();
            for (rank, member) in members.iter_mut().enumerate() {
                if let Some(mapping) = AlignedMapping::of(*member as usize, bytes) {
                    if rank == comm.rank {
                        mapping.collapse();
                    }
                    *member = mapping.address as u64;
                    mappings.push(mapping);
                }
            }
            Ok(Self {
                comm,
                handle,
                members,
                _mappings: mappings,
            })
        }
    }
}

impl SharedWindow for Window {
    fn members(&self) -> &[u64] {
        &self.members
    }

    fn barrier(&self) -> Result<()> {
        fence(SeqCst);
        self.comm.barrier()?;
        fence(SeqCst);
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        // SAFETY: `new` made it.
        unsafe { call!(MPI_Win_free(&mut self.handle)) }
    }
}

impl Comm {
    /// Send the start of region r of `from` to rank r, which receives it in the sender's region of
    /// `to`. All lengths are whole cache lines. MPI is given counts of lines, so that they can
    /// exceed 2 GiB.
    ///
    /// # Safety
    /// `from` and `to` each point to a region for every rank, they do not overlap, and no length is
    /// above `region_bytes`.
    pub unsafe fn alltoallv(
        &self,
        from: u64,
        to: u64,
        region_bytes: usize,
        sent: &[usize],
        received: &[usize],
    ) -> Result<()> {
        let lines = |bytes: &[usize]| {
            bytes
                .iter()
                .map(|bytes| int(bytes / LINE))
                .collect::<Result<Vec<_>>>()
        };
        let starts = lines(&Vec::from_iter(
            (0..self.size).map(|rank| rank * region_bytes),
        ))?;
        let (sent, received) = (lines(sent)?, lines(received)?);
        assert!(sent.len() == self.size && received.len() == self.size);
        // SAFETY: the caller guarantees that the regions are valid, and each list has an entry for
        // each rank.
        unsafe {
            let mut line = ffi::RSMPI_DATATYPE_NULL;
            call!(MPI_Type_contiguous(
                LINE as c_int,
                ffi::RSMPI_UINT8_T,
                &mut line
            ))?;
            call!(MPI_Type_commit(&mut line))?;
            call!(MPI_Alltoallv(
                from as *const c_void,
                sent.as_ptr(),
                starts.as_ptr(),
                line,
                to as *mut c_void,
                received.as_ptr(),
                starts.as_ptr(),
                line,
                self.handle
            ))?;
            call!(MPI_Type_free(&mut line))
        }
    }
}
