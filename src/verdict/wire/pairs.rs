//! Verdicts for benchmarks that open their own connections.

use serde::{Deserialize, Serialize};

use super::job::{JobFacts, RUN_DOCTOR};
use super::required::unmet_without_log;
use crate::record::{Code, Finding, Transport, Wire};
use crate::transport::{TransportMode, TransportRequest};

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
        // Among libfabric's RDMA providers, only EFA can be made to guarantee GPUDirect.
        let is_known = !is_rdma
            || self
                .provider
                .as_ref()
                .is_none_or(|provider| provider == "efa");
        transport.gpudirect = (transport.proven && self.gpu_memory && is_known).then_some(is_rdma);
    }
}

/// Judges a point-to-point run. Fill in `transport` with `ObservedWire::describe` first. With
/// `is_mpi`, the checks that `of_mpi` makes are skipped.
pub fn of_pairs(
    transport: &Transport,
    observed: &ObservedWire,
    is_mpi: bool,
    request: &TransportRequest,
    job: &JobFacts,
) -> Vec<Finding> {
    let mut findings = if is_mpi {
        Vec::new()
    } else {
        unmet_without_log(transport, request)
    };
    let is_fallback_network = job.host_on_fallback_network.is_some()
        || (job.has_fabric && transport.selected == Some(Wire::Socket));
    let message = match request.mode {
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
        _ => (is_fallback_network && job.needs_network && !observed.was_chosen).then(|| {
            (
                Code::FabricUnused,
                "the fabric cannot be used, and traffic went over a lesser network".into(),
            )
        }),
    };
    findings.extend(message.map(|(code, message)| Finding::new(code, message, RUN_DOCTOR)));
    findings
}
