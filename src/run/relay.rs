//! What the libraries write to standard output, passed on without splitting the table.
//!
//! A launcher forwards each rank's output in blocks that end anywhere, so one rank's log can land
//! in the middle of another's row. While there is a table, ranks therefore hold their lines for
//! rank 0 to print between rows. Before it, and when rows stop coming, each prints its own: that
//! is when people need the log most.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::process;

/// How long lines wait to be collected.
const HOLD: Duration = Duration::from_secs(2);
/// How long a launcher is given to forward what a rank printed itself.
const SETTLE: Duration = Duration::from_millis(100);
/// Held by all the ranks together.
const MAX_HELD_BYTES: usize = 256 << 20;

pub struct Relay(Arc<Mutex<State>>);

struct State {
    source: PipeReader,
    destination: File,
    max_held_bytes: usize,
    holding: bool,
    /// Whole lines, then the start of one.
    text: Vec<u8>,
    waiting_since: Option<Instant>,
    printed_at: Option<Instant>,
}

impl Relay {
    pub fn start(processes: usize) -> io::Result<Self> {
        let (source, destination) = process::divert_stdout()?;
        let watched = source.try_clone()?;
        let state = Arc::new(Mutex::new(State {
            source,
            destination,
            max_held_bytes: MAX_HELD_BYTES / processes,
            holding: false,
            text: Vec::new(),
            waiting_since: None,
            printed_at: None,
        }));
        let shared = Self(state.clone());
        thread::spawn(move || {
            loop {
                let deadline = shared.lock().pass_on();
                process::wait_readable(&watched, deadline);
            }
        });
        Ok(Self(state))
    }

    /// The lines written since the last call. From the first call on, lines are held.
    pub fn collect(&self) -> String {
        let mut state = self.lock();
        state.holding = true;
        if let Some(printed_at) = state.printed_at.take() {
            thread::sleep(SETTLE.saturating_sub(printed_at.elapsed()));
        }
        state.read();
        String::from_utf8_lossy(&state.take_lines()).into_owned()
    }

    /// Print all that there is, and hold nothing more.
    pub fn release(&self) {
        let mut state = self.lock();
        state.holding = false;
        state.pass_on();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn read(&mut self) {
        // The pipe never ends: this stops when it would block, and keeps what it has read.
        let _ = self.source.read_to_end(&mut self.text);
    }

    fn take_lines(&mut self) -> Vec<u8> {
        self.waiting_since = None;
        let end = self
            .text
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        self.text.drain(..end).collect()
    }

    /// Print what should not wait. Returns how soon to look again.
    fn pass_on(&mut self) -> Option<Duration> {
        self.read();
        if self.holding && !self.text.is_empty() && self.text.len() <= self.max_held_bytes {
            let waited = self
                .waiting_since
                .get_or_insert_with(Instant::now)
                .elapsed();
            if waited < HOLD {
                return Some(HOLD - waited);
            }
        }
        let lines = self.take_lines();
        if !lines.is_empty() {
            // A closed output is reported when the table is next written.
            let _ = self.destination.write_all(&lines);
            self.printed_at = Some(Instant::now());
        }
        None
    }
}
