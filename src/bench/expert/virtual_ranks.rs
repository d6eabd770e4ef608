//! Runs the window path with several ranks on one GPU, for machines that have only one. The ranks
//! run one after the other, each up to its barrier.

use super::check::Checker;
use super::data::Data;
use super::engine::Runner;
use super::gpu::engine::GpuEngine;
use super::layout::MemoryLayout;
use super::program::{Compiler, Program, Step};
use super::routing::Routing;
use super::shape::Topology;
use super::token_counts::{self, TokenCounts};
use super::wrong_rows::WrongRows;
use super::{MoeShape, Plan};
use crate::backend::cuda::{Device, DeviceBuffer};
use crate::error::Result;
use crate::record::{DataType, ExpertPath, Phase, Variant, operation_name};

const RANKS: usize = 8;

pub struct OperationResult {
    pub name: &'static str,
    pub wrong: u64,
    /// Bytes read and written by the communication of all ranks, over the sum of their times.
    pub gb_s: f64,
}

pub fn run(device: Device, tokens: usize, hidden: usize) -> Result<Vec<OperationResult>> {
    let training = Plan::training();
    let plan = Plan {
        shape: MoeShape {
            tokens,
            hidden,
            biases: 1,
            ..training.shape
        },
        ..training
    };
    let (shape, row) = (plan.shape, plan.shape.token_row(DataType::F8e4m3));
    let (routing, data) = (
        Routing::new(&shape, RANKS, plan.gating),
        Data::new(shape, 0),
    );
    let topologies =
        Vec::from_iter((0..RANKS).map(|rank| Topology::new(rank, &[0; RANKS], None, true)));
    let counts_by_rank = Vec::from_iter(
        topologies
            .iter()
            .map(|topology| TokenCounts::new(&shape, topology, &routing, 1)),
    );
    let max_region_rows = token_counts::max_region_rows(
        counts_by_rank
            .iter()
            .map(|token_counts| token_counts.max_region_rows)
            .collect(),
    );
    let checkers = topologies
        .iter()
        .zip(&counts_by_rank)
        .map(|(topology, token_counts)| Checker {
            topology,
            routing: &routing,
            token_counts,
            data: &data,
        });
    let checkers = Vec::from_iter(checkers);
    let lay_out = |checker: &Checker| {
        MemoryLayout::new(
            shape,
            checker.topology,
            ExpertPath::Window,
            1,
            max_region_rows,
            checker.token_counts.expanded_slots(shape.alignment),
        )
    };
    let layouts = Vec::from_iter(checkers.iter().map(lay_out));
    let windows = layouts
        .iter()
        .map(|layout| DeviceBuffer::new(device.open()?, layout.shared_bytes));
    let windows: Vec<_> = windows.collect::<Result<_>>()?;
    let (mut engines, mut runners) = (Vec::new(), Vec::new());
    for (rank, layout) in layouts.iter().enumerate() {
        let mut engine = GpuEngine::open(device, layout, windows[rank].span(), rank, &plan)?;
        engine.bases.team = windows
            .iter()
            .map(|window| window.span().address())
            .collect();
        engines.push(engine);
    }
    for ((engine, layout), checker) in engines.iter_mut().zip(&layouts).zip(&checkers) {
        let mut runner = Runner::new(engine, layout, None)?;
        checker.write_tokens(&mut runner, row, 0)?;
        runners.push(runner);
    }

    let received: usize = counts_by_rank
        .iter()
        .map(|token_counts| token_counts.received.len())
        .sum();
    let sent: usize = (0..RANKS).map(|rank| shape.tokens_of(rank)).sum();
    let expert_outputs: usize = counts_by_rank
        .iter()
        .flat_map(|token_counts| &token_counts.by_expert)
        .map(Vec::len)
        .sum();
    let mut results = Vec::new();
    for (variant, expert_outputs) in [
        (Variant::Plain, received),
        (Variant::Expanded, expert_outputs),
    ] {
        for (phase, bytes) in [
            (Phase::Dispatch, (sent + received) * row.bytes),
            (
                Phase::Combine,
                (expert_outputs + received) * shape.sum_row().bytes,
            ),
        ] {
            let compile = |runner: &Runner| {
                let compiler = Compiler {
                    layout: runner.layout,
                    bases: runner.engine.bases(),
                };
                match phase {
                    Phase::Dispatch => compiler.dispatch(variant, row),
                    Phase::Combine => compiler.combine(variant),
                }
            };
            let programs = Vec::from_iter(runners.iter().map(compile));
            for (runner, checker) in runners.iter_mut().zip(&checkers) {
                checker.poison(runner, phase, variant)?;
            }
            let (seconds, mut wrong) = (take_turns(&mut runners, &programs)?, 0);
            for (runner, checker) in runners.iter_mut().zip(&checkers) {
                let WrongRows { count, .. } = match phase {
                    Phase::Combine => checker.combined(runner)?,
                    Phase::Dispatch => {
                        let (wrong, delivery) = checker.check_dispatch(runner, variant, row, 0)?;
                        checker.write_expert_outputs(runner, &delivery)?;
                        wrong
                    }
                };
                wrong += count;
            }
            results.push(OperationResult {
                name: operation_name(phase, variant),
                wrong,
                gb_s: bytes as f64 / seconds / 1e9,
            });
        }
    }
    drop(runners);
    engines.into_iter().try_for_each(GpuEngine::close)?;
    windows.into_iter().try_for_each(DeviceBuffer::close)?;
    Ok(results)
}

/// Returns the seconds of all the communication.
fn take_turns(runners: &mut [Runner], programs: &[Program]) -> Result<f64> {
    let turn = |runner: &mut Runner, steps: &[Step]| {
        let before_barrier = steps
            .iter()
            .take_while(|step| !matches!(step, Step::Barrier));
        runner.load(Program {
            communication: before_barrier.cloned().collect(),
            ..Program::default()
        })?;
        // A graph's first launch also uploads it.
        runner.time()?;
        Result::Ok(runner.time()?[0])
    };
    let ranks = runners.iter_mut().zip(programs);
    let seconds = ranks
        .map(|(runner, program)| turn(runner, &program.communication))
        .sum::<Result<f64>>()?;
    for (runner, program) in runners.iter_mut().zip(programs) {
        turn(runner, &program.tail)?;
    }
    Ok(seconds)
}
