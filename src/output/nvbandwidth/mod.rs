//! nvbandwidth's two formats. They show rank 0's host; the Record has all hosts.

mod json;
mod text;

use super::View;
use crate::bench::memcpy::CASES;
use crate::record::{Benchmark, Gpu, Matrix, Record, Row};

/// The release whose layout this is.
const VERSION: &str = "v0.8";
const BUILD: &str = concat!("busbw-", env!("CARGO_PKG_VERSION"));
const SMALL_BUFFERS: &str =
    "NOTE: Buffers below the default of 512 MiB may not reach the peak rate.";
pub const INVALID_ARGUMENTS: &str = "ERROR: Invalid Arguments\n";

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// `-j`
    pub json: bool,
    /// `-v`
    pub verbose: bool,
    /// `--perfFormatter`
    pub perf_lines: bool,
    pub small_buffers: bool,
}

impl Style {
    pub fn view(self) -> Box<dyn View> {
        if self.json {
            Box::new(json::Document(self))
        } else {
            Box::new(text::Text(self))
        }
    }
}

pub fn list() -> String {
    let cases = CASES
        .iter()
        .enumerate()
        .map(|(index, case)| format!("{index}, {}:\n\t{}\n\n", case.name, case.description()));
    format!(
        "{}Index, Name:\n\tDescription\n=======================\n{}",
        version_lines(),
        String::from_iter(cases)
    )
}

fn version_lines() -> String {
    format!("nvbandwidth Version: {VERSION}\nBuilt from Git version: {BUILD}\n\n")
}

fn driver(record: &Record) -> (u32, &str) {
    let versions = &record.versions.gpu;
    (
        versions.cuda.unwrap_or(0),
        versions.driver.as_deref().unwrap_or("unknown"),
    )
}

fn device(name: &str, gpu: &Gpu) -> String {
    format!("{name} ({:0>14})", gpu.pci)
}

fn first_host(record: &Record) -> &str {
    record.ranks.first().map_or("", |rank| &rank.host)
}

fn shown<'a>(record: &'a Record, benchmark: &'a Benchmark) -> impl Iterator<Item = &'a Row> {
    benchmark.rows.iter().filter(|row| {
        row.host
            .as_ref()
            .is_none_or(|host| host == first_host(record))
    })
}

/// A matrix with its figures, in GB/s or nanoseconds.
struct Grid<'a> {
    matrix: &'a Matrix,
    cells: Vec<Vec<Option<f64>>>,
}

impl<'a> Grid<'a> {
    fn all(record: &Record, benchmark: &'a Benchmark) -> Vec<Self> {
        let empty = |matrix: &'a Matrix| Self {
            matrix,
            cells: vec![vec![None; matrix.columns.len()]; matrix.rows.len()],
        };
        let mut grids = Vec::from_iter(
            benchmark
                .copy
                .iter()
                .flat_map(|case| &case.matrices)
                .map(empty),
        );
        for (cell, row) in shown(record, benchmark).filter_map(|row| Some((row.cell?, row))) {
            let place = grids
                .get_mut(cell.matrix)
                .and_then(|grid| grid.cells.get_mut(cell.row)?.get_mut(cell.column));
            place
                .into_iter()
                .for_each(|place| *place = row.algbw_gb_s.or(row.time_us.map(|us| us * 1e3)));
        }
        grids
    }

    /// The sum, least, greatest and mean of the cells that were measured.
    fn statistics(&self) -> [f64; 4] {
        let values = || self.cells.iter().flatten().flatten().copied();
        let sum = values().fold(0.0, |sum, value| sum + value);
        let [min, max] = [f64::min, f64::max].map(|pick| values().reduce(pick).unwrap_or(0.0));
        [sum, min, max, sum / values().count().max(1) as f64]
    }
}
