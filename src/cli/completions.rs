//! `busbw completions`.

use clap::{Args, Command};
use clap_complete::Shell;

use super::entry::print_help;
use crate::error::{ErrorKind, Result};

#[derive(Debug, Args)]
pub struct Flags {
    #[arg(ignore_case = true)]
    shell: Shell,
    /// An executable, or an alias of one
    #[arg(default_value = "busbw")]
    program: String,
}

impl Flags {
    pub fn print(self, flags_of: impl Fn(&str) -> Option<Command>) -> Result<()> {
        let mut command = flags_of(&self.program).ok_or_else(|| {
            let cause = format!(
                "invalid value '{}' for '[PROGRAM]': expected busbw, or a name like all_reduce_perf",
                self.program
            );
            ErrorKind::Usage.error(cause, "See busbw --help.")
        })?;
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, self.program, &mut script);
        print_help(&String::from_utf8_lossy(&script));
        Ok(())
    }
}
