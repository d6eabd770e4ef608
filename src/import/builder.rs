//! Builds one Record from the runs of a log, with a finding for each problem in them.

use std::collections::HashMap;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use memchr::memmem::Finder;

use super::{COLLECTIVES, FORMATS, too_large, unreadable};
use crate::error::Result;
use crate::record::{
    Benchmark, Code, Finding, Rank, Record, SCHEMA, SavedCode, Scope, ScopeKind, Status,
};
use crate::transport::TransportRequest;
use crate::transport::log::ParsedLog;
use crate::verdict::wire::{self, JobFacts};
use crate::verdict::{self};

/// The limit on rows, ranks and runs together. It bounds the memory that a log can take.
const MAX_ITEMS: usize = 2_000_000;
/// The limit for each code.
const MAX_FINDINGS: usize = 20;
const MAX_EVIDENCE_CHARS: usize = 400;

/// How the tools and their launchers say that a run failed.
const FAILURES: [&str; 16] = [
    "Test NCCL failure",
    "Test CUDA failure",
    "Test timeout",
    "Test failure",
    "Invalid number of GPUs",
    "Invalid value when checking the pattern",
    " in expression ",
    "ERROR: Testcase",
    "ERROR: Invalid Arguments",
    "_perf: error: ",
    "noticed that process rank",
    "detected that one or more processes exited with non-zero",
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    ": Exited with exit code",
    "Segmentation fault",
    "Traceback (most recent call last)",
];

#[derive(Default)]
pub struct RecordBuilder {
    pub record: Record,
    /// The number of the line that is being read.
    pub line: u64,
    /// How many rows, ranks and runs the readers hold, for `MAX_ITEMS`.
    pub items: usize,
    /// The value of `--collective`.
    pub collective: Option<String>,
    /// The collective of the latest command line that the log showed.
    pub command: Option<&'static str>,
    library: ParsedLog,
    /// Where each distinct list of ranks starts in the Record's.
    placements: HashMap<Vec<(String, String, usize)>, usize>,
    counts: HashMap<SavedCode, usize>,
    is_cut_short: bool,
}

impl RecordBuilder {
    pub fn check_size(&self) -> Result<()> {
        match self.items {
            ..=MAX_ITEMS => Ok(()),
            _ => Err(too_large("it has more than 2,000,000 rows")),
        }
    }

    /// `marked` is the line from its `NCCL` on.
    pub fn add_library_line(&mut self, line: &str, marked: &str) {
        match marked.starts_with("NCCL version") {
            true => self.library.add_line(&format!("NCCL INFO {marked}")),
            false => self.library.add_line(line),
        }
    }

    /// If the line reports a failure, add a finding and return true.
    pub fn add_failure(&mut self, line: &str) -> bool {
        // Only a leftmost search is vectorised.
        static MARKS: LazyLock<AhoCorasick> = LazyLock::new(|| {
            let built = AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostFirst)
                .build(FAILURES);
            built.expect("the marks are few and short")
        });
        let is_failure = MARKS.is_match(line);
        if is_failure {
            self.failed(self.line, line);
        }
        is_failure
    }

    pub fn failed(&mut self, line: u64, text: &str) {
        let message = format!("line {line} tells of a failure: {}", excerpt(text));
        let remedy = "The lines around it say more; busbw explain reads NCCL's.";
        self.add(Finding::new(Code::RunFailed, message, remedy));
    }

    pub fn wrong_data(&mut self, line: u64) {
        let message = format!("the run that starts at line {line} had wrong data");
        let remedy = "Halve the job to find the rank or link that it comes from.";
        self.add(Finding::new(Code::WrongData, message, remedy));
    }

    /// Scripts often print the command that they are about to run.
    pub fn remember_command(&mut self, body: &str) {
        static ENDING: LazyLock<Finder> = LazyLock::new(|| Finder::new("_perf"));
        if let Some(at) = ENDING.find(body.as_bytes()) {
            let program = body[..at].rsplit([' ', '/', '"', '\'']).next();
            let named = COLLECTIVES.into_iter().find(|&name| Some(name) == program);
            self.command = named.or(self.command);
        }
    }

    /// A figure may have been lost, so the result cannot pass.
    pub fn damaged(&mut self, message: String, text: Option<&str>) {
        let remedy = "The result is not whole. Save the output with nothing else mixed into it.";
        let finding = Finding::new(Code::Unjudged, message, remedy);
        self.add(finding.with_evidence(text.map(excerpt)));
    }

    pub fn unreadable_line(&mut self, text: &str) {
        let message = format!("line {} has figures that cannot be read", self.line);
        self.damaged(message, Some(text));
    }

    pub fn cut_short(&mut self, line: u64) {
        self.is_cut_short = true;
        let message = format!("the run that starts at line {line} does not reach its end");
        self.warn(
            Code::CutShort,
            message,
            "It was stopped, or the log is not whole.",
        );
    }

    pub fn warn(&mut self, code: Code, message: String, remedy: &str) {
        self.add(Finding::new(code, message, remedy));
    }

    pub fn add(&mut self, finding: Finding) {
        let count = self.counts.entry(finding.code.clone()).or_default();
        *count += 1;
        if *count <= MAX_FINDINGS {
            self.record.findings.push(finding);
        }
    }

    /// Put a run's ranks in the Record, unless an earlier run had the same. The scope is rank 0's
    /// group.
    pub fn place(&mut self, ranks: Vec<Rank>) -> Scope {
        let identity = |rank: &Rank| {
            let gpu = rank.gpu.as_ref().map(|gpu| (gpu.index, &gpu.pci));
            let device = format!("{} {gpu:?}", rank.device);
            (rank.host.clone(), device, rank.group)
        };
        let all = &mut self.record.ranks;
        let is_member = |(_, rank): &(usize, &Rank)| rank.group == ranks[0].group;
        let members = || ranks.iter().enumerate().filter(is_member);
        let key = Vec::from_iter(ranks.iter().map(identity));
        let first = *self.placements.entry(key).or_insert_with(|| {
            let first = all.len();
            all.extend(ranks.iter().zip(first..).map(|(original, rank)| Rank {
                rank,
                ..original.clone()
            }));
            first
        });
        let is_node = !ranks.is_empty() && members().all(|(_, rank)| rank.host == ranks[0].host);
        Scope {
            kind: if is_node {
                ScopeKind::Node
            } else {
                ScopeKind::Job
            },
            ranks: members().map(|(at, _)| first + at).collect(),
            network_only: false,
        }
    }

    pub fn into_record(mut self) -> Result<Record> {
        let has_failed = verdict::status_of_findings(&self.record.findings) == Status::Failed;
        if self.record.benchmarks.is_empty() && !has_failed {
            let mut findings = self.record.findings.iter();
            let cause = match (
                self.line,
                findings.find(|finding| finding.code == Code::Unjudged),
            ) {
                (0, _) => "it is empty".into(),
                (_, Some(finding)) => format!("no result was found in it: {}", finding.message),
                _ => "no result was found in it".into(),
            };
            return Err(unreadable(cause, FORMATS));
        }
        self.describe_transport();
        let mut record = self.record;
        let line =
            |benchmark: &Benchmark| benchmark.imported.as_ref().map(|imported| imported.line);
        record.benchmarks.sort_by_cached_key(line);
        if self.placements.len() <= 1 {
            record
                .benchmarks
                .iter_mut()
                .for_each(|benchmark| benchmark.scope = None);
        }
        record.schema = SCHEMA;
        let checks = verdict::checklist::of_run(&record);
        verdict::conclude(&mut record, checks);
        if self.is_cut_short || record.benchmarks.is_empty() {
            record.status = Status::Aborted;
        }
        Ok(record)
    }

    fn describe_transport(&mut self) {
        self.library.infer_connections();
        let (record, library) = (&mut self.record, &self.library);
        record.versions.gpu.nccl = record.versions.gpu.nccl.or(library.nccl_version);
        library.describe(&mut record.transport);
        let mut troubles = wire::troubles(
            library,
            record
                .benchmarks
                .iter()
                .any(|benchmark| benchmark.expert().is_some()),
        );
        // If the run finished, the errors in NCCL's log were not fatal.
        if !self.is_cut_short {
            troubles.iter_mut().for_each(Finding::soften);
        }
        let job = JobFacts {
            needs_network: record.transport.proven,
            ..JobFacts::default()
        };
        let wrong_wires = wire::of_nccl(
            &record.transport,
            library,
            &TransportRequest::default(),
            &job,
        );
        record
            .findings
            .extend(troubles.into_iter().chain(wrong_wires));
    }
}

fn excerpt(text: &str) -> String {
    text.trim().chars().take(MAX_EVIDENCE_CHARS).collect()
}
