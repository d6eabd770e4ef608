//! Each figure against size. No text from a result goes into a drawing: the page has the legend.

use std::collections::{HashMap, HashSet};
use std::io;

use plotters::prelude::*;

use super::{Run, by_size};
use crate::record::{Benchmark, Better, Figure, Role, ScopeKind};
use crate::verdict::figures::{self, number, size};

/// Okabe and Ito's colours, which those who are colour-blind can tell apart.
pub const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const MAX_POINTS: usize = 512;

/// The benchmarks of all runs that have the same title, and so share a chart.
pub struct Sweeps {
    pub title: String,
    pub curves: Vec<Curve>,
    /// How many curves there were. If there are too many to draw, only the slowest ones and the
    /// fastest one are kept.
    pub count: usize,
}

pub struct Curve {
    pub name: String,
    pub ideal_gb_s: Option<f64>,
    series: Vec<Series>,
}

/// One figure of one benchmark.
struct Series {
    figure: &'static Figure,
    /// The size's logarithm to base 2, and the value. A latency is its logarithm to base 10.
    points: Vec<(f64, f64)>,
    /// The level of its dashed line.
    ideal: Option<f64>,
}

/// The figures that get a chart, in the order of the charts.
const CHARTED: [Role; 3] = [Role::Rate, Role::Latency, Role::Independent];

pub fn sweeps(runs: &[Run]) -> Vec<Sweeps> {
    let (mut all, mut places) = (Vec::<Sweeps>::new(), HashMap::new());
    for run in runs {
        for (benchmark, label) in run.record.benchmarks.iter().zip(run.record.labels()) {
            let name = if runs.len() > 1 {
                format!("{}: {label}", run.name)
            } else {
                label
            };
            let Some(curve) = Curve::new(name, benchmark) else {
                continue;
            };
            let at = *places.entry(title(benchmark)).or_insert_with_key(|title| {
                all.push(Sweeps {
                    title: title.clone(),
                    curves: Vec::new(),
                    count: 0,
                });
                all.len() - 1
            });
            all[at].curves.push(curve);
            all[at].count += 1;
        }
    }
    for Sweeps { curves, .. } in all.iter_mut().filter(|sweeps| sweeps.count > COLOURS.len()) {
        curves.sort_by(|a, b| a.speed().total_cmp(&b.speed()));
        curves.drain(COLOURS.len() - 1..curves.len() - 1);
    }
    all
}

fn title(benchmark: &Benchmark) -> String {
    let scope = match benchmark.scope_kind() {
        // The runs of an imported log share a chart, whichever hosts they ran on.
        _ if benchmark.imported.is_some() => "",
        ScopeKind::Node => " in each node",
        ScopeKind::Rail => " over each rail",
        ScopeKind::Job => "",
    };
    let wire = if benchmark.is_network_only() {
        ", NICs only"
    } else {
        ""
    };
    format!("{}{scope}{wire}", benchmark.name)
}

impl Curve {
    fn new(name: String, benchmark: &Benchmark) -> Option<Self> {
        let description = benchmark.description();
        let least_sizes = if benchmark.is_collective() { 1 } else { 2 };
        let figures = CHARTED
            .into_iter()
            .flat_map(|role| description.figures_with(role));
        let series = Vec::from_iter(
            figures.filter_map(|figure| Series::new(benchmark, figure, least_sizes)),
        );
        let is_drawn = !series.is_empty() && figures::port_rates(benchmark).is_empty();
        is_drawn.then(|| Self {
            name,
            ideal_gb_s: figures::ideal(benchmark),
            series,
        })
    }

    fn series_of(&self, figure: &Figure) -> Option<&Series> {
        self.series
            .iter()
            .find(|series| series.figure.key == figure.key)
    }

    /// For sorting the curves: higher is better. It comes from the first figure that has points.
    fn speed(&self) -> f64 {
        let speed = |series: &Series| match series.figure.better {
            Better::Higher => series.points.first().map(|point| point.1),
            Better::Lower => series.points.last().map(|point| -point.1),
        };
        self.series.iter().find_map(speed).unwrap_or(0.0)
    }
}

impl Series {
    fn new(benchmark: &Benchmark, figure: &'static Figure, least_sizes: usize) -> Option<Self> {
        let sizes = by_size(benchmark, figure);
        let scaled = |value: f64| match figure.role {
            Role::Latency => (value > 0.0).then(|| value.log10()),
            _ => Some(value),
        };
        // Start from the largest size, so that the size that is judged is never skipped.
        let stride = sizes.len().div_ceil(MAX_POINTS).max(1);
        let points = sizes.iter().rev().step_by(stride);
        let points =
            points.filter_map(|(&bytes, &value)| Some(((bytes as f64).log2(), scaled(value?)?)));
        (sizes.len() >= least_sizes).then(|| Self {
            figure,
            points: points.collect(),
            ideal: (figure.ideal)(benchmark).and_then(scaled),
        })
    }
}

impl Sweeps {
    /// An SVG element for each figure that has anything to draw.
    pub fn drawings(&self) -> io::Result<Vec<String>> {
        let all = || self.curves.iter().flat_map(|curve| &curve.series);
        let (mut drawings, mut drawn) = (Vec::new(), HashSet::new());
        for role in CHARTED {
            for Series { figure, .. } in all().filter(|series| series.figure.role == role) {
                if drawn.insert(figure.key) {
                    drawings.extend(self.draw(figure)?);
                }
            }
        }
        Ok(drawings)
    }

    fn draw(&self, figure: &Figure) -> io::Result<Option<String>> {
        let all = || {
            self.curves
                .iter()
                .filter_map(|curve| curve.series_of(figure))
        };
        let sizes = || all().flat_map(|series| &series.points).map(|point| point.0);
        let values = || {
            let points = all().flat_map(|series| &series.points).map(|point| point.1);
            all().filter_map(|series| series.ideal).chain(points)
        };
        let is_time = figure.role == Role::Latency;
        let (bottom, top) = if is_time {
            let (low, high) = (
                values().fold(f64::MAX, f64::min),
                values().fold(f64::MIN, f64::max),
            );
            (low.floor(), high.floor() + 1.0)
        } else {
            (0.0, 1.08 * values().fold(1e-3, f64::max).min(1e12))
        };
        let Some((left, right)) = sizes().reduce(f64::min).zip(sizes().reduce(f64::max)) else {
            return Ok(None);
        };
        let (left, right) = (left - 0.5, right + 0.5);
        let mut svg = String::new();
        let mut plot = || -> Result<(), DrawingAreaErrorKind<io::Error>> {
            let area = SVGBackend::with_string(&mut svg, (560, 310)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(10)
                .margin_right(24)
                .x_label_area_size(40)
                .y_label_area_size(62)
                .build_cartesian_2d(left..right, bottom..top)?;
            let whole = |value: f64, text: String| {
                if value.fract() == 0.0 {
                    text
                } else {
                    String::new()
                }
            };
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(BLACK.mix(0.08))
                .label_style(("sans-serif", 15))
                .x_labels(8)
                .y_labels(8)
                .x_desc("size")
                .y_desc(format!("{} ({})", figure.key, figure.unit.symbol))
                .x_label_formatter(&|&x| whole(x, size(x.exp2() as usize)))
                .y_label_formatter(&|&y| {
                    if is_time {
                        whole(y, number(10f64.powf(y)))
                    } else {
                        number(y)
                    }
                })
                .draw()?;
            for (curve, colour) in self.curves.iter().zip(COLOURS) {
                let series = curve.series_of(figure);
                let points = series.map_or(&[][..], |series| &series.points);
                let ideal = series.and_then(|series| series.ideal);
                chart.draw_series(
                    LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2))
                        .point_size(2),
                )?;
                let line = ideal
                    .into_iter()
                    .flat_map(|ideal| [(left, ideal), (right, ideal)]);
                chart.draw_series(DashedLineSeries::new(line, 6, 5, colour.stroke_width(1)))?;
            }
            area.present()
        };
        plot().map_err(io::Error::other)?;
        Ok(Some(svg))
    }
}
