//! nvbandwidth's `-F perf`: a line for each cell.

use gpoint::GPoint;

use super::{Grid, Release, first_host};
use crate::output::{View, one_line};
use crate::record::{Benchmark, Record, Severity, Status};

const RELEASE: Release = Release::V0_11;

pub struct Lines;

impl View for Lines {
    fn placed(&mut self, record: &Record) -> String {
        let gpus = record
            .gpus
            .iter()
            .filter(|gpu| gpu.host == first_host(record));
        format!(
            "{}{}Devices: {}\n",
            RELEASE.version_lines(),
            RELEASE.driver_lines(record),
            gpus.count()
        )
    }

    fn finished(&mut self, record: &Record, benchmark: &Benchmark) -> String {
        let mut text = String::new();
        // Parsers would take the rate of a copy that went wrong for a result.
        if benchmark.rows.iter().any(|row| row.failed_checks > 0) {
            return text;
        }
        let is_latency = benchmark.copy().is_some_and(|case| case.is_latency);
        let (name, unit) = (&benchmark.name, if is_latency { "-ns" } else { "+GB/s" });
        for grid in Grid::all(record, benchmark, RELEASE) {
            for (row, cells) in grid.cells.iter().enumerate() {
                text.extend(cells.iter().enumerate().filter_map(|(column, &cell)| {
                    let value = GPoint(cell?);
                    Some(format!(
                        "&&&& PERF nvbandwidth/{name}/GPU{row}/GPU{column} {value} {unit}\n"
                    ))
                }));
            }
        }
        text
    }

    /// The last line agrees with the exit code.
    fn ended(&mut self, record: &Record) -> String {
        let errors = record
            .findings
            .iter()
            .filter(|finding| finding.severity == Severity::Error);
        let errors = errors.map(|finding| one_line(&format!("ERROR: {}", finding.message)));
        let outcome = match record.status {
            Status::Passed | Status::Inconclusive => "PASSED",
            _ => "FAILED",
        };
        format!(
            "{}&&&& nvbandwidth test {outcome}\n",
            String::from_iter(errors)
        )
    }
}
