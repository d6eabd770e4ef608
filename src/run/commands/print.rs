//! How a command prints its result.

use std::io;

use crate::error::{Error, ErrorKind, Result};
use crate::output;
use crate::record::Record;
use crate::run::console::{Console, exit_code_of};
use crate::run::startup::provenance;

pub const PROGRAM: &str = "busbw";

/// Print a diagnosis, and return the exit code.
pub fn show(mut record: Record, json: bool, console: &Console) -> Result<u8> {
    record.end_time = Some(provenance::now());
    let text = if json {
        output::json(&record).map_err(Error::bug)?
    } else {
        output::diagnosis::text(&record).into()
    };
    print(&text, console)?;
    Ok(exit_code_of(record.status))
}

/// A broken pipe, as `head` causes, is ignored so that it does not change the exit code.
pub fn print(text: &[u8], console: &Console) -> Result<()> {
    match console.print(text) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(ErrorKind::Internal.error(
            format!("cannot write to standard output: {cause}"),
            "Check where it leads.",
        )),
        _ => Ok(()),
    }
}
