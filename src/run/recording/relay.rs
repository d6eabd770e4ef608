//! Forwards what the libraries write to standard output, without breaking up the table.
//!
//! A launcher forwards each rank's output in blocks that can end anywhere, so one rank's log can
//! land in the middle of another's row. So while a table is being printed, ranks hold their lines,
//! and rank 0 prints them between rows. Before the table starts, and when rows stop coming, each
//! rank prints its own lines, because that is when people need the log most.
//!
//! Every line is parsed to prove the transport. Only the lines that the user's own `NCCL_DEBUG`
//! settings ask for are printed.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::process;
use crate::machine::host_name;
use crate::record::Tuning;
use crate::transport::log::{ParsedLog, tuning};
use crate::transport::logging::LogSettings;

/// How long lines wait to be collected.
const MAX_HOLD_TIME: Duration = Duration::from_secs(2);
/// How long a launcher is given to forward what a rank printed itself.
const FORWARDING_DELAY: Duration = Duration::from_millis(100);
/// The limit on held lines, for all ranks together.
const MAX_HELD_BYTES: usize = 256 << 20;

pub struct Relay(Arc<Mutex<State>>);

struct State {
    source: PipeReader,
    destination: File,
    max_held_bytes: usize,
    holding: bool,
    settings: LogSettings,
    /// The user's `NCCL_DEBUG_FILE`, which takes the place of standard output.
    file: Option<File>,
    parsed: ParsedLog,
    tuning: Option<Tuning>,
    /// The start of a line whose newline has not arrived yet.
    unfinished: Vec<u8>,
    text: String,
    waiting_since: Option<Instant>,
    printed_at: Option<Instant>,
}

impl Relay {
    pub fn start(processes: usize, settings: LogSettings) -> io::Result<Self> {
        let host = host_name();
        let file = settings.file(host.split('.').next().unwrap_or(&host), std::process::id());
        // Like NCCL, this falls back to standard output.
        let file = file.and_then(|path| File::create(path).ok());
        let (source, destination) = process::divert_stdout()?;
        let watched = source.try_clone()?;
        let state = Arc::new(Mutex::new(State {
            source,
            destination,
            max_held_bytes: MAX_HELD_BYTES / processes,
            holding: false,
            file,
            settings,
            parsed: ParsedLog::default(),
            tuning: None,
            unfinished: Vec::new(),
            text: String::new(),
            waiting_since: None,
            printed_at: None,
        }));
        let shared = Self(state.clone());
        thread::spawn(move || {
            loop {
                let deadline = shared.lock().forward();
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
            thread::sleep(FORWARDING_DELAY.saturating_sub(printed_at.elapsed()));
        }
        state.read();
        state.take_lines()
    }

    /// Returns what has been parsed from the log so far. `add` can add more to it first.
    pub fn parsed(&self, add: impl FnOnce(&mut ParsedLog)) -> ParsedLog {
        let mut state = self.lock();
        state.read();
        add(&mut state.parsed);
        state.parsed.clone()
    }

    /// NCCL's last choice of algorithm since the previous call.
    pub fn take_tuning(&self) -> Option<Tuning> {
        let mut state = self.lock();
        state.read();
        state.tuning.take()
    }

    /// Print all that there is, and hold nothing more.
    pub fn release(&self) {
        let mut state = self.lock();
        state.holding = false;
        state.forward();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn read(&mut self) {
        // The pipe has no end of file. This returns an error when it would block, and keeps what it
        // has read.
        let _ = self.source.read_to_end(&mut self.unfinished);
        let end = self
            .unfinished
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        let mut wanted = String::new();
        for line in String::from_utf8_lossy(self.unfinished.drain(..end).as_slice()).lines() {
            self.parsed.add_line(line);
            self.tuning = tuning::parse(line).or(self.tuning.take());
            if let Some(line) = self.settings.filter(line) {
                wanted.extend([&line, "\n"]);
            }
        }
        if self
            .file
            .as_ref()
            .is_none_or(|mut file| file.write_all(wanted.as_bytes()).is_err())
        {
            self.text += &wanted;
        }
    }

    fn take_lines(&mut self) -> String {
        self.waiting_since = None;
        std::mem::take(&mut self.text)
    }

    /// Print the lines that should not be held any longer. Returns how soon to call this again.
    fn forward(&mut self) -> Option<Duration> {
        self.read();
        if self.holding && !self.text.is_empty() && self.text.len() <= self.max_held_bytes {
            let waited = self
                .waiting_since
                .get_or_insert_with(Instant::now)
                .elapsed();
            if waited < MAX_HOLD_TIME {
                return Some(MAX_HOLD_TIME - waited);
            }
        }
        let lines = self.take_lines();
        if !lines.is_empty() {
            // A closed output is reported when the table is next written.
            let _ = self.destination.write_all(lines.as_bytes());
            self.printed_at = Some(Instant::now());
        }
        None
    }
}
