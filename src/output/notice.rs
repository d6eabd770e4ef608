//! Lines for standard error.
//!
//! People merge the two streams and feed them to parsers made for nccl-tests. So a notice is one
//! `#` line, and no message has the words `bandwidth`, `FAILED`, `out-of-place` or ` on `.

use crate::record::{Finding, Severity};

pub fn line(program: &str, finding: &Finding) -> String {
    let label = match finding.severity {
        Severity::Info => "note",
        Severity::Warning => "warning",
        Severity::Error => "error",
    };
    let text = format!(
        "# {program}: {label}: {}. {}",
        finding.message, finding.remedy
    );
    super::one_line(&text)
}
