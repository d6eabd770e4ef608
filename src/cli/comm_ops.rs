//! The flags of `comm_ops_perf`: nccl-tests' own, then ours.

use clap::{CommandFactory, Parser};

use super::entry;
use super::output::{OUTPUT, OutputFlags, StallFlag};
use super::transport::{self, RequireFlag, TransportFlags};
use super::values::{at_least, one_of, switch};
use super::variables::Variables;
use crate::bench::comm_ops::Plan;
use crate::error::{ErrorKind, Result};
use crate::output::comm_ops::Table;
use crate::record::{Backend, CommOperation, CommOps, RankStep};
use crate::run::Convention;
use crate::run::{Options, Request};
use crate::transport::{Feature, TransportRequest};

const AFTER_HELP: &str = "\
Variables:
  NCCL_TESTS_DEVICE        The GPU of this process

Examples:
  mpirun -np 16 comm_ops_perf init -i 10 --save init.json
  mpirun -np 16 comm_ops_perf shrink -s fixed -r step-1 --abort";

/// Time how long NCCL takes to create and destroy communicators. Start one rank for each GPU.
#[derive(Debug, Parser)]
#[command(version, disable_version_flag = true, after_help = AFTER_HELP)]
#[command(infer_long_args = true, args_override_self = true)]
// `--nics` would make this abbreviation ambiguous.
#[command(mut_arg("network_only", |flag| flag.alias("n")))]
pub struct Flags {
    /// The operation to time
    #[arg(value_name = "init|split|shrink|grow", value_parser = one_of(&CommOperation::ALL))]
    operation: CommOperation,
    /// The first size of the communicator; 0 is all ranks
    #[arg(short = 'b', long, value_name = "RANKS", default_value = "0", value_parser = at_least(0))]
    sweep_begin: usize,
    /// The last size, which may be above or below the first
    #[arg(short = 'e', long, value_name = "RANKS", default_value = "1", value_parser = at_least(0))]
    sweep_end: usize,
    /// How the size changes in the sweep: factor-F, step-N or fixed
    #[arg(short = 's', long, value_name = "STEP", default_value = "factor-2", value_parser = rank_step)]
    sweep_comms: RankStep,
    /// How much smaller the smaller communicator is in a split, shrink or grow: factor-F or step-N
    #[arg(short = 'r', long, value_name = "STEP", default_value = "factor-2", value_parser = rank_step)]
    resize: RankStep,
    /// Timed rounds at each size
    #[arg(short = 'i', long, value_name = "N", default_value = "2", value_parser = at_least(1))]
    iterations: usize,
    /// Untimed warm-up rounds at each size
    #[arg(short = 'w', long, value_name = "N", default_value = "1", value_parser = at_least(0))]
    warmup: usize,
    /// All-reduces for each new communicator
    #[arg(short = 'W', long, value_name = "N", default_value = "2", value_parser = at_least(0))]
    work_iterations: usize,
    /// Use one bootstrap root for every RANKS ranks; 0 uses a single root
    #[arg(short = 'R', long, value_name = "RANKS", default_value = "0", value_parser = at_least(0))]
    root_every: usize,
    /// Let a split or shrink use its parent's resources
    #[arg(short = 'S', long)]
    share: bool,
    /// End communicators with ncclCommAbort, and shrink with NCCL_SHRINK_ABORT
    #[arg(short = 'a', long)]
    abort: bool,
    /// Gather the times and run a barrier after every N timed calls
    #[arg(short = 'F', long, value_name = "N", default_value = "1", value_parser = at_least(1))]
    flush_interval: usize,
    /// Check the all-reduce of each new communicator
    #[arg(short = 'c', long, value_name = "0|1", default_value = "1", value_parser = switch, action = clap::ArgAction::Set)]
    check: bool,
    #[command(flatten)]
    stall: StallFlag,

    /// Show the times of MPI and CUDA too
    // The aliases keep the abbreviations that it shares with `--allow`.
    #[arg(short = 'A', long, aliases = ["al", "all"], help_heading = OUTPUT)]
    all_timers: bool,
    /// Show each round's times as they are gathered
    #[arg(short = 'v', long, help_heading = OUTPUT)]
    verbose: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    transport: TransportFlags,
    #[command(flatten)]
    require: RequireFlag,
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version, help_heading = None)]
    version: (),
}

pub fn main(program: &str) -> u8 {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == "help")
    {
        entry::print_help(&Flags::command().render_help().to_string());
        return 0;
    }
    entry::parse_and_run(program, Convention::CommOps, Flags::request)
}

impl Flags {
    pub fn request(self, variables: Variables) -> Result<Request<Plan>> {
        if self.operation == CommOperation::Split && self.share && self.abort {
            return Err(ErrorKind::Usage.error(
                "split cannot take both --share and --abort: a child's abort would end its parent",
                "Leave one of them out.",
            ));
        }
        if self.require.require.contains(&Feature::Nvls) {
            return Err(ErrorKind::Usage.error(
                "--require nvls cannot be met: these all-reduces are too small for NVLS",
                "Require it of all_reduce_perf.",
            ));
        }
        let settings = CommOps {
            operation: self.operation,
            first_ranks: Some(self.sweep_begin).filter(|&ranks| ranks > 0),
            last_ranks: self.sweep_end.max(1),
            sweep: self.sweep_comms,
            resize: self.resize,
            iterations: self.iterations,
            warmup_iterations: self.warmup,
            work_iterations: self.work_iterations,
            root_every: Some(self.root_every).filter(|&ranks| ranks > 0),
            share: self.share,
            abort: self.abort,
            flush_interval: self.flush_interval,
            check: self.check && self.work_iterations > 0,
        };
        let view = Box::new(Table {
            all_timers: self.all_timers,
            verbose: self.verbose,
        });
        let plan = Plan {
            settings,
            first_gpu: variables.first_gpu()?,
        };
        let options = Options {
            backend: Some(Backend::Nccl),
            require_gpu: true,
            transport_request: TransportRequest {
                required: self.require.require,
                ..self.transport.transport_request(variables)?
            },
            sysroot: transport::sysroot(None, variables)?,
            min_busbw_gb_s: None,
            stall_timeout: self.stall.stall_timeout,
            outputs: self.output.outputs()?,
            notices: Vec::new(),
        };
        Ok(Request::new(plan, options).with_view(view))
    }
}

/// The direction of a step is decided elsewhere, so a factor and its inverse mean the same.
fn rank_step(text: &str) -> std::result::Result<RankStep, &'static str> {
    let number = |prefix| {
        let number: f64 = text.strip_prefix(prefix)?.parse().ok()?;
        (number.is_normal() && number > 0.0).then_some(number)
    };
    let factor = number("factor-").map(|factor| RankStep::Factor(factor.max(factor.recip())));
    factor
        .or(number("step-").map(RankStep::Step))
        .or((text == "fixed").then_some(RankStep::Fixed))
        .ok_or("expected factor-F, step-N or fixed, with a number above 0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_a_factor_a_count_or_fixed() {
        assert_eq!(rank_step("factor-1.5"), Ok(RankStep::Factor(1.5)));
        assert_eq!(rank_step("factor-0.25"), Ok(RankStep::Factor(4.0)));
        assert_eq!(rank_step("step-8"), Ok(RankStep::Step(8.0)));
        assert_eq!(rank_step("fixed"), Ok(RankStep::Fixed));
        for bad in [
            "",
            "2",
            "step-",
            "step--1",
            "factor-0",
            "factor-inf",
            "factor-nan",
        ] {
            assert!(rank_step(bad).is_err(), "{bad}");
        }
    }
}
