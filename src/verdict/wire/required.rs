//! Whether the features that `--require` names were used.

use super::job::JobFacts;
use crate::record::{Code, Finding, Transport};
use crate::transport::{Feature, TransportRequest};

/// `--require`. What was not seen is not met.
pub fn unmet(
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
pub fn unmet_without_log(
    transport: &Transport,
    transport_request: &TransportRequest,
) -> Vec<Finding> {
    let job = JobFacts {
        needs_network: true,
        ..JobFacts::default()
    };
    unmet(transport, transport_request, &job, false)
}
