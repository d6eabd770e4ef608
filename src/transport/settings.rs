//! The variables that the chosen transport needs. There is no tuning here, because the plugins tune
//! themselves.

use super::builder::SettingsBuilder;
pub use super::builder::{LOADER_PATH, Settings};
use super::choice::{self, Choice};
use super::open_mpi::{self, Network};
use super::{TransportMode, TransportRequest, Variables, kinds};
use crate::error::Result;
use crate::machine::Machine;
use crate::record::{Host, Port, Wire};

const NETWORK_ONLY: [(&str, &str); 4] = [
    ("NCCL_MNNVL_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
];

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
    /// NCCL or MPI. No GPU is visible yet, but the driver may still find one.
    Either,
}

/// Works out the variables for a run. `user` holds the user's variables, from the environment and
/// NCCL's configuration files. None of them is changed.
pub fn derive(
    host: &Host,
    choice: &Choice,
    request: &TransportRequest,
    data_path: DataPath,
    user: &Variables,
    machine: &Machine,
) -> Result<Settings> {
    let is_left_out =
        |port: &Port| !choice.ports.contains(&port.name()) && choice::is_usable(host, port);
    let mut builder = SettingsBuilder {
        host,
        machine,
        user,
        wire: choice.wire,
        is_named: request.mode == TransportMode::Named(choice.wire),
        ports: &choice.ports,
        has_other_ports: host.ports.iter().any(is_left_out),
        settings: Settings::default(),
    };
    builder.settings.variables = for_mpi(request.mode, data_path, user);
    let kind = kinds::of(choice.wire);
    if data_path == DataPath::Direct {
        // Otherwise some builds of libfabric take over the signal handlers when they are loaded.
        builder.set_default("IPATH_NO_BACKTRACE", "1");
        (kind.configure_direct)(&mut builder)?;
    } else if data_path != DataPath::Mpi {
        (kind.configure_nccl)(&mut builder)?;
        if request.network_only {
            for (name, value) in NETWORK_ONLY {
                builder.require(name, value);
            }
        }
        check_user_variables(&mut builder);
    }
    if request.mode == TransportMode::Inherit {
        builder.settings.variables.clear();
    }
    Ok(builder.settings)
}

/// The variables for this program's MPI. They do not depend on the transport that a host selects,
/// so a host whose setup has failed can still start MPI as the others do.
pub fn for_mpi(mode: TransportMode, data_path: DataPath, user: &Variables) -> Variables {
    let network = match (mode, data_path) {
        (TransportMode::Inherit, _) | (_, DataPath::Nccl) => return Variables::new(),
        (TransportMode::Named(Wire::Socket), _) => Network::Sockets,
        (_, DataPath::Direct) => Network::Management,
        _ => Network::Usual,
    };
    open_mpi::variables(network, user)
}

/// The variables for a job in which MPI only carries a diagnosis.
pub fn bootstrap_only(user: &Variables) -> Variables {
    open_mpi::variables(Network::Management, user)
}

/// Reports the user's variables that busbw does not set, but that would keep NCCL off the fabric.
fn check_user_variables(builder: &mut SettingsBuilder) {
    let selected = builder.wire;
    if selected == Wire::Socket {
        return;
    }
    let is_another_network = |network: &str| {
        let mut named = kinds::with_network_name(network).peekable();
        named.peek().is_some() && !named.any(|kind| kinds::accepts(selected, kind.wire))
    };
    builder.conflict_if("NCCL_NET", is_another_network, "needs it unset");
    (kinds::of(selected).check_variables)(builder);
}
