//! `-D`: busbw's own kernels replace NCCL's. They use NCCL's windows and GPU-initiated puts.

use std::time::Duration;

use super::lane::Lane;
use crate::backend::cuda::{PeerCall, PeerKernel, Peers};
use crate::backend::nccl::{Allocation, Comm, Gin, GinRequirements, Nccl, Puts};
use crate::backend::step::{Frame, Side, Step};
use crate::bench::collective::plan::Plan;
use crate::bench::gpus;
use crate::error::{Error, ErrorKind, Result};
use crate::record::{DataType, DeviceKernel, GinBackend, Host};

/// A kernel cannot be interrupted, so it needs a timeout even without `-T`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const CONTEXTS: usize = 4;
/// One signal is for the data, and one is for the barrier at the start of an operation.
const SIGNALS: usize = 2;

/// What a number after `-D` means for a collective.
#[derive(Clone, Copy, Debug)]
pub struct KernelSpec {
    /// The kernel for the peers in this GPU's load/store team. `Barrier` means that there is no
    /// such kernel, and that all peers are reached by puts.
    kernel: PeerKernel,
    is_vectorised: bool,
    pub has_puts: bool,
    blocks: usize,
}

impl KernelSpec {
    pub fn of(collective: &str, asked: DeviceKernel) -> Result<Self> {
        use PeerKernel::*;
        let (kernel, is_vectorised, has_puts) = match (collective, asked.implementation) {
            ("all_reduce", number @ 1..=2) => (AllReduce, number == 2, false),
            ("all_reduce", number @ 3..=4) => (AllReduceMulticast, number == 4, false),
            ("alltoall", number @ 1..=2) => (AllToAll, number == 2, false),
            ("alltoall", 3) => (Barrier, false, true),
            ("alltoall", 4) => (AllToAll, true, true),
            (_, number) => {
                return Err(ErrorKind::Unsupported.error(
                    format!("device implementation {number} is not supported by this test"),
                    "all_reduce_perf and alltoall_perf have -D 1 to 4.",
                ));
            }
        };
        Ok(Self {
            kernel,
            is_vectorised,
            has_puts,
            blocks: asked.blocks,
        })
    }

    pub fn takes(self, datatype: DataType) -> bool {
        self.has_puts || self.kernel.takes(datatype)
    }

    pub fn of_plan(plan: &Plan) -> Result<Option<Self>> {
        plan.sweep
            .device_kernel
            .map(|asked| Self::of(plan.collective.name, asked))
            .transpose()
    }
}

/// One rank's kernels.
pub struct DeviceLane {
    kernel_spec: KernelSpec,
    flags: Allocation,
    peers: Peers,
    gin: Option<Gin>,
    /// A template for the puts. Each call adds the sizes and offsets.
    puts: Puts,
}

/// What every thread needs to open its lanes.
pub struct DeviceKernelSetup<'a> {
    pub nccl: Nccl,
    pub kernel_spec: KernelSpec,
    pub cubin: &'a [u8],
    pub ranks: usize,
    pub timeout_s: Option<u64>,
    pub host: &'a Host,
}

impl DeviceKernelSetup<'_> {
    /// Every rank must call this.
    pub fn open(&self, lanes: &mut [(Lane, Comm)]) -> Result<Vec<DeviceLane>> {
        let Self {
            nccl, kernel_spec, ..
        } = *self;
        // nccl-tests reports all of these errors as invalid usage.
        let team = self.team(&lanes[0].1).map_err(|error| Error {
            kind: ErrorKind::Usage,
            ..error
        })?;
        let zeroed = |(lane, _): &(Lane, Comm)| {
            let flags = Allocation::new(
                nccl,
                lane.context,
                Peers::flag_bytes(kernel_spec.blocks, team),
            )?;
            lane.stream.set(flags.span(), 0)?;
            lane.stream.synchronize().map(|()| flags)
        };
        let flags: Vec<_> = lanes.iter().map(zeroed).collect::<Result<_>>()?;
        nccl.set_up(|| {
            lanes
                .iter_mut()
                .zip(&flags)
                .try_for_each(|((_, comm), flags)| comm.register_extra_window(flags.span()))
        })?;
        let multicast = kernel_spec.kernel == PeerKernel::AllReduceMulticast;
        let gin = kernel_spec.has_puts.then_some(GinRequirements {
            signals: SIGNALS,
            contexts: CONTEXTS,
            is_railed: false,
            traffic_class: None,
        });
        if multicast || gin.is_some() {
            nccl.set_up(|| {
                lanes
                    .iter_mut()
                    .try_for_each(|(_, comm)| comm.create_device_comm(multicast, gin))
            })?;
        }
        lanes
            .iter()
            .zip(flags)
            .map(|((lane, comm), flags)| self.load(lane, comm, flags, team))
            .collect()
    }

    fn team(&self, comm: &Comm) -> Result<usize> {
        let (properties, kernel_spec) = (comm.properties()?, self.kernel_spec);
        if kernel_spec.has_puts {
            gpus::check_gin(self.nccl, properties.gin_to_all, self.host)?;
        } else if properties.team.is_some_and(|team| team < self.ranks) {
            let cause = "this -D needs load and store between all ranks";
            return Err(ErrorKind::Usage.error(
                cause,
                "Run it in one node or NVLink domain; alltoall_perf -D 4 can span them.",
            ));
        }
        gpus::check_windows(self.nccl, properties)?;
        if kernel_spec.kernel == PeerKernel::AllReduceMulticast && !properties.has_multicast {
            let cause = "this -D needs multimem, which NCCL does not offer for these GPUs";
            return Err(
                ErrorKind::Usage.error(cause, "It needs NVSwitches with NVLS. Use -D 1 or 2.")
            );
        }
        Ok(properties.team.unwrap_or(1))
    }

    fn load(&self, lane: &Lane, comm: &Comm, flags: Allocation, team: usize) -> Result<DeviceLane> {
        let (kernel_spec, rank) = (self.kernel_spec, lane.rank);
        let table = |side| match kernel_spec.kernel {
            PeerKernel::AllReduceMulticast => Ok(vec![comm.window(side).multicast()?; team]),
            _ => comm.window(side).members(team),
        };
        let tables = [
            comm.extra_window().members(team)?,
            table(Side::Send)?,
            table(Side::Receive)?,
        ];
        let limit = self.timeout_s.map_or(DEFAULT_TIMEOUT, Duration::from_secs);
        let near = if kernel_spec.kernel == PeerKernel::Barrier {
            0
        } else {
            team
        };
        Ok(DeviceLane {
            kernel_spec,
            // SAFETY: each rank zeroed its flags before registering them, and they are closed last.
            peers: unsafe {
                Peers::load(
                    &lane.stream,
                    kernel_spec.kernel,
                    kernel_spec.blocks,
                    rank,
                    &tables,
                    limit,
                )?
            },
            flags,
            gin: kernel_spec
                .has_puts
                .then(|| Gin::load(comm, self.cubin, SIGNALS, &lane.stream))
                .transpose()?,
            puts: Puts {
                rank_stride: 1,
                members: self.ranks,
                me: rank,
                near: rank - rank % team..rank - rank % team + near,
                ..Puts::default()
            },
        })
    }
}

impl DeviceLane {
    pub fn enqueue(
        &self,
        step: &Step,
        datatype: DataType,
        frame: Frame,
        (lane, comm): &(Lane, Comm),
    ) -> Result<()> {
        let &Step::Call(call) = step else {
            return Err(Error::bug(
                "a device kernel was asked for a step that is no collective",
            ));
        };
        let (read, written) = call.extents(self.puts.members);
        let places = [(call.from, read), (call.to, written)].map(|(place, count)| {
            let start = lane.buffers.span(frame, place, count).address();
            (
                place.side as usize,
                (start - lane.buffers.whole(place.side).address()) as usize,
            )
        });
        let (bytes, stream, timeout) = (
            call.count * frame.width,
            &lane.stream,
            self.peers.wait_limit(),
        );
        let windows = [call.from, call.to].map(|place| comm.window(place.side));
        let data = Puts {
            from_offset: places[0].1,
            to_offset: places[1].1,
            region_bytes: bytes,
            row_bytes: bytes,
            ..self.puts.clone()
        };
        // SAFETY: `span` has checked that the call fits in the buffers, which have the same size on
        // every rank.
        unsafe {
            if let Some(gin) = &self.gin {
                // This is a barrier. A put must not arrive before its receiver has finished the
                // earlier work in its stream.
                let entry = Puts {
                    signal: 1,
                    ..self.puts.clone()
                };
                gin.put(stream, windows, &entry)?;
                gin.wait(stream, &entry, false, timeout)?;
                gin.put(stream, windows, &data)?;
            }
            if self.kernel_spec.kernel != PeerKernel::Barrier {
                let is_vectorised = self.kernel_spec.is_vectorised;
                self.peers.run(
                    stream,
                    PeerCall {
                        places,
                        bytes,
                        datatype,
                        is_vectorised,
                    },
                )?;
            }
        }
        self.gin
            .iter()
            .try_for_each(|gin| gin.wait(stream, &data, true, timeout))
    }

    pub fn check(&self) -> Result<()> {
        self.peers.check()
    }

    pub fn gin_backend(&self) -> Option<GinBackend> {
        self.gin.as_ref().map(|gin| gin.backend)
    }

    /// Call this after the communicator has been closed.
    pub fn close(self) -> Result<()> {
        self.gin.map(Gin::close).transpose()?;
        self.peers.close()?;
        self.flags.close()
    }
}
