//! From flags and variables to typed plans.

mod collective;
mod flags;
mod values;
mod variables;

use std::io::Write;
use std::path::Path;

use clap::{CommandFactory, FromArgMatches};

use self::flags::Flags;
#[cfg(feature = "internals")]
pub use self::values::size as parse_size;
use self::variables::Variables;
use crate::bench::collective::Collective;
use crate::error::{Error, ErrorKind};
use crate::job::Launch;
use crate::run;

pub fn collective_main(name: &str) -> u8 {
    let arguments: Vec<_> = std::env::args_os().collect();
    let started_as = arguments
        .first()
        .and_then(|path| Path::new(path).file_name());
    let program = started_as.map_or(format!("{name}_perf"), |file| file.to_string_lossy().into());
    let lookup = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into());
    let launch = Launch::detect(lookup);

    let command = Flags::command().about(format!("Time and check {name} over a range of sizes."));
    let matches = command.try_get_matches_from(&arguments);
    let request = match matches.and_then(|matches| Flags::from_arg_matches(&matches)) {
        Ok(flags) => Collective::named(name)
            .ok_or_else(|| Error::bug(format!("there is no collective named {name}")))
            .and_then(|collective| {
                collective::request(collective, &program, flags, Variables(&lookup))
            }),
        Err(error) if error.use_stderr() => Err(usage_error(&error, &program)),
        Err(help) => {
            if launch.is_none_or(|launch| launch.rank == 0) {
                // A reader that has left wants no more help.
                let _ = std::io::stdout().write_all(help.to_string().as_bytes());
            }
            return 0;
        }
    };
    run::collective(&program, launch, request)
}

/// clap's complaint and its tip, without the usage text.
fn usage_error(error: &clap::Error, program: &str) -> Error {
    let text = error.to_string();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines =
        lines.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let cause = Vec::from_iter(lines).join("; ");
    ErrorKind::Usage.error(
        cause.trim_start_matches("error: "),
        format!("See {program} --help."),
    )
}
