//! Verdicts from NCCL's log.

use super::job::{DOCTOR, JobFacts};
use super::required::unmet;
use crate::record::{Code, Finding, Severity, Transport, Wire};
use crate::transport::log::{Fact, ParsedLog, Sighting, TROUBLES};
use crate::transport::{TransportMode, TransportRequest, kinds};
use crate::verdict::nvlink;

/// `transport` has been filled in from `reading`.
pub fn of_nccl(
    transport: &Transport,
    reading: &ParsedLog,
    transport_request: &TransportRequest,
    job: &JobFacts,
) -> Vec<Finding> {
    let mut findings = Vec::from_iter(wrong_wire(transport, reading, transport_request, job));
    let is_named = matches!(transport_request.mode, TransportMode::Named(_));
    let if_named = if is_named {
        Severity::Error
    } else {
        Severity::Warning
    };
    if let Some(host) = job
        .makeshift
        .as_ref()
        .filter(|_| job.needs_network && transport.proven && !is_named)
    {
        let message =
            format!("the fabric of {host} cannot be used, and traffic went over a lesser network");
        let remedy =
            "Run busbw doctor there, or name that network with --transport if it is meant.";
        findings.push(Finding::new(Code::FabricUnused, message, remedy).at(host));
    }
    // With ports of both kinds, either may have carried the traffic.
    let is_mixed = transport.observed == Some(Wire::Verbs)
        && reading.has(|fact| matches!(fact, Fact::LinkLayer(_)));
    let over_nvlink = transport.mnnvl == Some(true) && !transport_request.network_only;
    if let Some(host) = job.unread.first() {
        let message = format!(
            "NCCL's log could not be read for {} process(es), the first at {host}",
            job.unread.len()
        );
        let remedy = "The wire is not proven. Look for a wrapper or plugin that redirects the log.";
        findings.push(
            Finding::new(Code::LogUnreadable, message, remedy)
                .with_severity(if_named)
                .at(host),
        );
    } else if job.needs_network
        && !over_nvlink
        && (!transport.proven || transport.observed.is_none() || is_mixed)
    {
        let message = match &transport.network {
            Some(network) if transport.proven => {
                format!("traffic went over '{network}', which busbw cannot place")
            }
            _ => "NCCL's log shows no connection between hosts".into(),
        };
        findings.push(
            Finding::new(
                Code::Unproven,
                message,
                "The wire is not proven; NCCL_DEBUG=INFO shows more.",
            )
            .with_severity(if_named),
        );
    }

    let staged = |fact: &Fact| matches!(fact, Fact::Connection { network, gpudirect: false } if reading.wire(network) != Some(Wire::Socket));
    findings.extend(reading.seen(staged).map(|seen| {
        let message = format!(
            "{} connection(s) go through host memory, not straight to the GPU",
            seen.count
        );
        let remedy =
            "Load nvidia-peermem or use NVIDIA's open module; busbw doctor shows what is missing.";
        seen.to_finding(Code::NoGpudirect, &message, remedy)
    }));
    let cliques = reading
        .facts()
        .filter(|(fact, _)| matches!(fact, Fact::Clique(_)))
        .count();
    let is_split = |fact: &Fact| matches!(fact, Fact::Clique(_) | Fact::Shape { mnnvl: true, .. });
    let several_nodes = reading.has(|fact| {
        matches!(
            fact,
            Fact::Shape {
                several_nodes: true,
                ..
            }
        )
    });
    let split = reading
        .seen(is_split)
        .filter(|_| (several_nodes || cliques > 1) && !transport_request.network_only);
    findings.extend(split.iter().map(|seen| {
        let message = "the GPUs have multi-node NVLink, but NCCL does not see them as one clique";
        let remedy = "Place the job in one NVLink domain, give it an IMEX channel, and leave NCCL_CUMEM_ENABLE and NCCL_MNNVL_ENABLE unset.";
        seen.to_finding(Code::SplitClique, message, remedy)
    }));
    findings.extend(nvlink::fallback(reading, job.nvlink, job.needs_network));
    findings.extend(unmet(transport, transport_request, job, split.is_some()));
    findings
}

fn wrong_wire(
    transport: &Transport,
    reading: &ParsedLog,
    transport_request: &TransportRequest,
    job: &JobFacts,
) -> Option<Finding> {
    let lost_fabric = reading.has(|fact| matches!(fact, &Fact::Trouble(index) if TROUBLES.get(index).is_some_and(|t| t.loses_fabric)));
    let uses_fabric = reading.has(|fact| matches!(fact, Fact::Connection { network, .. } if reading.wire(network) != Some(Wire::Socket)));
    let expected = transport.selected.filter(|&wire| {
        wire != Wire::Socket || transport_request.mode == TransportMode::Named(wire)
    });
    let is_wrong = |wire: Wire| match expected {
        Some(expected)
            if transport_request.mode == TransportMode::Named(expected)
                && kinds::of(expected).is_strict_when_named =>
        {
            wire != expected
        }
        Some(expected) => !kinds::accepts(expected, wire),
        // A log from elsewhere has no machine to go with it; a live run has.
        None => {
            wire == Wire::Socket
                && (job.has_fabric
                    || ((lost_fabric || uses_fabric) && transport.selected.is_none()))
        }
    };
    let wire_of = |fact: &Fact| {
        if let Fact::Connection { network, .. } = fact {
            reading.wire(network)
        } else {
            None
        }
    };
    let found = reading
        .facts()
        .filter_map(|(fact, _)| wire_of(fact))
        .find(|&wire| is_wrong(wire));
    let Some(found) = found.filter(|_| job.needs_network) else {
        let unasked = transport.selected.is_none()
            && transport.observed == Some(Wire::Socket)
            && transport.proven;
        let seen = reading
            .seen(|fact| wire_of(fact) == Some(Wire::Socket))
            .filter(|_| unasked)?;
        return Some(seen.to_finding(
            Code::Sockets,
            "traffic between hosts went over sockets",
            DOCTOR,
        ));
    };
    let seen = reading.seen(|fact| wire_of(fact) == Some(found))?;
    let (code, message) = match expected {
        Some(expected) if found == Wire::Socket => (
            Code::SocketFallback,
            format!("traffic fell back to sockets, though {expected} was selected"),
        ),
        Some(expected) => (
            Code::WrongTransport,
            format!("traffic went over {found}, though {expected} was selected"),
        ),
        None => (
            Code::SocketFallback,
            "traffic fell back to sockets between hosts whose fabric is there but unusable".into(),
        ),
    };
    Some(seen.to_finding(code, &message, DOCTOR))
}

/// Known faults that the log names. NCCL tries GPU-initiated networking for every job, so its
/// failure is left out unless the job `may_need_gin`.
pub fn troubles(reading: &ParsedLog, may_need_gin: bool) -> Vec<Finding> {
    let finding = |(fact, seen): (&Fact, &Sighting)| {
        let &Fact::Trouble(index) = fact else {
            return None;
        };
        let trouble = TROUBLES.get(index)?;
        let severity = match trouble.code {
            _ if trouble.is_fatal => Severity::Error,
            Code::Gdrdrv => may_need_gin.then_some(Severity::Info)?,
            _ => Severity::Warning,
        };
        Some(
            seen.to_finding(trouble.code, trouble.meaning, trouble.remedy)
                .with_severity(severity),
        )
    };
    let mut findings = Vec::from_iter(reading.facts().filter_map(finding));
    let layers = [Wire::Infiniband, Wire::Roce]
        .map(|layer| reading.seen(|fact| *fact == Fact::LinkLayer(layer)));
    if let [Some(_), Some(roce)] = &layers {
        let remedy = "Name the fabric's ports in NCCL_IB_HCA: busbw env prints it.";
        findings.push(roce.to_finding(
            Code::MixedLinkTypes,
            "NCCL took both InfiniBand and RoCE ports",
            remedy,
        ));
    }
    findings
}

/// Of the processes that used the network, the hosts of those that may run on only one core.
pub fn of_binding(hosts: &[String]) -> Option<Finding> {
    let message = format!(
        "{} process(es) that use the network are bound to one core, the first at {}. NCCL's proxy thread shares it with the benchmark, which lowers the rates",
        hosts.len(),
        hosts.first()?
    );
    let remedy = "Give each rank more cores: mpirun --bind-to none, or srun --cpus-per-task 4.";
    Some(Finding::new(Code::OneCore, message, remedy))
}
