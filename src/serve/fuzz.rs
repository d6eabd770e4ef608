//! What a fuzzer needs of the service, with no socket and no job.

use super::fields::{BandwidthTest, NcclTest, order};
pub use super::hosts::parse as host_file;

/// The arguments that each endpoint would run for this body, if it takes it.
pub fn arguments(body: &[u8]) -> Vec<String> {
    let Ok(body) = serde_json::from_slice::<serde_json::Map<_, _>>(body) else {
        return Vec::new();
    };
    let orders = [
        order::<NcclTest>(body.clone()),
        order::<BandwidthTest>(body),
    ];
    let orders = orders.into_iter().flatten();
    orders.flat_map(|order| order.arguments).collect()
}
