//! Writes a rank's inputs, and compares its results with the reference, bit for bit.

use std::ops::Range;

use super::data::Data;
use super::engine::Runner;
use super::layout::Area;
use super::routing::Routing;
use super::shape::{TokenRow, Topology};
use super::token_counts::TokenCounts;
use super::wrong_rows::WrongRows;
use crate::error::Result;
use crate::measure::tokens::COUNT_BYTES;
use crate::record::{Phase, Variant};

/// As an expert id, this byte means an unused choice. As a float, it is a NaN.
const POISON: u8 = 0xff;
/// Rows pass between host and GPU in batches of about this size.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Checker<'a> {
    pub topology: &'a Topology,
    pub routing: &'a Routing,
    pub token_counts: &'a TokenCounts,
    pub data: &'a Data,
}

/// For each slot of the output: the token that it holds, and the experts that process it.
pub type Delivery = Vec<Option<(usize, Range<usize>)>>;

impl Checker<'_> {
    pub fn write_tokens(&self, runner: &mut Runner, row: TokenRow, round: u64) -> Result<()> {
        let tokens = runner.layout.tokens;
        for (stage, (area, sources)) in self.own_tokens(runner, tokens.rows).into_iter().enumerate()
        {
            let count = tokens.counts.within(stage * COUNT_BYTES, 4);
            runner
                .engine
                .write(count, &(sources.len() as u32).to_ne_bytes())?;
            write_rows(runner, area, sources, row.bytes, |source, bytes| {
                self.data
                    .token(source, &self.routing.of(source), round, row, bytes);
            })?;
        }
        Ok(())
    }

    pub fn write_expert_outputs(&self, runner: &mut Runner, delivery: &Delivery) -> Result<()> {
        let (layout, row_bytes) = (runner.layout, runner.layout.shape.sum_row().bytes);
        for (index, &biases) in layout.biases.iter().enumerate() {
            for (area, sources) in self.own_tokens(runner, biases) {
                write_rows(runner, area, sources, row_bytes, |source, bytes| {
                    self.data.bias_row(source, index, bytes)
                })?;
            }
        }
        write_rows(
            runner,
            layout.output.rows,
            0..delivery.len(),
            row_bytes,
            |slot, bytes| match &delivery[slot] {
                Some((source, experts)) => {
                    self.data
                        .expert_output(*source, &self.routing.of(*source), experts, bytes)
                }
                None => bytes.fill(POISON),
            },
        )
    }

    /// Overwrite everything that the operation will write, so that rows from an earlier operation
    /// cannot pass the check.
    pub fn poison(&self, runner: &mut Runner, phase: Phase, variant: Variant) -> Result<()> {
        let layout = runner.layout;
        for hop in &layout.hops {
            runner.engine.fill(hop.inbox.rows, POISON)?;
            runner.engine.fill(hop.outbox.rows, POISON)?;
            if phase == Phase::Dispatch && variant != Variant::Cached {
                runner.engine.fill(hop.inbox.counts, 0)?;
            }
        }
        let last = if phase == Phase::Dispatch {
            layout.output.rows
        } else {
            layout.results
        };
        runner.engine.fill(last, POISON)?;
        // Reading waits for the fills, which must be over before any peer starts.
        runner.engine.read(layout.tokens.counts).map(drop)
    }

    /// Rows may arrive in any order. Each must appear once, under its expert, and the padding must
    /// be untouched.
    pub fn check_dispatch(
        &self,
        runner: &mut Runner,
        variant: Variant,
        row: TokenRow,
        round: u64,
    ) -> Result<(WrongRows, Delivery)> {
        let (layout, first) = (runner.layout, runner.layout.first_own_expert);
        let (buckets, alignment) = match variant {
            Variant::Expanded => (&self.token_counts.by_expert[..], layout.shape.alignment),
            _ => (std::slice::from_ref(&self.token_counts.received), 1),
        };
        let (counts, each) = (
            runner.read_counts(layout.output.counts)?,
            layout.own_experts / buckets.len(),
        );
        let (mut wrong, mut delivery) = (WrongRows::default(), Delivery::new());
        let (mut expected, padding) = (vec![0; row.bytes], vec![POISON; row.bytes]);
        for (bucket, sources) in buckets.iter().enumerate() {
            let (start, mut is_due) = (delivery.len(), vec![true; sources.len()]);
            let slots = sources.len().next_multiple_of(alignment);
            let area = layout
                .output
                .rows
                .within(start * row.bytes, slots * row.bytes);
            read_rows(
                runner,
                area,
                start..start + slots,
                row.bytes,
                |slot, found| {
                    let source =
                        bytemuck::pod_read_unaligned::<u32>(&found[row.source_at..][..4]) as usize;
                    let mut holds = None;
                    if slot - start >= sources.len() {
                        wrong.compare(found, &padding, || format!("the padding in row {slot}"));
                    } else if sources
                        .binary_search(&source)
                        .is_ok_and(|index| std::mem::take(&mut is_due[index]))
                    {
                        self.data.token(
                            source,
                            &self.routing.of(source),
                            round,
                            row,
                            &mut expected,
                        );
                        wrong.compare(found, &expected, || self.name(source, layout.shape.tokens));
                        holds = Some((source, first + bucket * each..first + (bucket + 1) * each));
                    } else {
                        wrong.add(|| format!("row {slot} holds no token that is due there"));
                    }
                    delivery.push(holds);
                },
            )?;
            if counts[bucket] != sources.len() {
                wrong.add(|| {
                    format!(
                        "{} tokens were counted, not {}",
                        counts[bucket],
                        sources.len()
                    )
                });
            }
        }
        Ok((wrong, delivery))
    }

    pub fn combined(&self, runner: &mut Runner) -> Result<WrongRows> {
        let (layout, each) = (runner.layout, self.routing.experts_per_rank);
        let levels = &[each, each * self.topology.group_size][..self.topology.groups().min(2)];
        let (mut wrong, mut expected) =
            (WrongRows::default(), vec![0; layout.shape.sum_row().bytes]);
        for (area, sources) in self.own_tokens(runner, layout.results) {
            read_rows(runner, area, sources, expected.len(), |source, found| {
                self.data
                    .combined(source, &self.routing.of(source), levels, &mut expected);
                wrong.compare(found, &expected, || self.name(source, layout.shape.tokens));
            })?;
        }
        Ok(wrong)
    }

    fn name(&self, source: usize, tokens: usize) -> String {
        format!("token {} of rank {}", source % tokens, source / tokens)
    }

    /// Splits an area that has the layout of the tokens by stage. Returns each stage's part and its
    /// tokens.
    fn own_tokens(&self, runner: &Runner, area: Area) -> Vec<(Area, Range<usize>)> {
        let (layout, each) = (runner.layout, runner.layout.tokens.capacity);
        let all = layout.shape.sources_of(self.topology.rank);
        let edge = |stage: usize| all.end.min(all.start + stage * each);
        let of_stage = |stage| {
            (
                area.part(stage, layout.tokens.region_bytes),
                edge(stage)..edge(stage + 1),
            )
        };
        (0..layout.stages).map(of_stage).collect()
    }
}

/// Splits `rows` into batches. `area` must start at the first of those rows.
fn batches(
    area: Area,
    rows: Range<usize>,
    row_bytes: usize,
) -> impl Iterator<Item = (Area, usize)> {
    let each = BATCH_BYTES.div_ceil(row_bytes);
    rows.clone().step_by(each).map(move |first| {
        (
            area.within(
                (first - rows.start) * row_bytes,
                each.min(rows.end - first) * row_bytes,
            ),
            first,
        )
    })
}

fn write_rows(
    runner: &mut Runner,
    area: Area,
    rows: Range<usize>,
    row_bytes: usize,
    make: impl Fn(usize, &mut [u8]),
) -> Result<()> {
    batches(area, rows, row_bytes).try_for_each(|(area, first)| {
        let mut bytes = vec![0; area.bytes];
        (first..)
            .zip(bytes.chunks_mut(row_bytes))
            .for_each(|(index, row)| make(index, row));
        runner.engine.write(area, &bytes)
    })
}

fn read_rows(
    runner: &mut Runner,
    area: Area,
    rows: Range<usize>,
    row_bytes: usize,
    mut look: impl FnMut(usize, &[u8]),
) -> Result<()> {
    batches(area, rows, row_bytes).try_for_each(|(area, first)| {
        (first..)
            .zip(runner.engine.read(area)?.chunks(row_bytes))
            .for_each(|(index, row)| look(index, row));
        Ok(())
    })
}
