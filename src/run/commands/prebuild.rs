//! `dispatch_combine_perf --prebuild`.

use std::path::Path;

use crate::backend::nccl::Nccl;
use crate::run::console::{Console, Convention};

/// Build the GIN kernels into a folder, and list them.
pub fn prebuild(program: &str, folder: &Path) -> u8 {
    let console = Console::claim(program, Convention::NcclTests, true);
    match Nccl::load().and_then(|nccl| nccl.prebuild(folder)) {
        Err(error) => console.report_error(&error),
        Ok(files) => {
            let lines = String::from_iter(files.iter().map(|file| format!("{}\n", file.display())));
            // The files have been built, so a failure to print their names is not an error.
            let _ = console.print(lines.as_bytes());
            0
        }
    }
}
