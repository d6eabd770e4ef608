//! InfiniBand, through NCCL's built-in verbs network.

use super::verbs;
use crate::machine::PortSearch;
use crate::record::Wire;
use crate::transport::descriptor::{Descriptor, RdmaPorts};

pub const DESCRIPTOR: Descriptor = Descriptor {
    ports: Some(RdmaPorts {
        search: PortSearch {
            matches: |port| port.link_layer == "infiniband",
            has_gids: false,
        },
        is_verbs_device: true,
        provider_library: None,
        all_in_fabric: false,
        is_often_unplugged: false,
        log_suffix: Some("/IB"),
    }),
    configure_nccl: verbs::configure_nccl,
    check_variables: verbs::check_variables,
    needs_peer_memory: true,
    also_accepts: &[Wire::Verbs],
    ..Descriptor::new(Wire::Infiniband)
};
