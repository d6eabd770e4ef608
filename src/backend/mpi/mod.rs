//! MPI, through rsmpi's raw layer. Its safe layer ignores return codes and has no in-place
//! operations.

/// Make an MPI call and turn its status into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let _call = $crate::measure::heartbeat::Call::enter(&stringify!($function));
        let status = mpi::ffi::$function($($argument),*);
        $crate::measure::heartbeat::beat();
        $crate::backend::mpi::check(stringify!($function), status)
    }};
}

mod arithmetic;
mod channel;
mod huge_pages;
mod runner;
mod window;

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;

use mpi::ffi;

use self::channel::MpiNic;
use self::runner::Runner;
use self::window::Window;
use super::channel::Nic;
use super::host::HostBuffers;
use super::host_comm::{HostComm, SharedWindow, StepRunner};
use super::process::exit_now;
use crate::error::{Error, ErrorKind, Result};
use crate::measure::heartbeat;

/// Data messages have tag 0.
const CONTROL_TAG: c_int = 1;
const EXCHANGE_TAG: c_int = 2;
const FIRST_SIGNAL_TAG: c_int = 1000;

/// A communicator. Copies of it must not outlive `close`.
#[derive(Clone, Copy, Debug)]
pub struct Comm {
    handle: ffi::MPI_Comm,
    rank: usize,
    size: usize,
}

// SAFETY: only measuring threads call MPI. Where there are several, it is started so that they may
// do so one at a time, and `ThreadGroup` and `Job::report_and_abort` make them take turns.
unsafe impl Send for Comm {}
// SAFETY: as for `Send`.
unsafe impl Sync for Comm {}

/// Initialise MPI and return the world communicator. Call this only once. Set `threads` only if
/// several threads will call MPI, one at a time: above the lowest thread level, Open MPI takes
/// locks, which makes a small collective take 25% longer.
pub fn start(threads: bool) -> Result<Comm> {
    let mut provided = 0;
    // SAFETY: the standard allows null arguments, and the constants are never written.
    unsafe {
        let level = if threads {
            ffi::RSMPI_THREAD_SERIALIZED
        } else {
            ffi::RSMPI_THREAD_SINGLE
        };
        call!(MPI_Init_thread(
            null_mut(),
            null_mut(),
            level,
            &mut provided
        ))?;
        // Communicators split from the world inherit this.
        call!(MPI_Comm_set_errhandler(
            ffi::RSMPI_COMM_WORLD,
            ffi::RSMPI_ERRORS_RETURN
        ))?;
        Comm::new(ffi::RSMPI_COMM_WORLD)
    }
}

pub fn library_version() -> Option<String> {
    // SAFETY: the buffer has the length that the standard asks for.
    let text = unsafe {
        let mut text = vec![0u8; ffi::RSMPI_MAX_LIBRARY_VERSION_STRING as usize + 1];
        ffi::MPI_Get_library_version(text.as_mut_ptr().cast(), &mut 0);
        text
    };
    let text = CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy();
    let name = text.split([',', '\n']).next()?;
    Some(name.split_whitespace().collect::<Vec<_>>().join(" "))
}

#[inline]
fn check(function: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(failure(function, status)),
    }
}

#[cold]
fn failure(function: &str, status: c_int) -> Error {
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    // SAFETY: the buffer has the length that the standard asks for.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut 0) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    ErrorKind::Internal.error(
        format!("{function} returned '{}'", text.to_string_lossy()),
        "Check that every host is up, has memory to spare, and runs the same MPI.",
    )
}

/// This does not use `call!`, because a poll must not count as progress for the watchdog.
///
/// # Safety
/// The request is live, and so are its buffers.
unsafe fn is_complete(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut done = 0;
    // SAFETY: the caller guarantees that the request is live. No status is asked for.
    let status = unsafe { ffi::MPI_Test(request, &mut done, ffi::RSMPI_STATUS_IGNORE) };
    check("MPI_Test", status).map(|()| done != 0)
}

fn int(count: usize) -> Result<c_int> {
    c_int::try_from(count).map_err(|_| Error::bug(format!("{count} is too large for MPI")))
}

impl Comm {
    /// # Safety
    /// `handle` is a live communicator.
    unsafe fn new(handle: ffi::MPI_Comm) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller guarantees that the handle is live.
        unsafe {
            call!(MPI_Comm_rank(handle, &mut rank))?;
            call!(MPI_Comm_size(handle, &mut size))?;
        }
        Ok(Self {
            handle,
            rank: rank as usize,
            size: size as usize,
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn split(&self, group: usize) -> Result<Self> {
        let mut part = self.handle;
        // SAFETY: `self` is live, and on success so is `part`.
        unsafe {
            call!(MPI_Comm_split(self.handle, int(group)?, 0, &mut part))?;
            Self::new(part)
        }
    }

    pub fn split_by_host(&self) -> Result<Self> {
        let mut part = self.handle;
        // SAFETY: as in `split`.
        unsafe {
            let (shared, no_hints) = (ffi::RSMPI_COMM_TYPE_SHARED, ffi::RSMPI_INFO_NULL);
            call!(MPI_Comm_split_type(
                self.handle,
                shared,
                0,
                no_hints,
                &mut part
            ))?;
            Self::new(part)
        }
    }

    pub fn barrier(&self) -> Result<()> {
        // SAFETY: the communicator is live.
        unsafe { call!(MPI_Barrier(self.handle)) }
    }

    /// A barrier that calls `work` repeatedly while it waits.
    pub fn barrier_while(&self, mut work: impl FnMut()) -> Result<()> {
        // SAFETY: the communicator is live, and the request is tested until it has ended.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            call!(MPI_Ibarrier(self.handle, &mut request))?;
            let _call = heartbeat::Call::enter(&"MPI_Ibarrier");
            while !is_complete(&mut request)? {
                work();
            }
            heartbeat::beat();
            Ok(())
        }
    }

    /// Exchange one message with each of these ranks. Two ranks must list their messages to each
    /// other in the same order.
    pub fn exchange(&self, messages: &[(usize, Vec<u8>)]) -> Result<Vec<Vec<u8>>> {
        let (mut requests, mut answers) = (Vec::new(), Vec::new());
        // SAFETY: each message outlasts its request, and each answer has the length that was probed.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            for (peer, message) in messages {
                let mut request = ffi::RSMPI_REQUEST_NULL;
                call!(MPI_Isend(
                    message.as_ptr().cast(),
                    int(message.len())?,
                    byte,
                    int(*peer)?,
                    EXCHANGE_TAG,
                    self.handle,
                    &mut request
                ))?;
                requests.push(request);
            }
            for (peer, _) in messages {
                let (mut status, mut length) = (std::mem::zeroed(), 0);
                call!(MPI_Probe(
                    int(*peer)?,
                    EXCHANGE_TAG,
                    self.handle,
                    &mut status
                ))?;
                call!(MPI_Get_count(&status, byte, &mut length))?;
                let mut answer = vec![0u8; length as usize];
                call!(MPI_Recv(
                    answer.as_mut_ptr().cast(),
                    length,
                    byte,
                    int(*peer)?,
                    EXCHANGE_TAG,
                    self.handle,
                    &mut status
                ))?;
                answers.push(answer);
            }
            for request in &mut requests {
                call!(MPI_Wait(request, ffi::RSMPI_STATUS_IGNORE))?;
            }
        }
        Ok(answers)
    }

    pub fn max(&self, value: f64) -> Result<f64> {
        let mut max = 0f64;
        let (from, to) = ((&raw const value).cast(), (&raw mut max).cast());
        // SAFETY: each pointer is to one double.
        unsafe {
            call!(MPI_Allreduce(
                from,
                to,
                1,
                ffi::RSMPI_DOUBLE,
                ffi::RSMPI_MAX,
                self.handle
            ))?
        };
        Ok(max)
    }

    /// Returns rank 0's bytes.
    pub fn broadcast(&self, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let mut length = int(bytes.len())?;
        // SAFETY: first one int, then a vector that has been given that length.
        unsafe {
            call!(MPI_Bcast(
                (&raw mut length).cast(),
                1,
                ffi::RSMPI_INT32_T,
                0,
                self.handle
            ))?;
            bytes.resize(length as usize, 0);
            call!(MPI_Bcast(
                bytes.as_mut_ptr().cast(),
                length,
                ffi::RSMPI_UINT8_T,
                0,
                self.handle
            ))?;
        }
        Ok(bytes)
    }

    /// Rank 0 gets every rank's bytes, and the others get `None`.
    pub fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>> {
        let length = int(bytes.len())?;
        let mut lengths: Vec<c_int> = vec![0; if self.rank == 0 { self.size } else { 0 }];
        let (from, to) = ((&raw const length).cast(), lengths.as_mut_ptr().cast());
        // SAFETY: the root has room for an int from each rank; the others' `to` is not used.
        unsafe {
            call!(MPI_Gather(
                from,
                1,
                ffi::RSMPI_INT32_T,
                to,
                1,
                ffi::RSMPI_INT32_T,
                0,
                self.handle
            ))?
        };
        let (mut starts, mut total) = (Vec::new(), 0);
        for &length in &lengths {
            starts.push(int(total)?);
            total += length as usize;
        }
        let mut all = vec![0u8; total];
        // SAFETY: `starts` and `lengths` describe disjoint parts of `all`.
        unsafe {
            call!(MPI_Gatherv(
                bytes.as_ptr().cast(),
                length,
                ffi::RSMPI_UINT8_T,
                all.as_mut_ptr().cast(),
                lengths.as_ptr(),
                starts.as_ptr(),
                ffi::RSMPI_UINT8_T,
                0,
                self.handle,
            ))?;
        }
        let part =
            |(&start, &length): (&c_int, &c_int)| all[start as usize..][..length as usize].to_vec();
        Ok((self.rank == 0).then(|| starts.iter().zip(&lengths).map(part).collect()))
    }

    /// Returns every rank's bytes, one after another. All ranks give the same `lengths`.
    pub fn all_gather(&self, bytes: &[u8], lengths: &[usize]) -> Result<Vec<u8>> {
        assert!(lengths.len() == self.size && lengths[self.rank] == bytes.len());
        let (mut counts, mut starts, mut total) = (Vec::new(), Vec::new(), 0);
        for &length in lengths {
            counts.push(int(length)?);
            starts.push(int(total)?);
            total += length;
        }
        let mut all = vec![0u8; total];
        // SAFETY: `starts` and `counts` describe a disjoint part of `all` for each rank.
        unsafe {
            call!(MPI_Allgatherv(
                bytes.as_ptr().cast(),
                counts[self.rank],
                ffi::RSMPI_UINT8_T,
                all.as_mut_ptr().cast(),
                counts.as_ptr(),
                starts.as_ptr(),
                ffi::RSMPI_UINT8_T,
                self.handle,
            ))?;
        }
        Ok(all)
    }

    /// Post an empty message that nobody has to receive. Only for a job that is about to abort.
    pub fn signal(&self, peer: usize, signal: u8) {
        let tag = FIRST_SIGNAL_TAG + c_int::from(signal);
        // SAFETY: the message has no data, so no buffer has to outlive the request.
        unsafe {
            let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
            ffi::MPI_Isend(
                null_mut(),
                0,
                byte,
                peer as c_int,
                tag,
                self.handle,
                &mut request,
            );
        }
    }

    /// Whether `peer` has posted this signal. The probe also lets MPI make progress on our own
    /// signals.
    pub fn was_signalled(&self, peer: usize, signal: u8) -> bool {
        let (tag, mut arrived) = (FIRST_SIGNAL_TAG + c_int::from(signal), 0);
        // SAFETY: the communicator is live, and no status is asked for.
        unsafe {
            ffi::MPI_Iprobe(
                peer as c_int,
                tag,
                self.handle,
                &mut arrived,
                ffi::RSMPI_STATUS_IGNORE,
            )
        };
        arrived != 0
    }

    /// Free a communicator that a split has made.
    pub fn close(mut self) -> Result<()> {
        // SAFETY: the communicator is live.
        unsafe { call!(MPI_Comm_free(&mut self.handle)) }
    }

    /// Finalize MPI. Call this on the world communicator.
    pub fn finalize(self) -> Result<()> {
        // SAFETY: MPI was started, and the job makes no later call.
        unsafe { call!(MPI_Finalize()) }
    }

    /// End every process of the job.
    pub fn abort(&self, code: u8) -> ! {
        // SAFETY: the communicator is live.
        unsafe { ffi::MPI_Abort(self.handle, code.into()) };
        exit_now(code)
    }
}

impl HostComm for Comm {
    fn runner(&self, buffers: HostBuffers) -> Box<dyn StepRunner> {
        Box::new(Runner::new(*self, buffers))
    }

    fn shared_window(&self, bytes: usize) -> Result<Box<dyn SharedWindow>> {
        Ok(Box::new(Window::new(*self, bytes)?))
    }

    unsafe fn all_to_all(
        &self,
        from: u64,
        to: u64,
        region_bytes: usize,
        sent: &[usize],
        received: &[usize],
    ) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.alltoallv(from, to, region_bytes, sent, received) }
    }

    fn nic(&self, blocking: bool) -> Result<Box<dyn Nic>> {
        Ok(Box::new(MpiNic {
            comm: *self,
            blocking,
        }))
    }
}
