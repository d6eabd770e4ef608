//! A finding: something that a run has to tell its user, with what to do about it.

mod code;
#[cfg(test)]
mod manual;

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::code::Code;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub severity: Severity,
    /// A stable name for this kind of finding.
    #[schemars(with = "String")]
    pub code: SavedCode,
    pub host: Option<String>,
    pub message: String,
    /// The file's value or the log's line that shows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    pub remedy: String,
    /// `--allow` names its code, so it fails nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allowed: bool,
}

impl Finding {
    /// It has the code's usual severity.
    pub fn new(code: Code, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            severity: code.severity(),
            code: SavedCode::Known(code),
            host: None,
            message: message.into(),
            evidence: None,
            remedy: remedy.into(),
            allowed: false,
        }
    }

    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    pub fn at(self, host: &str) -> Self {
        Self {
            host: Some(host.into()),
            ..self
        }
    }

    pub fn with_evidence(self, evidence: Option<String>) -> Self {
        Self { evidence, ..self }
    }

    /// Makes it a warning that fails nothing, if its code is one of `codes`.
    pub fn allow(&mut self, codes: &[Code]) {
        if self.severity == Severity::Info || !codes.iter().any(|code| self.code == *code) {
            return;
        }
        self.soften();
        if !std::mem::replace(&mut self.allowed, true) {
            self.message += " (allowed)";
        }
    }

    /// Keep it from failing the run.
    pub fn soften(&mut self) {
        if self.severity == Severity::Error {
            self.severity = Severity::Warning;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Warning,
    Error,
}

/// A Record from a later release may have codes that this one does not know. They are kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, expecting = "a finding's code must be a string")]
pub enum SavedCode {
    Known(Code),
    Unknown(String),
}

impl SavedCode {
    pub fn in_suite(&self) -> InSuite {
        match self {
            Self::Known(code) => code.in_suite(),
            Self::Unknown(_) => InSuite::Unchanged,
        }
    }
}

impl PartialEq<Code> for SavedCode {
    fn eq(&self, code: &Code) -> bool {
        *self == Self::Known(*code)
    }
}

impl fmt::Display for SavedCode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Known(code) => code.name(),
            Self::Unknown(name) => name,
        })
    }
}

/// What the suite makes of a warning. An error always fails it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InSuite {
    Unchanged,
    Fails,
    FailsIfRequired(Requirement),
}

/// What the suite requires of some clusters only, depending on their hardware and on its flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Requirement {
    Gpudirect,
    OneClique,
    EfaGda,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn known_and_unknown_codes_are_read_and_saved_unchanged() {
        let known = Code::ALL
            .iter()
            .map(|&code| (code.name(), SavedCode::Known(code)));
        let later = "from_a_later_release";
        for (name, code) in known.chain([(later, SavedCode::Unknown(later.into()))]) {
            let saved = json!({"severity": "info", "code": name, "host": null, "message": "", "remedy": ""});
            let finding: Finding = serde_json::from_value(saved.clone()).unwrap();
            assert_eq!(
                (&finding.code, finding.code.to_string()),
                (&code, name.into())
            );
            assert_eq!(serde_json::to_value(&finding).unwrap(), saved);
        }
    }
}
