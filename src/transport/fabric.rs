//! Which of a host's ports are the GPUs' fabric, and which serve its front end or storage.

use crate::record::{Host, Nearness, Pci, Port, Wire};

const KINDS: [Wire; 3] = [Wire::Roce, Wire::Infiniband, Wire::Efa];

/// Fill in each port's nearest GPU, and whether it is in the fabric.
pub fn mark(host: &mut Host) {
    for port in &mut host.ports {
        let gpus = host.gpus.iter().map(|gpu| &gpu.pci);
        let distances = gpus.filter_map(|gpu| Some((nearness(port.pci.as_ref()?, gpu)?, gpu)));
        if let Some(((nearness, _), gpu)) = distances.rev().max_by_key(|&(distance, _)| distance) {
            (port.nearness, port.nearest_gpu) = (Some(nearness), Some(gpu.address.clone()));
        }
    }
    // Ports that are down count only where no port is up, since their rates are not real.
    let best = best_kind(host, Port::is_up).or_else(|| best_kind(host, |_| true));
    let names = Vec::from_iter(
        best.iter()
            .flat_map(|&kind| members(host, kind))
            .map(Port::name),
    );
    for port in &mut host.ports {
        port.in_fabric = names.contains(&port.name());
    }
}

/// With the number of bridges that the two share.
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

/// The kind whose counted ports carry the most. Those beside a GPU count double.
pub fn best_kind(host: &Host, counts: impl Fn(&Port) -> bool) -> Option<Wire> {
    let weight =
        |port: &Port| port.rate_gbit_s.unwrap_or(1.0) * if is_near(port) { 2.0 } else { 1.0 };
    let score = |kind| {
        members(host, kind)
            .into_iter()
            .filter(|port| counts(port))
            .map(weight)
            .sum::<f64>()
    };
    let scores = KINDS
        .into_iter()
        .map(|kind| (score(kind), kind))
        .filter(|&(score, _)| score > 0.0);
    scores
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, kind)| kind)
}

/// The ports that would be the fabric if it were of this kind, the broken ones too.
pub fn members(host: &Host, kind: Wire) -> Vec<&Port> {
    let mut ports = Vec::from_iter(host.ports.iter().filter(|port| port.kind == Some(kind)));
    if kind == Wire::Efa {
        return ports;
    }
    let near = ports.iter().filter(|port| is_near(port)).count();
    if 2 * near >= ports.len() || near >= host.gpus.len().max(1) {
        ports.retain(|port| is_near(port));
    }

    // The ports at the rate that carries the most set the standard.
    let up = || ports.iter().copied().filter(|port| port.is_up());
    let peers =
        |model: &Port| Vec::from_iter(up().filter(|port| port.rate_gbit_s == model.rate_gbit_s));
    let Some(standard) = up()
        .map(peers)
        .max_by(|a, b| total_rate(a.clone()).total_cmp(&total_rate(b.clone())))
    else {
        return ports;
    };
    // If they give each GPU a port, the rest have other work. If not, the same model of NIC at
    // another rate is one of them in trouble.
    let is_complete = !host.gpus.is_empty() && standard.len().is_multiple_of(host.gpus.len());
    let model = |port: &Port| port.pci.as_ref().and_then(|pci| pci.id.clone());
    let is_standard = |port: &Port| port.is_up() && port.rate_gbit_s == standard[0].rate_gbit_s;
    ports.retain(|port| is_standard(port) || (!is_complete && model(port) == model(standard[0])));
    ports
}
