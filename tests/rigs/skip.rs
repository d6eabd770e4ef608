//! Skipping a test that cannot run on this machine.

/// Say why the test is skipped. With `CI` set it fails instead, so that no run passes with a gap.
#[track_caller]
pub fn skip(reason: impl std::fmt::Display) {
    let is_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
    assert!(!is_ci, "CI is set, and this test cannot run: {reason}");
    eprintln!("skipped: {reason}");
}
