//! The table of a family that has no layout of its own. Its columns come from the family's
//! description of its figures.

use super::{View, one_line};
use crate::record::{Benchmark, Record, Row, spelling};
use crate::verdict::figures::{case, number};

const LEAST_WIDTH: usize = 12;

pub struct FigureTable;

impl View for FigureTable {
    fn started(&mut self, _record: &Record, benchmark: &Benchmark) -> String {
        let name = &benchmark.name;
        if let Some(reason) = &benchmark.waived {
            return one_line(&format!("# {name} is waived: {reason}"));
        }
        let (backend, ranks) = (spelling(benchmark.backend), benchmark.group_size);
        let headings = headings(benchmark).map(String::from);
        one_line(&format!("# {name} through {backend}, {ranks} rank(s)"))
            + &line('#', benchmark, headings, "Case")
    }

    fn row(&mut self, benchmark: &Benchmark, row: &Row) -> String {
        let figures = benchmark.description().figures.iter();
        let cells = [Some(row.bytes.to_string())]
            .into_iter()
            .chain(figures.map(|figure| (figure.read)(row).map(number)))
            .chain([row.wrong.map(|wrong| wrong.to_string())])
            .map(|cell| cell.unwrap_or("N/A".into()));
        let parts = [
            row.host.clone(),
            Some(case(benchmark, row)).filter(|case| !case.is_empty()),
            row.in_place.then(|| "in place".into()),
        ];
        let name = Vec::from_iter(parts.into_iter().flatten()).join(", ");
        line(' ', benchmark, cells, &name)
    }

    fn ended(&mut self, record: &Record) -> String {
        format!("# Result: {}\n", spelling(record.status))
    }
}

fn headings(benchmark: &Benchmark) -> impl Iterator<Item = &'static str> {
    let figures = benchmark.description().figures.iter();
    ["Bytes"]
        .into_iter()
        .chain(figures.map(|figure| figure.heading))
        .chain(["Wrong"])
}

/// The case comes last, because rows are printed before the longest one is known.
fn line(
    mark: char,
    benchmark: &Benchmark,
    cells: impl Iterator<Item = String>,
    case: &str,
) -> String {
    let mut text = String::from(mark);
    for (cell, heading) in cells.zip(headings(benchmark)) {
        let width = heading.len().max(LEAST_WIDTH);
        text += &format!(" {cell:>width$}");
    }
    one_line(&format!("{text}  {case}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::fixtures;

    #[test]
    fn each_described_figure_has_a_column() {
        let record = fixtures::new_family(30);
        let benchmark = &record.benchmarks[0];
        let text = FigureTable.started(&record, benchmark)
            + &FigureTable.row(benchmark, &benchmark.rows[0])
            + &FigureTable.ended(&record);
        let expected = [
            "# storage through cpu, 1 rank(s)",
            "#        Bytes      Time us         GB/s    Jitter us        Wrong  Case",
            "       1048576          100           10           30          N/A  depth 4",
            "# Result: passed",
        ];
        assert_eq!(Vec::from_iter(text.lines()), expected);
    }
}
