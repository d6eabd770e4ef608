//! Decides which ports use Data Direct. Without it, a ConnectX-8 on a Grace host reaches only about
//! half of its line rate.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::layout::{NicInfo, PortLayout};
use super::memory::{Gpu, Memory};
use super::plan::TransferMethod;
use super::site;
use crate::backend::cuda::Driver;
use crate::backend::verbs::{self, DataDirect};
use crate::bench::BenchContext;
use crate::error::{Error, Result};
use crate::machine::Machine;
use crate::record::{Backend, Buffers, Code, Event, Finding, Nearness, PairPort, Port, Severity};
use crate::transport::fabric;

/// Why a port does not use the Data Direct that it has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Unused {
    cause: String,
    remedy: String,
    /// The user chose this, so it deserves no warning.
    was_chosen: bool,
}

impl From<Error> for Unused {
    fn from(error: Error) -> Self {
        Self {
            cause: error.cause,
            remedy: error.remedy,
            was_chosen: false,
        }
    }
}

/// A port's Data Direct function: the PCI addresses of the GPUs beside it, or why it is out of reach.
type Function = Result<Vec<String>>;

/// Gives each NIC the GPUs beside its Data Direct function. The NIC's own function hangs from the
/// CPU, where it is equally near to several GPUs.
pub fn find_gpus(nics: &mut [NicInfo], method: &TransferMethod, ctx: BenchContext) {
    if !method.has_ports() || opt_out(method, ctx.machine).is_some() {
        return;
    }
    for nic in nics {
        if let Some((_, Ok(gpus))) = function(&nic.device, ctx)
            && !gpus.is_empty()
        {
            nic.nearest_gpus = gpus;
        }
    }
}

/// Every process calls this, before any buffer is allocated.
pub fn choose(layout: &mut PortLayout, method: &TransferMethod, ctx: BenchContext) -> Result<()> {
    if !method.has_ports() {
        return Ok(());
    }
    let ports = layout.ports.iter().enumerate();
    let own = ports
        .filter(|(_, port)| port.rank == ctx.job.rank())
        .filter_map(|(index, port)| {
            let (nic, function) = function(port.device.as_ref()?, ctx)?;
            Some((
                index,
                try_port(port, nic, function, method, ctx.machine).err(),
            ))
        });
    let mut unused = BTreeMap::<Unused, Vec<usize>>::new();
    for (index, reason) in ctx
        .job
        .all_gather(&Vec::from_iter(own))?
        .into_iter()
        .flatten()
    {
        let port = &mut layout.ports[index];
        port.data_direct = Some(reason.is_none());
        if let Some(reason) = reason {
            // A healthy port reaches only about half of its line rate this way.
            port.link_gb_s = port.link_gb_s.map(|rate| rate / 2.0);
            unused.entry(reason).or_default().push(index);
        }
    }
    for (reason, ports) in unused.into_iter().filter(|_| ctx.job.rank() == 0) {
        let first = &layout.ports[ports[0]];
        let message = format!(
            "{} port(s) do not use Data Direct, and so cannot reach their line rate; the first is {first}: {}",
            ports.len(),
            reason.cause
        );
        let severity = if reason.was_chosen {
            Severity::Info
        } else {
            Severity::Warning
        };
        let finding = Finding::new(Code::NoDataDirect, message, &reason.remedy);
        ctx.sink
            .send(Event::Finding(finding.with_severity(severity)));
    }
    Ok(())
}

/// `None` if the port has no Data Direct.
fn function<'a>(name: &str, ctx: BenchContext<'a>) -> Option<(&'a Port, Function)> {
    let is_mlx5 = |port: &&Port| {
        port.driver
            .as_ref()
            .is_some_and(|name| name.starts_with("mlx5"))
    };
    let mut ports = ctx.host.ports.iter().filter(is_mlx5);
    let port = ports.find(|port| port.device == name || port.name() == name)?;
    let function = match verbs::find_data_direct(&port.device) {
        DataDirect::At(path) => {
            let function = Port {
                pci: Some(ctx.machine.pci_at(&path)),
                ..port.clone()
            };
            match fabric::nearest_gpus(&function, &ctx.host.gpus) {
                Some((Nearness::SameSwitch, gpus)) => Ok(gpus),
                _ => Ok(Vec::new()),
            }
        }
        // Old software matters only on a host that has the hardware.
        DataDirect::Unknown(error) if ctx.machine.has_data_direct() => Err(error),
        DataDirect::Unknown(_) | DataDirect::Absent => return None,
    };
    Some((port, function))
}

/// How the user's own choices rule Data Direct out, if they do.
fn opt_out(method: &TransferMethod, machine: &Machine) -> Option<Unused> {
    let (cause, remedy) = if method.buffers == Buffers::Host {
        ("the buffers are in host memory", "Use --buffers gpu.")
    } else if method.backend != Backend::Verbs {
        ("only the verbs backend can use it", "Use --backend verbs.")
    } else if !site::allows_data_direct(machine) {
        (
            "NCCL_IB_DATA_DIRECT switches it off",
            "Unset NCCL_IB_DATA_DIRECT.",
        )
    } else {
        return None;
    };
    Some(Unused {
        cause: cause.into(),
        remedy: remedy.into(),
        was_chosen: true,
    })
}

/// Registers a small buffer, so that the Record can say before the first row which path is used.
fn try_port(
    port: &PairPort,
    nic: &Port,
    function: Function,
    method: &TransferMethod,
    machine: &Machine,
) -> std::result::Result<(), Unused> {
    if let Some(unused) = opt_out(method, machine) {
        return Err(unused);
    }
    let gpus = function?;
    let index = port
        .gpu
        .ok_or_else(|| Error::bug("a port with GPU buffers has no GPU"))?;
    let address = format!("{}.0", Driver::load()?.device(index)?.describe()?.pci);
    if !gpus.contains(&address) {
        return Err(Unused {
            cause: "its GPU is not on the PCI switch of its Data Direct function".into(),
            remedy: "Leave --gpu out, and let the ranks see all of their host's GPUs.".into(),
            was_chosen: false,
        });
    }
    let gpu = Rc::new(Gpu::open(index)?);
    let result = Memory::new(0, Some(gpu.clone()), true).and_then(|mut memory| {
        // SAFETY: the memory is closed only after the call.
        let result = unsafe { verbs::try_registering(&nic.device, memory.channel_buffers()?) };
        memory.close().and(result)
    });
    Rc::into_inner(gpu).map_or(Ok(()), Gpu::close)?;
    Ok(result?)
}
