//! Steps as MPI calls on host memory.

use std::ffi::{c_int, c_void};

use mpi::ffi;

use super::{Comm, arithmetic, int};
use crate::backend::host::HostBuffers;
use crate::backend::step::{Call, Frame, Message, Primitive, Side, Step};
use crate::error::Result;
use crate::record::{DataType, Op};

/// `MPI_IN_PLACE`, a macro that rsmpi does not export. It is -1 in the MPICH family, whose handles
/// are ints, and 1 in Open MPI and the standard ABI, whose handles are pointers.
const IN_PLACE: *mut c_void = std::ptr::without_provenance_mut(match size_of::<ffi::MPI_Comm>() {
    4 => usize::MAX,
    _ => 1,
});

pub struct Runner {
    comm: Comm,
    datatype: DataType,
    op: Op,
    mpi_type: ffi::MPI_Datatype,
    mpi_op: ffi::MPI_Op,
    /// MPI has no floats below 32 bits, so their reductions are ours, and have to be freed.
    op_is_ours: bool,
    /// Kept, so that a timed exchange allocates nothing.
    requests: Vec<ffi::MPI_Request>,
}

impl Runner {
    pub fn new(comm: Comm) -> Self {
        let (datatype, op) = (DataType::Float, Op::Sum);
        Self {
            comm,
            datatype,
            op,
            mpi_type: mpi_type(datatype),
            mpi_op: builtin_op(op),
            op_is_ours: false,
            requests: Vec::new(),
        }
    }

    pub fn select(&mut self, datatype: DataType, op: Op) -> Result<()> {
        self.free_op()?;
        (self.datatype, self.mpi_type) = (datatype, mpi_type(datatype));
        (self.op, self.mpi_op) = (op, builtin_op(op));
        if let function @ Some(_) = arithmetic::user_function(datatype, op) {
            // SAFETY: the function takes elements of `mpi_type`, the only type it is used with.
            unsafe { call!(MPI_Op_create(function, 1, &mut self.mpi_op))? };
            self.op_is_ours = true;
        }
        Ok(())
    }

    pub fn run(&mut self, step: &Step, buffers: &mut HostBuffers, frame: Frame) -> Result<()> {
        assert_eq!(frame.width, self.datatype.width());
        match step {
            Step::Call(call) => self.call(call, buffers, frame),
            Step::Exchange { sends, receives } => self.exchange(sends, receives, buffers, frame),
            &Step::Copy { from, to, count } => {
                buffers.copy(frame, from, to, count);
                Ok(())
            }
        }
    }

    pub fn close(mut self) -> Result<()> {
        self.free_op()
    }

    fn free_op(&mut self) -> Result<()> {
        if std::mem::take(&mut self.op_is_ours) {
            // SAFETY: `select` created it, and no call is under way.
            unsafe { call!(MPI_Op_free(&mut self.mpi_op))? };
        }
        Ok(())
    }

    fn call(&mut self, call: &Call, buffers: &mut HostBuffers, frame: Frame) -> Result<()> {
        use Primitive::*;
        let (read, written) = call.extents(self.comm.size);
        let is_root = call.root == self.comm.rank;
        let reduces = matches!(call.primitive, AllReduce | Reduce | ReduceScatter);
        if reduces && self.op == Op::Mulsum && Op::premultiplier(self.comm.rank) == 2 {
            // Inputs are written afresh before each check, so they may be spoilt.
            arithmetic::double(self.datatype, buffers.bytes(frame, call.from, read));
        }
        if call.primitive == Broadcast && is_root {
            buffers.copy(frame, call.from, call.to, call.count);
        }

        let rooted = matches!(call.primitive, Reduce | Gather | Scatter);
        let in_place = call.from.side == Side::Receive && (is_root || !rooted);
        let from = buffers.pointer(frame, call.from, read).cast();
        // An in-place reduce-scatter also reads its whole input through this pointer.
        let reach = if in_place && reduces { read } else { written };
        let to = buffers.pointer(frame, call.to, reach).cast();
        let (source, target) = match call.primitive {
            Scatter if in_place => (from, IN_PLACE),
            _ if in_place => (IN_PLACE, to),
            _ => (from, to),
        };
        let (count, root) = (int(call.count)?, int(call.root)?);
        let (kind, op, comm) = (self.mpi_type, self.mpi_op, self.comm.handle);
        // SAFETY: each pointer is valid for all that its call may touch, and the calls block.
        unsafe {
            match call.primitive {
                AllReduce => call!(MPI_Allreduce(source, target, count, kind, op, comm)),
                Reduce => call!(MPI_Reduce(source, target, count, kind, op, root, comm)),
                Broadcast => call!(MPI_Bcast(target, count, kind, root, comm)),
                AllGather => call!(MPI_Allgather(
                    source, count, kind, target, count, kind, comm
                )),
                ReduceScatter => call!(MPI_Reduce_scatter_block(
                    source, target, count, kind, op, comm
                )),
                AllToAll => call!(MPI_Alltoall(source, count, kind, target, count, kind, comm)),
                Gather => call!(MPI_Gather(
                    source, count, kind, target, count, kind, root, comm
                )),
                Scatter => call!(MPI_Scatter(
                    source, count, kind, target, count, kind, root, comm
                )),
            }?;
        }
        if reduces && self.op == Op::Avg && (is_root || !rooted) {
            let sums = buffers.bytes(frame, call.to, written);
            arithmetic::divide(self.datatype, sums, self.comm.size);
        }
        Ok(())
    }

    fn exchange(
        &mut self,
        sends: &[Message],
        receives: &[Message],
        buffers: &mut HostBuffers,
        frame: Frame,
    ) -> Result<()> {
        let (kind, comm) = (self.mpi_type, self.comm.handle);
        self.requests.clear();
        for (messages, sending) in [(receives, false), (sends, true)] {
            for message in messages {
                let data = buffers.pointer(frame, message.place, message.count).cast();
                let (count, peer) = (int(message.count)?, int(message.peer)?);
                // SAFETY: the pointer is valid for `count` elements until the wait below. After an
                // error the job is aborted before the buffers are dropped.
                self.requests.push(unsafe {
                    let mut request = ffi::RSMPI_REQUEST_NULL;
                    match sending {
                        true => call!(MPI_Isend(data, count, kind, peer, 0, comm, &mut request))?,
                        false => call!(MPI_Irecv(data, count, kind, peer, 0, comm, &mut request))?,
                    }
                    request
                });
            }
        }
        let (count, requests) = (self.requests.len() as c_int, self.requests.as_mut_ptr());
        // SAFETY: there are `count` live requests, and no statuses are asked for.
        unsafe { call!(MPI_Waitall(count, requests, ffi::RSMPI_STATUSES_IGNORE)) }
    }
}

fn mpi_type(datatype: DataType) -> ffi::MPI_Datatype {
    use DataType::*;
    // SAFETY: these are constants.
    unsafe {
        match datatype {
            Int8 => ffi::RSMPI_INT8_T,
            Uint8 | F8e4m3 | F8e5m2 => ffi::RSMPI_UINT8_T,
            Half | Bfloat16 => ffi::RSMPI_UINT16_T,
            Int32 => ffi::RSMPI_INT32_T,
            Uint32 => ffi::RSMPI_UINT32_T,
            Int64 => ffi::RSMPI_INT64_T,
            Uint64 => ffi::RSMPI_UINT64_T,
            Float => ffi::RSMPI_FLOAT,
            Double => ffi::RSMPI_DOUBLE,
        }
    }
}

fn builtin_op(op: Op) -> ffi::MPI_Op {
    // SAFETY: these are constants.
    unsafe {
        match op {
            Op::Sum | Op::Avg | Op::Mulsum => ffi::RSMPI_SUM,
            Op::Prod => ffi::RSMPI_PROD,
            Op::Max => ffi::RSMPI_MAX,
            Op::Min => ffi::RSMPI_MIN,
        }
    }
}
