//! Finds NCCL's network plugins as NCCL does, and also where vendors install them.

use super::Machine;
use super::loader::LoaderPath;
use super::search::PluginSearch;
use crate::record::{Plugin, PluginKind};

impl Machine {
    /// Those that the loader finds come first, in its order.
    pub(super) fn plugins(&self, path: &LoaderPath, kinds: &[&PluginSearch]) -> Vec<Plugin> {
        let mut folders = Vec::from_iter(path.folders.iter().map(String::as_str));
        for folder in kinds.iter().flat_map(|kind| kind.folders) {
            if !folders.contains(folder) {
                folders.push(folder);
            }
        }
        let mut plugins = Vec::new();
        for folder in folders {
            let mut files = self.names_in(folder);
            files.retain(|file| {
                let has_name = file.starts_with("libnccl-net-") && file.ends_with(".so");
                (has_name || file == Plugin::DEFAULT_FILE)
                    && self.has_file(format!("{folder}/{file}"))
            });
            // A name of its own is the safer way to ask for a plugin.
            files.sort_by_key(|file| file == Plugin::DEFAULT_FILE);
            plugins.extend(files.iter().map(|file| Plugin {
                on_loader_path: self.loader_finds(path, folder, file),
                ..self.plugin(folder, file, kinds)
            }));
        }
        plugins.sort_by_key(|plugin| !plugin.on_loader_path);
        plugins
    }

    /// Marks the plugins that `NCCL_NET_PLUGIN` names, adds those that the search missed, and puts
    /// them first. The variable is a list of paths, file names, or the NAME of `libnccl-net-NAME.so`.
    pub(crate) fn add_named_plugins(
        &self,
        plugins: &mut Vec<Plugin>,
        variable: Option<&String>,
        library_path: &str,
        kinds: &[&PluginSearch],
    ) {
        let saved = self.probe("net_plugin", || variable.cloned());
        let Some(list) = saved.as_ref().or(variable) else {
            return;
        };
        let path = self.loader_path(library_path);
        for name in list.rsplit(',').filter(|name| !name.is_empty()) {
            let places = if name.contains('/') {
                let whole = std::path::absolute(name).unwrap_or_default();
                let whole = whole.to_string_lossy();
                let (folder, file) = whole.rsplit_once('/').unwrap_or_default();
                vec![(folder.to_owned(), file.to_owned())]
            } else {
                let installed = plugins.iter().map(|plugin| &plugin.folder);
                let folders = path.folders.iter().chain(installed);
                let in_each = |file: String| {
                    (folders.clone()).map(move |folder| (folder.clone(), file.clone()))
                };
                let files = [name.to_owned(), format!("libnccl-net-{name}.so")];
                files.into_iter().flat_map(in_each).collect()
            };
            let mut places = places.into_iter();
            let found = places.find(|(folder, file)| self.has_file(format!("{folder}/{file}")));
            if let Some((folder, file)) = found {
                plugins.retain(|plugin| plugin.folder != folder || plugin.file != file);
                let plugin = Plugin {
                    on_loader_path: name.contains('/') || self.loader_finds(&path, &folder, &file),
                    is_named: true,
                    ..self.plugin(&folder, &file, kinds)
                };
                plugins.insert(0, plugin);
            }
        }
    }

    fn plugin(&self, folder: &str, file: &str, kinds: &[&PluginSearch]) -> Plugin {
        let (mut kind, mut script) = (None, None);
        for candidate in kinds {
            let found = (candidate.script)(folder).filter(|path| self.has_file(path));
            if found.is_some() || (candidate.matches)(folder, file) {
                kind = kind.or(Some(candidate.kind));
            }
            script = script.or(found);
        }
        // A plugin that was built from source has no telling path.
        let by_contents = || {
            let path = format!("{folder}/{file}");
            let has = |text| self.contains(&path, text) == Some(true);
            self.probe(&format!("kind{path}"), || {
                let mut kinds = kinds.iter();
                Some(kinds.find(|kind| kind.signature.is_some_and(has))?.kind)
            })
        };
        Plugin {
            kind: kind.or_else(by_contents).unwrap_or(PluginKind::Other),
            folder: folder.into(),
            file: file.into(),
            script,
            has_gin: None,
            on_loader_path: false,
            is_named: false,
        }
    }

    pub(super) fn exports_gin(&self, plugin: &Plugin) -> Option<bool> {
        let path = format!("{}/{}", plugin.folder, plugin.file);
        let look = || self.contains(&path, "ncclGinPlugin_v14");
        (plugin.kind == PluginKind::Ofi).then(|| self.probe("ofi_has_gin", look))?
    }
}
