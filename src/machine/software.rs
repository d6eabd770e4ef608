//! NCCL's network plugins, and the libraries that they need.

use std::fs::File;
use std::io::Read;

use super::Machine;
use crate::record::{Plugin, PluginKind, Software};

/// Where vendors install them. Most of these are in no loader path until someone puts them there.
const PLUGIN_FOLDERS: [&str; 11] = [
    "/opt/amazon/ofi-nccl/lib",
    "/opt/amazon/ofi-nccl/lib64",
    "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu",
    "/opt/amazon/ofi-nccl/lib/aarch64-linux-gnu",
    "/opt/aws-ofi-nccl/install/lib",
    "/usr/local/gib/lib64",
    "/home/kubernetes/bin/gib/lib64",
    "/usr/local/nvidia/lib64",
    "/var/lib/tcpxo/lib64",
    "/usr/local/tcpxo/lib64",
    "/opt/hpcx/nccl_rdma_sharp_plugin/lib",
];
const PLUGIN_FILES: [&str; 3] = [
    "libnccl-net-ofi.so",
    "libnccl-net-aws-ofi.so",
    "libnccl-net.so",
];
const EFA_FOLDERS: [&str; 2] = ["/opt/amazon/efa/lib", "/opt/amazon/efa/lib64"];
const SYSTEM_FOLDERS: [&str; 6] = [
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];
const LIBRARIES: [&str; 4] = [
    "libibverbs.so.1",
    "libmlx5.so.1",
    "libefa.so.1",
    "libgdrapi.so.2",
];

impl Machine {
    pub(super) fn software(&self, library_path: &str) -> Software {
        let given = self
            .probe("library_path", || Some(library_path.to_owned()))
            .unwrap_or_default();
        let mut searched =
            Vec::from_iter(given.split(':').filter(|folder| folder.starts_with('/')));
        searched.extend(SYSTEM_FOLDERS);
        let holds = |folder: &str, file: &str| self.has_file(format!("{folder}/{file}"));

        let mut plugins: Vec<Plugin> = Vec::new();
        for folder in PLUGIN_FOLDERS
            .iter()
            .chain(&searched)
            .map(|folder| folder.trim_end_matches('/'))
        {
            if let Some(file) = PLUGIN_FILES.into_iter().find(|file| holds(folder, file))
                && !plugins.iter().any(|plugin| plugin.folder == folder)
            {
                plugins.push(self.plugin(folder, file));
            }
        }
        // The user's own copy comes before a vendor's.
        plugins.sort_by_key(|plugin| !given.split(':').any(|folder| folder == plugin.folder));

        let libfabric = searched
            .iter()
            .chain(&EFA_FOLDERS)
            .filter(|folder| holds(folder, "libfabric.so.1"));
        let libfabric = libfabric.min_by_key(|folder| SYSTEM_FOLDERS.contains(folder));
        // A tree without a C library was not meant to show what is installed.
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
            missing_libraries: LIBRARIES
                .into_iter()
                .filter(is_missing)
                .map(String::from)
                .collect(),
        }
    }

    fn plugin(&self, folder: &str, file: &str) -> Plugin {
        let above = folder.rsplit_once('/').map_or("", |(above, _)| above);
        let script = |path: String| self.has_file(&path).then_some(path);
        let (gib, tcpxo) = (
            script(format!("{above}/scripts/set_nccl_env.sh")),
            script(format!("{folder}/nccl-env-profile.sh")),
        );
        let kind = match () {
            () if file.contains("ofi") || folder.contains("ofi-nccl") => PluginKind::Ofi,
            () if gib.is_some() || above.ends_with("/gib") => PluginKind::Gib,
            () if tcpxo.is_some() => PluginKind::Tcpxo,
            () if folder.contains("sharp") => PluginKind::Hpcx,
            () => PluginKind::Other,
        };
        Plugin {
            kind,
            folder: folder.into(),
            file: file.into(),
            script: gib.or(tcpxo),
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

    /// The loader's cache covers the folders of `ld.so.conf`.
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

    /// Names of symbols come early in a library, and loading a plugin to ask would start it.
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
