//! Where the dynamic loader looks for a library.

use super::Machine;

pub(super) const SYSTEM_FOLDERS: [&str; 6] = [
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];
const CACHE: &str = "/etc/ld.so.cache";
/// A file may include itself.
const MAX_INCLUDED_FILES: usize = 1024;

/// The loader's folders, in the order in which it searches them.
pub(super) struct LoaderPath {
    pub folders: Vec<String>,
    /// How many of them, at the start, come from `LD_LIBRARY_PATH`.
    given: usize,
}

impl Machine {
    pub(super) fn loader_path(&self, library_path: &str) -> LoaderPath {
        let given = self
            .probe("library_path", || Some(library_path.to_owned()))
            .unwrap_or_default();
        let mut folders = Vec::new();
        let mut add = |more: Vec<String>| {
            for folder in more.iter().map(|folder| folder.trim_end_matches('/')) {
                // Distributions link /lib to /usr/lib, and list both.
                let is_alias = SYSTEM_FOLDERS.contains(&&*format!("/usr{folder}"));
                if folder.starts_with('/') && !is_alias && !folders.iter().any(|old| old == folder)
                {
                    folders.push(folder.to_owned());
                }
            }
            folders.len()
        };
        let given = add(given.split(':').map(String::from).collect());
        add(self.configured_folders("/etc/ld.so.conf", &mut Vec::new()));
        add(SYSTEM_FOLDERS.map(String::from).into());
        LoaderPath { folders, given }
    }

    /// Whether the loader finds this file by its name alone.
    pub(super) fn loader_finds(&self, path: &LoaderPath, folder: &str, file: &str) -> bool {
        let Some(place) = path.folders.iter().position(|other| other == folder) else {
            return false;
        };
        let is_built_in = SYSTEM_FOLDERS.contains(&folder) && !folder.starts_with("/usr/local");
        // It knows the other folders only through its cache, which may be out of date.
        let is_cached = || self.contains(CACHE, &format!("{folder}/{file}\0"));
        place < path.given
            || is_built_in
            || self.probe(&format!("cached{folder}/{file}"), is_cached) != Some(false)
    }

    /// Whether the loader's cache has a library of this name, in any folder.
    pub(super) fn is_cached(&self, library: &str) -> bool {
        self.probe(library, || self.contains(CACHE, library))
            .unwrap_or(false)
    }

    /// The folders that a file like `ld.so.conf` lists, with those of the files that it includes.
    fn configured_folders(&self, file: &str, visited: &mut Vec<String>) -> Vec<String> {
        if visited.len() >= MAX_INCLUDED_FILES || visited.iter().any(|old| old == file) {
            return Vec::new();
        }
        visited.push(file.into());
        // Every distribution's main file has this line, so a tree need not.
        let usual = (visited.len() == 1).then(|| "include ld.so.conf.d/*.conf".into());
        let text = self.text(file).or(usual).unwrap_or_default();
        let mut folders = Vec::new();
        for line in text.lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            match line.split_once(char::is_whitespace) {
                Some(("include", patterns)) => {
                    for pattern in patterns.split_whitespace() {
                        for included in self.files_matching(file, pattern) {
                            folders.extend(self.configured_folders(&included, visited));
                        }
                    }
                }
                _ => folders.push(line.into()),
            }
        }
        folders
    }

    /// The pattern may have one `*` in its last part. If it is relative, it starts beside `file`.
    fn files_matching(&self, file: &str, pattern: &str) -> Vec<String> {
        let pattern = std::path::Path::new(file).with_file_name("").join(pattern);
        let pattern = pattern.to_string_lossy();
        let (folder, name) = pattern.rsplit_once('/').unwrap_or_default();
        let Some((start, end)) = name.split_once('*') else {
            return vec![pattern.into()];
        };
        let mut names = self.names_in(folder);
        names.retain(|name| name.starts_with(start) && name.ends_with(end));
        names.sort();
        Vec::from_iter(names.iter().map(|name| format!("{folder}/{name}")))
    }
}
