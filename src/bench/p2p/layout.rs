//! Which ports take part, and the rank and GPU that drive each. It is a pure function of what the
//! ranks offer.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::record::{Code, Finding, PairPort, Severity, Suspect};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Offer {
    pub host: String,
    /// Containers of one machine have the same.
    pub boot_id: Option<String>,
    /// The PCI addresses of the GPUs that the rank may use, by their index.
    pub gpus: Vec<String>,
    /// Its host's. Empty where the library chooses.
    pub nics: Vec<NicOffer>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NicOffer {
    pub device: String,
    pub link_gb_s: Option<f64>,
    pub nearest_gpus: Vec<String>,
    /// Why it cannot be used.
    pub fault: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Only two ports are wanted.
    pub is_pair: bool,
    /// Each rank has a way of its own into the network, as under NCCL.
    pub rank_is_rail: bool,
    /// Of a pair, the receiver takes the second of the NICs that were named.
    pub names_two: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    /// By node, then rail.
    pub ports: Vec<PairPort>,
    /// The host of each.
    pub nodes: Vec<String>,
    pub rails: usize,
    /// The job has one host, so its ranks stand in for hosts.
    pub nodes_are_ranks: bool,
}

#[derive(Debug, Default)]
pub struct Remarks {
    pub findings: Vec<Finding>,
    pub suspects: Vec<Suspect>,
}

impl Layout {
    pub fn new(offers: &[Offer], shape: Shape) -> (Self, Remarks) {
        let (mut hosts, mut numbers): (Vec<Vec<usize>>, HashMap<&String, usize>) =
            Default::default();
        for (rank, offer) in offers.iter().enumerate() {
            let number = *numbers.entry(&offer.host).or_insert(hosts.len());
            hosts.resize(hosts.len().max(number + 1), Vec::new());
            hosts[number].push(rank);
        }
        let nodes_are_ranks = hosts.len() == 1;
        let mut nodes = if nodes_are_ranks {
            (0..offers.len()).map(|rank| vec![rank]).collect()
        } else {
            hosts
        };
        nodes.truncate(if shape.is_pair { 2 } else { usize::MAX });
        let mut layout = Self {
            nodes: nodes
                .iter()
                .map(|ranks| offers[ranks[0]].host.clone())
                .collect(),
            nodes_are_ranks,
            ..Self::default()
        };
        let (mut remarks, mut loads) = (Remarks::default(), Loads::default());

        let rails = rail_names(nodes.iter().map(|ranks| &offers[ranks[0]].nics[..]));
        let mut machines = HashMap::new();
        for (node, ranks) in nodes.iter().enumerate() {
            let Offer {
                host,
                nics,
                boot_id,
                ..
            } = &offers[ranks[0]];
            // From a NIC to itself nothing reaches the wire, so nodes that share theirs take them in turn.
            let machine = boot_id
                .as_ref()
                .filter(|_| !nodes_are_ranks)
                .unwrap_or(host);
            let sharers = machines
                .entry((machine, Vec::from_iter(nics.iter().map(|nic| &nic.device))))
                .or_insert(0);
            let shift = std::mem::replace(sharers, *sharers + 1);
            let usable = Vec::from_iter(nics.iter().filter(|nic| nic.fault.is_none()));
            let chosen = if nics.is_empty() {
                let count = if shape.rank_is_rail && !shape.is_pair {
                    ranks.len()
                } else {
                    1
                };
                (0..count).map(|rail| (rail, None)).collect()
            } else if shape.is_pair || nodes_are_ranks {
                let turn = if shape.names_two { node } else { shift };
                Vec::from_iter(usable.iter().cycle().nth(turn).map(|&nic| (0, Some(nic))))
            } else {
                let rail = |place, nic: &NicOffer| {
                    rails
                        .as_ref()
                        .and_then(|names| names.iter().position(|name| *name == nic.device))
                        .unwrap_or(place)
                };
                let all = nics
                    .iter()
                    .enumerate()
                    .filter(|(_, nic)| nic.fault.is_none());
                all.map(|(place, nic)| {
                    (
                        (rail(place, nic) + shift)
                            % nics.len().max(rails.as_ref().map_or(0, Vec::len)),
                        Some(nic),
                    )
                })
                .collect()
            };
            for (rail, nic) in chosen {
                let ranks = if nic.is_some() {
                    &ranks[..]
                } else {
                    &ranks[rail..=rail]
                };
                let (rank, gpu, is_far) = loads.assign(ranks, nic, offers);
                let device = nic.map(|nic| nic.device.clone());
                remarks
                    .findings
                    .extend(is_far.then(|| far_gpu(host, device.as_deref().unwrap_or_default())));
                layout.ports.push(PairPort {
                    rank,
                    host: host.clone(),
                    device,
                    gpu,
                    link_gb_s: nic.and_then(|nic| nic.link_gb_s),
                    node,
                    rail,
                });
            }
            if !shape.is_pair && (node == 0 || !nodes_are_ranks) {
                nics.iter().for_each(|nic| {
                    nic.fault
                        .iter()
                        .for_each(|fault| remarks.unusable(host, Some(&nic.device), fault))
                });
            }
        }
        let loops = machines
            .iter()
            .find(|((_, nics), sharers)| **sharers > nics.len() && !nics.is_empty());
        remarks.findings.extend(loops.map(|_| Finding::new(Code::Loopback, "more ranks or hosts share a machine than it has NICs, so some flows never leave one", "Place one in each machine to measure the wire.")));
        if nodes_are_ranks && !shape.is_pair {
            let is_idle = |nic: &&NicOffer| {
                nic.fault.is_none()
                    && !layout
                        .ports
                        .iter()
                        .any(|port| port.device.as_ref() == Some(&nic.device))
            };
            for nic in offers[0].nics.iter().filter(is_idle) {
                let message = format!(
                    "{} of host {} is untested: it has no rank",
                    nic.device, offers[0].host
                );
                remarks.findings.push(
                    Finding::new(
                        Code::PortUntested,
                        message,
                        "With one host, start a rank for each NIC.",
                    )
                    .with_severity(Severity::Warning)
                    .at(&offers[0].host),
                );
            }
        }
        layout.ports.sort_by_key(|port| (port.node, port.rail));
        layout.rails = layout
            .ports
            .iter()
            .map(|port| port.rail + 1)
            .max()
            .unwrap_or(0);
        if !shape.is_pair {
            remarks.of_counts(
                &layout,
                &Vec::from_iter(nodes.iter().map(|ranks| offers[ranks[0]].nics.len())),
            );
        }
        (layout, remarks)
    }

    pub fn port(&self, node: usize, rail: usize) -> Option<usize> {
        self.ports
            .binary_search_by_key(&(node, rail), |port| (port.node, port.rail))
            .ok()
    }

    pub fn node_name(&self, node: usize) -> String {
        if self.nodes_are_ranks {
            format!("rank{node}")
        } else {
            self.nodes[node].clone()
        }
    }
}

/// If hosts name their NICs alike, a rail goes by name, so that a missing NIC shifts no other.
fn rail_names<'a>(hosts: impl Iterator<Item = &'a [NicOffer]> + Clone) -> Option<Vec<String>> {
    let fullest = hosts.clone().max_by_key(|nics| nics.len())?;
    let all = BTreeSet::from_iter(hosts.flatten().map(|nic| &nic.device));
    (all.len() == fullest.len()).then(|| fullest.iter().map(|nic| nic.device.clone()).collect())
}

/// The ports that each rank, and each host's GPU, has so far.
#[derive(Default)]
struct Loads<'a> {
    ranks: HashMap<usize, usize>,
    gpus: HashMap<(&'a String, &'a String), usize>,
}

impl<'a> Loads<'a> {
    /// Of equally near GPUs it takes the least busy: two NICs could fill one GPU's link. Also
    /// returns whether no rank sees a nearest one.
    fn assign(
        &mut self,
        ranks: &[usize],
        nic: Option<&NicOffer>,
        offers: &'a [Offer],
    ) -> (usize, Option<usize>, bool) {
        let choices = ranks
            .iter()
            .flat_map(|&rank| (0..offers[rank].gpus.len().max(1)).map(move |gpu| (rank, gpu)));
        let key =
            |(rank, gpu): (usize, usize)| Some((&offers[rank].host, offers[rank].gpus.get(gpu)?));
        let is_far = |choice| {
            nic.zip(key(choice)).is_some_and(|(nic, (_, gpu))| {
                !nic.nearest_gpus.is_empty() && !nic.nearest_gpus.contains(gpu)
            })
        };
        let cost = |&choice: &(usize, usize)| {
            (
                is_far(choice),
                key(choice).and_then(|gpu| self.gpus.get(&gpu)).copied(),
                self.ranks.get(&choice.0).copied(),
            )
        };
        let choice = choices.min_by_key(cost).unwrap_or_default();
        *self.ranks.entry(choice.0).or_default() += 1;
        key(choice)
            .into_iter()
            .for_each(|gpu| *self.gpus.entry(gpu).or_default() += 1);
        (choice.0, key(choice).map(|_| choice.1), is_far(choice))
    }
}

fn far_gpu(host: &str, device: &str) -> Finding {
    let message = format!(
        "no rank of host {host} sees the GPU that is nearest to {device}, so a farther one has its buffers"
    );
    Finding::new(
        Code::FarGpu,
        message,
        "Let the ranks see all of their host's GPUs.",
    )
    .at(host)
}

impl Remarks {
    fn unusable(&mut self, host: &str, device: Option<&String>, fault: &str) {
        let reason = format!(
            "{} of host {host} is untested: {fault}",
            device.map_or("a port", String::as_str)
        );
        self.findings
            .push(Finding::new(Code::PortUntested, &reason, "Run busbw doctor there.").at(host));
        self.suspects.push(Suspect {
            host: Some(host.into()),
            device: device.cloned(),
            reason,
            ..Suspect::default()
        });
    }

    /// `counts` has each node's NICs, the unusable ones too.
    fn of_counts(&mut self, layout: &Layout, counts: &[usize]) {
        let mut sorted = counts.to_vec();
        sorted.sort_unstable();
        let usual = sorted[sorted.len() / 2];
        for (host, count) in layout
            .nodes
            .iter()
            .zip(counts)
            .filter(|&(_, &count)| count < usual)
        {
            self.unusable(
                host,
                None,
                &format!("it has {count} fabric ports, where most hosts have {usual}"),
            );
        }
        let mut members = vec![0; layout.rails];
        layout.ports.iter().for_each(|port| members[port.rail] += 1);
        for PairPort {
            host, device, rank, ..
        } in layout.ports.iter().filter(|port| members[port.rail] == 1)
        {
            let message = format!(
                "{} of host {host} is untested: no other host has a usable port in its place",
                device.clone().unwrap_or(format!("rank {rank}"))
            );
            self.findings.push(
                Finding::new(
                    Code::PortUntested,
                    message,
                    "Add a host that is built like it.",
                )
                .with_severity(Severity::Warning)
                .at(host),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCAN: Shape = Shape {
        is_pair: false,
        rank_is_rail: false,
        names_two: false,
    };

    /// Two PCI switches, each with two GPUs and four NICs.
    fn offer(host: &str, gpus: std::ops::Range<usize>) -> Offer {
        let nic = |index: usize| NicOffer {
            device: format!("nic{index}"),
            nearest_gpus: [0, 1].map(|gpu| format!("g{}", index / 4 * 2 + gpu)).into(),
            ..NicOffer::default()
        };
        Offer {
            host: host.into(),
            gpus: gpus.map(|gpu| format!("g{gpu}")).collect(),
            nics: (0..8).map(nic).collect(),
            boot_id: None,
        }
    }

    fn drivers(layout: &Layout, node: usize) -> Vec<(usize, usize)> {
        layout
            .ports
            .iter()
            .filter(|port| port.node == node)
            .map(|port| (port.rank, port.gpu.unwrap()))
            .collect()
    }

    #[test]
    fn every_nic_gets_one_of_its_nearest_gpus_and_each_gpu_its_share() {
        let mut offers = vec![offer("a", 0..4)];
        offers.extend((0..4).map(|gpu| offer("b", gpu..gpu + 1)));
        let (layout, remarks) = Layout::new(&offers, SCAN);
        assert_eq!(
            drivers(&layout, 0),
            [0, 1, 0, 1, 2, 3, 2, 3].map(|gpu| (0, gpu))
        );
        assert_eq!(
            drivers(&layout, 1),
            [1, 2, 1, 2, 3, 4, 3, 4].map(|rank| (rank, 0))
        );
        assert!(remarks.findings.is_empty());
        assert_eq!(
            Layout::new(&offers[..2], SCAN).1.findings.len(),
            4,
            "far GPUs"
        );
    }

    #[test]
    fn containers_of_one_machine_do_not_meet_on_the_same_nic() {
        let offers = ["a", "b"].map(|host| Offer {
            boot_id: Some("1".into()),
            ..offer(host, 0..4)
        });
        for is_pair in [false, true] {
            let layout = Layout::new(&offers, Shape { is_pair, ..SCAN }).0;
            let device = |node, rail| &layout.ports[layout.port(node, rail).unwrap()].device;
            assert!((0..layout.rails).all(|rail| device(0, rail) != device(1, rail)));
        }
    }

    #[test]
    fn a_port_that_is_down_or_missing_is_a_suspect_and_shifts_no_rail() {
        let mut offers = ["a", "b", "c"].map(|host| offer(host, 0..4));
        offers[1].nics[2].fault = Some("it is DOWN".into());
        offers[2].nics.remove(0);
        let (layout, remarks) = Layout::new(&offers, SCAN);
        assert!(
            layout.ports.len() == 22
                && layout
                    .ports
                    .iter()
                    .all(|port| port.device == Some(format!("nic{}", port.rail)))
        );
        assert_eq!(
            Vec::from_iter(remarks.suspects.iter().map(|suspect| &suspect.reason)),
            [
                "nic2 of host b is untested: it is DOWN",
                "a port of host c is untested: it has 7 fabric ports, where most hosts have 8"
            ]
        );
    }
}
