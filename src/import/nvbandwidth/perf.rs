//! nvbandwidth's `-F perf`, which has a line for each cell and nothing of the matrices' shapes.

use super::{Grid, ParsedCase, Run};
use crate::bench::memcpy::CASES;
use crate::import::builder::RecordBuilder;
use crate::import::figure;

/// More than any NVLink domain has. One line can call for a square of this side.
const MAX_SIDE: usize = 1024;

/// The cells of the latest case.
#[derive(Default)]
pub struct Cells {
    name: String,
    is_latency: bool,
    /// For each matrix, in order: row and column, and the figure.
    matrices: Vec<Vec<([usize; 2], f64)>>,
}

impl Run {
    /// `CASE/GPUi/GPUj VALUE UNIT`
    pub(super) fn add_perf_cell(&mut self, text: &str, builder: &mut RecordBuilder) -> Option<()> {
        let [name, row, column, value, unit] = Vec::from_iter(text.split(['/', ' ']).take(5))[..]
        else {
            return None;
        };
        let number = |word: &str| {
            word.strip_prefix("GPU")?
                .parse()
                .ok()
                .filter(|&number| number < MAX_SIDE)
        };
        let (place, value) = ([number(row)?, number(column)?], figure(value)??);
        // The line was split at slashes, which also split `GB/s`.
        let is_latency = ["+GB", "-ns"].iter().position(|&known| known == unit)? == 1;

        // A matrix ends where the places start again, and only a duplex case has three.
        let latest = self.perf.matrices.last().and_then(|cells| cells.last());
        let starts_matrix = latest.is_none_or(|(before, _)| place <= *before);
        let is_duplex = name.contains("device_to_device_bidirectional");
        let is_full = self.perf.matrices.len() == if is_duplex { 3 } else { 1 };
        if name != self.perf.name || (starts_matrix && is_full) {
            self.end_perf_case(builder);
            (self.perf.name, self.perf.is_latency) = (name.into(), is_latency);
        }
        if starts_matrix || self.perf.matrices.is_empty() {
            self.perf.matrices.push(Vec::new());
        }
        builder.items += 1;
        self.perf.matrices.last_mut()?.push((place, value));
        Some(())
    }

    pub(super) fn end_perf_case(&mut self, builder: &mut RecordBuilder) {
        let Cells {
            name,
            is_latency,
            matrices,
        } = std::mem::take(&mut self.perf);
        let places = || matrices.iter().flatten().map(|(place, _)| place);
        let extent = |axis: usize| places().map(|place| place[axis] + 1).max();
        let (Some(rows), Some(columns)) = (extent(0), extent(1)) else {
            return;
        };
        let case = CASES.iter().find(|case| case.name == name);
        let numbers = Vec::from_iter(0..rows.max(columns));
        let mut known = case.into_iter().flat_map(|case| case.matrices(&numbers));
        let labels = |count| Vec::from_iter((0..count).map(|number: usize| number.to_string()));
        let grid = |cells: Vec<([usize; 2], f64)>| {
            let mut grid = Grid::new(if is_latency {
                "latency (ns)"
            } else {
                "bandwidth (GB/s)"
            });
            match known
                .next()
                .filter(|matrix| matrix.rows.len() >= rows && matrix.columns.len() >= columns)
            {
                Some(matrix) => grid.matrix = matrix,
                None => {
                    grid.matrix.name = name.clone();
                    (grid.matrix.rows, grid.matrix.columns) = (labels(rows), labels(columns));
                }
            }
            let (rows, columns) = (grid.matrix.rows.len(), grid.matrix.columns.len());
            builder.items += rows * columns - cells.len();
            grid.cells = vec![vec![None; columns]; rows];
            for ([row, column], value) in cells {
                grid.cells[row][column] = Some(value);
            }
            grid
        };
        let grids = matrices.into_iter().map(grid).collect();
        self.cases.push(ParsedCase {
            name,
            waived: None,
            grids,
        });
    }
}
