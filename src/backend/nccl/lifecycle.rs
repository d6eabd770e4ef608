//! The calls that create and destroy communicators. Each function makes one NCCL call, so that the
//! call can be timed. All of them block, and none may be made inside a group.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use nccl_sys::{
    NCCL_SHRINK_ABORT, NCCL_SHRINK_DEFAULT, NCCL_UNIQUE_ID_BYTES, ncclComm_t, ncclConfig_t,
    ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

use super::{Nccl, UniqueId};
use crate::backend::cuda::{Context, Span, Stream};
use crate::error::{ErrorKind, Result};
use crate::record::{CommOperation, spelling};

pub const UNIQUE_ID_BYTES: usize = NCCL_UNIQUE_ID_BYTES as usize;

impl Nccl {
    pub fn check_supports(self, operation: CommOperation) -> Result<()> {
        let library = self.library;
        let (is_present, function, release) = match operation {
            CommOperation::Grow => (library.ncclCommGrow.is_ok(), "ncclCommGrow", "2.29"),
            CommOperation::Shrink => (library.ncclCommShrink.is_ok(), "ncclCommShrink", "2.27"),
            CommOperation::Init | CommOperation::Split => (
                library.ncclCommInitRankScalable.is_ok(),
                "ncclCommInitRankScalable",
                "2.23",
            ),
        };
        if is_present {
            return Ok(());
        }
        let (version, operation) = (super::dotted(self.version), spelling(operation));
        Err(ErrorKind::Unsupported.error(
            format!("NCCL {version} has no {function}, which {operation} needs"),
            format!("Install NCCL {release} or later."),
        ))
    }
}

/// Makes one GPU's communicators.
#[derive(Clone, Copy)]
pub struct CommFactory {
    pub nccl: Nccl,
    pub context: Context,
    /// Children of a split or shrink use their parent's resources.
    pub share: bool,
}

/// A communicator without registered buffers or operators of its own.
pub struct PlainComm {
    factory: CommFactory,
    handle: ncclComm_t,
}

impl CommFactory {
    /// `roots` is the ids of the bootstrap roots, one after another.
    pub fn init(self, ranks: usize, rank: usize, roots: &[u8]) -> Result<PlainComm> {
        let mut ids = Vec::from_iter(roots.chunks_exact(UNIQUE_ID_BYTES).map(raw_id));
        let (ranks, rank, count) = (ranks as c_int, rank as c_int, ids.len() as c_int);
        let (ids, config) = (ids.as_mut_ptr(), &mut self.config());
        // SAFETY: there are `count` ids, and a blocking call keeps none of the pointers.
        self.create(|comm| unsafe {
            call!(
                self.nccl,
                ncclCommInitRankScalable(comm, ranks, rank, count, ids, config)
            )
        })
    }

    /// A new rank calls this while the existing ranks call `PlainComm::grow`.
    pub fn join(self, ranks: usize, rank: usize, id: &UniqueId) -> Result<PlainComm> {
        let (ranks, rank) = (ranks as c_int, rank as c_int);
        let (id, config) = (&raw_id(id), &mut self.config());
        // SAFETY: a new rank has no parent, and a blocking call keeps none of the pointers.
        self.create(|comm| unsafe {
            call!(
                self.nccl,
                ncclCommGrow(null_mut(), ranks, id, rank, comm, config)
            )
        })
    }

    fn config(self) -> ncclConfig_t {
        ncclConfig_t {
            splitShare: self.share.into(),
            shrinkShare: self.share.into(),
            ..nccl_sys::config_initializer()
        }
    }

    fn create(self, call: impl FnOnce(&mut ncclComm_t) -> Result<()>) -> Result<PlainComm> {
        self.context.make_current()?;
        let mut handle = null_mut();
        call(&mut handle)?;
        Ok(PlainComm {
            factory: self,
            handle,
        })
    }
}

impl PlainComm {
    /// Ranks keep their order.
    pub fn split(&self, color: usize) -> Result<Self> {
        let (nccl, parent, color) = (self.factory.nccl, self.handle, color as c_int);
        // SAFETY: the parent is live, and a null config is the parent's.
        self.factory.create(|comm| unsafe {
            call!(nccl, ncclCommSplit(parent, color, 0, comm, null_mut()))
        })
    }

    /// Only the ranks that stay call this. With `abort`, the parent's pending work is aborted
    /// first.
    pub fn shrink(&self, excluded: &mut [c_int], abort: bool) -> Result<Self> {
        let flags = match abort {
            true => NCCL_SHRINK_ABORT,
            false => NCCL_SHRINK_DEFAULT,
        } as c_int;
        let (nccl, parent) = (self.factory.nccl, self.handle);
        let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
        // SAFETY: the parent is live, and NCCL may sort the list, which has `count` ranks.
        self.factory.create(|comm| unsafe {
            call!(
                nccl,
                ncclCommShrink(parent, list, count, comm, null_mut(), flags)
            )
        })
    }

    /// Only one rank asks for this id. It is valid for one `grow`.
    pub fn grow_id(&self) -> Result<UniqueId> {
        let mut id = raw_id(&[0; UNIQUE_ID_BYTES]);
        // SAFETY: the communicator is live, and the pointer is to an id.
        unsafe { call!(self.factory.nccl, ncclCommGetUniqueId(self.handle, &mut id))? };
        Ok(bytemuck::bytes_of(&id.internal).to_vec())
    }

    /// Only the rank that called `grow_id` passes the id.
    pub fn grow(&self, ranks: usize, id: Option<&UniqueId>) -> Result<Self> {
        let id = id.map(|id| raw_id(id));
        let id = id.as_ref().map_or(null(), std::ptr::from_ref);
        let (nccl, parent, ranks) = (self.factory.nccl, self.handle, ranks as c_int);
        let config = &mut self.factory.config();
        // SAFETY: the parent is live, its ranks pass -1, and a blocking call keeps no pointer.
        self.factory.create(|comm| unsafe {
            call!(nccl, ncclCommGrow(parent, ranks, id, -1, comm, config))
        })
    }

    /// An all-reduce of 32-bit integers. The spans must stay allocated until the stream has
    /// finished with them.
    pub fn sum(&self, from: Span, to: Span, stream: &Stream) -> Result<()> {
        assert_eq!(from.bytes(), to.bytes());
        let count = from.bytes() / size_of::<i32>();
        let (from, to) = (from.address() as *const c_void, to.address() as *mut c_void);
        let (kind, op) = (ncclDataType_t::ncclInt32, ncclRedOp_t::ncclSum);
        let queue = stream.current()?.cast();
        // SAFETY: both spans hold `count` elements, and freeing them waits for the stream.
        unsafe {
            call!(
                self.factory.nccl,
                ncclAllReduce(from, to, count, kind, op, self.handle, queue)
            )
        }
    }

    /// Returns any asynchronous error of NCCL's, such as a lost connection.
    pub fn check_health(&self) -> Result<()> {
        let (nccl, mut status) = (self.factory.nccl, ncclResult_t::ncclSuccess);
        // SAFETY: the communicator is live, and the pointer is to a status.
        unsafe { call!(nccl, ncclCommGetAsyncError(self.handle, &mut status))? };
        nccl.check("a queued operation", status)
    }

    /// Only `destroy` may follow.
    pub fn finalize(&self) -> Result<()> {
        // SAFETY: the communicator is live.
        unsafe { call!(self.factory.nccl, ncclCommFinalize(self.handle)) }
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the communicator is live, and this consumes its only handle.
        unsafe { call!(self.factory.nccl, ncclCommDestroy(self.handle)) }
    }

    pub fn abort(self) -> Result<()> {
        // SAFETY: as in `destroy`, and no other thread is inside a call with it.
        unsafe { call!(self.factory.nccl, ncclCommAbort(self.handle)) }
    }
}

fn raw_id(bytes: &[u8]) -> ncclUniqueId {
    ncclUniqueId {
        internal: bytemuck::pod_read_unaligned(bytes),
    }
}
