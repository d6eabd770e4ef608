//! The variables that a choice needs. Only those: the plugins tune themselves.

use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::choice::{self, Choice};
use super::{TransportMode, TransportRequest, Variables};
use crate::error::{ErrorKind, Result};
use crate::machine::Machine;
use crate::record::{Code, Finding, Host, Plugin, PluginKind, Port, Wire};

pub const LOADER_PATH: &str = "LD_LIBRARY_PATH";

/// NCCL's MPI only starts the job. Left to itself it would open the fabric too, and can crash there.
const MPI_FOR_BOOTSTRAP: [(&str, &str); 3] = [
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl", "self,vader,tcp"),
    ("OMPI_MCA_coll", "^ucc,hcoll"),
];
const NETWORK_ONLY: [(&str, &str); 4] = [
    ("NCCL_MNNVL_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub variables: Variables,
    /// Where the user's own variables stand in the way.
    pub conflicts: Vec<Finding>,
}

/// What will move the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataPath {
    /// NCCL, started by this program's MPI.
    NcclUnderMpi,
    /// NCCL, in some other program.
    Nccl,
    Mpi,
    /// Verbs or libfabric, in this program.
    Direct,
    /// The machine shows no GPU, but has a driver that may yet find one.
    Either,
}

/// `user` is the environment over NCCL's configuration files. What it sets is never changed.
pub fn derive(
    host: &Host,
    choice: &Choice,
    transport_request: &TransportRequest,
    data_path: DataPath,
    user: &Variables,
    machine: &Machine,
) -> Result<Settings> {
    let mut draft = Draft {
        settings: Settings::default(),
        user,
        wire: choice.wire,
    };
    let is_socket = transport_request.mode == TransportMode::Named(Wire::Socket);
    if matches!(data_path, DataPath::NcclUnderMpi | DataPath::Direct)
        || (data_path != DataPath::Nccl && is_socket)
    {
        MPI_FOR_BOOTSTRAP
            .into_iter()
            .for_each(|(name, value)| draft.offer(name, value));
    }
    if data_path == DataPath::Direct {
        draft.direct(host, machine)?;
    } else if data_path != DataPath::Mpi {
        match choice.wire {
            Wire::Efa | Wire::EfaGda => draft.efa(host),
            Wire::Infiniband | Wire::Roce => draft.verbs(host, choice),
            Wire::Gib => draft.google(host.plugin(PluginKind::Gib), host, machine)?,
            Wire::Tcpxo => draft.google(host.plugin(PluginKind::Tcpxo), host, machine)?,
            _ if is_socket => draft.need("NCCL_NET", "Socket"),
            // NCCL may know a network that we do not.
            _ => {}
        }
        if transport_request.network_only {
            NETWORK_ONLY
                .into_iter()
                .for_each(|(name, value)| draft.need(name, value));
        }
        draft.check_user();
    }
    if transport_request.mode == TransportMode::Inherit {
        draft.settings.variables.clear();
    }
    Ok(draft.settings)
}

pub fn bootstrap_only(user: &Variables) -> Variables {
    let unset = MPI_FOR_BOOTSTRAP
        .into_iter()
        .filter(|(name, _)| !user.contains_key(*name));
    unset
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

struct Draft<'a> {
    settings: Settings,
    user: &'a Variables,
    wire: Wire,
}

impl Draft<'_> {
    fn offer(&mut self, name: &str, value: &str) {
        if !self.user.contains_key(name) {
            self.settings.variables.insert(name.into(), value.into());
        }
    }

    fn need(&mut self, name: &str, value: &str) {
        self.offer(name, value);
        self.object(
            name,
            |own| !own.eq_ignore_ascii_case(value),
            &format!("needs {value}"),
        );
    }

    fn object(&mut self, name: &str, is_wrong: impl Fn(&str) -> bool, need: &str) {
        let conflicts = &mut self.settings.conflicts;
        if let Some(own) = self.user.get(name).filter(|own| is_wrong(own))
            && !conflicts
                .iter()
                .any(|conflict| conflict.message.starts_with(&format!("{name}=")))
        {
            let message = format!(
                "{name}={own} is set, but this run over {} {need}",
                self.wire
            );
            let remedy =
                "Your value is kept: unset it, in the environment or nccl.conf, to get busbw's.";
            conflicts.push(Finding::new(Code::VariableConflict, message, remedy));
        }
    }

    /// After the user's own folders.
    fn search(&mut self, folder: &str) {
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

    /// Before the user's own folders, for a library that nothing else can single out.
    fn search_first(&mut self, folder: &str) {
        let path = self.user.get(LOADER_PATH).map_or("", String::as_str);
        let others = path
            .split(':')
            .filter(|other| !other.is_empty() && *other != folder);
        let wanted = Vec::from_iter([folder].into_iter().chain(others)).join(":");
        if wanted != path {
            self.settings.variables.insert(LOADER_PATH.into(), wanted);
        }
    }

    fn direct(&mut self, host: &Host, machine: &Machine) -> Result<()> {
        // Otherwise some builds of libfabric take over the signal handlers when they are loaded.
        self.offer("IPATH_NO_BACKTRACE", "1");
        if self.wire == Wire::Efa {
            // Two ranks of one host would bypass their NICs.
            self.need("FI_EFA_ENABLE_SHM_TRANSFER", "0");
            self.libfabric(host);
        }
        // Its script knows the traffic class.
        self.google(
            host.plugin(PluginKind::Gib)
                .filter(|_| self.wire == Wire::Gib),
            host,
            machine,
        )
    }

    fn libfabric(&mut self, host: &Host) {
        let folder = host.software.libfabric_folder.as_ref();
        folder
            .filter(|folder| folder.starts_with("/opt/"))
            .into_iter()
            .for_each(|folder| self.search(folder));
    }

    fn efa(&mut self, host: &Host) {
        self.need("FI_PROVIDER", "efa");
        if let Some(plugin) = host.plugin(PluginKind::Ofi) {
            // By its own name, so that no other vendor's libnccl-net.so is found first.
            if let Some(suffix) = plugin.file.strip_prefix("libnccl-net-") {
                self.offer("NCCL_NET_PLUGIN", suffix.trim_end_matches(".so"));
            } else if host.software.plugins.len() > 1 && takes_paths(host) == Some(true) {
                let path = format!("{}/{}", plugin.folder, plugin.file);
                self.offer("NCCL_NET_PLUGIN", &path);
            } else if host.software.plugins.len() > 1 {
                self.search_first(&plugin.folder);
            }
            self.search(&plugin.folder);
        }
        if takes_paths(host) == Some(false) {
            let need = "needs only the NAME of libnccl-net-NAME.so before NCCL 2.21";
            self.object("NCCL_NET_PLUGIN", |value| value.ends_with(".so"), need);
        }
        self.libfabric(host);
        if self.wire == Wire::EfaGda {
            self.need("NCCL_GIN_TYPE", "5");
            self.need("NCCL_SYM_GIN_KERNELS_ENABLE", "0");
        }
    }

    fn verbs(&mut self, host: &Host, choice: &Choice) {
        let is_chosen = |port: &&Port| choice.ports.contains(&port.name());
        let is_rival = |port: &Port| !is_chosen(&port) && choice::is_usable(host, port);
        if host.ports.iter().any(is_rival) {
            // The sign asks for whole names: mlx5_1 alone would also take mlx5_10.
            self.need("NCCL_IB_HCA", &format!("={}", choice.ports.join(",")));
        }
        // Switching plugins off also loses SHARP, so beside that one it takes EFA's to be in the way.
        let has_efa = host.plugin(PluginKind::Ofi).is_some()
            && host.ports.iter().any(|port| port.kind == Some(Wire::Efa));
        let has_foreign = !host.software.plugins.is_empty()
            && (host.plugin(PluginKind::Hpcx).is_none() || has_efa);
        if has_foreign && !self.user.contains_key("NCCL_NET") {
            self.offer("NCCL_NET_PLUGIN", "none");
        }
        self.object("NCCL_NET_PLUGIN", |own| own.contains("ofi"), "needs none");
        self.object(
            "NCCL_TUNER_PLUGIN",
            |own| own.contains("ofi"),
            "needs it unset",
        );

        let tables = Vec::from_iter(
            host.ports
                .iter()
                .filter(is_chosen)
                .filter_map(|port| port.gids.as_ref()),
        );
        let Some(best) = tables.first().and_then(|gids| gids.first()) else {
            return;
        };
        let everywhere = |index: u32| {
            tables
                .iter()
                .all(|gids| gids.iter().any(|gid| gid.index == index))
        };
        let is_wrong = |own: &str| own != "-1" && !own.parse().is_ok_and(everywhere);
        self.object(
            "NCCL_IB_GID_INDEX",
            is_wrong,
            &format!("has its RoCE v2 address at index {}", best.index),
        );
        // From 2.21, NCCL finds each device's address itself.
        if host.software.nccl.is_some_and(|version| version < 22_100) && everywhere(best.index) {
            self.offer("NCCL_IB_GID_INDEX", &best.index.to_string());
        } else if !best.ipv4 {
            self.offer("NCCL_IB_ADDR_FAMILY", "AF_INET6");
        }
    }

    /// Google's plugins refuse to start unless the variables are those of their own release.
    fn google(&mut self, plugin: Option<&Plugin>, host: &Host, machine: &Machine) -> Result<()> {
        let Some(plugin) = plugin else {
            return Ok(());
        };
        self.search(&plugin.folder);
        self.search("/usr/local/nvidia/lib64");
        let mut wanted = match &plugin.script {
            Some(script) => source(script, &plugin.folder, machine)?,
            None => Variables::new(),
        };
        if self.wire == Wire::Tcpxo {
            wanted.insert("NCCL_LIB_DIR".into(), plugin.folder.clone());
        }
        if self.wire == Wire::Tcpxo && host.aperture_devices > 0 {
            wanted
                .entry("NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY".into())
                .or_insert("/dev/aperture_devices".into());
        }
        for (name, value) in &wanted {
            match name.as_str() {
                LOADER_PATH => value
                    .split(':')
                    .filter(|f| !f.is_empty())
                    .for_each(|f| self.search(f)),
                _ if name.starts_with("NCCL_DEBUG") => self.offer(name, value),
                _ => self.need(name, value),
            }
        }
        Ok(())
    }

    /// Variables that we do not set, but that would keep NCCL off the fabric.
    fn check_user(&mut self) {
        if self.wire == Wire::Socket {
            return;
        }
        let wire = self.wire;
        let is_other = |own: &str| {
            super::log::wire_of_network(own).is_some_and(|own| !super::log::is_kin(own, wire))
        };
        self.object("NCCL_NET", is_other, "needs it unset");
        if matches!(wire, Wire::Infiniband | Wire::Roce) {
            self.object("NCCL_IB_DISABLE", |own| own != "0", "needs it unset");
        } else {
            self.object(
                "NCCL_NET_PLUGIN",
                |own| own.eq_ignore_ascii_case("none"),
                "needs its plugin",
            );
        }
    }
}

/// Before 2.21, NCCL puts `libnccl-net-` and `.so` round whatever `NCCL_NET_PLUGIN` holds.
fn takes_paths(host: &Host) -> Option<bool> {
    host.software.nccl.map(|version| version >= 22_100)
}

/// The variables that a vendor's script exports, starting from none.
fn source(script: &str, folder: &str, machine: &Machine) -> Result<Variables> {
    const SHELLS_OWN: [&str; 6] = ["PATH", "PWD", "OLDPWD", "SHLVL", "_", "NCCL_LIB_DIR"];
    let failure = |cause: String| {
        let cause = format!("the vendor's script {script} cannot be run: {cause}");
        ErrorKind::Unsupported.error(
            cause,
            "Mend it, or set its variables and use --transport inherit.",
        )
    };
    let output = Command::new("timeout")
        .args(["20", "bash", "-c", r#"source "$0" >&2; env -0"#])
        .arg(machine.locate(script))
        .env_clear()
        .env(
            "PATH",
            std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into()),
        )
        .env("NCCL_LIB_DIR", folder)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| failure(error.to_string()))?;
    let exported = String::from_utf8_lossy(&output.stdout);
    if exported.is_empty() {
        return Err(failure(format!(
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    let pairs = exported.split('\0').filter_map(|pair| pair.split_once('='));
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let pairs = pairs.filter(|(name, _)| is_plain(name) && !SHELLS_OWN.contains(name));
    Ok(pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect())
}
