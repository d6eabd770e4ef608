//! Surveys the host and sets the environment. This must happen before any library or thread starts.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::backend::nccl::Nccl;
use crate::backend::process;
use crate::error::{ErrorKind, Result};
use crate::machine::Machine;
use crate::record::{Host, NicListSource, Transport};
use crate::transport::choice::{self, Choice};
use crate::transport::logging::LogSettings;
use crate::transport::nic_list::{self, NicFilter};
use crate::transport::settings::{self, DataPath, LOADER_PATH, Settings};
use crate::transport::{TransportMode, TransportRequest, Variables, fabric, plugins};

/// Set when the process restarts itself. It holds the process id, a colon, and the user's original
/// `LD_LIBRARY_PATH`.
const RESTARTED: &str = "BUSBW_RESTARTED";

/// What the user set, as it was before busbw changed anything.
#[derive(Clone, Debug)]
pub struct UserSettings {
    pub environment: Variables,
    /// The environment merged over NCCL's configuration files. The files count as the user's
    /// settings, because a variable that busbw set would override them.
    pub effective: Variables,
    restarted: bool,
}

impl UserSettings {
    pub fn read(machine: &Machine) -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let mut environment =
            Variables::from_iter(env::vars_os().map(|(name, value)| (text(name), text(value))));
        let mark = environment.remove(RESTARTED).unwrap_or_default();
        let user_path = mark.strip_prefix(&format!("{}:", std::process::id()));
        match user_path {
            Some("") => environment.remove(LOADER_PATH),
            Some(path) => environment.insert(LOADER_PATH.into(), path.into()),
            None => None,
        };

        let effective = machine.with_nccl_conf(&environment);
        Self {
            environment,
            effective,
            restarted: user_path.is_some(),
        }
    }

    fn loader_path(&self) -> &str {
        self.environment.get(LOADER_PATH).map_or("", String::as_str)
    }
}

/// Reads this host, marks its fabric, and records the transport that `auto` would take.
pub fn survey(machine: &Machine, request: &TransportRequest, user: &UserSettings) -> Host {
    let mut host = machine.survey(user.loader_path());
    host.nic_list = nic_list::given(request, &user.effective);
    plugins::add_named(machine, &mut host, &user.effective);
    fabric::mark(&mut host);
    // NCCL from a Python wheel has no version in its file name, so ask the library. That is safe
    // here, because the call does not make NCCL read its variables.
    if !host.ports.is_empty() && !host.gpus.is_empty() {
        let loaded = machine.probe("nccl_version", || Some(Nccl::load().ok()?.version));
        host.software.nccl = loaded.or(host.software.nccl);
    }
    let Choice { wire, reasons, .. } = choice::automatic(&host, false);
    (host.selected, host.reasons) = (Some(wire), reasons);
    host
}

/// A host, its chosen transport, and the variables for it.
#[derive(Debug)]
pub struct Setup {
    pub host: Host,
    pub choice: Choice,
    pub settings: Settings,
}

impl Setup {
    pub fn new(
        host: Host,
        request: &TransportRequest,
        data_path: DataPath,
        user: &UserSettings,
        machine: &Machine,
    ) -> Result<Self> {
        let choice = choice::choose(&host, request)?;
        // The ports were chosen from the user's list, so the list cannot conflict with them.
        let source = NicFilter::of(&host).and(host.nic_list.as_ref().map(|list| list.source));
        let mut variables = user.effective.clone();
        if source.is_some() {
            variables.remove(nic_list::VARIABLE);
        }
        let mut settings =
            settings::derive(&host, &choice, request, data_path, &variables, machine)?;
        let configures_nccl = request.mode != TransportMode::Inherit
            && !matches!(data_path, DataPath::Mpi | DataPath::Direct)
            && nic_list::is_verbs(choice.wire.port_kind());
        match source {
            Some(NicListSource::Variable) => settings.variables.remove(nic_list::VARIABLE),
            Some(NicListSource::Flag) if configures_nccl => {
                let exact = format!("={}", choice.ports.join(","));
                settings.variables.insert(nic_list::VARIABLE.into(), exact)
            }
            _ => None,
        };
        Ok(Self {
            host,
            choice,
            settings,
        })
    }

    /// The Record's `Transport` before any traffic.
    pub fn transport(&self, request: &TransportRequest) -> Transport {
        Transport {
            requested: Some(request.mode.to_string()),
            selected: Some(self.choice.wire),
            nic_list: self.host.nic_list.clone(),
            reasons: self.choice.reasons.clone(),
            variables: self.settings.variables.clone(),
            ..Transport::default()
        }
    }

    /// Set the variables, and return what the user wants of NCCL's log. The loader reads its path
    /// only when a program starts, so if that changes, this process starts again.
    pub fn apply(&self, user: &UserSettings) -> Result<LogSettings> {
        let variables = &self.settings.variables;
        if let Some(path) = variables.get(LOADER_PATH).filter(|_| !user.restarted) {
            let mut arguments = env::args_os();
            let mut again =
                Command::new(env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into()));
            again
                .arg0(arguments.next().unwrap_or_default())
                .args(arguments)
                .env(LOADER_PATH, path);
            let cause = again
                .env(
                    RESTARTED,
                    format!("{}:{}", std::process::id(), user.loader_path()),
                )
                .exec();
            let cause = format!("cannot start again with a new {LOADER_PATH}: {cause}");
            return Err(
                ErrorKind::Internal.error(cause, "Set the variables that busbw env prints.")
            );
        }
        // A vendor's script may ask for a log, too.
        let mut wanted = variables.clone();
        wanted.extend(user.effective.clone());
        let log = LogSettings::new(&wanted);
        process::set_variables(variables.iter().chain(&log.variables()));
        Ok(log)
    }
}
