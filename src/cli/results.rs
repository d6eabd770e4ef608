//! The flags of the commands that read results, and the file of rules that stands for them.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use serde::Deserialize;

use super::output::{Format, OutputFlags, ends_in};
use super::values::{one_of, size};
use crate::error::{ErrorKind, Result};
use crate::import::COLLECTIVES;
use crate::output::report::Kind;
use crate::record::{ScopeKind, Wire};
use crate::run::commands::offline::{self, Request, Task};
use crate::verdict::check::{Bound, Limit, Rules};
use crate::verdict::{compare, platforms};

const RULES: &str = "Rules";
const MAX_RULES_BYTES: u64 = 1 << 20;

type Parsed<T> = std::result::Result<T, String>;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Read the output of nccl-tests, nvbandwidth or DeepEP V2 into a Record
    Import {
        /// The log, or - for standard input
        log: PathBuf,
        #[command(flatten)]
        naming: Naming,
        #[command(flatten)]
        output: OutputFlags,
    },
    /// Pass or fail a result; with no rule, by the rates that its links should give
    Check {
        /// A Record, another tool's log, or - for standard input
        result: PathBuf,
        #[command(flatten)]
        naming: Naming,
        #[command(flatten)]
        output: OutputFlags,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// Say for each size whether a run is better or worse than an earlier one
    Compare {
        old: PathBuf,
        new: PathBuf,
        /// A smaller fall is no regression [default: 5%]
        #[arg(long, value_name = "PERCENT", value_parser = percent)]
        tolerance: Option<f64>,
        #[command(flatten)]
        naming: Naming,
        #[arg(long, default_value = "table", ignore_case = true)]
        format: Format,
    },
    /// Write results as a page, a table, test results or metrics
    Report {
        /// Records, other tools' logs, or - for standard input
        #[arg(required = true, value_name = "RESULT")]
        results: Vec<PathBuf>,
        /// Ends in .html, .md, .csv, .xml (JUnit) or .prom (Prometheus); may be repeated
        #[arg(short, long, required = true, value_name = "FILE")]
        output: Vec<PathBuf>,
        #[command(flatten)]
        naming: Naming,
        #[command(flatten)]
        rules: RuleFlags,
    },
}

#[derive(Debug, Args)]
pub struct Naming {
    /// The collective, where an old log of nccl-tests does not tell
    #[arg(long, value_name = "NAME", value_parser = one_of(&COLLECTIVES))]
    collective: Option<&'static str>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = RULES)]
pub struct RuleFlags {
    /// The least busbw at the largest size
    #[arg(long, value_name = "GB/S", value_parser = number(positive))]
    min_busbw: Option<f64>,
    /// The longest time at the smallest size
    #[arg(long, value_name = "US", value_parser = number(positive))]
    max_latency_us: Option<f64>,
    /// Judge by this platform's links and published figures, such as p5 or dgx-h100
    #[arg(long, value_name = "NAME", value_parser = platforms::named)]
    platform: Option<&'static platforms::Platform>,
    /// Traffic must have been seen over this wire
    #[arg(long, value_name = "NAME", value_parser = one_of(&Wire::NAMED))]
    transport: Option<Wire>,
    /// How far a figure may miss [default: 0% of your own limits, 10% of expected rates]
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    tolerance: Option<f64>,
    /// The network carries 1/RATIO of what the NICs could send
    #[arg(long, value_name = "RATIO", value_parser = oversubscription)]
    oversubscription: Option<f64>,
    /// A TOML file of rules; flags add to its limits, and replace its other settings
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
}

impl Command {
    /// Returns `busbw`'s exit code.
    pub fn run(self) -> u8 {
        offline::run(self.request())
    }

    fn request(self) -> Result<Request> {
        let (task, naming) = match self {
            Self::Import {
                log,
                naming,
                output,
            } => (Task::Import(log, output.outputs()?), naming),
            Self::Check {
                result,
                naming,
                output,
                rules,
            } => (
                Task::Check(result, rules.rules()?, output.outputs()?),
                naming,
            ),
            Self::Compare {
                old,
                new,
                tolerance,
                naming,
                format,
            } => {
                let task = Task::Compare {
                    results: [old, new],
                    tolerance: tolerance.unwrap_or(compare::TOLERANCE),
                    json: format == Format::Json,
                };
                (task, naming)
            }
            Self::Report {
                results,
                output,
                naming,
                rules,
            } => {
                let task = Task::Report {
                    results,
                    rules: rules.rules()?,
                    files: output.into_iter().map(report_file).collect::<Result<_>>()?,
                };
                (task, naming)
            }
        };
        Ok(Request {
            task,
            collective: naming.collective,
        })
    }
}

fn report_file(path: PathBuf) -> Result<(Kind, PathBuf)> {
    match Kind::SUFFIXES
        .into_iter()
        .find(|(suffix, _)| ends_in(&path, suffix))
    {
        Some((_, kind)) => Ok((kind, path)),
        None => Err(ErrorKind::Usage.error(
            format!("-o cannot tell the format of {}", path.display()),
            "End the name with .html, .md, .csv, .xml or .prom.",
        )),
    }
}

impl RuleFlags {
    fn rules(self) -> Result<Rules> {
        let mut file = self
            .rules
            .as_deref()
            .map(read_rules)
            .transpose()?
            .unwrap_or_default();
        let own = Entry {
            min_busbw: self.min_busbw,
            max_latency_us: self.max_latency_us,
            ..Entry::default()
        };
        file.limits.extend(own.limits().unwrap_or_default());
        Ok(Rules {
            limits: file.limits,
            platform: self.platform.or(file.platform),
            transport: self.transport.or(file.transport),
            tolerance: self.tolerance.or(file.tolerance),
            oversubscription: self.oversubscription.or(file.oversubscription),
        })
    }
}

/// A misspelt key is refused: a rule that was passed over would pass everything.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleFile {
    #[serde(alias = "min-busbw")]
    min_busbw: Option<f64>,
    #[serde(alias = "max-latency-us")]
    max_latency_us: Option<f64>,
    platform: Option<String>,
    transport: Option<String>,
    tolerance: Option<Word>,
    oversubscription: Option<Word>,
    #[serde(default)]
    rule: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(alias = "min-busbw")]
    min_busbw: Option<f64>,
    #[serde(alias = "max-latency-us")]
    max_latency_us: Option<f64>,
    benchmark: Option<String>,
    scope: Option<ScopeKind>,
    size: Option<Word>,
}

/// A flag's value, with or without quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or a string")]
enum Word {
    Number(f64),
    Text(String),
}

impl Word {
    fn text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }
}

fn read_rules(path: &Path) -> Result<Rules> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| {
        offline::decoded(file.take(MAX_RULES_BYTES + 1)).read_to_string(&mut text)
    });
    let rules = match read {
        Ok(bytes) if bytes as u64 >= MAX_RULES_BYTES => Err("it is longer than 1 MiB".into()),
        Ok(_) => parse_rules(&text),
        Err(cause) => Err(cause.to_string()),
    };
    rules.map_err(|cause| {
        let remedy = "It takes the rule flags as TOML keys, and [[rule]] tables.";
        ErrorKind::Usage.error(format!("{}: {cause}", path.display()), remedy)
    })
}

fn parse_rules(text: &str) -> Parsed<Rules> {
    let file: RuleFile = toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = 1 + before.unwrap_or_default().matches('\n').count();
        format!("line {line}: {}", error.message())
    })?;
    let mut entries = file.rule;
    if file.min_busbw.or(file.max_latency_us).is_some() {
        entries.push(Entry {
            min_busbw: file.min_busbw,
            max_latency_us: file.max_latency_us,
            ..Entry::default()
        });
    }
    let limits: Vec<_> = entries
        .into_iter()
        .map(Entry::limits)
        .collect::<Parsed<_>>()?;
    let text = |word: Option<Word>| word.map(Word::text);
    let rules = Rules {
        limits: limits.concat(),
        platform: keyed("platform", file.platform, platforms::named)?,
        transport: keyed("transport", file.transport, one_of(&Wire::NAMED))?,
        tolerance: keyed("tolerance", text(file.tolerance), percent)?,
        oversubscription: keyed(
            "oversubscription",
            text(file.oversubscription),
            oversubscription,
        )?,
    };
    match rules.is_empty() {
        true => Err("it has no rule".into()),
        false => Ok(rules),
    }
}

fn keyed<T>(
    key: &str,
    text: Option<String>,
    parse: impl Fn(&str) -> Parsed<T>,
) -> Parsed<Option<T>> {
    let parsed = text.map(|text| parse(&text).map_err(|cause| format!("{key}: {cause}")));
    parsed.transpose()
}

impl Entry {
    fn limits(self) -> Parsed<Vec<Limit>> {
        let bytes = keyed("size", self.size.map(Word::text), |text| {
            size(text).ok_or("expected bytes, like 8 or \"1G\"".into())
        })?;
        let bounds = [
            self.min_busbw
                .map(|rate| positive(rate).map(Bound::MinBusbw)),
            self.max_latency_us
                .map(|us| positive(us).map(Bound::MaxLatencyUs)),
        ];
        let bounds: Vec<Bound> = bounds.into_iter().flatten().collect::<Parsed<_>>()?;
        if bounds.is_empty() {
            return Err("a [[rule]] needs min_busbw or max_latency_us".into());
        }
        let limit = |bound| Limit {
            bound,
            benchmark: self.benchmark.clone(),
            scope: self.scope,
            bytes,
        };
        Ok(bounds.into_iter().map(limit).collect())
    }
}

fn number(check: fn(f64) -> Parsed<f64>) -> impl Fn(&str) -> Parsed<f64> + Clone {
    move |text| check(text.trim().parse().unwrap_or(f64::NAN))
}

fn positive(value: f64) -> Parsed<f64> {
    match value.is_finite() && value >= 0.0 {
        true => Ok(value),
        false => Err("expected a number from 0 up, with no unit".into()),
    }
}

/// `2` or `2:1`.
pub fn oversubscription(text: &str) -> Parsed<f64> {
    let ratio = text.trim().trim_end_matches(":1").parse().ok();
    let ratio = ratio.filter(|ratio: &f64| ratio.is_finite() && *ratio >= 1.0);
    ratio.ok_or("expected a ratio from 1 up, like 2 or 2:1".into())
}

/// Returns a share. A bare 0.1 could mean 10% or a hundredth of that, so it is refused.
pub fn percent(text: &str) -> Parsed<f64> {
    let digits = text.trim().trim_end_matches('%');
    match digits.trim().parse::<f64>() {
        Ok(value) if 0.0 < value && value < 1.0 && !text.contains('%') => Err(format!(
            "write {}% or {value}%",
            (value * 1e8).round() / 1e6
        )),
        Ok(value) if (0.0..100.0).contains(&value) => Ok(value / 100.0),
        _ => Err("expected a percentage from 0 to below 100, like 5 or 5%".into()),
    }
}
