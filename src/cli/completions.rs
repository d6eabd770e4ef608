//! `busbw completions`.

use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;

use super::{comm_ops, expert, flags, memcpy, p2p, print_help, tools};
use crate::bench::collective::Collective;

#[derive(Debug, Args)]
pub struct Flags {
    #[arg(ignore_case = true)]
    shell: Shell,
    /// An executable, or an alias of one
    #[arg(default_value = "busbw", value_parser = program)]
    program: String,
}

impl Flags {
    /// Returns `busbw`'s exit code.
    pub fn run(self) -> u8 {
        let mut script = Vec::new();
        if let Some(mut command) = command(&self.program) {
            clap_complete::generate(self.shell, &mut command, self.program, &mut script);
        }
        print_help(&String::from_utf8_lossy(&script));
        0
    }
}

fn program(name: &str) -> Result<String, &'static str> {
    let known = command(name).map(|_| name.into());
    known.ok_or("expected busbw, or a name like all_reduce_perf")
}

fn command(program: &str) -> Option<Command> {
    Some(match program {
        "busbw" => tools::ToolFlags::command(),
        "memcpy_perf" | "nvbandwidth" => memcpy::Flags::command(),
        "p2p_perf" => p2p::Flags::command(),
        "dispatch_combine_perf" => expert::Flags::command(),
        "comm_ops_perf" | "comm_ops_perf_mpi" => comm_ops::Flags::command(),
        _ => {
            let name = program.strip_suffix("_mpi").unwrap_or(program);
            Collective::named(name.strip_suffix("_perf")?)?;
            flags::Flags::command()
        }
    })
}
