//! Running a command in one of the rigs beside this file.

use crate::harness::Run;

/// A `RIG_RATE` for scans, low enough that the links set every rate.
/// Otherwise a host that loses out on the cores is rightly blamed.
pub const EVEN_LINKS: &str = "200mbit";

/// `None` where the rigs cannot run.
pub fn in_rig(rig: &str, command: &str) -> Option<Run> {
    let may = Run::shell("unshare --net true && echo yes; true")
        .exits(0)
        .stdout;
    if may.is_empty() {
        eprintln!("skipped: making network namespaces needs root");
        return None;
    }
    let line = format!(
        "exec {}/tests/rigs/{rig} {command}",
        env!("CARGO_MANIFEST_DIR")
    );
    // A rig has a /dev/shm of its own, which would hide the folder of an ordinary run.
    Some(Run::shell_below("/tmp", &line).env("OMPI_MCA_btl", "self,vader,tcp"))
}
