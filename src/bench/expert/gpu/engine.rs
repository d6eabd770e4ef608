//! One GPU as an engine.

use std::time::{Duration, Instant};

use crate::backend::cuda::{Device, DeviceBuffer, Event, Graph, Peers, Span, Stream, TokenKernels};
use crate::backend::nccl::{Comm, Gin, Nccl, Puts};
use crate::bench::expert::Plan;
use crate::bench::expert::engine::{Engine, Graphs};
use crate::bench::expert::layout::{Area, Bases, Layout, Team};
use crate::error::{Error, ErrorKind, Result};
use crate::measure::heartbeat;
use crate::measure::tokens::Kernel;

/// Writing this many times the second-level cache leaves nothing else in it. It also lasts long
/// enough for the processor to queue a whole operation behind it.
const CHILL: usize = 4;
/// A kernel that gives up says what it waited for, so the processor lets it speak first.
const GRACE: Duration = Duration::from_secs(2);

/// What reaches other GPUs.
#[derive(Default)]
pub struct Links {
    pub nccl: Option<(Nccl, Comm)>,
    pub peers: Option<Peers>,
    pub gin: Option<Gin>,
}

pub struct GpuEngine<'a> {
    pub stream: Stream,
    pub bases: Bases,
    pub links: Links,
    pub blocks: usize,
    kernels: TokenKernels,
    private: DeviceBuffer,
    shared: Span<'a>,
    chill: DeviceBuffer,
    marks: Vec<Event>,
    graph: Option<Graph>,
    is_capturing: bool,
    /// By hop.
    teams: Vec<Team>,
    patience: Duration,
}

impl<'a> GpuEngine<'a> {
    pub fn check_room(device: Device, layout: &Layout) -> Result<()> {
        let needed = layout.private_bytes + layout.shared_bytes + CHILL * device.cache_bytes()?;
        match device.open()?.free_memory()? {
            free if free >= needed => Ok(()),
            free => Err(ErrorKind::Cuda.error(
                format!("too little GPU memory: the shape needs {needed} bytes, and {free} are free"),
                "Lower --num-tokens or --hidden, or stop the other processes that nvidia-smi shows.",
            )),
        }
    }

    pub fn open(
        device: Device,
        layout: &Layout,
        shared: Span<'a>,
        rank: usize,
        plan: &Plan,
    ) -> Result<Self> {
        let context = device.open()?;
        let (kernels, private) = (
            TokenKernels::load(context)?,
            DeviceBuffer::new(context, layout.private_bytes)?,
        );
        let mut engine = Self {
            stream: Stream::new(context)?,
            bases: Bases {
                private: private.span().address(),
                team: vec![shared.address()],
                rank,
            },
            links: Links::default(),
            blocks: plan.blocks.unwrap_or(kernels.all_blocks),
            kernels,
            private,
            shared,
            chill: DeviceBuffer::new(context, CHILL * device.cache_bytes()?)?,
            marks: (0..3).map(|_| Event::new(context)).collect::<Result<_>>()?,
            graph: None,
            is_capturing: false,
            teams: layout.hops.iter().map(|hop| hop.team).collect(),
            patience: plan.cpu_patience,
        };
        layout
            .wholes()
            .into_iter()
            .try_for_each(|area| engine.fill(area, 0))?;
        engine.wait()?;
        Ok(engine)
    }

    fn span(&self, area: Area) -> Span<'_> {
        let whole = if area.is_shared {
            self.shared
        } else {
            self.private.span()
        };
        whole.slice(area.offset..area.offset + area.bytes)
    }

    /// It polls, because a stream whose peer has died never finishes.
    pub fn wait(&self) -> Result<()> {
        let started = Instant::now();
        let check_kernels = || self.links.peers.iter().try_for_each(Peers::check);
        let _wait = heartbeat::Call::gpu_wait();
        while !self.stream.is_idle()? {
            check_kernels()?;
            self.links
                .nccl
                .iter()
                .try_for_each(|(_, comm)| comm.check_health())?;
            if started.elapsed().saturating_sub(GRACE) > self.patience {
                return Err(ErrorKind::Timeout.error(
                    format!("an operation did not finish within {:?}", self.patience),
                    "Look for a rank or a link that has stopped.",
                ));
            }
            // NCCL's own threads may need this core.
            std::thread::yield_now();
        }
        check_kernels()
    }

    pub fn close(self) -> Result<()> {
        self.graph.map(Graph::close).transpose()?;
        let Links { nccl, peers, gin } = self.links;
        gin.map(Gin::close).transpose()?;
        peers.map(Peers::close).transpose()?;
        nccl.map(|(_, comm)| comm.close()).transpose()?;
        self.marks.into_iter().try_for_each(Event::close)?;
        self.private.close()?;
        self.chill.close()?;
        self.kernels.close()?;
        self.stream.close()
    }
}

fn linked<T>(link: &Option<T>) -> Result<&T> {
    link.as_ref()
        .ok_or_else(|| Error::bug("a step needs a link that its path does not have"))
}

impl Engine for GpuEngine<'_> {
    fn bases(&self) -> &Bases {
        &self.bases
    }

    fn fill(&mut self, area: Area, byte: u8) -> Result<()> {
        self.stream.set(self.span(area), byte)
    }

    fn write(&mut self, area: Area, bytes: &[u8]) -> Result<()> {
        self.stream.write(bytes, self.span(area))
    }

    fn read(&mut self, area: Area) -> Result<Vec<u8>> {
        self.wait()?;
        self.stream.read(self.span(area))
    }

    unsafe fn kernel(&mut self, kernel: &Kernel) -> Result<()> {
        // SAFETY: its addresses are of areas of the layout, and barriers keep peers' stores apart.
        unsafe { self.kernels.launch(&self.stream, kernel, self.blocks) }
    }

    fn barrier(&mut self) -> Result<()> {
        linked(&self.links.peers)?.barrier(&self.stream)
    }

    fn exchange(&mut self, hop: usize, areas: [Area; 2], lengths: [Vec<usize>; 2]) -> Result<()> {
        let ((nccl, comm), team) = (linked(&self.links.nccl)?, self.teams[hop]);
        nccl.group_start()?;
        for ((area, lengths), is_send) in areas.into_iter().zip(lengths).zip([true, false]) {
            for (member, bytes) in lengths
                .into_iter()
                .enumerate()
                .filter(|&(_, bytes)| bytes > 0)
            {
                let rows = area.part(member, area.bytes / team.size).within(0, bytes);
                comm.transfer(self.span(rows), team.rank(member), is_send, &self.stream)?;
            }
        }
        nccl.group_end()
    }

    fn put(&mut self, puts: &Puts) -> Result<()> {
        let window = linked(&self.links.nccl)?.1.extra_window();
        // SAFETY: the offsets are of shared areas, which every rank's window has alike.
        unsafe { linked(&self.links.gin)?.put(&self.stream, [window; 2], puts) }
    }

    fn await_puts(&mut self, puts: &Puts, flushes: bool) -> Result<()> {
        let patience = linked(&self.links.peers)?.wait_limit();
        linked(&self.links.gin)?.wait(&self.stream, puts, flushes, patience)
    }

    fn chill(&mut self) -> Result<()> {
        self.stream.set(self.chill.span(), 0)
    }

    fn mark(&mut self, index: usize) -> Result<()> {
        match self.is_capturing {
            true => self.stream.record_in_graph(&self.marks[index]),
            false => self.stream.record(&self.marks[index]),
        }
    }

    fn finish(&mut self) -> Result<[f64; 2]> {
        self.wait()?;
        let seconds = |index: usize| self.marks[index + 1].seconds_since(&self.marks[index]);
        Ok([seconds(0)?, seconds(1)?])
    }

    fn graphs(&mut self) -> Option<&mut dyn Graphs> {
        Some(self)
    }
}

/// A barrier's round and the number of puts awaited are counted by the kernels, in GPU memory.
impl Graphs for GpuEngine<'_> {
    fn begin_capture(&mut self) -> Result<()> {
        self.graph.take().map(Graph::close).transpose()?;
        self.is_capturing = true;
        self.stream.begin_capture()
    }

    fn end_capture(&mut self) -> Result<()> {
        self.is_capturing = false;
        self.graph = Stream::end_captures([&self.stream].into_iter())?.pop();
        Ok(())
    }

    fn launch(&mut self) -> Result<()> {
        let graph = self.graph.as_ref();
        self.stream
            .launch(graph.ok_or_else(|| Error::bug("no graph has been captured"))?)
    }
}
