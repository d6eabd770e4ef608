//! The kernels of `kernels/peers.cu`. They work on the windows of a team: the GPUs that can load
//! from and store to each other's memory. Every wait in them has a timeout.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use super::{Context, DeviceBuffer, Kernel, Module, PinnedBuffer, Stream};
use crate::error::{ErrorKind, Result};
use crate::record::DataType;

const PTX: &str = concat!(include_str!("../../../kernels/peers.ptx"), "\0");
const MULTICAST_PTX: &str = concat!(include_str!("../../../kernels/peers_sm90.ptx"), "\0");
const THREADS: usize = 512;

/// A kernel's timeout, and the address at which it reports that the timeout expired. It matches
/// `Patience` in `kernels/wait.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct WaitLimit {
    stall: u64,
    nanoseconds: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Team {
    flags: u64,
    wait_limit: WaitLimit,
    size: u32,
    me: u32,
}

#[repr(C)]
struct Operands {
    team: Team,
    tables: [u64; 2],
    offsets: [u64; 2],
    bytes: u64,
    numbers: [u32; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerKernel {
    Barrier,
    AllReduce,
    AllReduceMulticast,
    AllToAll,
}

/// One launch of a collective.
#[derive(Clone, Copy, Debug)]
pub struct PeerCall {
    /// The buffer's index and the offset in it, for the input and then for the output.
    pub places: [(usize, usize); 2],
    /// For an all-to-all, this is the size that goes to each member.
    pub bytes: usize,
    pub datatype: DataType,
    pub is_vectorised: bool,
}

/// One GPU's part in a team.
pub struct Peers {
    module: Module,
    kernel: Kernel,
    blocks: usize,
    /// Tables of the members' addresses: one for their flags, and then one for each buffer.
    tables: DeviceBuffer,
    stall: PinnedBuffer,
    team: Team,
    first_rank: usize,
    limit: Duration,
}

// SAFETY: pinned memory may be used from any thread.
unsafe impl Send for Peers {}

impl PeerKernel {
    /// The value of `Element` in `kernels/peers.cu` for this type.
    fn element(self, datatype: DataType) -> Option<u32> {
        use DataType::*;
        Some(match datatype {
            Float => 4,
            Double => 5,
            _ if self == Self::AllReduceMulticast => return None,
            Int8 | Uint8 => 0,
            Int32 | Uint32 => 1,
            Int64 | Uint64 => 2,
            Half => 3,
            _ => return (self == Self::AllToAll).then_some(0),
        })
    }

    pub fn takes(self, datatype: DataType) -> bool {
        self.element(datatype).is_some()
    }
}

impl Peers {
    pub const fn flag_bytes(blocks: usize, members: usize) -> usize {
        8 * blocks * members
    }

    /// `tables` holds the members' addresses: first those of their flags, then those of each
    /// buffer.
    ///
    /// # Safety
    /// The flags are `flag_bytes` of zeros before any member launches, and outlast this struct.
    pub unsafe fn load(
        stream: &Stream,
        which: PeerKernel,
        blocks: usize,
        rank: usize,
        tables: &[Vec<u64>],
        limit: Duration,
    ) -> Result<Self> {
        let (context, size): (Context, _) = (stream.context, tables[0].len());
        let (ptx, name) = match which {
            PeerKernel::Barrier => (PTX, c"barrier"),
            PeerKernel::AllReduce => (PTX, c"all_reduce"),
            PeerKernel::AllReduceMulticast => (MULTICAST_PTX, c"all_reduce_multicast"),
            PeerKernel::AllToAll => (PTX, c"all_to_all"),
        };
        let module = Module::load(context, ptx)?;
        let (addresses, stall) = (tables.concat(), PinnedBuffer::new(context, 16)?);
        let tables = DeviceBuffer::new(context, 8 * addresses.len())?;
        stream.set(stall.span(), 0)?;
        stream.write(bytemuck::cast_slice(&addresses), tables.span())?;
        Ok(Self {
            kernel: module.kernel(name)?,
            module,
            blocks,
            team: Team {
                flags: tables.span().address(),
                wait_limit: WaitLimit {
                    stall: stall.span().address(),
                    // The kernels double this value, so it is capped to avoid an overflow.
                    nanoseconds: limit.as_nanos().min(1 << 61) as u64,
                },
                size: size as u32,
                me: (rank % size) as u32,
            },
            tables,
            stall,
            first_rank: rank - rank % size,
            limit,
        })
    }

    /// The same timeout, for other kernels on this GPU. It must not outlive this struct.
    pub fn wait_limit(&self) -> WaitLimit {
        self.team.wait_limit
    }

    /// Call this only if the kernel was loaded as `PeerKernel::Barrier`.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let threads = (self.team.size as usize).min(THREADS);
        // SAFETY: it uses only the flags.
        unsafe { self.kernel.launch_with(stream, 1, threads, &self.team) }
    }

    /// # Safety
    /// It was loaded as a collective that takes the type, and the call stays inside the buffers.
    pub unsafe fn run(&self, stream: &Stream, call: PeerCall) -> Result<()> {
        let table_bytes = 8 * u64::from(self.team.size);
        let job = Operands {
            team: self.team,
            tables: call
                .places
                .map(|(buffer, _)| self.team.flags + (1 + buffer as u64) * table_bytes),
            offsets: call.places.map(|(_, offset)| offset as u64),
            bytes: call.bytes as u64,
            numbers: [
                self.first_rank as u32,
                PeerKernel::AllReduce.element(call.datatype).unwrap_or(0),
                call.datatype.width() as u32,
                call.is_vectorised.into(),
            ],
        };
        // SAFETY: the caller guarantees that the operands are valid.
        unsafe { self.kernel.launch_with(stream, self.blocks, THREADS, &job) }
    }

    /// Returns an error if a kernel has timed out. Its output is then invalid.
    pub fn check(&self) -> Result<()> {
        // SAFETY: the buffer is four aligned words of host memory, which GPUs write whole.
        let words: &[AtomicU32; 4] = unsafe { &*self.stall.pointer().cast() };
        let [kind, who, seen, wanted] = words.each_ref().map(|word| word.load(SeqCst));
        let awaited = match kind {
            0 => return Ok(()),
            1 => format!(
                "rank {} at a barrier: its flag is {seen}, not {wanted}",
                self.first_rank + who as usize
            ),
            2 => format!("puts from other nodes: signal {who} is {seen}, not {wanted}"),
            _ => format!("its own puts to leave through context {who}"),
        };
        Err(ErrorKind::Timeout.error(
            format!("a kernel waited {:?} for {awaited}", self.limit),
            "Look for a rank or a link that has stopped.",
        ))
    }

    pub fn close(self) -> Result<()> {
        self.tables.close()?;
        self.stall.close()?;
        self.module.close()
    }
}
