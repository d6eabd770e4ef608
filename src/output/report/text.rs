//! What `import`, `check` and `compare` show in a terminal.

use super::{Table, about, rows, stages, tally, words};
use crate::output::one_line;
use crate::record::{Judgement, Record, Severity, Status};
use crate::verdict::compare::Comparison;
use crate::verdict::figures::{number, size};

/// A longer cell does not widen its column. It only shifts the rest of its line.
const MAX_WIDTH: usize = 48;

pub fn listing(record: &Record) -> String {
    let mut text = columns(&about(record), false) + "\n";
    for (benchmark, label) in record.benchmarks.iter().zip(record.labels()) {
        text += &one_line(&match &benchmark.waived {
            Some(reason) => format!("{label}: {reason}"),
            None => label,
        });
        text += &(columns(&rows(benchmark), true) + "\n");
    }
    text + &problems(record) + &format!("Result: {}\n", words(record.status))
}

/// The stages, the suspects, what to do, and the result.
pub fn verdict(record: &Record) -> String {
    columns(&stages(&record.stages), false)
        + &problems(record)
        + &result(record.status, &record.stages)
}

pub fn comparison(comparison: &Comparison) -> String {
    let known = |value: &Option<String>| value.clone().unwrap_or("-".into());
    let differences = comparison.differences.iter();
    let differences = differences.map(|difference| {
        [
            difference.what.clone(),
            known(&difference.old),
            known(&difference.new),
        ]
    });
    let changes = comparison.rows.iter().map(|row| {
        [
            row.benchmark.clone(),
            row.case.clone(),
            row.bytes.map(size).unwrap_or_default(),
            if row.in_place { "in place" } else { "" }.into(),
            number(row.old),
            number(row.new),
            row.unit.into(),
            format!("{:+.1}%", 100.0 * row.change),
            format!("{:.0}%", 100.0 * row.noise),
            words(row.verdict),
        ]
    });
    let headings = [
        "Benchmark",
        "Case",
        "Size",
        "Placement",
        "Old",
        "New",
        "Unit",
        "Speed",
        "Noise",
        "Verdict",
    ];
    let tables = [
        Table::new(headings, changes),
        Table::new(["What differs", "Old", "New"], differences),
    ];
    let tables = tables.iter().filter(|table| !table.rows.is_empty());
    String::from_iter(tables.map(|table| columns(table, true) + "\n"))
        + &columns(&stages(&comparison.stages), false)
        + &result(comparison.status, &comparison.stages)
}

fn result(status: Status, stages: &[Judgement]) -> String {
    format!("Result: {} ({})\n", words(status), tally(stages))
}

fn problems(record: &Record) -> String {
    let mut lines = Vec::new();
    for finding in record
        .findings
        .iter()
        .filter(|finding| finding.severity != Severity::Info)
    {
        let host = finding
            .host
            .as_ref()
            .map(|host| format!(" {host}:"))
            .unwrap_or_default();
        lines.push(format!(
            "{} [{}]{host} {}",
            words(finding.severity),
            finding.code,
            finding.message
        ));
        lines.extend(
            finding
                .evidence
                .iter()
                .map(|evidence| format!("  evidence: {evidence}")),
        );
        lines.push(format!("  remedy: {}", finding.remedy));
    }
    for suspect in &record.suspects {
        lines.push(format!("suspect {}: {}", suspect.part(), suspect.reason));
        lines.extend(
            suspect
                .reproduce
                .iter()
                .map(|command| format!("  to see it again: {command}")),
        );
    }
    lines.iter().map(|line| one_line(line)).collect()
}

fn columns(table: &Table, has_headings: bool) -> String {
    let headings = Vec::from_iter(table.headings.iter().map(|&heading| heading.to_owned()));
    let is_headed = has_headings && !table.rows.is_empty();
    let lines = || {
        is_headed
            .then_some(&headings)
            .into_iter()
            .chain(&table.rows)
    };
    let width = |at: usize| {
        lines()
            .map(|cells| cells[at].len().min(MAX_WIDTH))
            .max()
            .unwrap_or(0)
    };
    let widths = Vec::from_iter((0..headings.len()).map(width));
    let (mut text, mut line) = (String::new(), String::new());
    for cells in lines() {
        line.clear();
        for (cell, width) in cells.iter().zip(&widths) {
            line += cell;
            line.extend(std::iter::repeat_n(
                ' ',
                2 + width.saturating_sub(cell.len()),
            ));
        }
        text += &one_line(&line);
    }
    text
}
