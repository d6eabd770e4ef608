//! Shows the progress of long work: a bar on a terminal, and otherwise an occasional line.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const WIDTH: usize = 30;
const LINE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Progress {
    is_terminal: bool,
    started: Instant,
    shown: Instant,
}

impl Progress {
    pub fn new() -> Self {
        // mpirun gives its ranks a pipe, and copies that to its own standard error.
        let launcher_stderr = std::fs::read_link(format!(
            "/proc/{}/fd/2",
            std::os::unix::process::parent_id()
        ));
        let is_piped = std::fs::read_link("/proc/self/fd/2")
            .is_ok_and(|target| target.to_string_lossy().starts_with("pipe:"));
        let is_relayed = is_piped && std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some();
        let is_terminal = stderr().is_terminal()
            || (is_relayed && launcher_stderr.is_ok_and(|path| path.starts_with("/dev/pts")));
        Self {
            is_terminal,
            started: Instant::now(),
            shown: Instant::now(),
        }
    }

    pub fn show(&mut self, program: &str, done: usize, total: usize) {
        let left =
            self.started.elapsed().as_secs_f64() * (total - done) as f64 / done.max(1) as f64;
        let state = format!("round {done} of {total}, about {left:.0} s to go");
        let text = match self.is_terminal {
            true if done == total => "\r\x1b[K".into(),
            true => format!(
                "\r\x1b[K[{:WIDTH$}] {state}\r",
                "#".repeat(WIDTH * done / total)
            ),
            false if self.shown.elapsed() >= LINE_INTERVAL => {
                format!("# {program}: progress: {state}\n")
            }
            false => return,
        };
        self.shown = Instant::now();
        // There is nowhere left to report that standard error is closed.
        let _ = stderr().write_all(text.as_bytes());
    }
}
