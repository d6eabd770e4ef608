//! Which of a host's ports are the GPUs' fabric, and which serve its front end or storage.

use super::descriptor::RdmaPorts;
use super::kinds;
use crate::record::{Host, HostGpu, Nearness, Pci, Port, Wire};

/// The rate that a port reports while it is down is not real. This is the least that a fabric has.
const RATE_WHEN_DOWN: f64 = 100.0;

/// Fill in each port's nearest GPU, and whether it is in the fabric.
pub fn mark(host: &mut Host) {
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

/// The addresses of all that are equally near.
pub fn nearest_gpus(port: &Port, gpus: &[HostGpu]) -> Option<(Nearness, Vec<String>)> {
    let distance = |gpu: &HostGpu| nearness(port.pci.as_ref()?, &gpu.pci);
    let best = gpus.iter().filter_map(distance).max()?;
    let nearest = gpus.iter().filter(|gpu| distance(gpu) == Some(best));
    Some((best.0, nearest.map(|gpu| gpu.pci.address.clone()).collect()))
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
    let score = |kind, rules: &RdmaPorts| {
        let ports = members(host, kind);
        let is_numerous = host.gpus.len() > 1 && ports.len() >= host.gpus.len();
        let weight = |port: &Port| match port.rate_gbit_s {
            rate if port.is_up() => rate.unwrap_or(1.0),
            _ if rules.is_often_unplugged && !is_near(port) && !is_numerous => 0.0,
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

/// The ports that would be the fabric if it were of this kind, the broken ones too.
pub fn members(host: &Host, kind: Wire) -> Vec<&Port> {
    let mut ports = Vec::from_iter(host.ports.iter().filter(|port| port.kind == Some(kind)));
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
    // The same model of NIC in another state is one of them in trouble. Only if each GPU has a port
    // already can it have other work: away from the GPUs, or as a card's second port.
    let is_complete = !host.gpus.is_empty() && standard.len().is_multiple_of(host.gpus.len());
    let model = |port: &Port| port.pci.as_ref().and_then(|pci| pci.id.clone());
    let is_standard = |port: &Port| port.is_up() && port.rate_gbit_s == standard[0].rate_gbit_s;
    let card = |port: &Port| Some(port.pci.as_ref()?.address.rsplit_once('.')?.0.to_owned());
    let is_second = |port: &Port| {
        card(port).is_some() && standard.iter().any(|other| card(other) == card(port))
    };
    let is_spare = |port: &Port| is_complete && (!is_near(port) || is_second(port));
    ports
        .retain(|port| is_standard(port) || (model(port) == model(standard[0]) && !is_spare(port)));
    ports
}
