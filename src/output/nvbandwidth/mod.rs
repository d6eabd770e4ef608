//! nvbandwidth's three formats. They show rank 0's host; the Record has all hosts.

mod json;
mod perf;
mod text;

use super::View;
use crate::bench::memcpy::{CASES, TestCase};
use crate::record::{Benchmark, Gpu, Matrix, Record, Row};

const BUILD: &str = concat!("busbw-", env!("CARGO_PKG_VERSION"));
const SMALL_BUFFERS: &str =
    "NOTE: Buffers below the default of 512 MiB may not reach the peak rate.";
pub const INVALID_ARGUMENTS: &str = "ERROR: Invalid Arguments\n";

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub format: Format,
    pub release: Release,
    /// `-v`
    pub verbose: bool,
    /// `--perfFormatter`
    pub perf_lines: bool,
    pub small_buffers: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Json,
    /// The Record, with the contents of `Json` as one more key.
    JsonInRecord,
    Perf,
}

/// The release of nvbandwidth whose output is imitated. Parsers choose by the version line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Release {
    #[default]
    V0_8,
    V0_11,
}

impl Style {
    pub fn view(self) -> Box<dyn View> {
        match self.format {
            Format::Text => Box::new(text::Text(self)),
            Format::Json | Format::JsonInRecord => Box::new(json::Document(self)),
            Format::Perf => Box::new(perf::Lines),
        }
    }

    pub fn is_document(self) -> bool {
        matches!(self.format, Format::Json | Format::JsonInRecord)
    }

    /// For `--version`: the release whose layout the same flags would print.
    pub fn version(self) -> String {
        match self.format {
            Format::Json | Format::JsonInRecord => json::version(self.release),
            Format::Text | Format::Perf => self.release.version_lines(),
        }
    }

    pub fn list(self, indices: &[usize]) -> String {
        let entry = |&index: &usize| {
            let case = &CASES[index];
            format!("{index}, {}:\n\t{}\n\n", case.name, case.description())
        };
        format!(
            "{}\nIndex, Name:\n\tDescription\n=======================\n{}",
            self.release.version_lines(),
            String::from_iter(indices.iter().map(entry))
        )
    }
}

impl Release {
    fn name(self) -> &'static str {
        match self {
            Self::V0_8 => "v0.8",
            Self::V0_11 => "v0.11.0",
        }
    }

    fn version_lines(self) -> String {
        format!(
            "nvbandwidth Version: {}\nBuilt from Git version: {BUILD}\n",
            self.name()
        )
    }

    fn driver_lines(self, record: &Record) -> String {
        let (code, driver) = driver(record);
        let cuda = format!("{}.{} ({code})", code / 1000, code % 1000 / 10);
        let versions = match self {
            Self::V0_8 => format!("{code}\nCUDA Driver Version: {code}"),
            Self::V0_11 => format!("{cuda}\nCUDA Driver Version (API): {cuda}"),
        };
        format!("CUDA Runtime Version: {versions}\nDriver Version: {driver}\n")
    }

    /// From the Record's rate to the one that is printed.
    fn scale(self, benchmark: &Benchmark) -> f64 {
        let case = benchmark.copy().and_then(|case| CASES.get(case.index?));
        match self {
            Self::V0_11 if case.is_some_and(TestCase::is_local_copy) => 2.0,
            _ => 1.0,
        }
    }

    fn title(self, matrix: &Matrix) -> String {
        match self {
            Self::V0_8 => matrix.title.clone(),
            Self::V0_11 => matrix.title.replace("memcpy local", "memcpy CE local"),
        }
    }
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
    fn all(record: &Record, benchmark: &'a Benchmark, release: Release) -> Vec<Self> {
        let empty = |matrix: &'a Matrix| Self {
            matrix,
            cells: vec![vec![None; matrix.columns.len()]; matrix.rows.len()],
        };
        let mut grids = Vec::from_iter(
            benchmark
                .copy()
                .into_iter()
                .flat_map(|case| &case.matrices)
                .map(empty),
        );
        let scale = release.scale(benchmark);
        for (cell, row) in shown(record, benchmark).filter_map(|row| Some((row.cell()?, row))) {
            let place = grids
                .get_mut(cell.matrix)
                .and_then(|grid| grid.cells.get_mut(cell.row)?.get_mut(cell.column));
            place.into_iter().for_each(|place| {
                *place = row
                    .algbw_gb_s
                    .map(|rate| scale * rate)
                    .or(row.time_us.map(|us| us * 1e3))
            });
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
