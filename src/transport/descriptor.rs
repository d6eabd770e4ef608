//! What each transport says about itself. The descriptors are in `kinds`.

use super::builder::SettingsBuilder;
use super::host_check::HostCheck;
use crate::error::Result;
use crate::machine::{Machine, PluginSearch, PortSearch};
use crate::record::{Host, Wire};

/// One transport: how it is found, chosen, set up, checked and recognised in NCCL's log.
///
/// Set the fields that apply, and take the rest from `Descriptor::new`.
pub struct Descriptor {
    pub wire: Wire,
    /// Whether `--transport` accepts it.
    pub can_be_named: bool,

    // Finding it on a host.
    /// Set if the transport has its own kind of port. `survey` adds those that are not in
    /// `/sys/class/infiniband`.
    pub ports: Option<RdmaPorts>,
    /// The NCCL plugin to search for. A plugin that transports share is listed by one of them.
    pub plugin: Option<PluginSearch>,
    /// Shared libraries to search for. `Host::lacks` then says whether one is missing.
    pub libraries: &'static [&'static str],
    /// Reads any other evidence from the machine into the host.
    pub survey: fn(&Machine, &mut Host),
    /// For NICs that are not RDMA ports: how many there are, if the host has this hardware.
    pub other_nics: fn(&Host) -> Option<usize>,

    // Choosing it.
    /// What the host lacks, apart from usable RDMA ports. It follows "this host lacks".
    pub missing: fn(&Host) -> Option<String>,
    /// Whether `--transport auto` should take it instead of plain RDMA ports or sockets.
    pub auto: fn(&AutoInput) -> Auto,

    // Setting it up.
    /// Sets the variables that NCCL needs.
    pub configure_nccl: fn(&mut SettingsBuilder) -> Result<()>,
    /// Sets the variables that busbw needs to use verbs or libfabric itself.
    pub configure_direct: fn(&mut SettingsBuilder) -> Result<()>,
    /// Reports the user's variables that would keep NCCL off it. The default suits a plugin.
    pub check_variables: fn(&mut SettingsBuilder),

    // Host faults. The checks run on every host, whichever transport it selected, because a fault
    // is often the reason why this one was not selected.
    pub check_ports: fn(&mut HostCheck),
    /// A name for this model of machine, and the number of fabric ports that it should have.
    pub expected_ports: fn(&Host) -> Option<(&'static str, usize)>,
    pub check_plugin: fn(&mut HostCheck),
    /// Runs only on hosts with GPUs.
    pub check_gpus: fn(&mut HostCheck),
    /// Whether GPUDirect RDMA needs either `nvidia_peermem` or DMA-BUF.
    pub needs_peer_memory: bool,

    // Recognising it in NCCL's log.
    /// How NCCL's name for the network starts, as in `Using network NAME`. Case is ignored.
    pub network_names: &'static [&'static str],
    /// Set if the name is not enough. It returns the wire, or `None` if the log shows another.
    pub identify: Option<fn(&LogEvidence) -> Option<Wire>>,
    /// Other wires that a log may show when this one was selected, without failing the run.
    pub also_accepts: &'static [Wire],
    /// Whether `also_accepts` is ignored when `--transport` names this transport.
    pub is_strict_when_named: bool,
}

impl Descriptor {
    /// A transport that needs nothing, sets nothing and is never chosen automatically.
    pub const fn new(wire: Wire) -> Self {
        Self {
            wire,
            can_be_named: true,
            ports: None,
            plugin: None,
            libraries: &[],
            survey: |_, _| {},
            other_nics: |_| None,
            missing: |_| None,
            auto: |_| Auto::No,
            configure_nccl: |_| Ok(()),
            configure_direct: |_| Ok(()),
            check_variables: |settings| {
                let is_off = |value: &str| value.eq_ignore_ascii_case("none");
                settings.conflict_if("NCCL_NET_PLUGIN", is_off, "needs its plugin");
            },
            check_ports: |_| {},
            expected_ports: |_| None,
            check_plugin: |_| {},
            check_gpus: |_| {},
            needs_peer_memory: false,
            network_names: &[],
            identify: None,
            also_accepts: &[],
            is_strict_when_named: false,
        }
    }
}

/// A kind of RDMA port.
pub struct RdmaPorts {
    pub search: PortSearch,
    /// Whether it is used through libibverbs, and has counters in `/sys/class/infiniband`.
    pub is_verbs_device: bool,
    /// The libibverbs provider, if all ports of this kind use the same one.
    pub provider_library: Option<&'static str>,
    /// No port of this kind serves the front end or storage, so none is left out.
    pub all_in_fabric: bool,
    /// Servers often have a spare port of this kind, so one that is down does not imply a fabric.
    pub is_often_unplugged: bool,
    /// What follows a device of this kind in NCCL's line `NET/IB : Using`.
    pub log_suffix: Option<&'static str>,
}

/// What `--transport auto` decides from.
pub struct AutoInput<'a> {
    pub host: &'a Host,
    /// The best kind of usable RDMA port, if the host has any.
    pub port_kind: Option<Wire>,
    /// Whether GPUs start the transfers themselves.
    pub gpu_initiated: bool,
}

/// A transport's answer to `--transport auto`. The text is shown to the user as the reason.
pub enum Auto {
    /// The transport is not meant for this host or this work.
    No,
    Yes(&'static str),
    /// It would be the right one, but the host lacks something.
    Unavailable(String),
}

/// What a log shows apart from the network's name.
pub struct LogEvidence<'a> {
    /// The libfabric providers that the plugin selected.
    pub providers: Vec<&'a str>,
    /// The kinds of the verbs devices that NCCL took.
    pub link_layers: Vec<Wire>,
    /// Whether GPUs posted their transfers to EFA themselves.
    pub used_gda: bool,
}
