//! nvbandwidth's `-j` document.

use serde::Deserialize;

use super::{Grid, ParsedCase, Run, WAIVED, gpu_at};
use crate::import::builder::RecordBuilder;
use crate::import::figure;
use crate::record::{Code, Rank};

#[derive(Deserialize)]
pub struct Document {
    nvbandwidth: Contents,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Contents {
    #[serde(rename = "CUDA Runtime Version")]
    cuda: Option<u32>,
    #[serde(rename = "CUDA Driver API Version")]
    driver_cuda: Option<u32>,
    #[serde(rename = "Driver Version")]
    driver: Option<String>,
    #[serde(rename = "GPU Device list")]
    devices: Vec<String>,
    error: Option<String>,
    warning: Option<String>,
    version: Option<String>,
    testcases: Vec<Testcase>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Testcase {
    name: String,
    status: String,
    waiver_reason: Option<String>,
    bandwidth_description: String,
    bandwidth_matrix: Vec<Vec<String>>,
    sum: Option<f64>,
}

pub fn read(document: Document, line: u64, builder: &mut RecordBuilder) {
    let contents = document.nvbandwidth;
    let mut run = Run {
        ranks: contents
            .devices
            .iter()
            .filter_map(|entry| device(entry))
            .collect(),
        ..Run::default()
    };
    (run.imported.line, run.imported.version) = (line, contents.version);
    let versions = &mut builder.record.versions.gpu;
    (versions.cuda, versions.driver) = (contents.driver_cuda.or(contents.cuda), contents.driver);
    if let Some(error) = contents.error {
        builder.failed(line, &error);
    }
    if let Some(warning) = contents.warning {
        builder.warn(
            Code::ToolWarning,
            warning,
            "This warning is from nvbandwidth.",
        );
    }
    for testcase in contents.testcases {
        let (name, status) = (&testcase.name, testcase.status.to_lowercase());
        let mut case = ParsedCase {
            name: name.clone(),
            waived: (status == "waived")
                .then(|| testcase.waiver_reason.as_deref().unwrap_or(WAIVED).into()),
            grids: Vec::new(),
        };
        match &status[..] {
            "waived" => {}
            "running" => run.is_cut_short = true,
            "passed" => match grids(&testcase, builder) {
                Some(grids) => case.grids = grids,
                None => builder.damaged(format!("the matrix of {name} cannot be read"), None),
            },
            _ => builder.failed(line, &format!("{name}: {status}")),
        }
        builder.items += 1 + testcase
            .bandwidth_matrix
            .iter()
            .map(Vec::len)
            .sum::<usize>();
        run.cases.push(case);
    }
    run.close(builder);
}

/// `0: NAME (PCI): (HOST)`. Old releases have no host.
fn device(text: &str) -> Option<Rank> {
    let (index, rest) = text.split_once(": ")?;
    let (device, host) = rest.rsplit_once(": (").unwrap_or((rest, ""));
    gpu_at(host.trim_end_matches(')'), index, device)
}

/// A case that copies both ways has three matrices, one below the other, and describes the last.
fn grids(case: &Testcase, builder: &mut RecordBuilder) -> Option<Vec<Grid>> {
    let (rows, title) = (&case.bandwidth_matrix, &case.bandwidth_description);
    let width = rows.first()?.len();
    let verb = if case.name.contains("write") {
        "Write"
    } else {
        "Read"
    };
    let parts = match title.contains("Total") && rows.len() == 3 * width {
        true => vec![format!("{verb}1"), format!("{verb}2"), "Total".into()],
        false => vec![String::new()],
    };
    let labels = |count| Vec::from_iter((0..count).map(|at: usize| at.to_string()));
    let cells = |row: &Vec<String>| {
        let cells = Option::<Vec<_>>::from_iter(row.iter().map(|word| figure(word)));
        cells.filter(|cells| cells.len() == width && width > 0)
    };
    let grid = |(rows, part): (&[Vec<String>], &String)| {
        let mut grid = Grid::new(title);
        grid.matrix.name = case.name.clone();
        if !part.is_empty() {
            grid.matrix.title = title.replace("Total", part);
            grid.matrix.name += &format!("_{}", part.to_lowercase());
        }
        (grid.matrix.rows, grid.matrix.columns) = (labels(rows.len()), labels(width));
        grid.cells = rows.iter().map(cells).collect::<Option<_>>()?;
        Some(grid)
    };
    let stacked = rows.chunks(rows.len() / parts.len()).zip(&parts);
    let grids: Vec<Grid> = stacked.map(grid).collect::<Option<_>>()?;
    if let Some(sum) = case.sum {
        grids.last()?.check_sum(sum, builder);
    }
    Some(grids)
}
