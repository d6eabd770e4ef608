//! nvbandwidth's `-j` document, laid out as its JSON library does it.

use gpoint::GPoint;
use serde_json::{Value, json};

use super::{BUILD, Format, Grid, Release, SMALL_BUFFERS, Style, device, driver, first_host};
use crate::output::View;
use crate::record::{Benchmark, Record, Severity};

pub struct Document(pub Style);

impl View for Document {
    fn ended(&mut self, record: &Record) -> String {
        let ((cuda, driver), host) = (driver(record), first_host(record));
        let gpus = record.gpus.iter().filter(|state| state.host == host);
        let gpus = gpus.map(|state| {
            format!(
                "{}: {}: ({host})",
                state.gpu.index,
                device(&state.name, &state.gpu)
            )
        });
        let mut document = json!({
            "CUDA Runtime Version": cuda,
            "Driver Version": driver,
            "GPU Device list": Vec::from_iter(gpus),
            "testcases": Vec::from_iter(record.benchmarks.iter().map(|benchmark| self.case(record, benchmark))),
        });
        add_version(&mut document, self.0.release);
        if self.0.release == Release::V0_11 {
            document["CUDA Driver API Version"] = cuda.into();
        }
        for (key, severity) in [("error", Severity::Error), ("warning", Severity::Warning)] {
            let findings = record
                .findings
                .iter()
                .filter(|finding| finding.severity == severity);
            let mut messages = Vec::from_iter(findings.map(|finding| finding.message.as_str()));
            messages.extend(
                (severity == Severity::Warning && self.0.small_buffers).then_some(SMALL_BUFFERS),
            );
            if !messages.is_empty() {
                document[key] = messages.join("; ").into();
            }
        }
        if self.0.format == Format::JsonInRecord {
            let mut both = json!(record);
            both["nvbandwidth"] = document;
            return format!("{both:#}\n");
        }
        wrapped(document)
    }
}

pub fn version(release: Release) -> String {
    let mut document = json!({});
    add_version(&mut document, release);
    wrapped(document)
}

fn add_version(document: &mut Value, release: Release) {
    document["git_version"] = BUILD.into();
    document["version"] = release.name().into();
    if release == Release::V0_11 {
        for (key, number) in [
            ("Version Major", 0),
            ("Version Minor", 11),
            ("Version Patch", 0),
        ] {
            document[key] = number.into();
        }
    }
}

fn wrapped(contents: Value) -> String {
    let mut document = json!({"nvbandwidth": contents});
    document.sort_all_objects();
    styled(&document, "") + "\n\n"
}

impl Document {
    fn case(&self, record: &Record, benchmark: &Benchmark) -> Value {
        let status = match &benchmark.summary {
            _ if benchmark.waived.is_some() => "Waived",
            _ if benchmark.copy().is_none_or(|case| case.index.is_none()) => "ERROR",
            Some(summary) if summary.failed_checks == 0 => "Passed",
            Some(_) => "ERROR",
            None => "Running",
        };
        let mut case = json!({"name": benchmark.name, "status": status});
        if let Some(reason) = &benchmark.waived {
            case["waiver_reason"] = reason.as_str().into();
        }
        let grids = Grid::all(record, benchmark, self.0.release);
        if let Some(last) = grids.last().filter(|_| status == "Passed") {
            let figure =
                |cell: &Option<f64>| cell.map_or("N/A".into(), |value| GPoint(value).to_string());
            let rows = grids.iter().flat_map(|grid| &grid.cells);
            case["bandwidth_matrix"] = rows
                .map(|row| Value::from_iter(row.iter().map(figure)))
                .collect();
            case["bandwidth_description"] = self.0.release.title(last.matrix).into();
            let statistics = ["sum", "min", "max", "average"]
                .into_iter()
                .zip(last.statistics());
            for (key, value) in statistics.take(if self.0.verbose { 4 } else { 1 }) {
                case[key] = value.into();
            }
        }
        case
    }
}

/// People read this document with grep too, so its line breaks and blanks are kept.
fn styled(value: &Value, indent: &str) -> String {
    let inner = format!("{indent}\t");
    let member = |(key, value): (&String, &Value)| {
        let text = styled(value, &inner);
        let gap = if text.contains('\n') {
            format!("\n{inner}")
        } else {
            String::new()
        };
        format!("{} : {gap}{text}", json!(key))
    };
    let (open, items, close) = match value {
        Value::Object(members) => ('{', Vec::from_iter(members.iter().map(member)), '}'),
        Value::Array(items) if !items.is_empty() => (
            '[',
            items.iter().map(|item| styled(item, &inner)).collect(),
            ']',
        ),
        _ => return value.to_string(),
    };
    format!(
        "{open}\n{inner}{}\n{indent}{close}",
        items.join(&format!(",\n{inner}"))
    )
}
