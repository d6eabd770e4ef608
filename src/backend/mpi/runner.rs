//! Runs a collective's steps as MPI calls on host memory.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use mpi::ffi;

use super::{Comm, arithmetic, int};
use crate::backend::host::HostBuffers;
use crate::backend::host_comm::StepRunner;
use crate::backend::step::{Call, Frame, Place, Primitive, Side, Step};
use crate::error::{Error, Result};
use crate::record::{DataType, Op};

/// `MPI_IN_PLACE`, a macro that rsmpi does not export. It is -1 in the MPICH family, whose handles
/// are ints, and 1 in Open MPI and the standard ABI, whose handles are pointers.
const IN_PLACE: *mut c_void = std::ptr::without_provenance_mut(match size_of::<ffi::MPI_Comm>() {
    4 => usize::MAX,
    _ => 1,
});

/// A step whose arguments are already resolved and bounds-checked. A small collective takes only
/// half a microsecond, so doing that work on every call would distort its time.
enum Action {
    Call {
        primitive: Primitive,
        source: Operand,
        target: Operand,
        count: c_int,
        root: c_int,
    },
    Post {
        sending: bool,
        data: Operand,
        count: c_int,
        peer: c_int,
    },
    WaitAll,
    Copy {
        from: Place,
        to: Place,
        count: usize,
    },
    Double(Place, usize),
    Divide(Place, usize),
}

/// A pointer into a buffer, before any shift is added. `None` means `MPI_IN_PLACE`.
type Operand = Option<NonNull<u8>>;

pub struct Runner {
    buffers: HostBuffers,
    comm: Comm,
    datatype: DataType,
    op: Op,
    mpi_type: ffi::MPI_Datatype,
    mpi_op: ffi::MPI_Op,
    /// Whether we created `mpi_op` and must free it. That is so for floats narrower than 32 bits,
    /// which MPI lacks.
    op_is_ours: bool,
    actions: Vec<Action>,
    frame: Frame,
    max_shift: usize,
    /// This is reused, so that a timed exchange does not allocate.
    requests: Vec<ffi::MPI_Request>,
}

impl Runner {
    pub fn new(comm: Comm, buffers: HostBuffers) -> Self {
        let (datatype, op) = (DataType::Float, Op::Sum);
        Self {
            buffers,
            comm,
            datatype,
            op,
            mpi_type: mpi_type(datatype),
            mpi_op: builtin_op(op),
            op_is_ours: false,
            actions: Vec::new(),
            frame: Frame::default(),
            max_shift: 0,
            requests: Vec::new(),
        }
    }

    fn load_call(&mut self, call: &Call) -> Result<()> {
        use Primitive::*;
        let Call {
            primitive,
            from,
            to,
            count,
            ..
        } = *call;
        let (read, written) = call.extents(self.comm.size);
        let is_root = call.root == self.comm.rank;
        let has_result = is_root || !matches!(primitive, Reduce | Gather | Scatter);
        let in_place = from.side == Side::Receive && has_result;
        let reduces = matches!(primitive, AllReduce | Reduce | ReduceScatter);

        if reduces && self.op == Op::Mulsum && Op::premultiplier(self.comm.rank) == 2 {
            // The input may be changed here, because it is written again before each check.
            self.actions.push(Action::Double(from, read));
        }
        if primitive == Broadcast && is_root {
            self.actions.push(Action::Copy { from, to, count });
        }
        // An in-place reduce-scatter also reads its whole input through the target.
        let target = self.operand(to, if in_place && reduces { read } else { written });
        let (source, target) = match primitive {
            Scatter if in_place => (self.operand(from, read), None),
            _ if in_place => (None, target),
            _ => (self.operand(from, read), target),
        };
        let (count, root) = (int(count)?, int(call.root)?);
        self.actions.push(Action::Call {
            primitive,
            source,
            target,
            count,
            root,
        });
        if reduces && self.op == Op::Avg && has_result {
            self.actions.push(Action::Divide(to, written));
        }
        Ok(())
    }

    /// The pointer is valid for `count` elements at any shift up to `max_shift`.
    fn operand(&mut self, place: Place, count: usize) -> Operand {
        self.buffers
            .pointer(self.frame.shifted(self.max_shift), place, count);
        NonNull::new(self.buffers.pointer(self.frame, place, count))
    }

    fn free_op(&mut self) -> Result<()> {
        if std::mem::take(&mut self.op_is_ours) {
            // SAFETY: `select` created it, and no call is under way.
            unsafe { call!(MPI_Op_free(&mut self.mpi_op))? };
        }
        Ok(())
    }
}

impl StepRunner for Runner {
    fn bytes(&mut self, frame: Frame, place: Place, count: usize) -> &mut [u8] {
        self.buffers.bytes(frame, place, count)
    }

    fn select(&mut self, datatype: DataType, op: Op) -> Result<()> {
        self.free_op()?;
        self.actions.clear();
        (self.datatype, self.mpi_type) = (datatype, mpi_type(datatype));
        (self.op, self.mpi_op) = (op, builtin_op(op));
        if let function @ Some(_) = arithmetic::user_function(datatype, op) {
            // SAFETY: the function takes elements of `mpi_type`, the only type it is used with.
            unsafe { call!(MPI_Op_create(function, 1, &mut self.mpi_op))? };
            self.op_is_ours = true;
        }
        Ok(())
    }

    fn load(&mut self, steps: &[Step], frame: Frame, max_shift: usize) -> Result<()> {
        assert_eq!(frame.width, self.datatype.width());
        (self.frame, self.max_shift) = (frame, max_shift);
        self.actions.clear();
        for step in steps {
            match step {
                Step::Call(call) => self.load_call(call)?,
                &Step::Copy { from, to, count } => {
                    self.actions.push(Action::Copy { from, to, count })
                }
                Step::Puts { .. } => return Err(Error::bug("-H reached MPI")),
                Step::Exchange { sends, receives } => {
                    for (messages, sending) in [(receives, false), (sends, true)] {
                        for message in messages {
                            let data = self.operand(message.place, message.count);
                            let (count, peer) = (int(message.count)?, int(message.peer)?);
                            self.actions.push(Action::Post {
                                sending,
                                data,
                                count,
                                peer,
                            });
                        }
                    }
                    self.actions.push(Action::WaitAll);
                }
            }
        }
        self.requests.reserve(self.actions.len());
        Ok(())
    }

    fn run(&mut self, shift: usize) -> Result<()> {
        use Primitive::*;
        assert!(shift <= self.max_shift);
        let at = |operand: Operand| {
            operand.map_or(IN_PLACE, |first| first.as_ptr().wrapping_add(shift).cast())
        };
        let (kind, op, comm) = (self.mpi_type, self.mpi_op, self.comm.handle);
        let frame = self.frame.shifted(shift);
        for action in &self.actions {
            // SAFETY: `load` has checked that each pointer is valid for all that its call may touch,
            // in buffers that `self` owns. Calls block, and messages end at the `WaitAll` after
            // them; after an error the job is aborted before the buffers are dropped.
            unsafe {
                match *action {
                    Action::Call {
                        primitive,
                        source,
                        target,
                        count,
                        root,
                    } => {
                        let (source, target) = (at(source), at(target));
                        match primitive {
                            AllReduce => {
                                call!(MPI_Allreduce(source, target, count, kind, op, comm))
                            }
                            Reduce => {
                                call!(MPI_Reduce(source, target, count, kind, op, root, comm))
                            }
                            Broadcast => call!(MPI_Bcast(target, count, kind, root, comm)),
                            AllGather => call!(MPI_Allgather(
                                source, count, kind, target, count, kind, comm
                            )),
                            ReduceScatter => call!(MPI_Reduce_scatter_block(
                                source, target, count, kind, op, comm
                            )),
                            AllToAll => {
                                call!(MPI_Alltoall(source, count, kind, target, count, kind, comm))
                            }
                            Gather => call!(MPI_Gather(
                                source, count, kind, target, count, kind, root, comm
                            )),
                            Scatter => call!(MPI_Scatter(
                                source, count, kind, target, count, kind, root, comm
                            )),
                        }?;
                    }
                    Action::Post {
                        sending,
                        data,
                        count,
                        peer,
                    } => {
                        let mut request = ffi::RSMPI_REQUEST_NULL;
                        match sending {
                            true => call!(MPI_Isend(
                                at(data),
                                count,
                                kind,
                                peer,
                                0,
                                comm,
                                &mut request
                            ))?,
                            false => call!(MPI_Irecv(
                                at(data),
                                count,
                                kind,
                                peer,
                                0,
                                comm,
                                &mut request
                            ))?,
                        }
                        self.requests.push(request);
                    }
                    Action::WaitAll => {
                        let (count, requests) =
                            (self.requests.len() as c_int, self.requests.as_mut_ptr());
                        call!(MPI_Waitall(count, requests, ffi::RSMPI_STATUSES_IGNORE))?;
                        self.requests.clear();
                    }
                    Action::Copy { from, to, count } => self.buffers.copy(frame, from, to, count),
                    Action::Double(place, count) => {
                        arithmetic::double(self.datatype, self.buffers.bytes(frame, place, count))
                    }
                    Action::Divide(place, count) => {
                        let sums = self.buffers.bytes(frame, place, count);
                        arithmetic::divide(self.datatype, sums, self.comm.size);
                    }
                }
            }
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.free_op()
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
