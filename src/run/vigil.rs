//! The watchdog at work: what is said and saved when it ends a job.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::console::{Console, Convention};
use super::line::{LAST_SAVE, Line, Order};
use super::{FileFormat, Outputs, provenance};
use crate::error::ErrorKind;
use crate::import;
use crate::job::Launch;
use crate::job::watchdog::{Ending, Verdict, Watch};
use crate::machine::host_name;
use crate::measure::heartbeat;
use crate::output::{self, file, notice};
use crate::record::Record;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// Who is watched, and how patiently.
#[derive(Clone, Copy)]
pub struct Ward<'a> {
    pub program: &'a str,
    pub convention: Convention,
    pub launch: Option<Launch>,
    pub timeout: Duration,
}

pub struct Vigil {
    pub watch: Watch,
    estate: Arc<Estate>,
}

/// What a stall has to put in order.
struct Estate {
    console: Arc<Console>,
    outputs: Outputs,
    /// Stands in for a Record that cannot be had.
    blank: Record,
    is_first: bool,
    /// Once rank 0 has a Record: its start time, and on rank 0 the way to it.
    opened: OnceLock<(String, Option<Line>)>,
    /// Rank 0 has printed all that it will.
    is_concluded: AtomicBool,
}

impl Ward<'_> {
    fn rank(self) -> usize {
        self.launch.map_or(0, |launch| launch.rank)
    }

    fn watch(self, end: impl Fn(Ending) + Send + 'static) -> Watch {
        let code = self.convention.exit_code(Some(ErrorKind::Timeout));
        let turn = self.launch.map_or(Duration::ZERO, Launch::turn_to_leave);
        Watch::start(self.timeout, self.rank(), turn, code, end)
    }

    /// Its thread is gone afterwards, so that variables can be set.
    pub fn survey<T>(self, survey: impl FnOnce() -> T) -> T {
        heartbeat::step("the survey of this host");
        let program = self.program.to_owned();
        let watch = self.watch(move |(Ending::Found(verdict) | Ending::Told(verdict))| {
            eprint!("{}", notice::line(&program, &verdict.finding));
        });
        let outcome = survey();
        watch.stop();
        outcome
    }

    /// Until the process ends.
    pub fn keep(self, console: Arc<Console>, outputs: Outputs, blank: Record) -> Arc<Vigil> {
        let estate = Arc::new(Estate {
            console,
            outputs,
            blank,
            is_first: self.rank() == 0,
            opened: OnceLock::new(),
            is_concluded: AtomicBool::new(false),
        });
        let watched = estate.clone();
        let watch = self.watch(move |ending| watched.settle(ending));
        Arc::new(Vigil { watch, estate })
    }
}

impl Vigil {
    pub fn console(&self) -> Arc<Console> {
        self.estate.console.clone()
    }

    pub fn blank(&self) -> Record {
        self.estate.blank.clone()
    }

    pub fn opened(&self, start_time: String, recorder: Option<Line>) {
        self.estate.opened.get_or_init(|| (start_time, recorder));
    }

    pub fn concluded(&self) {
        self.estate.is_concluded.store(true, Relaxed);
        heartbeat::step("the shutdown");
    }
}

impl Estate {
    fn settle(&self, ending: Ending) {
        let console = &self.console;
        let verdict = match ending {
            // The rank that found it has spoken, but only this one has every row.
            Ending::Told(verdict) => {
                self.tell_recorder(verdict, true);
                return;
            }
            Ending::Found(verdict) => verdict,
        };
        console.notice(&verdict.finding);
        if !self.tell_recorder(verdict.clone(), false) {
            self.stand_in(&verdict);
        }
        let host = verdict.finding.host.unwrap_or_else(host_name);
        console.mark_failure(&host, Some(ErrorKind::Timeout));
    }

    /// Returns whether this rank has one.
    fn tell_recorder(&self, verdict: Verdict, is_quiet: bool) -> bool {
        let Some((_, Some(recorder))) = self.opened.get() else {
            return false;
        };
        if is_quiet {
            self.console.hush();
        }
        if let Some(Err(error)) = recorder.ask(Order::Stall(Box::new(verdict)), LAST_SAVE) {
            self.console.refuse(&error);
        }
        true
    }

    /// For a rank 0 that has stopped, or has no Record yet.
    fn stand_in(&self, verdict: &Verdict) {
        if verdict.is_alone && !self.is_first {
            return;
        }
        let ended = |mut record| {
            verdict.clone().enter(&mut record, provenance::now());
            output::json(&record)
        };
        let mut fullest = None;
        for (_, path) in self
            .outputs
            .files
            .iter()
            .filter(|file| file.0 == FileFormat::Record)
        {
            let Some(record) = self.saved(path) else {
                continue;
            };
            let saved = ended(fullest.insert(record).clone());
            if let Err(cause) = saved.and_then(|json| file::replace(path, &json)) {
                self.console
                    .refuse(&super::recorder::unwritable(path, &cause));
            }
        }
        if self.outputs.json && !self.is_concluded.load(Relaxed) {
            let json = ended(fullest.unwrap_or_else(|| self.blank.clone()));
            // The job is ending with an error already.
            let _ = json.and_then(|json| self.console.print(&json));
        }
    }

    /// `None` for a file that may hold rows which this rank cannot read.
    fn saved(&self, path: &Path) -> Option<Record> {
        match self.opened.get().filter(|_| path.exists()) {
            Some((start_time, _)) => import::read_file(path, None)
                .ok()
                .filter(|record| record.start_time == *start_time),
            None => Some(self.blank.clone()),
        }
    }
}
