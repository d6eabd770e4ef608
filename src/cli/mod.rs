//! From flags and variables to typed plans.

mod collective;
mod comm_ops;
mod completions;
mod expert;
mod flags;
mod memcpy;
mod output;
mod p2p;
mod results;
mod serve;
mod suite;
mod tools;
mod transport;
mod values;
mod variables;

use std::io::Write;
use std::path::Path;

use clap::{Command, CommandFactory, FromArgMatches};

use self::flags::Flags;
#[cfg(feature = "internals")]
pub use self::values::size as parse_size;
use self::variables::Variables;
use crate::bench::collective::{Collective, child_process};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Launch;
use crate::run::{self, Convention};

pub fn collective_main(name: &str) -> u8 {
    if let Some(code) = serve_parent() {
        return code;
    }
    let program = started_as(&format!("{name}_perf"));
    let command = Flags::command().about(format!("Time and check {name} over a range of sizes."));
    let Some(flags) = parse(command, &program) else {
        return 0;
    };
    let request = flags.and_then(|flags| {
        let collective = Collective::named(name)
            .ok_or_else(|| Error::bug(format!("there is no collective named {name}")))?;
        collective::request(collective, &program, flags, Variables(&variable))
    });
    run::benchmark(
        &program,
        Convention::NcclTests,
        Launch::detect(variable),
        request,
    )
}

pub fn memcpy_main() -> u8 {
    let program = started_as("memcpy_perf");
    let launch = Launch::detect(variable);
    match parse::<memcpy::Flags>(memcpy::Flags::command(), &program) {
        None => 0,
        Some(Ok(flags)) if flags.is_question() => {
            print_help(&flags.answer(&program, launch));
            0
        }
        Some(flags) => {
            let request =
                flags.and_then(|flags| flags.request(&program, launch, Variables(&variable)));
            run::benchmark(&program, Convention::Nvbandwidth, launch, request)
        }
    }
}

pub fn p2p_main() -> u8 {
    let program = started_as("p2p_perf");
    let Some(flags) = parse::<p2p::Flags>(p2p::Flags::command(), &program) else {
        return 0;
    };
    let request = flags.and_then(|flags| flags.request(Variables(&variable)));
    run::benchmark(
        &program,
        Convention::NcclTests,
        Launch::detect(variable),
        request,
    )
}

pub fn dispatch_combine_main() -> u8 {
    let program = started_as("dispatch_combine_perf");
    let Some(flags) = parse::<expert::Flags>(expert::Flags::command(), &program) else {
        return 0;
    };
    if let Some(folder) = flags
        .as_ref()
        .ok()
        .and_then(|flags| flags.prebuild.as_ref())
    {
        return run::prebuild(&program, folder);
    }
    let request = flags.and_then(|flags| flags.request(Variables(&variable)));
    run::benchmark(
        &program,
        Convention::NcclTests,
        Launch::detect(variable),
        request,
    )
}

pub fn comm_ops_main() -> u8 {
    let program = started_as("comm_ops_perf");
    let mut command = comm_ops::Flags::command();
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == "help")
    {
        print_help(&command.render_help().to_string());
        return 0;
    }
    let Some(flags) = parse::<comm_ops::Flags>(command, &program) else {
        return 0;
    };
    let request = flags.and_then(|flags| flags.request(Variables(&variable)));
    run::benchmark(
        &program,
        Convention::CommOps,
        Launch::detect(variable),
        request,
    )
}

pub fn main() -> u8 {
    if let Some(code) = serve_parent() {
        return code;
    }
    let Some(flags) = parse::<tools::ToolFlags>(tools::ToolFlags::command(), "busbw") else {
        return 0;
    };
    let request = match flags.map(|flags| flags.command) {
        Ok(tools::Command::Inspect(command)) => tools::request(command, Variables(&variable)),
        Ok(tools::Command::Results(command)) => return command.run(),
        Ok(tools::Command::Suite(flags)) => {
            let request = flags.request(Variables(&variable));
            return run::benchmark("busbw", Convention::Busbw, Launch::detect(variable), request);
        }
        Ok(tools::Command::Serve(flags)) => return flags.run(),
        Err(error) => Err(error),
    };
    run::tool(Launch::detect(variable), request)
}

/// The exit code, if a benchmark started this process to work for it.
fn serve_parent() -> Option<u8> {
    let report = |error: Error| {
        eprintln!("{}", error.cause);
        error.kind.exit_code()
    };
    let outcome = child_process::serve(&variable(child_process::TASK)?);
    Some(outcome.map_or_else(report, |()| 0))
}

fn started_as(otherwise: &str) -> String {
    let path = std::env::args_os().next().unwrap_or_default();
    Path::new(&path)
        .file_name()
        .map_or(otherwise.into(), |file| file.to_string_lossy().into())
}

fn print_help(text: &str) {
    if Launch::detect(variable).is_none_or(|launch| launch.rank == 0) {
        // A reader that has left wants no more help.
        let _ = std::io::stdout().write_all(text.as_bytes());
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into())
}

/// `None` once help has been given.
fn parse<T: FromArgMatches>(command: Command, program: &str) -> Option<Result<T>> {
    match command
        .try_get_matches()
        .and_then(|matches| T::from_arg_matches(&matches))
    {
        Ok(flags) => Some(Ok(flags)),
        Err(error) if error.use_stderr() => Some(Err(usage_error(&error, program))),
        Err(help) => {
            print_help(&help.to_string());
            None
        }
    }
}

/// clap's complaint and its tip, without the usage text.
fn usage_error(error: &clap::Error, program: &str) -> Error {
    let text = error.to_string();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines =
        lines.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let cause = Vec::from_iter(lines).join("; ").replace(":; ", ": ");
    ErrorKind::Usage.error(
        cause.trim_start_matches("error: "),
        format!("See {program} --help."),
    )
}
