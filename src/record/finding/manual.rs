//! Generates the tables of `docs/findings.md`. The text above them is written by hand.

use super::{Code, InSuite, Requirement, Severity};

const MARK: &str = "<!-- The rest is generated from src/record/finding/code.rs. -->\n";

fn severity(code: Code) -> String {
    let unless = |flag| format!("warning; fails the suite unless you pass `{flag}`");
    match (code.severity(), code.in_suite()) {
        (Severity::Error, _) => "error".into(),
        (Severity::Info, _) => "note".into(),
        (Severity::Warning, InSuite::Unchanged) => "warning".into(),
        (Severity::Warning, InSuite::Fails) => "warning; fails the suite".into(),
        (Severity::Warning, InSuite::FailsIfRequired(requirement)) => match requirement {
            Requirement::Gpudirect => unless("--transport socket"),
            Requirement::OneClique => unless("--expect cliques=N"),
            Requirement::EfaGda => {
                "warning; on instances with EFA-GDA, fails the suite unless you pass `--transport efa`".into()
            }
        },
    }
}

#[test]
fn the_committed_page_of_findings_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/findings.md");
    let committed = std::fs::read_to_string(path).unwrap();
    let mut page = format!("{}{MARK}", committed.split_once(MARK).unwrap().0);
    for (topic, codes) in Code::TOPICS {
        page += &format!("\n## {topic}\n\n| Code | Severity | Meaning |\n|---|---|---|\n");
        for &(code, meaning) in *codes {
            page += &format!("| `{}` | {} | {meaning} |\n", code.name(), severity(code));
        }
    }
    if std::env::var_os("BUSBW_REGENERATE").is_some() {
        return std::fs::write(path, page).unwrap();
    }
    assert!(committed == page, "run: BUSBW_REGENERATE=1 tests/run");
}
