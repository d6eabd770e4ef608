//! Whether the features that `--require` names were used.

use super::job::JobFacts;
use crate::record::{Code, Finding, Transport};
use crate::transport::{Feature, TransportRequest};

/// A finding for each required feature that was not seen in use.
pub fn unmet(
    transport: &Transport,
    request: &TransportRequest,
    job: &JobFacts,
    is_split: bool,
) -> Vec<Finding> {
    let no_network = !transport.proven
        && job.hosts_without_log.is_empty()
        && (!job.needs_network || transport.mnnvl == Some(true));
    let unmet = |&feature: &Feature| {
        let (name, seen) = match feature {
            Feature::Gpudirect if no_network => return None,
            Feature::Gpudirect => (
                "GPUDirect RDMA",
                transport
                    .gpudirect
                    .filter(|&all| !all || job.hosts_without_log.is_empty()),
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
    request.required.iter().filter_map(unmet).collect()
}

/// Like `unmet`, for a run without NCCL's log. It assumes that the job needed the network, because
/// nothing shows otherwise.
pub fn unmet_without_log(transport: &Transport, request: &TransportRequest) -> Vec<Finding> {
    let job = JobFacts {
        needs_network: true,
        ..JobFacts::default()
    };
    unmet(transport, request, &job, false)
}
