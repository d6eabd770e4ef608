//! Result files, which a reader never sees half written.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Write beside `path`, then rename over it. A symbolic link is followed, not replaced.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let folder = target
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    let mut draft = tempfile::Builder::new()
        .prefix(".busbw")
        .make_in(folder.unwrap_or(Path::new(".")), |path| {
            File::create_new(path)
        })?;
    draft.write_all(contents)?;
    if let Ok(old) = fs::metadata(&target) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    draft.persist(target).map(drop).map_err(|error| error.error)
}

/// Create `path`, or if that exists the first free one of `path.0`, `path.1` and so on.
pub fn claim_unused(path: &Path) -> io::Result<PathBuf> {
    let (mut candidate, mut number) = (path.to_owned(), 0u64);
    loop {
        match File::create_new(&candidate) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                candidate = path.with_added_extension(number.to_string());
                number += 1;
            }
            outcome => return outcome.map(|_| candidate),
        }
    }
}
