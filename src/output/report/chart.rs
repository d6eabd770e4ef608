//! busbw and time against size. No text from a result goes into a drawing: the page has the legend.

use std::collections::HashMap;
use std::io;

use plotters::prelude::*;

use super::{Run, by_size};
use crate::record::{Benchmark, ScopeKind};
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

/// The like benchmarks of all runs.
pub struct Sweeps {
    pub title: String,
    pub curves: Vec<Curve>,
    /// Before all but the slowest and the fastest were left out.
    pub count: usize,
}

pub struct Curve {
    pub name: String,
    pub ideal_gb_s: Option<f64>,
    /// By the size's logarithm to base 2.
    rates: Vec<(f64, f64)>,
    /// The same, with the time's to base 10.
    times: Vec<(f64, f64)>,
}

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
    for Sweeps { curves, .. } in all.iter_mut().filter(|own| own.count > COLOURS.len()) {
        curves.sort_by(|a, b| a.speed().total_cmp(&b.speed()));
        curves.drain(COLOURS.len() - 1..curves.len() - 1);
    }
    all
}

fn title(benchmark: &Benchmark) -> String {
    let scope = match benchmark.scope_kind() {
        // A log's runs are to be seen together, wherever each was.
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
        let sizes = by_size(benchmark);
        // From the largest size down, since that is the one that is judged.
        let stride = sizes.len().div_ceil(MAX_POINTS).max(1);
        let points = || {
            sizes
                .iter()
                .rev()
                .step_by(stride)
                .map(|&(bytes, rate, time)| ((bytes as f64).log2(), rate, time))
        };
        let is_drawn = benchmark.is_collective()
            || (sizes.len() > 1 && figures::port_rates(benchmark).is_empty());
        (is_drawn && !sizes.is_empty()).then(|| Self {
            name,
            ideal_gb_s: figures::ideal(benchmark),
            rates: points()
                .filter_map(|(x, rate, _)| Some((x, rate?)))
                .collect(),
            times: points()
                .filter_map(|(x, _, us)| Some((x, us.filter(|&us| us > 0.0)?.log10())))
                .collect(),
        })
    }

    fn speed(&self) -> f64 {
        let by_time = self.times.last().map(|point| -point.1);
        self.rates
            .first()
            .map(|point| point.1)
            .or(by_time)
            .unwrap_or(0.0)
    }
}

impl Sweeps {
    /// An SVG element, if there is anything to draw.
    pub fn rates(&self) -> io::Result<Option<String>> {
        let ideals = self.curves.iter().filter_map(|curve| curve.ideal_gb_s);
        let rates = self
            .curves
            .iter()
            .flat_map(|curve| &curve.rates)
            .map(|point| point.1);
        let top = ideals.chain(rates).fold(1e-3, f64::max).min(1e12);
        self.draw(
            |curve| (&curve.rates, curve.ideal_gb_s),
            [0.0, 1.08 * top],
            false,
        )
    }

    pub fn times(&self) -> io::Result<Option<String>> {
        let times = || {
            self.curves
                .iter()
                .flat_map(|curve| &curve.times)
                .map(|point| point.1)
        };
        let (low, high) = (
            times().fold(f64::MAX, f64::min),
            times().fold(f64::MIN, f64::max),
        );
        self.draw(
            |curve| (&curve.times, None),
            [low.floor(), high.floor() + 1.0],
            true,
        )
    }

    fn draw(
        &self,
        series: Series,
        [bottom, top]: [f64; 2],
        is_time: bool,
    ) -> io::Result<Option<String>> {
        let sizes = || {
            self.curves
                .iter()
                .flat_map(|curve| series(curve).0)
                .map(|point| point.0)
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
                .y_desc(if is_time { "time (us)" } else { "busbw (GB/s)" })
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
                let (points, ideal) = series(curve);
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

/// A curve's points, and the level of its dashed line.
type Series = fn(&Curve) -> (&Vec<(f64, f64)>, Option<f64>);
