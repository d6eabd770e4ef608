//! NCCL's network plugins, and the libraries that they need.

use std::fs::File;
use std::io::Read;

use super::Machine;
use super::search::Search;
use crate::record::{Plugin, PluginKind, Software};

/// The name under which NCCL loads a plugin by default.
const DEFAULT_PLUGIN_FILE: &str = "libnccl-net.so";
/// Where vendors install libfabric, outside the loader's path.
const LIBFABRIC_FOLDERS: [&str; 2] = ["/opt/amazon/efa/lib", "/opt/amazon/efa/lib64"];
const SYSTEM_FOLDERS: [&str; 6] = [
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];
/// Several transports use these, so they are always searched for.
const VERBS_LIBRARIES: [&str; 2] = ["libibverbs.so.1", "libmlx5.so.1"];

impl Machine {
    pub(super) fn software(&self, library_path: &str, search: &Search) -> Software {
        let given = self
            .probe("library_path", || Some(library_path.to_owned()))
            .unwrap_or_default();
        let mut searched =
            Vec::from_iter(given.split(':').filter(|folder| folder.starts_with('/')));
        searched.extend(SYSTEM_FOLDERS);
        let holds = |folder: &str, file: &str| self.has_file(format!("{folder}/{file}"));

        let mut plugins: Vec<Plugin> = Vec::new();
        let files = search.plugins.iter().flat_map(|plugin| plugin.files);
        let files = Vec::from_iter(files.copied().chain([DEFAULT_PLUGIN_FILE]));
        for folder in search
            .plugins
            .iter()
            .flat_map(|plugin| plugin.folders)
            .chain(&searched)
            .map(|folder| folder.trim_end_matches('/'))
        {
            if let Some(file) = files.iter().find(|file| holds(folder, file))
                && !plugins.iter().any(|plugin| plugin.folder == folder)
            {
                plugins.push(self.plugin(folder, file, search));
            }
        }
        // Prefer a plugin in the user's `LD_LIBRARY_PATH` to one in a vendor's folder.
        plugins.sort_by_key(|plugin| !given.split(':').any(|folder| folder == plugin.folder));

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
            plugins,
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

    fn plugin(&self, folder: &str, file: &str, search: &Search) -> Plugin {
        let (mut kind, mut script) = (None, None);
        for candidate in &search.plugins {
            let found = (candidate.script)(folder).filter(|path| self.has_file(path));
            if found.is_some() || (candidate.matches)(folder, file) {
                kind = kind.or(Some(candidate.kind));
            }
            script = script.or(found);
        }
        Plugin {
            kind: kind.unwrap_or(PluginKind::Other),
            folder: folder.into(),
            file: file.into(),
            script,
            has_gin: None,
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

    /// Whether the loader's cache has the library. The cache covers the folders of `ld.so.conf`.
    fn is_cached(&self, library: &str) -> bool {
        self.probe(library, || self.contains("/etc/ld.so.cache", library))
            .unwrap_or(false)
    }

    pub(super) fn exports_gin(&self, plugin: &Plugin) -> Option<bool> {
        let look = || {
            self.contains(
                &format!("{}/{}", plugin.folder, plugin.file),
                "ncclGinPlugin_v14",
            )
        };
        (plugin.kind == PluginKind::Ofi).then(|| self.probe("ofi_has_gin", look))?
    }

    /// Whether `name` occurs in the first part of a file, where a library has its symbol names.
    /// Loading a plugin to look up a symbol would run its code.
    fn contains(&self, path: &str, name: &str) -> Option<bool> {
        let mut start = Vec::new();
        File::open(self.locate(path))
            .ok()?
            .take(16 << 20)
            .read_to_end(&mut start)
            .ok()?;
        Some(memchr::memmem::find(&start, name.as_bytes()).is_some())
    }
}
