//! `dispatch_combine_perf --prebuild`.

use std::path::Path;

use crate::backend::nccl::Nccl;
use crate::run::console::{Console, Convention};

/// Build the GIN kernels into a folder, and list them.
pub fn prebuild(program: &str, folder: &Path) -> u8 {
    let console = Console::claim(program, Convention::NcclTests, true);
    match Nccl::load().and_then(|nccl| nccl.prebuild(folder)) {
        Err(error) => console.refuse(&error),
        Ok(files) => {
            let lines = String::from_iter(files.iter().map(|file| format!("{}\n", file.display())));
            // The files are there, whoever reads the list.
            let _ = console.print(lines.as_bytes());
            0
        }
    }
}
