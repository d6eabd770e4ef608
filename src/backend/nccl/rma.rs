//! One-sided puts and signals that the host puts on a stream.

use std::ffi::{c_int, c_void};

use nccl_sys::ncclWaitSignalDesc_t;

use super::comm::nccl_type;
use super::{Comm, GpuBuffers, Nccl};
use crate::backend::cuda::Stream;
use crate::backend::step::{Frame, Put, Signal};
use crate::error::Result;

/// NCCL counts signals for each peer and context, so one index is enough.
const SIGNAL_INDEX: c_int = 0;

impl Nccl {
    pub fn has_puts(self) -> bool {
        self.library.ncclPutSignal.is_ok()
    }

    pub fn has_several_rma_contexts(self) -> bool {
        self.version >= 23_100
    }
}

impl Comm {
    /// Call this only after `register` with symmetric registration.
    pub(super) fn put(
        &self,
        puts: &[Put],
        buffers: &GpuBuffers,
        frame: Frame,
        stream: &Stream,
    ) -> Result<()> {
        let (nccl, comm) = (self.nccl, self.handles.comm);
        let (kind, queue) = (nccl_type(self.datatype), stream.current()?.cast());
        let enqueue = |put: &Put| {
            let from = buffers.span(frame, put.from, put.count).address() as *const c_void;
            let offset = frame
                .range(put.to, put.count, buffers.whole(put.to.side).bytes())
                .start;
            let (count, window) = (put.count, self.window(put.to.side).handle);
            let (peer, context) = (put.peer as c_int, put.context as c_int);
            // SAFETY: both ranges have been checked against the buffers, which have the same size
            // on every rank and are closed after the communicator.
            unsafe {
                call!(
                    nccl,
                    ncclPutSignal(
                        from,
                        count,
                        kind,
                        peer,
                        window,
                        offset,
                        SIGNAL_INDEX,
                        context,
                        0,
                        comm,
                        queue
                    )
                )
            }
        };
        nccl.grouped(|| puts.iter().try_for_each(enqueue))
    }

    /// Later work on the stream waits for one more of each signal.
    pub(super) fn wait_for(&self, signals: &[Signal], stream: &Stream) -> Result<()> {
        if signals.is_empty() {
            return Ok(());
        }
        let mut awaited = self.awaited.borrow_mut();
        awaited.clear();
        awaited.extend(signals.iter().map(|signal| ncclWaitSignalDesc_t {
            opCnt: 1,
            peer: signal.peer as c_int,
            sigIdx: SIGNAL_INDEX,
            ctx: signal.context as c_int,
        }));
        let (count, first) = (awaited.len() as c_int, awaited.as_mut_ptr());
        let (comm, queue) = (self.handles.comm, stream.current()?.cast());
        // SAFETY: NCCL copies the descriptors before it returns.
        unsafe { call!(self.nccl, ncclWaitSignal(count, first, comm, queue)) }
    }
}
