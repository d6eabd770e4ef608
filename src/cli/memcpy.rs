//! The flags of `memcpy_perf`: nvbandwidth's own, then ours.

use clap::{Parser, value_parser};

use super::output::{OUTPUT, OutputFlags, StallFlag};
use super::transport::{self, TransportFlags};
use super::variables::Variables;
use crate::bench::memcpy::{Plan, Selection};
use crate::error::{ErrorKind, Result};
use crate::job::Launch;
use crate::output::nvbandwidth::Style;
use crate::record::CopySettings;
use crate::run::{Request, Work};

const AFTER_HELP: &str = "\
Variables:
  BUSBW_REQUIRE_GPU=1      Fail if there is no GPU

Examples:
  memcpy_perf -t host_to_device_memcpy_ce device_to_host_memcpy_ce
  mpirun -np 8 memcpy_perf -p multinode --save result.json";

/// Time and check copies between GPUs and host memory. With no GPU, it measures host memory.
#[derive(Debug, Parser)]
#[command(version, disable_version_flag = true, after_help = AFTER_HELP)]
#[command(
    infer_long_args = true,
    args_override_self = true,
    rename_all = "camelCase"
)]
pub struct Flags {
    /// The size of each copy
    #[arg(short = 'b', long, value_name = "MiB", default_value = "512", value_parser = value_parser!(u32).range(1..=1 << 20))]
    buffer_size: u32,
    /// List the test cases
    #[arg(short = 'l', long)]
    pub list: bool,
    /// The cases to run, by name or index
    #[arg(short = 't', long, value_name = "CASE", num_args = 1.., allow_negative_numbers = true)]
    testcase: Vec<String>,
    /// The cases to run, by the start of their names
    #[arg(short = 'p', long, value_name = "PREFIX", num_args = 1.., conflicts_with = "testcase")]
    testcase_prefixes: Vec<String>,
    /// Samples for each figure
    #[arg(short = 'i', long, value_name = "N", default_value = "3", value_parser = value_parser!(u32).range(1..=100_000))]
    test_samples: u32,
    /// Copies in each sample
    #[arg(long, value_name = "N", default_value = "16", value_parser = value_parser!(u32).range(1..))]
    loop_count: u32,
    /// Report the mean of the samples, not their median
    #[arg(short = 'm', long)]
    use_mean: bool,
    /// Do not check the data
    #[arg(short = 's', long)]
    skip_verification: bool,
    /// Stay with the CPUs that the process was started with, instead of those near each GPU
    #[arg(short = 'd', long)]
    disable_affinity: bool,
    #[command(flatten)]
    stall: StallFlag,

    /// Show each sample, and each table's least, greatest and mean figure
    #[arg(short = 'v', long, help_heading = OUTPUT)]
    verbose: bool,
    /// Print nvbandwidth's JSON document instead of the tables
    #[arg(short = 'j', long, help_heading = OUTPUT)]
    json: bool,
    /// Start each table's sum with "&&&& PERF"
    #[arg(long, help_heading = OUTPUT)]
    perf_formatter: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    transport: TransportFlags,
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version)]
    version: (),
}

impl Flags {
    pub fn request(
        self,
        program: &str,
        launch: Option<Launch>,
        variables: Variables,
    ) -> Result<Request> {
        let (mut outputs, wish) = (self.output.outputs()?, self.transport.wish(variables)?);
        if outputs.json && self.json {
            return Err(ErrorKind::Usage.error(
                "-j and --format json would both print a document",
                "Keep -j, and get the Record with --save.",
            ));
        }
        if wish.network_only {
            return Err(ErrorKind::Usage.error(
                "--network-only has no meaning here: no copy goes through a NIC",
                "Use p2p_perf to measure the NICs.",
            ));
        }
        let settings = CopySettings {
            buffer_bytes: (self.buffer_size as usize) << 20,
            samples: self.test_samples as usize,
            loops: self.loop_count as usize,
            mean: self.use_mean,
            verify: !self.skip_verification,
            affinity: !self.disable_affinity,
        };
        outputs.copy_style = Style {
            json: self.json,
            verbose: self.verbose,
            perf_lines: self.perf_formatter,
            small_buffers: self.buffer_size < 512,
        };
        let selection = match (self.testcase, self.testcase_prefixes) {
            (cases, _) if !cases.is_empty() => Selection::Cases(cases),
            (_, prefixes) if !prefixes.is_empty() => Selection::Prefixes(prefixes),
            _ => Selection::Default,
        };
        Ok(Request {
            work: Work::Copies(Plan {
                settings,
                selection,
                as_nvbandwidth: program.starts_with("nvbandwidth"),
                is_launched: launch.is_some(),
                patience: self.stall.stall_timeout,
            }),
            backend: None,
            require_gpu: variables.switch("BUSBW_REQUIRE_GPU")?,
            wish,
            sysroot: transport::sysroot(None, variables)?,
            min_busbw_gb_s: None,
            stall_timeout: self.stall.stall_timeout,
            outputs,
            notices: Vec::new(),
        })
    }
}
