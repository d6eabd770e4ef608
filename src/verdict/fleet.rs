//! Finds the hosts that differ from the rest.

use std::collections::{BTreeMap, BTreeSet};

use crate::record::{Code, Finding, Host, Severity, Suspect, spelling};
use crate::transport::{choice, fabric};

/// Something that hosts should share: its name, the severity of a difference, and its value.
type Property = (&'static str, Severity, fn(&Host) -> Option<String>);

const PROPERTIES: [Property; 8] = [
    ("transport", Severity::Error, |host| {
        host.selected.map(spelling)
    }),
    ("GPU count", Severity::Error, |host| {
        Some(host.gpus.len().to_string())
    }),
    ("count of usable fabric ports", Severity::Error, |host| {
        Some(
            host.fabric()
                .filter(|port| choice::is_usable(host, port))
                .count()
                .to_string(),
        )
    }),
    ("fabric rate", Severity::Error, |host| {
        Some(format!(
            "{} Gb/s",
            fabric::total_rate(host.fabric().filter(|port| port.is_up()))
        ))
    }),
    ("NCCL version", Severity::Error, |host| {
        host.software.nccl.map(|code| code.to_string())
    }),
    ("NVIDIA driver", Severity::Warning, |host| {
        host.drivers.nvidia.clone()
    }),
    ("EFA driver", Severity::Warning, |host| {
        host.drivers.efa.clone()
    }),
    ("NIC firmware", Severity::Warning, |host| {
        let versions =
            BTreeSet::from_iter(host.fabric().filter_map(|port| port.firmware.as_deref()));
        Some(Vec::from_iter(versions).join(" and ")).filter(|versions| !versions.is_empty())
    }),
];

/// Hosts grouped by their value of one property, the largest group first.
pub struct HostGroups<'a>(Vec<(String, Vec<&'a str>)>);

impl<'a> HostGroups<'a> {
    pub fn new(values: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        let mut groups = BTreeMap::<String, Vec<&str>>::new();
        for (host, value) in values {
            groups.entry(value).or_default().push(host);
        }
        groups.values_mut().for_each(Vec::dedup);
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
        Self(groups)
    }

    /// Says which hosts have which value, or `None` if all have the same.
    pub fn disagreement(&self) -> Option<String> {
        const NAMED: usize = 8;
        let group = |(value, hosts): &(String, Vec<&str>)| match hosts.len() {
            ..=NAMED => format!("{value} at {}", hosts.join(", ")),
            count => format!(
                "{value} at {} and {} more",
                hosts[..NAMED].join(", "),
                count - NAMED
            ),
        };
        (self.0.len() > 1)
            .then(|| Vec::from_iter(self.0.iter().rev().take(NAMED).map(group)).join("; "))
    }

    /// The hosts outside the majority, with their values. Without a majority, no host can be
    /// blamed.
    fn minority(&self) -> impl Iterator<Item = (&'a str, &str)> {
        let total: usize = self.0.iter().map(|(_, hosts)| hosts.len()).sum();
        let has_majority = self
            .0
            .first()
            .is_some_and(|(_, hosts)| 2 * hosts.len() > total);
        let odd = self.0.iter().skip(1).filter(move |_| has_majority);
        odd.flat_map(|(value, hosts)| hosts.iter().map(move |&host| (host, value.as_str())))
    }
}

/// A host that differs from the majority is a suspect if the difference is an error. With
/// `suspects_on_warning`, a warning is enough.
pub fn compare(hosts: &[Host], suspects_on_warning: bool) -> (Vec<Finding>, Vec<Suspect>) {
    let (mut findings, mut suspects) = (Vec::new(), Vec::new());
    let group_by = |value: fn(&Host) -> Option<String>| {
        HostGroups::new(
            hosts
                .iter()
                .filter_map(|host| Some((&*host.name, value(host)?))),
        )
    };
    for (name, severity, value) in PROPERTIES {
        let groups = group_by(value);
        let Some(disagreement) = groups.disagreement() else {
            continue;
        };
        let odd = Vec::from_iter(groups.minority());
        findings.push(Finding {
            host: odd
                .first()
                .filter(|_| odd.len() == 1)
                .map(|&(host, _)| host.into()),
            ..Finding::new(
                Code::OddOneOut,
                format!("the {name} differs: {disagreement}"),
                "Make the hosts alike, or leave the odd ones out.",
            )
            .with_severity(severity)
        });
        let odd = odd
            .into_iter()
            .filter(|_| suspects_on_warning || severity == Severity::Error);
        suspects.extend(odd.map(|(host, value)| Suspect {
            host: Some(host.into()),
            device: None,
            reason: format!(
                "its {name} is {value}, and most hosts' is {}",
                groups.0[0].0
            ),
            ..Suspect::default()
        }));
    }
    let cliques = group_by(|host| host.gpus.first()?.nvlink.as_ref()?.clique.clone());
    findings.extend(cliques.disagreement().map(|cliques| {
        let message = format!("the hosts are in different NVLink cliques: {cliques}");
        Finding::new(
            Code::SplitClique,
            message,
            "Place the job in one NVLink domain, unless it is meant to span racks.",
        )
    }));
    (findings, suspects)
}
