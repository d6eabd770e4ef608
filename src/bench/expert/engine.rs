//! What takes a program's steps, in host or GPU memory.

use std::rc::Rc;

use super::layout::{Area, Bases, Layout};
use super::program::{Lengths, Program, Step};
use crate::backend::nccl::Puts;
use crate::error::Result;
use crate::measure::tokens::{COUNT_BYTES, Kernel};

/// Areas are those of the layout that it was made for. Work may be queued until `wait`.
pub trait Engine {
    fn bases(&self) -> &Bases;

    fn fill(&mut self, area: Area, byte: u8) -> Result<()>;

    fn write(&mut self, area: Area, bytes: &[u8]) -> Result<()>;

    fn read(&mut self, area: Area) -> Result<Vec<u8>>;

    /// # Safety
    /// Every address in `kernel` is that of an area of this engine's layout, at its `bases`. No
    /// other rank stores to the bytes that it reads or writes, until the next barrier.
    unsafe fn kernel(&mut self, kernel: &Kernel) -> Result<()>;

    fn barrier(&mut self) -> Result<()>;

    /// Each area has a region for every member of the hop. `lengths` are bytes sent and received.
    fn exchange(&mut self, hop: usize, areas: [Area; 2], lengths: [Vec<usize>; 2]) -> Result<()>;

    fn put(&mut self, puts: &Puts) -> Result<()>;

    fn await_puts(&mut self, puts: &Puts, flushes: bool) -> Result<()>;

    /// Empty the cache, where there is one to empty.
    fn chill(&mut self) -> Result<()>;

    /// Note the time at this point of the work: 0, 1 or 2.
    fn mark(&mut self, index: usize) -> Result<()>;

    /// Returns the seconds from each mark to the next.
    fn finish(&mut self) -> Result<[f64; 2]>;

    /// Where work can be kept as a graph.
    fn graphs(&mut self) -> Option<&mut dyn Graphs> {
        None
    }
}

/// Keeps an engine's work, marks included, to queue it again in one call. Kernels' arguments are
/// kept too, so whatever differs between launches has to be in the engine's memory.
pub trait Graphs {
    /// Work is captured, and not done, from here on. It replaces the graph before.
    fn begin_capture(&mut self) -> Result<()>;

    fn end_capture(&mut self) -> Result<()>;

    fn launch(&mut self) -> Result<()>;
}

pub struct Runner<'a> {
    pub engine: &'a mut dyn Engine,
    pub layout: &'a Layout,
    /// By hop, the rows that the latest dispatch sent to each member and received from it.
    counts: Vec<[Vec<usize>; 2]>,
    /// What `time` runs, and whether the engine has that as a graph.
    program: Rc<Program>,
    is_graph: bool,
}

impl<'a> Runner<'a> {
    pub fn new(engine: &'a mut dyn Engine, layout: &'a Layout) -> Result<Self> {
        for (area, targets) in layout.tables(engine.bases()) {
            engine.write(area, bytemuck::cast_slice(&targets))?;
        }
        Ok(Self {
            engine,
            layout,
            counts: vec![Default::default(); layout.hops.len()],
            program: Rc::default(),
            is_graph: false,
        })
    }

    /// An exchange is never captured: the processor works out its lengths from the counts.
    pub fn load(&mut self, program: Program) -> Result<()> {
        let is_exchange = |step: &Step| matches!(step, Step::Exchange { .. });
        let exchanges = program.parts().into_iter().flatten().any(is_exchange);
        self.program = Rc::new(program);
        self.is_graph = !exchanges && self.engine.graphs().is_some();
        if self.is_graph {
            self.engine.graphs().map_or(Ok(()), Graphs::begin_capture)?;
            self.run_program()?;
            self.engine.graphs().map_or(Ok(()), Graphs::end_capture)?;
        }
        Ok(())
    }

    /// Run the loaded program from a cold cache. Returns the seconds of its communication and tail.
    pub fn time(&mut self) -> Result<[f64; 2]> {
        self.engine.chill()?;
        match self.engine.graphs().filter(|_| self.is_graph) {
            Some(graphs) => graphs.launch()?,
            None => self.run_program()?,
        }
        self.engine.finish()
    }

    fn run_program(&mut self) -> Result<()> {
        let program = Rc::clone(&self.program);
        for (mark, steps) in program.parts().into_iter().enumerate() {
            self.run(steps)?;
            self.engine.mark(mark)?;
        }
        Ok(())
    }

    fn run(&mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| match step {
            &Step::Zero(area) => self.engine.fill(area, 0),
            // SAFETY: the program was made from this engine's layout and bases, and has a barrier
            // between each hop's stores and their use.
            Step::Kernel(kernel) => unsafe { self.engine.kernel(kernel) },
            Step::Barrier => self.engine.barrier(),
            &Step::Learn { hop } => {
                let (outbox, inbox) = (self.layout.hops[hop].outbox, self.layout.hops[hop].inbox);
                let mut counts = [
                    self.read_counts(outbox.counts)?,
                    self.read_counts(inbox.counts)?,
                ];
                // Only a damaged count is too large.
                counts
                    .iter_mut()
                    .flatten()
                    .for_each(|count| *count = inbox.capacity.min(*count));
                self.counts[hop] = counts;
                Ok(())
            }
            &Step::Exchange {
                hop,
                areas,
                row_bytes,
                lengths,
            } => {
                let ones = vec![1; self.layout.hops[hop].team.size];
                let [sent, received] = &self.counts[hop];
                let rows = match lengths {
                    Lengths::One => [&ones, &ones],
                    Lengths::Forward => [sent, received],
                    Lengths::Back => [received, sent],
                };
                let bytes = rows.map(|rows| rows.iter().map(|rows| rows * row_bytes).collect());
                self.engine.exchange(hop, areas, bytes)
            }
            Step::Put(puts) => self.engine.put(puts),
            Step::Await { puts, flushes } => self.engine.await_puts(puts, *flushes),
        })
    }

    pub fn read_counts(&mut self, area: Area) -> Result<Vec<usize>> {
        let count = |bytes: &[u8]| bytemuck::pod_read_unaligned::<u32>(&bytes[..4]) as usize;
        Ok(self
            .engine
            .read(area)?
            .chunks(COUNT_BYTES)
            .map(count)
            .collect())
    }
}
