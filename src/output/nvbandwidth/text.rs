//! nvbandwidth's text. One of its parsers reads every line after `Running` as figures, so there
//! are no others.

use super::{Grid, SMALL_BUFFERS, Style, device, driver, first_host, shown, version_lines};
use crate::output::{View, one_line};
use crate::record::{Benchmark, End, Record, Row, Status};

pub struct Text(pub Style);

impl View for Text {
    fn placed(&mut self, record: &Record) -> String {
        let mut text = version_lines();
        let has_processes = record.ranks.iter().any(|rank| rank.process > 0);
        if let Some(mpi) = record.versions.mpi.as_ref().filter(|_| has_processes) {
            text += &format!("MPI version: {mpi}\n");
        }
        if self.0.small_buffers {
            text += &format!("{SMALL_BUFFERS}\n");
        }
        let (cuda, driver) = driver(record);
        text += &format!(
            "CUDA Runtime Version: {cuda}\nCUDA Driver Version: {cuda}\nDriver Version: {driver}\n\n"
        );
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
        match benchmark.copy.as_ref().and_then(|case| case.index) {
            None if name.parse::<i64>().is_ok() => {
                one_line(&format!("ERROR: Testcase index {name} out of bound!"))
            }
            None => one_line(&format!("ERROR: Testcase {name} not found!")),
            Some(_) if benchmark.waived.is_some() => "Waived: \n".into(),
            Some(_) => format!("Running {name}.\n"),
        }
    }

    fn finished(&mut self, record: &Record, benchmark: &Benchmark) -> String {
        // Parsers would take the rate of a copy that went wrong for a result.
        if let Some(row) = benchmark.rows.iter().find(|row| row.failed_checks > 0) {
            return format!(
                " Invalid value when checking the pattern at {}\n\n",
                end(&row.dst)
            );
        }
        let mut text = String::from_iter(
            shown(record, benchmark)
                .filter(|_| self.0.verbose)
                .map(samples),
        );
        for grid in Grid::all(record, benchmark) {
            let (name, [sum, min, max, mean]) = (&grid.matrix.name, grid.statistics());
            text += &table(&grid);
            text += &match benchmark.copy.as_ref().is_some_and(|case| case.is_latency) {
                true if self.0.perf_lines => format!("&&&& PERF {name} {sum:.2} -ns\n"),
                false if self.0.perf_lines => format!("&&&& PERF {name} {sum:.2} +GB/s\n"),
                _ => format!("SUM {name} {sum:.2}\n"),
            };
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

fn table(Grid { matrix, cells }: &Grid) -> String {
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
        matrix.title,
        line("", matrix.columns.clone()),
        String::from_iter(rows)
    )
}

fn samples(row: &Row) -> String {
    let samples = row
        .spread
        .iter()
        .filter(|_| row.algbw_gb_s.is_some())
        .flat_map(|spread| &spread.samples);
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
