//! Local evidence, read below a root folder so that tests can supply a machine.

mod gpus;
mod memory;

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Machine {
    root: PathBuf,
}

impl Machine {
    /// This machine, unless `sysroot` names a tree that stands for one.
    pub fn new(sysroot: Option<&Path>) -> Self {
        Self {
            root: sysroot.unwrap_or(Path::new("/")).into(),
        }
    }

    /// A missing or unreadable file is an unknown, not an error.
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let text = fs::read_to_string(self.root.join(path)).ok()?;
        Some(text.trim().to_owned())
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }
}

pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

#[cfg(test)]
fn tree(files: &[(&str, &str)]) -> (tempfile::TempDir, Machine) {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let machine = Machine::new(Some(folder.path()));
    (folder, machine)
}
