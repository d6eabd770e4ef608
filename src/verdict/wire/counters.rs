//! Verdicts from the ports' counters.

use serde::{Deserialize, Serialize};

use super::job::JobFacts;
use super::required::unmet_without_log;
use crate::record::{Code, Finding, PortActivity, Suspect, Transport};
use crate::transport::{TransportRequest, kinds};

/// Judges a run over MPI, which does not say which transport it used. The counters can prove only
/// that the fabric was idle, because other jobs' traffic moves them too.
pub fn of_mpi(
    transport: &Transport,
    activity: &[PortActivity],
    request: &TransportRequest,
    job: &JobFacts,
) -> Vec<Finding> {
    let mut findings = unmet_without_log(transport, request);
    let Some(selected) = transport
        .selected
        .filter(|wire| job.needs_network && wire.port_kind().is_some())
    else {
        return findings;
    };
    let ports = Vec::from_iter(activity.iter().filter(|port| port.is_rdma()));
    let has_counters = !ports.is_empty() && kinds::is_verbs_device(selected);
    findings.push(
        if has_counters && ports.iter().all(|port| port.carried_traffic == Some(false)) {
            let message = format!(
                "{selected} was selected, but no RDMA port carried anything: MPI went over sockets"
            );
            let remedy =
                "Configure MPI for the fabric, or pass --transport socket if sockets are meant.";
            Finding::new(Code::SocketFallback, message, remedy)
        } else {
            let message =
                format!("{selected} was selected, but MPI does not say which wire it took");
            Finding::new(
                Code::Unproven,
                message,
                "The Record has each port's counters.",
            )
        },
    );
    findings
}

pub fn of_counters(activity: &[PortActivity]) -> Vec<Finding> {
    let finding = |port: &PortActivity| {
        let errors = port.errors.filter(|&errors| errors > 0 && port.is_rdma())?;
        let (code, remedy) = match port.counters.contains_key("unresponsive_remote_events") {
            true => (
                Code::EfaSecurityGroup,
                "Check that the security group allows all traffic within itself, and that every peer is up.",
            ),
            false => (
                Code::PortErrors,
                "Check its cable and switch port; the Record names the counters.",
            ),
        };
        let message = format!(
            "{} of {} counted {errors} error(s) during the run",
            port.port, port.host
        );
        Some(Finding::new(code, message, remedy).at(&port.host))
    };
    activity.iter().filter_map(finding).collect()
}

/// A link of the job that went down while it ran.
#[derive(Debug, Serialize, Deserialize)]
pub struct LinkFlap {
    host: String,
    port: String,
    /// The interface that counted it, if that is not the port itself.
    interface: Option<String>,
    times: u64,
}

impl LinkFlap {
    /// Looks at the counters of a port, and of the interfaces under it. `activity` is one host's.
    pub fn of(port: &str, interfaces: &[String], activity: &[PortActivity]) -> Option<Self> {
        let names = std::iter::once(port).chain(interfaces.iter().map(String::as_str));
        let flaps = names.filter_map(|name| {
            let seen = activity.iter().find(|seen| seen.port == name)?;
            let counter = |name| seen.counters.get(name).copied();
            // Kernels before 4.16 count only the changes, of which a flap makes two.
            let times = counter("link_downed")
                .or(counter("carrier_down_count"))
                .or(counter("carrier_changes").map(|changes| changes.div_ceil(2)))?;
            Some(Self {
                host: seen.host.clone(),
                port: port.into(),
                interface: (name != port).then(|| name.into()),
                times,
            })
        });
        flaps.max_by_key(|flap| flap.times)
    }

    pub fn verdict(&self) -> (Finding, Suspect) {
        let Self {
            host, port, times, ..
        } = self;
        let interface = self.interface.as_ref().map(|name| format!(" ({name})"));
        let reason = format!(
            "the link of {port}{} of host {host} went down {times} time(s) during the run",
            interface.unwrap_or_default()
        );
        let remedy = "Check its cable, its transceivers and its switch port.";
        let finding = Finding::new(Code::LinkFlapped, &reason, remedy).at(host);
        let suspect = Suspect {
            host: Some(host.clone()),
            // A scan names a device's first port in the same way.
            device: Some(port.strip_suffix(":1").unwrap_or(port).into()),
            reason,
            ..Suspect::default()
        };
        (finding, suspect)
    }
}
