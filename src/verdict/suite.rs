//! What a suite requires of a cluster: its inventory, and the rates of its collectives.

use std::collections::BTreeSet;

use serde::Serialize;

use super::copies::{LEAST_BYTES, SIBLING_SHARE, reference};
use super::expected::{self, RateJudgement};
use super::figures::{self, number, size};
use crate::record::{Backend, Benchmark, Code, Finding, Host, Outcome, Record, ScopeKind};
use crate::transport::choice;

/// The remedy for sizes that are too small to compare hosts or GPUs.
pub const LARGER_SIZE: &str = "Leave -e out, or give it at least 16M.";

/// `--expect`. GPUs and NICs are those of each host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Inventory {
    pub nodes: Option<usize>,
    pub gpus: Option<usize>,
    pub nics: Option<usize>,
    pub cliques: Option<usize>,
}

impl Inventory {
    pub fn of_job(self, hosts: &[Host]) -> Vec<Finding> {
        let cliques = BTreeSet::from_iter(hosts.iter().filter_map(|host| host.links().clique));
        let nodes = count_mismatch("the job", hosts.len(), "host(s)", self.nodes);
        let cliques = count_mismatch("the job", cliques.len(), "NVLink clique(s)", self.cliques);
        nodes.into_iter().chain(cliques).collect()
    }

    /// `gpus` are those that the host's ranks can use.
    pub fn of_host(self, host: &Host, gpus: usize) -> Vec<Finding> {
        let nics = choice::usable_nics(host);
        let subject = format!("host {}", host.name);
        let gpus = count_mismatch(&subject, gpus, "GPU(s) for its ranks", self.gpus);
        let nics = count_mismatch(&subject, nics, "usable fabric NIC(s)", self.nics);
        let findings = gpus.into_iter().chain(nics);
        findings.map(|finding| finding.at(&host.name)).collect()
    }
}

fn count_mismatch(
    subject: &str,
    found: usize,
    what: &str,
    expected: Option<usize>,
) -> Option<Finding> {
    let expected = expected.filter(|&expected| expected != found)?;
    Some(Finding::new(
        Code::Inventory,
        format!("{subject} has {found} {what}, where --expect says {expected}"),
        "Check what the job was given, and what busbw doctor shows.",
    ))
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Standard {
    pub oversubscription: f64,
    pub tolerance: f64,
    /// For the whole job's all_reduce. It stands in where no ideal is known.
    pub min_busbw_gb_s: Option<f64>,
}

impl Standard {
    /// Judge the collectives from the index `first` on. Returns a line about the slowest, and the
    /// findings. Their expected rates must be set already. Wrong data and errors were reported
    /// earlier, so they are not repeated.
    pub fn judge(self, record: &Record, first: usize) -> (String, Vec<Finding>) {
        let has_right_data = |benchmark: &Benchmark| {
            benchmark
                .summary
                .as_ref()
                .is_some_and(|all| all.failed_checks == 0)
        };
        let mut rate_judgements = expected::judge(record, self.tolerance);
        rate_judgements.retain(|rated| {
            rated.benchmark >= first && has_right_data(&record.benchmarks[rated.benchmark])
        });
        let (mut findings, mut lines) = (slow_hosts(record, &rate_judgements), Vec::new());
        for rated in &rate_judgements {
            let (benchmark, name) = (&record.benchmarks[rated.benchmark], &rated.judgement.name);
            let rate = figures::rate(benchmark, None).map_or(0.0, |figure| figure.value);
            let has_no_links = benchmark.backend != Backend::Nccl || benchmark.group_size == 1;
            let has_floor = benchmark.ideal_gb_s().is_none() && self.min_busbw_gb_s.is_some();
            let is_inconclusive = rated.judgement.outcome == Outcome::Inconclusive;
            let finding = rated
                .finding(record)
                .filter(|_| !has_no_links && !has_floor);
            findings.extend(finding.map(|mut finding| {
                if is_inconclusive {
                    finding.remedy = match benchmark.ideal_gb_s() {
                        None => "Give a floor of your own with --min-busbw.",
                        Some(_) => "Leave -e out, or run that benchmark alone as its finding says.",
                    }
                    .into();
                }
                finding
            }));
            let is_floored =
                benchmark.name == "all_reduce" && benchmark.scope_kind() == ScopeKind::Job;
            let floor = self
                .min_busbw_gb_s
                .filter(|&floor| is_floored && rate < floor);
            findings.extend(floor.map(|floor| {
                let message = format!("{name}: {} GB/s is below --min-busbw {floor}", number(rate));
                let remedy = "p2p_perf --pattern scan and memcpy_perf name a slow part.";
                Finding::new(Code::BelowFloor, message, remedy)
            }));
            let share = benchmark
                .expected
                .as_ref()
                .and_then(|expected| expected.share);
            let label = if rate_judgements.len() > 1 {
                format!("the slowest of {} is {name}: ", rate_judgements.len())
            } else {
                String::new()
            };
            lines.push((share.unwrap_or(rate), label + &rated.judgement.detail));
        }
        let slowest = lines.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
        (slowest.map(|(_, line)| line).unwrap_or_default(), findings)
    }
}

/// Where no ideal is known, each host is compared with the hosts that have the same GPUs.
fn slow_hosts(record: &Record, rate_judgements: &[RateJudgement]) -> Vec<Finding> {
    let measured = |rated: &RateJudgement| {
        let benchmark = &record.benchmarks[rated.benchmark];
        let (figure, first) = (
            figures::rate(benchmark, None)?,
            *record.members(benchmark).first()?,
        );
        let counts = benchmark.scope_kind() == ScopeKind::Node
            && benchmark.backend == Backend::Nccl
            && benchmark.ideal_gb_s().is_none()
            && (figure.bytes >= LEAST_BYTES || benchmark.group_size > 1);
        let kind = (
            &benchmark.name,
            benchmark.group_size,
            figure.bytes,
            &first.device,
        );
        counts.then_some((kind, figure.value, &first.host))
    };
    let mut all = Vec::from_iter(rate_judgements.iter().filter_map(measured));
    all.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let mut findings = Vec::new();
    for alike in all.chunk_by(|a, b| a.0 == b.0) {
        let [
            ((name, _, bytes, _), slowest, slowest_host),
            ..,
            (_, fastest, _),
        ] = *alike
        else {
            continue;
        };
        let usual = reference(&Vec::from_iter(alike.iter().map(|entry| entry.1)));
        let spread = format!(
            "{name} reaches {} GB/s in {slowest_host}, and {} in the fastest host",
            number(slowest),
            number(fastest)
        );
        if bytes < LEAST_BYTES {
            let message = format!(
                "{spread}, but {} is too small to compare hosts",
                size(bytes)
            );
            findings.push(Finding::new(Code::Unjudged, message, LARGER_SIZE));
            continue;
        } else if (SIBLING_SHARE * usual..SIBLING_SHARE * fastest).contains(&slowest) {
            let message = format!("{spread}, which no second host confirms");
            let remedy = "Run it again. If that host is built like the others, they are all slow.";
            findings.push(Finding::new(Code::Unjudged, message, remedy));
        }
        for (_, rate, host) in alike.iter().filter(|entry| entry.1 < SIBLING_SHARE * usual) {
            let message = format!(
                "{name} in {host}: {} GB/s, where the other hosts reach {}",
                number(*rate),
                number(usual)
            );
            let remedy = "Run memcpy_perf there, and check nvidia-smi topo -m.";
            findings.push(Finding::new(Code::SlowHost, message, remedy).at(host));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Scope;
    use crate::verdict::fixtures;

    /// The code and host of each finding, where each host has run an all_reduce by itself.
    fn of_nodes(gpu: &str, rates: &[f64], min_busbw_gb_s: Option<f64>) -> Vec<String> {
        let mut record = fixtures::cluster(rates.len(), 8, 1.0);
        record
            .ranks
            .iter_mut()
            .for_each(|rank| rank.device = gpu.into());
        let node = |(host, &rate): (usize, &f64)| Benchmark {
            scope: Some(Scope {
                kind: ScopeKind::Node,
                ranks: (8 * host..8 * host + 8).collect(),
                network_only: false,
            }),
            ..fixtures::cluster(1, 8, rate).benchmarks.remove(0)
        };
        record.benchmarks.extend(rates.iter().enumerate().map(node));
        let standard = Standard {
            oversubscription: 1.0,
            tolerance: 0.1,
            min_busbw_gb_s,
        };
        expected::annotate(&mut record, standard.oversubscription, None);
        let findings = standard.judge(&record, 1).1.into_iter();
        findings
            .map(|finding| format!("{} {}", finding.code, finding.host.unwrap_or_default()))
            .collect()
    }

    #[test]
    fn a_host_is_held_to_its_links_or_else_to_the_other_hosts() {
        let (known, floor) = ("NVIDIA H100 80GB HBM3", Some(1.0));
        assert_eq!(
            of_nodes(known, &[480.0, 200.0, 340.0], None),
            ["below_expected node1"]
        );
        // A host whose links are known must reach their rate, even if it meets the floor.
        assert_eq!(of_nodes(known, &[200.0], floor), ["below_expected node0"]);
        assert_eq!(of_nodes("L40S", &[12.0, 20.0], floor), ["slow_host node0"]);
        assert_eq!(of_nodes("L40S", &[18.0, 20.0], floor), [""; 0]);
        assert_eq!(of_nodes("L40S", &[20.0], None), ["unjudged node0"]);
    }

    #[test]
    fn slow_hosts_do_not_pass_by_being_the_majority() {
        let of = |rates: &[f64]| of_nodes("L40S", rates, Some(1.0));
        assert_eq!(
            of(&[5.0, 5.0, 5.0, 20.0, 20.0]),
            ["slow_host node0", "slow_host node1", "slow_host node2"]
        );
        assert_eq!(of(&[5.0, 5.0, 20.0]), ["unjudged "]);
    }
}
