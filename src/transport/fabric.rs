//! Which of a host's ports are the GPUs' fabric, and which serve its front end or storage.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::descriptor::RdmaPorts;
use super::kinds;
use super::nic_list::NicFilter;
use crate::record::{Host, HostGpu, Ignored, Nearness, Pci, Port, Wire};

/// The rate in Gb/s to assume for a port that is down, because the rate that it reports is wrong.
/// No GPU fabric is slower than this.
const RATE_WHEN_DOWN: f64 = 100.0;

/// Fill in each port's nearest GPU, and whether it is in the fabric or ignored. Every choice of
/// ports follows from this.
pub fn mark(host: &mut Host) {
    let ignored = ignored_ports(host);
    for (port, ignored) in host.ports.iter_mut().zip(ignored) {
        port.ignored = ignored;
    }
    for port in &mut host.ports {
        if let Some((nearness, gpus)) = nearest_gpus(port, &host.gpus) {
            (port.nearness, port.nearest_gpu) = (Some(nearness), gpus.into_iter().next());
        }
    }
    let best = best_kind(host, |_| true);
    let names = Vec::from_iter(
        best.iter()
            .flat_map(|&kind| members(host, kind))
            .map(Port::name),
    );
    for port in &mut host.ports {
        port.in_fabric = names.contains(&port.name());
    }
}

/// For each port, why it is ignored.
fn ignored_ports(host: &Host) -> Vec<Option<Ignored>> {
    let filter = NicFilter::of(host);
    let is_listed = |port: &Port| filter.as_ref().is_none_or(|filter| filter.selects(port));
    // The SR-IOV functions of a port share its link, so one stands for all. A pod sees them all,
    // but can open only its own.
    let mut by_link = HashMap::<_, Vec<usize>>::new();
    for (index, port) in host.ports.iter().enumerate() {
        if let Some(address) = physical_address(port) {
            let functions = by_link.entry((address, port.number)).or_default();
            functions.push(index);
        }
    }
    let mut ignored = Vec::from_iter(
        (host.ports.iter()).map(|port| (!is_listed(port)).then_some(Ignored::NotListed)),
    );
    let is_virtual = |index: &usize| host.ports[*index].physical_function.is_some();
    let merit = |index: &usize| {
        let port = &host.ports[*index];
        let fitness = (is_listed(port), port.is_usable(), port.opens());
        (fitness, !is_virtual(index), Reverse(*index))
    };
    for functions in by_link.values().filter(|all| all.iter().any(is_virtual)) {
        let best = functions.iter().copied().max_by_key(merit);
        for &index in functions.iter().filter(|&&index| Some(index) != best) {
            ignored[index] = Some(Ignored::OtherFunction);
        }
    }
    ignored
}

/// The PCI address of the function that owns the port's link.
fn physical_address(port: &Port) -> Option<&str> {
    let own = port.pci.as_ref().map(|pci| pci.address.as_str());
    let address = port.physical_function.as_deref().or(own);
    address.filter(|address| !address.is_empty())
}

/// How near the nearest GPU is, and the PCI addresses of all GPUs at that distance.
pub fn nearest_gpus(port: &Port, gpus: &[HostGpu]) -> Option<(Nearness, Vec<String>)> {
    let distance = |gpu: &HostGpu| nearness(port.pci.as_ref()?, &gpu.pci);
    let best = gpus.iter().filter_map(distance).max()?;
    let nearest = gpus.iter().filter(|gpu| distance(gpu) == Some(best));
    Some((best.0, nearest.map(|gpu| gpu.pci.address.clone()).collect()))
}

/// How near a NIC is to a GPU, and how many PCI bridges they share.
fn nearness(nic: &Pci, gpu: &Pci) -> Option<(Nearness, usize)> {
    let shared = nic
        .bridges
        .iter()
        .zip(&gpu.bridges)
        .take_while(|(a, b)| a == b)
        .count();
    match shared {
        0 if nic.numa_node? == gpu.numa_node? => Some((Nearness::SameNumaNode, 0)),
        0 => Some((Nearness::OtherNumaNode, 0)),
        _ => Some((Nearness::SameSwitch, shared)),
    }
}

fn is_near(port: &Port) -> bool {
    port.nearness == Some(Nearness::SameSwitch)
}

pub fn total_rate<'a>(ports: impl IntoIterator<Item = &'a Port>) -> f64 {
    ports
        .into_iter()
        .filter_map(|port| port.rate_gbit_s)
        .fold(0.0, |total, rate| total + rate)
}

/// The kind of port with the highest total rate, among the ports that `counts` accepts. A port on a
/// GPU's PCI switch counts double.
pub fn best_kind(host: &Host, counts: impl Fn(&Port) -> bool) -> Option<Wire> {
    let score = |kind, rules: &RdmaPorts| {
        let ports = members(host, kind);
        let filter = NicFilter::of(host);
        let is_named = |port: &Port| filter.as_ref().is_some_and(|filter| filter.names(port));
        let has_one_per_gpu = host.gpus.len() > 1 && ports.len() >= host.gpus.len();
        let weight = |port: &Port| match port.flow_gbit_s() {
            rate if port.is_up() => rate.unwrap_or(1.0),
            _ if is_named(port) => RATE_WHEN_DOWN,
            _ if rules.is_often_unplugged && !is_near(port) && !has_one_per_gpu => 0.0,
            _ => RATE_WHEN_DOWN,
        };
        let counted = ports.iter().filter(|port| counts(port));
        counted
            .map(|port| weight(port) * if is_near(port) { 2.0 } else { 1.0 })
            .sum::<f64>()
    };
    // `max_by` takes the last of equal scores, and the first in the table must win.
    let scores = kinds::rdma_ports()
        .rev()
        .map(|(kind, rules)| (score(kind, rules), kind))
        .filter(|&(score, _)| score > 0.0);
    scores
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, kind)| kind)
}

/// The ports that would form the fabric if it were of this kind, including broken ones.
pub fn members(host: &Host, kind: Wire) -> Vec<&Port> {
    let candidates = host.ports.iter();
    let mut ports =
        Vec::from_iter(candidates.filter(|port| port.kind == Some(kind) && port.ignored.is_none()));
    // A port that the user names is in the fabric. A prefix like `mlx5` often matches every NIC of
    // a host, so among its matches the layout still decides.
    // The guess needs the whole layout: with a port left out, it would take spares for faults.
    let is_candidate =
        |port: &&Port| port.kind == Some(kind) && port.ignored != Some(Ignored::OtherFunction);
    let mut likely = likely_members(host, kind, host.ports.iter().filter(is_candidate).collect());
    if likely.iter().all(|port| port.ignored.is_some()) {
        likely = likely_members(host, kind, ports.clone());
    }
    let filter = NicFilter::of(host);
    ports.retain(|&port| {
        filter.as_ref().is_some_and(|filter| filter.names(port))
            || likely.iter().any(|&other| std::ptr::eq(other, port))
    });
    // The names of virtual functions differ from pod to pod, and their places on the bus do not.
    if ports.iter().any(|port| port.physical_function.is_some()) {
        ports.sort_by_key(|&port| physical_address(port));
    }
    ports
}

/// Guesses from the host's layout which of `ports` serve the GPUs.
fn likely_members<'a>(host: &Host, kind: Wire, mut ports: Vec<&'a Port>) -> Vec<&'a Port> {
    if kinds::of(kind)
        .ports
        .as_ref()
        .is_some_and(|rules| rules.all_in_fabric)
    {
        return ports;
    }
    let near = ports.iter().filter(|port| is_near(port)).count();
    if 2 * near >= ports.len() || near >= host.gpus.len().max(1) {
        ports.retain(|port| is_near(port));
    }

    // Group the ports by rate. The group with the highest total is typical of the fabric. A bond
    // counts as one member, so that a bond for storage does not outweigh the fabric's ports.
    let total = |group: &[&Port]| {
        group
            .iter()
            .filter_map(|port| port.flow_gbit_s())
            .sum::<f64>()
    };
    let up = || ports.iter().copied().filter(|port| port.is_up());
    let peers = |model: &Port| {
        Vec::from_iter(up().filter(|port| port.flow_gbit_s() == model.flow_gbit_s()))
    };
    let Some(typical) = up().map(peers).max_by(|a, b| total(a).total_cmp(&total(b))) else {
        return ports;
    };
    // A NIC of the same model that is down or slow is probably a faulty fabric port, so it stays.
    // It is taken for a spare only if every GPU already has a port, and it is either far from the
    // GPUs or the second port of a card.
    let covers_every_gpu = !host.gpus.is_empty() && typical.len().is_multiple_of(host.gpus.len());
    let model = |port: &Port| port.pci.as_ref().and_then(|pci| pci.id.clone());
    let is_typical = |port: &Port| port.is_up() && port.flow_gbit_s() == typical[0].flow_gbit_s();
    let card = |port: &Port| Some(physical_address(port)?.rsplit_once('.')?.0.to_owned());
    let is_second_port =
        |port: &Port| card(port).is_some() && typical.iter().any(|other| card(other) == card(port));
    let is_spare = |port: &Port| covers_every_gpu && (!is_near(port) || is_second_port(port));
    ports.retain(|port| is_typical(port) || (model(port) == model(typical[0]) && !is_spare(port)));
    ports
}
