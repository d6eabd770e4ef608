//! RDMA over Converged Ethernet, through NCCL's built-in verbs network.

use super::verbs;
use crate::error::Result;
use crate::machine::PortSearch;
use crate::record::{Code, Wire};
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::{Descriptor, RdmaPorts};
use crate::transport::host_check::HostCheck;

pub const DESCRIPTOR: Descriptor = Descriptor {
    ports: Some(RdmaPorts {
        search: PortSearch {
            matches: |port| port.link_layer == "ethernet",
            has_gids: true,
        },
        is_verbs_device: true,
        provider_library: None,
        all_in_fabric: false,
        is_often_unplugged: true,
        log_suffix: Some("/RoCE"),
    }),
    configure_nccl,
    check_variables: verbs::check_variables,
    check_ports,
    needs_peer_memory: true,
    also_accepts: &[Wire::Verbs],
    ..Descriptor::new(Wire::Roce)
};

fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    verbs::configure_nccl(settings)?;
    configure_gid(settings);
    Ok(())
}

/// Makes NCCL use a routable RoCE v2 address.
fn configure_gid(settings: &mut SettingsBuilder) {
    let host = settings.host;
    let chosen = host
        .ports
        .iter()
        .filter(|port| settings.ports.contains(&port.name()));
    let tables = Vec::from_iter(chosen.filter_map(|port| port.gids.as_ref()));
    let Some(best) = tables.first().and_then(|gids| gids.first()) else {
        return;
    };
    let is_on_every_port = |index: u32| {
        tables
            .iter()
            .all(|gids| gids.iter().any(|gid| gid.index == index))
    };
    let is_wrong = |value: &str| value != "-1" && !value.parse().is_ok_and(is_on_every_port);
    settings.conflict_if(
        "NCCL_IB_GID_INDEX",
        is_wrong,
        &format!("has its RoCE v2 address at index {}", best.index),
    );
    // From 2.21, NCCL finds each device's address itself.
    if host.software.nccl.is_some_and(|version| version < 22_100) && is_on_every_port(best.index) {
        settings.set_default("NCCL_IB_GID_INDEX", &best.index.to_string());
    } else if !best.ipv4 {
        settings.set_default("NCCL_IB_ADDR_FAMILY", "AF_INET6");
    }
}

fn check_ports(check: &mut HostCheck) {
    let up = check.host.fabric().filter(|port| port.is_up());
    let mtus = Vec::from_iter(up.filter_map(|port| port.gids.as_ref()?.first()?.mtu));
    if let (Some(least), Some(most)) = (mtus.iter().min(), mtus.iter().max())
        && (least != most || *least < 4200)
    {
        let message = "the fabric's MTU is uneven, or too small for RoCE's 4096-byte packets";
        check.report(
            Code::Mtu,
            message,
            format!("MTU from {least} to {most}"),
            "Use the same jumbo MTU throughout.",
        );
    }

    let has_usable = |kind| {
        check
            .usable_ports
            .iter()
            .any(|port| port.kind == Some(kind))
    };
    if has_usable(Wire::Infiniband) && has_usable(Wire::Roce) {
        let message = "there are both InfiniBand and RoCE ports, and NCCL would take them all";
        check.report(
            Code::MixedLinkTypes,
            message,
            "link_layer differs between ports",
            "Give other jobs the NCCL_IB_HCA that busbw env prints.",
        );
    }
}
