//! Collects the variables of a run. A variable that the user has set is never changed.

use serde::{Deserialize, Serialize};

use super::Variables;
use crate::machine::Machine;
use crate::record::{Code, Finding, Host, Wire};

pub const LOADER_PATH: &str = "LD_LIBRARY_PATH";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub variables: Variables,
    /// A finding for each of the user's variables that conflicts with the transport.
    pub conflicts: Vec<Finding>,
}

/// What a transport's `configure_nccl` and `configure_direct` read and write.
pub struct SettingsBuilder<'a> {
    pub host: &'a Host,
    pub machine: &'a Machine,
    /// The user's variables, from the environment and NCCL's configuration files.
    pub user: &'a Variables,
    pub wire: Wire,
    /// Whether `--transport` named the wire.
    pub is_named: bool,
    /// The names of the RDMA ports to use.
    pub ports: &'a [String],
    /// Whether the host has other usable ports, which NCCL would take by default.
    pub has_other_ports: bool,
    pub settings: Settings,
}

impl SettingsBuilder<'_> {
    /// Sets a variable, unless the user has set it.
    pub fn set_default(&mut self, name: &str, value: &str) {
        if !self.user.contains_key(name) {
            self.settings.variables.insert(name.into(), value.into());
        }
    }

    /// Like `set_default`, but reports a conflict if the user has set another value.
    pub fn require(&mut self, name: &str, value: &str) {
        self.set_default(name, value);
        let differs = |given: &str| !given.eq_ignore_ascii_case(value);
        self.conflict_if(name, differs, &format!("needs {value}"));
    }

    /// Reports a conflict if the user has set `name` to a wrong value. `need` ends the message.
    pub fn conflict_if(&mut self, name: &str, is_wrong: impl Fn(&str) -> bool, need: &str) {
        let conflicts = &mut self.settings.conflicts;
        if let Some(given) = self.user.get(name).filter(|given| is_wrong(given))
            && !conflicts
                .iter()
                .any(|conflict| conflict.message.starts_with(&format!("{name}=")))
        {
            let message = format!(
                "{name}={given} is set, but this run over {} {need}",
                self.wire
            );
            let remedy =
                "Your value is kept: unset it, in the environment or nccl.conf, to get busbw's.";
            conflicts.push(Finding::new(Code::VariableConflict, message, remedy));
        }
    }

    /// Adds a folder to the end of `LD_LIBRARY_PATH`, so that the user's folders come first.
    pub fn append_library_folder(&mut self, folder: &str) {
        let path = self
            .settings
            .variables
            .get(LOADER_PATH)
            .or(self.user.get(LOADER_PATH));
        let mut folders = Vec::from_iter(
            path.iter()
                .flat_map(|path| path.split(':'))
                .filter(|f| !f.is_empty()),
        );
        if !folders.contains(&folder) {
            folders.push(folder);
            self.settings
                .variables
                .insert(LOADER_PATH.into(), folders.join(":"));
        }
    }

    /// Puts a folder first in `LD_LIBRARY_PATH`. Use it only if nothing else can select a library.
    pub fn prepend_library_folder(&mut self, folder: &str) {
        let path = self.user.get(LOADER_PATH).map_or("", String::as_str);
        let others = path
            .split(':')
            .filter(|other| !other.is_empty() && *other != folder);
        let wanted = Vec::from_iter([folder].into_iter().chain(others)).join(":");
        if wanted != path {
            self.settings.variables.insert(LOADER_PATH.into(), wanted);
        }
    }
}
