//! What `tests/Makefile` makes: NVIDIA's tools, and the simulated libraries.

use std::path::Path;
use std::process::Command;
use std::sync::Once;

pub fn folder() -> &'static Path {
    const FOLDER: &str = env!("CARGO_TARGET_TMPDIR");
    static MADE: Once = Once::new();
    MADE.call_once(|| {
        // Test processes may start side by side.
        let lock = std::fs::File::create(format!("{FOLDER}/make.lock")).unwrap();
        lock.lock().unwrap();
        let mut make = Command::new("make");
        make.args([
            "-s",
            "-j2",
            "-C",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests"),
        ]);
        let status = make.arg(format!("OUT={FOLDER}")).status();
        assert!(
            status.is_ok_and(|status| status.success()),
            "tests/run installs what this needs"
        );
    });
    Path::new(FOLDER)
}
