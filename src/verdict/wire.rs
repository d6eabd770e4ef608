//! Whether the traffic took the wire that it should have.

use serde::{Deserialize, Serialize};

use super::nvlink;
use crate::record::{Code, Finding, PortActivity, Severity, Transport, Wire};
use crate::transport::log::{Fact, MAX_HOSTS, ParsedLog, Sighting, TROUBLES, is_kin};
use crate::transport::{Feature, TransportMode, TransportRequest};

/// What is known of a job apart from its log.
#[derive(Clone, Debug, Default)]
pub struct JobFacts {
    /// Some group has ranks on two hosts, or was told to use the network anyway.
    pub needs_network: bool,
    /// Some host has a fabric, whether or not it can be used.
    pub has_fabric: bool,
    /// A host whose fabric cannot be used, so that a lesser RDMA network was selected.
    pub makeshift: Option<String>,
    /// Hosts with a process whose log held nothing of NCCL's.
    pub unread: Vec<String>,
    /// The GPUs are of a model whose every pair in a host has NVLink.
    pub has_nvlink: bool,
    /// The job is on one machine, and NCCL logged a connection over the network all the same.
    pub connects_within_machine: bool,
    /// NVLS was there to be used, and this NCCL does not say whether it was.
    pub hides_nvls: bool,
}

/// What a benchmark that opens its own connections knows of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ObservedWire {
    pub wire: Option<Wire>,
    pub provider: Option<String>,
    /// Some data has arrived intact.
    pub has_carried: bool,
    pub gpu_memory: bool,
    /// The user named the provider or the devices.
    pub was_chosen: bool,
}

impl ObservedWire {
    pub fn describe(&self, transport: &mut Transport) {
        (transport.observed, transport.provider) = (self.wire, self.provider.clone());
        transport.proven = self.has_carried && self.wire.is_some();
        let is_rdma = self.wire.is_some_and(|wire| wire.port_kind().is_some());
        // Of libfabric's RDMA providers, only EFA can be made to promise it.
        let is_known = !is_rdma
            || self
                .provider
                .as_ref()
                .is_none_or(|provider| provider == "efa");
        transport.gpudirect = (transport.proven && self.gpu_memory && is_known).then_some(is_rdma);
    }
}

const DOCTOR: &str =
    "Run busbw doctor over these hosts, or pass --transport socket if sockets are meant.";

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
        sighted(Code::NoGpudirect, &message, remedy, &seen)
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
        sighted(Code::SplitClique, message, remedy, seen)
    }));
    findings.extend(nvlink::fallback(reading, job));
    findings.extend(unmet(transport, transport_request, job, split.is_some()));
    findings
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
        Some(sighted(trouble.code, trouble.meaning, trouble.remedy, seen).with_severity(severity))
    };
    let mut findings = Vec::from_iter(reading.facts().filter_map(finding));
    let layers = [Wire::Infiniband, Wire::Roce]
        .map(|layer| reading.seen(|fact| *fact == Fact::LinkLayer(layer)));
    if let [Some(_), Some(roce)] = &layers {
        let remedy = "Name the fabric's ports in NCCL_IB_HCA: busbw env prints it.";
        findings.push(sighted(
            Code::MixedLinkTypes,
            "NCCL took both InfiniBand and RoCE ports",
            remedy,
            roce,
        ));
    }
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
        // Unless it was named, plain EFA is a downgrade that the benchmark reports.
        Some(Wire::EfaGda) if transport_request.mode == TransportMode::Named(Wire::EfaGda) => {
            wire != Wire::EfaGda
        }
        Some(expected) => !is_kin(wire, expected),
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
        return Some(sighted(
            Code::Sockets,
            "traffic between hosts went over sockets",
            DOCTOR,
            &seen,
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
    Some(sighted(code, &message, DOCTOR, &seen))
}

/// `--require`. What was not seen is not met.
fn unmet(
    transport: &Transport,
    transport_request: &TransportRequest,
    job: &JobFacts,
    is_split: bool,
) -> Vec<Finding> {
    let no_network = !transport.proven
        && job.unread.is_empty()
        && (!job.needs_network || transport.mnnvl == Some(true));
    let unmet = |&feature: &Feature| {
        let (name, seen) = match feature {
            Feature::Gpudirect if no_network => return None,
            Feature::Gpudirect => (
                "GPUDirect RDMA",
                transport
                    .gpudirect
                    .filter(|&all| !all || job.unread.is_empty()),
            ),
            Feature::Nvls if job.hides_nvls && transport.nvls.is_none() => {
                return Some(Finding::new(
                    Code::Unjudged,
                    "NVLS is required and available, but NCCL before 2.20 does not say whether it was used, so the run is inconclusive",
                    "Install NCCL 2.24 or later, or leave out --require nvls.",
                ));
            }
            Feature::Nvls => ("NVLS", transport.nvls),
            Feature::Mnnvl => (
                "one multi-node NVLink clique",
                transport.mnnvl.map(|used| used && !is_split),
            ),
        };
        let outcome = match seen {
            Some(true) => return None,
            Some(false) => "was not used",
            None => "could not be proven",
        };
        let remedy = "busbw doctor shows what the hosts lack.";
        Some(Finding::new(
            Code::RequirementUnmet,
            format!("{name} is required, but {outcome}"),
            remedy,
        ))
    };
    transport_request
        .required
        .iter()
        .filter_map(unmet)
        .collect()
}

/// Without NCCL's log, nothing can show that a job needed no network.
fn unmet_without_log(transport: &Transport, transport_request: &TransportRequest) -> Vec<Finding> {
    let job = JobFacts {
        needs_network: true,
        ..JobFacts::default()
    };
    unmet(transport, transport_request, &job, false)
}

/// MPI does not say which wire it took. Counters can only show that the fabric stayed idle: others
/// use it too, so traffic there proves nothing.
pub fn of_mpi(
    transport: &Transport,
    activity: &[PortActivity],
    transport_request: &TransportRequest,
    job: &JobFacts,
) -> Vec<Finding> {
    let mut findings = unmet_without_log(transport, transport_request);
    let Some(selected) = transport
        .selected
        .filter(|wire| job.needs_network && wire.port_kind().is_some())
    else {
        return findings;
    };
    let ports = Vec::from_iter(activity.iter().filter(|port| port.is_rdma()));
    findings.push(
        if !ports.is_empty() && ports.iter().all(|port| port.carried_traffic == Some(false)) {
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

/// `transport` has been filled in from `observed`. With `is_mpi`, `of_mpi` has had its say.
pub fn of_pairs(
    transport: &Transport,
    observed: &ObservedWire,
    is_mpi: bool,
    transport_request: &TransportRequest,
    job: &JobFacts,
) -> Vec<Finding> {
    let mut findings = if is_mpi {
        Vec::new()
    } else {
        unmet_without_log(transport, transport_request)
    };
    let is_lesser =
        job.makeshift.is_some() || (job.has_fabric && transport.selected == Some(Wire::Socket));
    let message = match transport_request.mode {
        TransportMode::Named(named)
            if !is_mpi && observed.wire.map(Wire::port_kind) != Some(named.port_kind()) =>
        {
            let used = observed
                .wire
                .map(|wire| wire.to_string())
                .or(observed.provider.clone())
                .unwrap_or_default();
            Some((
                Code::WrongTransport,
                format!("traffic went over {used}, though {named} was asked for"),
            ))
        }
        TransportMode::Named(_) => None,
        _ => (is_lesser && job.needs_network && !observed.was_chosen).then(|| {
            (
                Code::FabricUnused,
                "the fabric cannot be used, and traffic went over a lesser network".into(),
            )
        }),
    };
    findings.extend(message.map(|(code, message)| Finding::new(code, message, DOCTOR)));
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

pub(super) fn sighted(code: Code, message: &str, remedy: &str, seen: &Sighting) -> Finding {
    let hosts = Vec::from_iter(seen.hosts.iter().map(String::as_str));
    let place = match hosts.len() {
        0 => String::new(),
        1..=8 => format!(" (seen at {})", hosts.join(", ")),
        MAX_HOSTS => format!(" (seen at {} and many more)", hosts[..8].join(", ")),
        count => format!(
            " (seen at {} and {} more)",
            hosts[..8].join(", "),
            count - 8
        ),
    };
    Finding {
        host: hosts
            .first()
            .filter(|_| hosts.len() == 1)
            .map(|&host| host.into()),
        evidence: Some(seen.first_line.clone()),
        ..Finding::new(code, format!("{message}{place}"), remedy)
    }
}
