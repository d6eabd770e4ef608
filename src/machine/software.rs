//! The versions of NCCL and libfabric, and the libraries that are missing.

use super::Machine;
use super::loader::SYSTEM_FOLDERS;
use super::search::Search;
use crate::record::Software;

/// Where vendors install libfabric, outside the loader's path.
const LIBFABRIC_FOLDERS: [&str; 2] = ["/opt/amazon/efa/lib", "/opt/amazon/efa/lib64"];
/// Several transports use these, so they are always searched for.
const VERBS_LIBRARIES: [&str; 2] = ["libibverbs.so.1", "libmlx5.so.1"];

impl Machine {
    pub(super) fn software(&self, library_path: &str, search: &Search) -> Software {
        let path = self.loader_path(library_path);
        let searched = Vec::from_iter(path.folders.iter().map(String::as_str));
        let holds = |folder: &str, file: &str| self.has_file(format!("{folder}/{file}"));

        let libfabric = searched
            .iter()
            .chain(&LIBFABRIC_FOLDERS)
            .filter(|folder| holds(folder, "libfabric.so.1"));
        let libfabric = libfabric.min_by_key(|folder| SYSTEM_FOLDERS.contains(folder));
        // A saved tree without a C library does not record libraries, so report none as missing.
        let shows_libraries = SYSTEM_FOLDERS
            .iter()
            .any(|folder| holds(folder, "libc.so.6"));
        let is_missing = |name: &&str| {
            shows_libraries
                && !searched.iter().any(|folder| holds(folder, name))
                && !self.is_cached(name)
        };
        let nccl = searched
            .iter()
            .find_map(|folder| self.version_in_name(folder, "libnccl.so."));
        Software {
            nccl: nccl.and_then(|name| {
                name.split('.').try_fold(0u32, |code, part| {
                    code.checked_mul(100)?.checked_add(part.parse().ok()?)
                })
            }),
            plugins: self.plugins(&path, &search.plugins),
            libfabric_folder: libfabric.map(|folder| folder.to_string()),
            libfabric_abi: libfabric
                .and_then(|folder| self.version_in_name(folder, "libfabric.so.")),
            missing_libraries: VERBS_LIBRARIES
                .into_iter()
                .chain(search.libraries.iter().copied())
                .filter(is_missing)
                .map(String::from)
                .collect(),
        }
    }

    /// The three numbers of a name like `libnccl.so.2.28.9`.
    fn version_in_name(&self, folder: &str, start: &str) -> Option<String> {
        let names = self.names_in(folder);
        let name = names
            .iter()
            .rfind(|name| name.starts_with(start) && name[start.len()..].split('.').count() == 3)?;
        self.has_file(format!("{folder}/{name}"))
            .then(|| name[start.len()..].into())
    }
}
