//! `busbw explain`.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;

use crate::error::{ErrorKind, Result};
use crate::record::{Finding, Record, Severity};
use crate::transport::log::{Fact, ParsedLog};
use crate::transport::{TransportMode, TransportRequest};
use crate::verdict::wire::{self, JobFacts};
use crate::verdict::{self, checklist};

pub fn run(log: &Path, request: &TransportRequest, mut record: Record) -> Result<Record> {
    let parsed = match log.to_str() {
        Some("-") => ParsedLog::of(io::stdin().lock()),
        _ => {
            File::open(log).and_then(|file| ParsedLog::of(BufReader::with_capacity(1 << 18, file)))
        }
    };
    let unreadable = |cause: String| {
        ErrorKind::Usage.error(
            format!("{}: {cause}", log.display()),
            "Give it the plain UTF-8 output of a job run with NCCL_DEBUG=INFO.",
        )
    };
    let parsed = parsed.map_err(|cause| unreadable(cause.to_string()))?;
    if parsed.lines == 0 {
        return Err(unreadable("it has no line of NCCL's log".into()));
    }

    // The log comes from another job, so this machine's details do not belong in the Record.
    (record.environment, record.sysroot, record.versions.mpi) = Default::default();
    record.versions.gpu.nccl = parsed.nccl_version;
    let transport = &mut record.transport;
    transport.selected = if let TransportMode::Named(wire) = request.mode {
        Some(wire)
    } else {
        None
    };
    parsed.describe(transport);
    let one_node = parsed.has(|fact| {
        matches!(
            fact,
            Fact::Shape {
                several_nodes: false,
                ..
            }
        )
    }) && !parsed.has(|fact| {
        matches!(
            fact,
            Fact::Shape {
                several_nodes: true,
                ..
            }
        )
    });
    let job = JobFacts {
        needs_network: transport.proven || !one_node,
        ..JobFacts::default()
    };
    let allow = |finding: &mut Finding| finding.allow(&request.allowed);
    let mut of_transport = wire::of_nccl(transport, &parsed, request, &job);
    of_transport.iter_mut().for_each(allow);
    record.findings = wire::troubles(&parsed, true);
    // An error in the log ended its job, so it cannot be allowed.
    let survived = record.findings.iter_mut();
    survived
        .filter(|finding| finding.severity != Severity::Error)
        .for_each(allow);
    record.findings.extend(of_transport);
    let checks = checklist::of_nccl_log(&record, job.needs_network);
    verdict::conclude(&mut record, checks);
    Ok(record)
}
