//! Dispatch and combine as steps over a layout. They are the same for every path and memory.

use super::layout::{Area, Bases, Hop, MemoryLayout, Regions, RemoteTransfer};
use super::shape::TokenRow;
use crate::backend::nccl::Puts;
use crate::measure::tokens::{Arrange, Buckets, COUNT_BYTES, FanOut, Fold, Kernel, Route, Rows};
use crate::record::Variant;

/// Only this module makes steps, and only from areas of the layout. Engines rely on that.
#[derive(Clone, Debug)]
pub enum Step {
    Zero(Area),
    Kernel(Kernel),
    /// A barrier among the ranks that store directly to each other's memory.
    Barrier,
    /// The CPU reads the counts of a hop, which it needs to start an exchange.
    ReadCounts {
        hop: usize,
    },
    Exchange {
        hop: usize,
        areas: [Area; 2],
        row_bytes: usize,
        lengths: Lengths,
    },
    Put(Puts),
    Await {
        puts: Puts,
        flushes: bool,
    },
}

/// How many rows an exchange moves.
#[derive(Clone, Copy, Debug)]
pub enum Lengths {
    One,
    Forward,
    Back,
}

#[derive(Debug, Default)]
pub struct Program {
    /// Untimed: it makes all ranks start together.
    pub start_barrier: Vec<Step>,
    pub communication: Vec<Step>,
    /// Local work after the communication. It is timed separately.
    pub tail: Vec<Step>,
}

impl Program {
    /// In the order that they run.
    pub fn parts(&self) -> [&[Step]; 3] {
        [&self.start_barrier, &self.communication, &self.tail]
    }

    pub fn reads_counts(&self) -> bool {
        let mut steps = self.communication.iter();
        steps.any(|step| matches!(step, Step::ReadCounts { .. }))
    }
}

pub struct Compiler<'a> {
    pub layout: &'a MemoryLayout,
    pub bases: &'a Bases,
}

impl Compiler<'_> {
    /// The number of GIN signals: one for each stage, and one for the start barrier.
    pub fn signals(stages: usize) -> usize {
        stages + 1
    }

    /// A cached dispatch must run after a plain one, because it reuses that routing.
    pub fn dispatch(&self, variant: Variant, row: TokenRow) -> Program {
        let (layout, routes) = (self.layout, variant != Variant::Cached);
        let mut program = self.program();
        let steps = &mut program.communication;
        let route = |rows, buckets, first_expert: usize, experts_each: usize| {
            let (ids_at, first_expert, experts_each) =
                (row.ids_at as u32, first_expert as u32, experts_each as u32);
            routes.then_some(Step::Kernel(Kernel::Route(Route {
                rows,
                buckets,
                ids_at,
                first_expert,
                experts_each,
            })))
        };
        if routes {
            steps.extend(layout.hops.iter().map(|hop| Step::Zero(hop.outbox.counts)));
        }
        // For each stage, the wait for the puts of the previous hop.
        let mut awaited = Vec::new();
        for (index, hop) in layout.hops.iter().enumerate() {
            let mut waits = std::mem::take(&mut awaited).into_iter();
            for stage in 0..layout.stages {
                let (rows, buckets) = self.hop(hop, hop.forward, stage, row.bytes);
                steps.extend(waits.next());
                steps.extend(route(rows, buckets, hop.first_expert, hop.experts_each));
                steps.push(Step::Kernel(Kernel::FanOut(FanOut { rows, buckets })));
                let (from, to) = (hop.outbox.of(stage), hop.inbox.of(stage));
                match hop.remote_transfer {
                    Some(RemoteTransfer::Puts) => {
                        let count_offsets =
                            routes.then_some([from.counts.offset, to.counts.offset]);
                        let puts = Puts {
                            count_offsets,
                            ..self.puts(hop, stage, [from, to], row.bytes)
                        };
                        awaited.push(self.wait(&puts));
                        steps.push(Step::Put(puts));
                    }
                    Some(RemoteTransfer::Exchange) => {
                        if routes {
                            steps.push(exchange(
                                index,
                                [from.counts, to.counts],
                                COUNT_BYTES,
                                Lengths::One,
                            ));
                            steps.push(Step::ReadCounts { hop: index });
                        }
                        steps.push(exchange(
                            index,
                            [from.rows, to.rows],
                            row.bytes,
                            Lengths::Forward,
                        ));
                    }
                    None => {}
                }
            }
        }
        steps.extend(awaited);
        steps.extend(barrier(self.last_hop()));

        let rows = self.rows(self.last_hop().inbox, layout.output_places, row.bytes);
        let (buckets, tail) = (self.output(variant), &mut program.tail);
        tail.extend(routes.then_some(Step::Zero(layout.output.counts)));
        tail.extend(route(
            rows,
            buckets,
            layout.first_own_expert,
            layout.own_experts / buckets.number as usize,
        ));
        if variant == Variant::Expanded {
            let alignment = layout.shape.alignment as u32;
            tail.push(Step::Kernel(Kernel::Arrange(Arrange {
                buckets,
                alignment,
            })));
        }
        tail.push(Step::Kernel(Kernel::FanOut(FanOut { rows, buckets })));
        program
    }

    /// A combine reverses the route of the latest dispatch, which must have used the same layout.
    pub fn combine(&self, variant: Variant) -> Program {
        let (layout, row) = (self.layout, self.layout.shape.sum_row());
        let (mut program, mut awaited) = (self.program(), Vec::new());
        for stage in 0..layout.stages {
            let fold = |(rows, buckets), table| Fold {
                rows,
                buckets,
                targets: self.bases.address(self.of_stage(table, stage)),
                bias: 0,
                bias_stride: 0,
                biases: 0,
                value_bytes: row.weights_at as u32,
            };
            let (steps, places) = (
                &mut program.communication,
                self.of_stage(layout.output_places, stage),
            );
            let mut terms = (
                self.rows(self.last_hop().inbox.of(stage), places, row.bytes),
                self.output(variant),
            );
            for (index, hop) in layout.hops.iter().enumerate().rev() {
                steps.push(Step::Kernel(Kernel::Fold(fold(terms, hop.back))));
                let (from, to) = (hop.inbox.of(stage), hop.outbox.of(stage));
                match hop.remote_transfer {
                    // Only the first hop has puts, so nothing of this stage waits for them.
                    Some(RemoteTransfer::Puts) => {
                        let puts = self.puts(hop, stage, [from, to], row.bytes);
                        awaited.push(self.wait(&puts));
                        steps.push(Step::Put(puts));
                    }
                    Some(RemoteTransfer::Exchange) => steps.push(exchange(
                        index,
                        [from.rows, to.rows],
                        row.bytes,
                        Lengths::Back,
                    )),
                    None => {}
                }
                steps.extend(barrier(hop));
                terms = self.hop(hop, hop.returned, stage, row.bytes);
            }
            let bias = |area: &Area| self.bases.address(self.of_stage(*area, stage));
            let ends =
                [layout.biases.first(), layout.biases.last()].map(|area| area.map_or(0, bias));
            program.tail.push(Step::Kernel(Kernel::Fold(Fold {
                bias: ends[0],
                bias_stride: ends[1] - ends[0],
                biases: layout.biases.len() as u32,
                ..fold(terms, layout.results_table)
            })));
        }
        program.communication.extend(awaited);
        program
    }

    fn program(&self) -> Program {
        let mut start_barrier = Vec::new();
        for (index, hop) in self.layout.hops.iter().enumerate() {
            match hop.remote_transfer {
                Some(RemoteTransfer::Puts) => {
                    let first = self.puts(hop, 0, [hop.outbox, hop.inbox], 0);
                    let puts = Puts {
                        counts: None,
                        signal: self.layout.stages,
                        ..first
                    };
                    start_barrier.extend([
                        Step::Put(puts.clone()),
                        Step::Await {
                            puts,
                            flushes: false,
                        },
                    ]);
                }
                Some(RemoteTransfer::Exchange) => {
                    let areas = self
                        .layout
                        .barrier_areas
                        .map(|area| area.part(0, hop.team.size * COUNT_BYTES));
                    start_barrier.push(exchange(index, areas, COUNT_BYTES, Lengths::One));
                }
                None => {}
            }
            start_barrier.extend(barrier(hop));
        }
        Program {
            start_barrier,
            ..Program::default()
        }
    }

    fn last_hop(&self) -> &Hop {
        &self.layout.hops[self.layout.hops.len() - 1]
    }

    fn of_stage(&self, area: Area, stage: usize) -> Area {
        area.part(stage, area.bytes / self.layout.stages)
    }

    fn rows(&self, regions: Regions, places: Area, row_bytes: usize) -> Rows {
        Rows {
            start: self.bases.address(regions.rows),
            counts: self.bases.address(regions.counts),
            places: self.bases.address(places),
            region_bytes: regions.region_bytes as u64,
            regions: regions.number() as u32,
            capacity: regions.capacity as u32,
            row_bytes: row_bytes as u32,
            topk: self.layout.shape.topk as u32,
        }
    }

    /// The source rows and the destination buckets of one stage of a hop.
    fn hop(&self, hop: &Hop, table: Area, stage: usize, row_bytes: usize) -> (Rows, Buckets) {
        let buckets = Buckets {
            table: self.bases.address(self.of_stage(table, stage)),
            counts: self.bases.address(hop.outbox.of(stage).counts),
            starts: 0,
            number: hop.team.size as u32,
            room: hop.outbox.capacity as u32,
        };
        (
            self.rows(
                hop.input.of(stage),
                self.of_stage(hop.places, stage),
                row_bytes,
            ),
            buckets,
        )
    }

    /// One bucket, or one for each expert.
    fn output(&self, variant: Variant) -> Buckets {
        let (layout, is_expanded) = (self.layout, variant == Variant::Expanded);
        Buckets {
            table: self.bases.address(layout.output_table),
            counts: self.bases.address(layout.output.counts),
            starts: if is_expanded {
                self.bases.address(layout.output_starts)
            } else {
                0
            },
            number: if is_expanded {
                layout.own_experts as u32
            } else {
                1
            },
            room: layout.output.capacity as u32,
        }
    }

    fn puts(&self, hop: &Hop, stage: usize, [from, to]: [Regions; 2], row_bytes: usize) -> Puts {
        Puts {
            from_offset: from.rows.offset,
            to_offset: to.rows.offset,
            region_bytes: from.region_bytes,
            row_bytes,
            counts: Some(self.bases.address(from.counts)),
            count_offsets: None,
            first_rank: hop.team.first,
            rank_stride: hop.team.stride,
            members: hop.team.size,
            me: hop.team.me,
            near: hop.near.clone(),
            signal: stage,
        }
    }

    /// The last stage also waits for this rank's own puts. Otherwise a slow sender would look fast.
    fn wait(&self, puts: &Puts) -> Step {
        Step::Await {
            puts: puts.clone(),
            flushes: puts.signal + 1 == self.layout.stages,
        }
    }
}

fn exchange(hop: usize, areas: [Area; 2], row_bytes: usize, lengths: Lengths) -> Step {
    Step::Exchange {
        hop,
        areas,
        row_bytes,
        lengths,
    }
}

fn barrier(hop: &Hop) -> Option<Step> {
    (hop.near.len() > 1).then_some(Step::Barrier)
}
