//! Running a command in one of the rigs beside this file.

use crate::harness::Run;

/// `None` where the rigs cannot run.
pub fn in_rig(rig: &str, command: &str) -> Option<Run> {
    let may = Run::shell("unshare --net true && echo yes; true")
        .exits(0)
        .stdout;
    if may.is_empty() {
        crate::skip::skip("making network namespaces needs root");
        return None;
    }
    let line = format!(
        "exec {}/tests/rigs/{rig} {command}",
        env!("CARGO_MANIFEST_DIR")
    );
    // A rig has a /dev/shm of its own, which would hide the folder of an ordinary run.
    let run = Run::shell_below("/tmp", &line).env("OMPI_MCA_btl", "self,vader,tcp");
    Some(run.env("NCCL_SOCKET_IFNAME", "eth0"))
}
