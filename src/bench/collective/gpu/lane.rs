//! One rank's GPU, stream and buffers.

use crate::backend::cuda::{Context, Device, Driver, PayloadKernels, Stream};
use crate::backend::nccl::{GpuBuffers, Nccl};
use crate::error::{ErrorKind, Result};

/// What a rank owns on its GPU.
pub struct Lane {
    pub rank: usize,
    pub context: Context,
    pub stream: Stream,
    pub kernels: PayloadKernels,
    pub buffers: GpuBuffers,
}

impl Lane {
    /// For a child process, which is told each GPU's index and rank.
    pub fn open_all(nccl: Nccl, lanes: &[(usize, usize)], bytes: usize) -> Result<Vec<Self>> {
        let driver = Driver::load()?;
        let open = |&(index, rank): &(usize, usize)| {
            Ok(Self::open(nccl, driver.device(index)?, rank, bytes, false)?.0)
        };
        lanes.iter().map(open).collect()
    }

    /// Also returns how much memory the buffers took.
    pub fn open(
        nccl: Nccl,
        device: Device,
        rank: usize,
        bytes: usize,
        default_stream: bool,
    ) -> Result<(Self, f64)> {
        let context = device.open()?;
        let stream = match default_stream {
            true => Stream::default_of(context),
            false => Stream::new(context)?,
        };
        let kernels = PayloadKernels::load(context)?;
        let free = context.free_memory()?;
        let gauge = MemoryGauge::new([context])?;
        let buffers = GpuBuffers::new(nccl, context, bytes).map_err(|error| {
            if free / 2 >= bytes {
                return error;
            }
            ErrorKind::Cuda.error(
                format!("too little GPU memory for two buffers of {bytes} bytes: {free} are free"),
                "Lower -e, or stop the other processes that nvidia-smi shows.",
            )
        })?;
        Ok((
            Lane {
                rank,
                context,
                stream,
                kernels,
                buffers,
            },
            gauge.largest_decrease()?,
        ))
    }
}

/// The free memory of some GPUs at one moment.
pub struct MemoryGauge(Vec<(Context, usize)>);

impl MemoryGauge {
    pub fn new(contexts: impl IntoIterator<Item = Context>) -> Result<Self> {
        let readings = contexts
            .into_iter()
            .map(|context| Ok((context, context.free_memory()?)));
        readings.collect::<Result<_>>().map(Self)
    }

    pub fn largest_decrease(&self) -> Result<f64> {
        self.0.iter().try_fold(0.0, |largest, &(context, before)| {
            Ok((before as f64 - context.free_memory()? as f64).max(largest))
        })
    }
}
