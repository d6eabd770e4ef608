//! nvbandwidth's text. One of its parsers reads every line after `Running` as figures, so there
//! are no others.

use super::{Grid, Release, SMALL_BUFFERS, Style, device, first_host, shown};
use crate::measure::stats;
use crate::output::{View, one_line};
use crate::record::{Benchmark, End, Record, Row, Status};

/// With fewer, nvbandwidth gives no coefficient of variation.
const LEAST_SAMPLES: usize = 3;

pub struct Text(pub Style);

impl View for Text {
    fn placed(&mut self, record: &Record) -> String {
        let mut text = self.0.release.version_lines() + "\n";
        let has_processes = record.ranks.iter().any(|rank| rank.process > 0);
        if let Some(mpi) = record.versions.mpi.as_ref().filter(|_| has_processes) {
            text += &format!("MPI version: {mpi}\n");
        }
        if self.0.small_buffers {
            text += &format!("{SMALL_BUFFERS}\n");
        }
        text += &(self.0.release.driver_lines(record) + "\n");
        if !has_processes {
            text += &one_line(first_host(record));
        }
        let width = record.ranks.len().saturating_sub(1).to_string().len();
        for rank in &record.ranks {
            let gpu = rank
                .gpu
                .as_ref()
                .map(|gpu| format!("{}: {}", gpu.index, device(&rank.device, gpu)));
            if has_processes {
                let gpu = gpu.map_or(rank.device.clone(), |gpu| format!("device {gpu}"));
                text += &one_line(&format!(
                    "Process {:width$} ({}): {gpu}",
                    rank.rank, rank.host
                ));
            } else if let Some(gpu) = gpu {
                text += &one_line(&format!("Device {gpu}"));
            }
        }
        text + "\n"
    }

    fn started(&mut self, _record: &Record, benchmark: &Benchmark) -> String {
        let name = &benchmark.name;
        let is_known = benchmark.copy().is_some_and(|case| case.index.is_some());
        let label = match self.0.release {
            Release::V0_8 => String::new(),
            Release::V0_11 => format!(" {name}"),
        };
        one_line(&match (&benchmark.waived, self.0.release) {
            _ if !is_known && name.parse::<i64>().is_ok() => {
                format!("ERROR{label}: Testcase index {name} out of bound!")
            }
            _ if !is_known => format!("ERROR{label}: Testcase {name} not found!"),
            (Some(_), Release::V0_8) => return "Waived: \n".into(),
            (Some(reason), Release::V0_11) => format!("Waived {name}: {reason}"),
            (None, _) => format!("Running {name}."),
        })
    }

    fn finished(&mut self, record: &Record, benchmark: &Benchmark) -> String {
        // Parsers would take the rate of a copy that went wrong for a result.
        if let Some(row) = benchmark.rows.iter().find(|row| row.failed_checks > 0) {
            return format!(
                " Invalid value when checking the pattern at {}\n\n",
                end(&row.dst)
            );
        }
        let release = self.0.release;
        let mut text = String::from_iter(
            shown(record, benchmark)
                .filter(|_| self.0.verbose)
                .map(|row| samples(row, release.scale(benchmark))),
        );
        let grids = Grid::all(record, benchmark, release);
        let variation = shown(record, benchmark)
            .filter_map(variation)
            .reduce(f64::max);
        for (index, grid) in grids.iter().enumerate() {
            let (name, [sum, min, max, mean]) = (&grid.matrix.name, grid.statistics());
            text += &table(grid, release);
            text += &match benchmark.copy().is_some_and(|case| case.is_latency) {
                true if self.0.perf_lines => format!("&&&& PERF {name} {sum:.2} -ns\n"),
                false if self.0.perf_lines => format!("&&&& PERF {name} {sum:.2} +GB/s\n"),
                _ => format!("SUM {name} {sum:.2}\n"),
            };
            if let Some(worst) = variation.filter(|_| index + 1 == grids.len()) {
                text += &format!("COEFFICIENT_OF_VARIATION {name} {worst:.2}\n");
            }
            if self.0.verbose {
                text +=
                    &format!("MIN {name} {min:.2}\nMAX {name} {max:.2}\nAVG {name} {mean:.2}\n");
            }
            text += "\n";
        }
        text
    }

    fn ended(&mut self, record: &Record) -> String {
        match record.status {
            Status::Aborted => String::new(),
            _ => "NOTE: The reported results are those of this machine as it is set up now.\n\
                  Drivers, clocks and topology all bear upon them.\n\n"
                .into(),
        }
    }
}

/// The sample standard deviation, over the mean.
fn variation(row: &Row) -> Option<f64> {
    let spread = row
        .spread
        .as_ref()
        .filter(|spread| spread.samples.len() >= LEAST_SAMPLES)?;
    let count = spread.samples.len() as f64;
    Some(spread.stdev * (count / (count - 1.0)).sqrt() / stats::mean(&spread.samples))
}

fn table(Grid { matrix, cells }: &Grid, release: Release) -> String {
    let width = matrix.rows.iter().map(String::len).fold(2, usize::max);
    let line = |label: &str, cells: Vec<String>| {
        format!(
            "{label:>width$}{}\n",
            String::from_iter(cells.iter().map(|cell| format!(" {cell:>9}")))
        )
    };
    let figure = |cell: &Option<f64>| cell.map_or("N/A".into(), |value| format!("{value:.2}"));
    let rows = matrix
        .rows
        .iter()
        .zip(cells)
        .map(|(label, row)| line(label, row.iter().map(figure).collect()));
    format!(
        "{}\n{}{}\n",
        release.title(matrix),
        line("", matrix.columns.clone()),
        String::from_iter(rows)
    )
}

fn samples(row: &Row, scale: f64) -> String {
    let samples = row
        .spread
        .iter()
        .filter(|_| row.algbw_gb_s.is_some())
        .flat_map(|spread| &spread.samples)
        .map(|rate| scale * rate);
    let line = |(number, rate)| {
        format!(
            "\tSample {number}: {} -> {}: {rate:.2} GB/s\n",
            end(&row.src),
            end(&row.dst)
        )
    };
    samples.enumerate().map(line).collect()
}

fn end(end: &Option<End>) -> String {
    match end {
        Some(End::Rank(rank)) => format!("Multinode node {rank}"),
        Some(End::Part(name)) => name
            .replace("gpu", "Device ")
            .replace("numa", "Host node ")
            .replace("host", "Host")
            .replace("all", "All"),
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Backend, Cell, CopyCase, CopyRow, CopySettings, Details, Family};

    #[test]
    fn the_variation_is_the_worst_cells_and_needs_three_samples() {
        let last_line = |cells: [&[f64]; 2]| {
            let row = |(column, samples): (usize, &[f64])| Row {
                details: Details::Copy(CopyRow {
                    cell: Cell {
                        column,
                        ..Cell::default()
                    },
                    method: None,
                }),
                spread: Some(stats::spread(samples.into())),
                ..Row::default()
            };
            let case = CopyCase {
                index: Some(0),
                settings: CopySettings::default(),
                is_latency: false,
                matrices: crate::bench::memcpy::CASES[0].matrices(&[0, 1]),
            };
            let benchmark = Benchmark {
                rows: cells.into_iter().enumerate().map(row).collect(),
                ..Benchmark::new("", Family::copies("", case), Backend::Cuda, 1)
            };
            let text = Text(Style::default()).finished(&Record::default(), &benchmark);
            text.trim_end().lines().last().unwrap().to_owned()
        };
        assert_eq!(
            last_line([&[99.0, 100.0, 101.0], &[40.0, 50.0, 60.0]]),
            "COEFFICIENT_OF_VARIATION host_to_device_memcpy_ce 0.20"
        );
        assert!(last_line([&[99.0, 101.0], &[40.0, 60.0]]).starts_with("SUM "));
    }
}
