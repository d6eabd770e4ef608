//! Verdicts from the ports' counters.

use super::job::JobFacts;
use super::required::unmet_without_log;
use crate::record::{Code, Finding, PortActivity, Transport};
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
