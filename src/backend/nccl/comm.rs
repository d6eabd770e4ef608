//! One GPU's communicator, which runs a collective's steps as NCCL calls.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use nccl_sys::{
    NCCL_WIN_COLL_SYMMETRIC, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t,
    ncclScalarResidence_t, ncclUniqueId, ncclWaitSignalDesc_t, ncclWindow_t,
};

use super::{GpuBuffers, Nccl, UniqueId};
use crate::backend::cuda::{Context, Span, Stream};
use crate::backend::step::{Call, Frame, Primitive, Side, Step, posting_order};
use crate::error::Result;
use crate::measure::number;
use crate::record::{DataType, Op, Registration};

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Config {
    pub cta_policy: Option<i32>,
    /// How many peers a rank will exchange messages with, where that is known to be few.
    pub max_peers: Option<i32>,
    /// Whether operations will be captured in a graph, where that is known. NCCL otherwise orders
    /// each launch against graphs that may be running.
    pub uses_graph: Option<bool>,
    pub rma_contexts: Option<i32>,
}

/// Inside a group, NCCL may read and write these as late as the group's end, so they are boxed.
pub(super) struct Handles {
    config: ncclConfig_t,
    pub comm: ncclComm_t,
    pub registered: [*mut c_void; 2],
    pub extra_window: ncclWindow_t,
    pub device: Option<DeviceComm>,
}

pub struct Comm {
    pub(super) nccl: Nccl,
    pub(super) context: Context,
    pub(super) handles: Box<Handles>,
    rank: usize,
    pub(super) ranks: usize,
    registration: Registration,
    pub(super) datatype: DataType,
    op: ncclRedOp_t,
    /// The signal descriptors of a wait. They are reused, so that a timed wait does not allocate.
    pub(super) awaited: RefCell<Vec<ncclWaitSignalDesc_t>>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and this is not `Sync`.
unsafe impl Send for Comm {}

/// Room for the `ncclDevComm` of any release. Only kernels built for that release read it.
#[repr(C, align(16))]
pub(super) struct DeviceComm(pub [u8; 4096]);

impl Comm {
    /// Call it in a group. The communicator can be used once the group has ended.
    pub fn join(
        nccl: Nccl,
        context: Context,
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        config: Config,
    ) -> Result<Self> {
        let unset = nccl_sys::config_initializer();
        let mut handles = Box::new(Handles {
            // These settings match nccl-tests', because they affect the results.
            config: ncclConfig_t {
                CTAPolicy: config.cta_policy.unwrap_or(unset.CTAPolicy),
                maxP2pPeers: config.max_peers.unwrap_or(unset.maxP2pPeers),
                graphUsageMode: config.uses_graph.map_or(unset.graphUsageMode, c_int::from),
                numRmaCtx: config.rma_contexts.unwrap_or(unset.numRmaCtx),
                nvlinkCentricSched: 1,
                ..unset
            },
            comm: null_mut(),
            registered: [null_mut(); 2],
            extra_window: null_mut(),
            device: None,
        });
        let id = ncclUniqueId {
            internal: bytemuck::pod_read_unaligned(id),
        };
        context.make_current()?;
        let (comm, config) = (&raw mut handles.comm, &raw mut handles.config);
        // SAFETY: both pointers are into the box, which outlives the group.
        unsafe {
            call!(
                nccl,
                ncclCommInitRankConfig(comm, ranks as c_int, id, rank as c_int, config)
            )?
        };
        Ok(Self {
            nccl,
            context,
            handles,
            rank,
            ranks,
            registration: Registration::Off,
            datatype: DataType::Float,
            op: ncclRedOp_t::ncclSum,
            awaited: RefCell::default(),
        })
    }

    /// Call it in a group: every rank takes part in making a window.
    pub fn register(&mut self, buffers: &GpuBuffers, registration: Registration) -> Result<()> {
        self.context.make_current()?;
        self.registration = registration;
        let (nccl, comm) = (self.nccl, self.handles.comm);
        for side in [Side::Send, Side::Receive] {
            let span = buffers.whole(side);
            let (data, bytes) = (span.address() as *mut c_void, span.bytes());
            let handle = &raw mut self.handles.registered[side as usize];
            let flags = NCCL_WIN_COLL_SYMMETRIC as c_int;
            // SAFETY: the span is a whole allocation, and the handle is in the box.
            unsafe {
                match registration {
                    Registration::Off => Ok(()),
                    Registration::Local => call!(nccl, ncclCommRegister(comm, data, bytes, handle)),
                    Registration::Symmetric => call!(
                        nccl,
                        ncclCommWindowRegister(comm, data, bytes, handle.cast(), flags)
                    ),
                }?;
            }
        }
        Ok(())
    }

    pub fn select(&mut self, datatype: DataType, op: Op) -> Result<()> {
        self.free_op()?;
        self.datatype = datatype;
        self.op = match op {
            Op::Sum => ncclRedOp_t::ncclSum,
            Op::Prod => ncclRedOp_t::ncclProd,
            Op::Max => ncclRedOp_t::ncclMax,
            Op::Min => ncclRedOp_t::ncclMin,
            Op::Avg => ncclRedOp_t::ncclAvg,
            Op::Mulsum => {
                let mut op = ncclRedOp_t::ncclSum;
                let mut scalar =
                    number::encode(datatype, Op::premultiplier(self.rank).into()).to_le();
                let (scalar, now) = (
                    (&raw mut scalar).cast(),
                    ncclScalarResidence_t::ncclScalarHostImmediate,
                );
                let (kind, comm) = (nccl_type(datatype), self.handles.comm);
                // SAFETY: the scalar has room for any type, and is read before the call returns.
                unsafe {
                    call!(
                        self.nccl,
                        ncclRedOpCreatePreMulSum(&mut op, scalar, kind, now, comm)
                    )?
                };
                op
            }
        };
        Ok(())
    }

    fn free_op(&mut self) -> Result<()> {
        let op = std::mem::replace(&mut self.op, ncclRedOp_t::ncclSum);
        if op.0 >= ncclRedOp_t::ncclNumOps.0 {
            // SAFETY: `select` created it for this communicator.
            unsafe { call!(self.nccl, ncclRedOpDestroy(op, self.handles.comm))? };
        }
        Ok(())
    }

    pub fn enqueue(
        &self,
        step: &Step,
        buffers: &GpuBuffers,
        frame: Frame,
        stream: &Stream,
    ) -> Result<()> {
        assert_eq!(frame.width, self.datatype.width());
        let pointer = |place, count| buffers.span(frame, place, count).address() as *mut c_void;
        let (nccl, comm, op) = (self.nccl, self.handles.comm, self.op);
        let (kind, queue) = (nccl_type(self.datatype), stream.current()?.cast());
        match step {
            &Step::Call(call @ Call { count, .. }) => {
                use Primitive::*;
                let (read, written) = call.extents(self.ranks);
                let (from, to) = (pointer(call.from, read), pointer(call.to, written));
                let root = call.root as c_int;
                // SAFETY: each pointer is valid for all that the call may touch, and the buffers
                // are closed after the communicator.
                unsafe {
                    match call.primitive {
                        // nccl-tests skips empty calls for these two collectives only.
                        Gather | Scatter if count == 0 => Ok(()),
                        AllReduce => {
                            call!(nccl, ncclAllReduce(from, to, count, kind, op, comm, queue))
                        }
                        Reduce => call!(
                            nccl,
                            ncclReduce(from, to, count, kind, op, root, comm, queue)
                        ),
                        Broadcast => call!(
                            nccl,
                            ncclBroadcast(from, to, count, kind, root, comm, queue)
                        ),
                        AllGather => call!(nccl, ncclAllGather(from, to, count, kind, comm, queue)),
                        ReduceScatter => call!(
                            nccl,
                            ncclReduceScatter(from, to, count, kind, op, comm, queue)
                        ),
                        AllToAll => call!(nccl, ncclAlltoAll(from, to, count, kind, comm, queue)),
                        Gather => call!(nccl, ncclGather(from, to, count, kind, root, comm, queue)),
                        Scatter => {
                            call!(nccl, ncclScatter(from, to, count, kind, root, comm, queue))
                        }
                    }
                }
            }
            Step::Exchange { sends, receives } => {
                nccl.group_start()?;
                for (message, sending) in posting_order(sends, receives) {
                    let (count, peer) = (message.count, message.peer as c_int);
                    let data = pointer(message.place, count);
                    // SAFETY: as above.
                    unsafe {
                        match sending {
                            true => call!(nccl, ncclSend(data, count, kind, peer, comm, queue))?,
                            false => call!(nccl, ncclRecv(data, count, kind, peer, comm, queue))?,
                        }
                    }
                }
                nccl.group_end()
            }
            Step::Puts { puts, signals } => {
                self.put(puts, buffers, frame, stream)?;
                self.wait_for(signals, stream)
            }
            &Step::Copy { from, to, count } => stream.copy(
                buffers.span(frame, from, count),
                buffers.span(frame, to, count),
            ),
        }
    }

    /// Call it in a group. The span must stay allocated until the stream has finished with it.
    pub fn transfer(&self, span: Span, peer: usize, is_send: bool, stream: &Stream) -> Result<()> {
        let (data, bytes, peer) = (span.address() as *mut c_void, span.bytes(), peer as c_int);
        let (kind, comm, queue) = (
            ncclDataType_t::ncclUint8,
            self.handles.comm,
            stream.current()?.cast(),
        );
        // SAFETY: the span is live, and freeing it waits for the stream.
        unsafe {
            match is_send {
                true => call!(self.nccl, ncclSend(data, bytes, kind, peer, comm, queue)),
                false => call!(self.nccl, ncclRecv(data, bytes, kind, peer, comm, queue)),
            }
        }
    }

    /// Returns any asynchronous error of NCCL's, such as a lost connection.
    pub fn check_health(&self) -> Result<()> {
        let mut status = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is live, and the pointer is to a status.
        unsafe {
            call!(
                self.nccl,
                ncclCommGetAsyncError(self.handles.comm, &mut status)
            )?
        };
        self.nccl.check("a queued operation", status)
    }

    /// No work may be in flight.
    pub fn close(mut self) -> Result<()> {
        self.context.make_current()?;
        self.free_op()?;
        let (nccl, comm) = (self.nccl, self.handles.comm);
        // SAFETY: the communicator made each handle, and is itself destroyed last. NCCL gives a
        // null handle for a registration that it does not need.
        unsafe {
            if let Some(device) = &self.handles.device {
                call!(nccl, ncclDevCommDestroy(comm, device.0.as_ptr().cast()))?;
            }
            if !self.handles.extra_window.is_null() {
                call!(
                    nccl,
                    ncclCommWindowDeregister(comm, self.handles.extra_window)
                )?;
            }
            for handle in self
                .handles
                .registered
                .into_iter()
                .filter(|handle| !handle.is_null())
            {
                match self.registration {
                    Registration::Symmetric => {
                        call!(nccl, ncclCommWindowDeregister(comm, handle.cast()))?
                    }
                    _ => call!(nccl, ncclCommDeregister(comm, handle))?,
                }
            }
            call!(nccl, ncclCommDestroy(comm))
        }
    }
}

pub(super) fn nccl_type(datatype: DataType) -> ncclDataType_t {
    match datatype {
        DataType::Int8 => ncclDataType_t::ncclInt8,
        DataType::Uint8 => ncclDataType_t::ncclUint8,
        DataType::Int32 => ncclDataType_t::ncclInt32,
        DataType::Uint32 => ncclDataType_t::ncclUint32,
        DataType::Int64 => ncclDataType_t::ncclInt64,
        DataType::Uint64 => ncclDataType_t::ncclUint64,
        DataType::Half => ncclDataType_t::ncclFloat16,
        DataType::Float => ncclDataType_t::ncclFloat32,
        DataType::Double => ncclDataType_t::ncclFloat64,
        DataType::Bfloat16 => ncclDataType_t::ncclBfloat16,
        DataType::F8e4m3 => ncclDataType_t::ncclFloat8e4m3,
        DataType::F8e5m2 => ncclDataType_t::ncclFloat8e5m2,
    }
}
