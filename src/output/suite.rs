//! A suite's verdict. It stays short however large the job is: the Record has the rest.

use std::collections::HashSet;

use super::{View, one_line};
use crate::machine::hostlist;
use crate::record::{Judgement, Outcome, Record, Severity, Status, spelling};

const MAX_SUSPECTS: usize = 16;
const MAX_REMEDIES: usize = 8;

pub struct Verdict;

impl View for Verdict {
    fn ended(&mut self, record: &Record) -> String {
        let mut lines = Vec::new();
        let mut section = |heading: &str, items: Vec<String>| {
            lines.extend((!items.is_empty()).then(|| format!("{heading}:")));
            lines.extend(items.iter().map(|item| format!("  {item}")));
        };
        let listed = listed(record);
        let width = listed
            .iter()
            .map(|stage| stage.name.len())
            .max()
            .unwrap_or(0);
        for (heading, outcome) in [
            ("Passed", Outcome::Passed),
            ("Failed", Outcome::Failed),
            ("Inconclusive", Outcome::Inconclusive),
            ("Not tested", Outcome::NotTested),
        ] {
            let stages = listed.iter().filter(|stage| stage.outcome == outcome);
            section(
                heading,
                stages
                    .map(|stage| format!("{:width$}  {}", stage.name, stage.detail))
                    .collect(),
            );
        }
        let ending = record
            .findings
            .last()
            .filter(|_| record.status == Status::Aborted);
        section(
            "Could not finish",
            Vec::from_iter(ending.map(|finding| finding.message.clone())),
        );
        section("Suspects", suspects(record));
        section("What to do", remedies(record));
        lines.push(format!("Result: {}", spelling(record.status)));
        lines.iter().map(|line| one_line(line)).collect()
    }
}

/// The stages. If none of them explains the status, then also the checks that do.
fn listed(record: &Record) -> Vec<&Judgement> {
    let deciding = match record.status {
        Status::Failed => Some(Outcome::Failed),
        Status::Inconclusive => Some(Outcome::Inconclusive),
        _ => None,
    };
    let decides = |check: &&Judgement| Some(check.outcome) == deciding;
    let mut listed = Vec::from_iter(&record.stages);
    if !listed.iter().any(decides) {
        listed.extend(record.checks.iter().filter(decides));
    }
    listed
}

fn suspects(record: &Record) -> Vec<String> {
    let (named, rest) = record
        .suspects
        .split_at(record.suspects.len().min(MAX_SUSPECTS));
    let mut lines = Vec::from_iter(
        named
            .iter()
            .map(|suspect| format!("{}: {}", suspect.part(), suspect.reason)),
    );
    let hosts = hostlist::compress(rest.iter().filter_map(|suspect| suspect.host.as_deref()));
    lines.extend((!rest.is_empty()).then(|| format!("and {} more: {hosts}", rest.len())));
    lines
}

/// One for each kind of finding, and errors first.
fn remedies(record: &Record) -> Vec<String> {
    let mut codes = HashSet::new();
    let of = |severity| {
        record
            .findings
            .iter()
            .filter(move |finding| finding.severity == severity)
    };
    let findings = of(Severity::Error).chain(of(Severity::Warning));
    let firsts = findings
        .filter(|finding| codes.insert(&finding.code))
        .take(MAX_REMEDIES);
    firsts
        .map(|finding| {
            format!(
                "{} [{}] {}",
                spelling(finding.severity),
                finding.code,
                finding.remedy
            )
        })
        .collect()
}
