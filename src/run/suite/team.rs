//! Some of the job's processes, running a benchmark as if they were all of it.

use std::sync::Mutex;

use super::desk::Reach;
use super::{Ground, lock};
use crate::bench::{Sink, BenchContext};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::record::{Event, GinBackend, ScopeKind, Tuning};
use crate::run::console;
use crate::transport::log::ParsedLog;
use crate::transport::logging::LogSettings;
use crate::verdict::wire;

/// Its events reach the desk at once if it has the job's rank 0, and otherwise when all teams have
/// finished. So teams that run side by side never mix their rows.
pub struct Team<'a> {
    ground: Ground<'a>,
    job: Job,
    is_in: bool,
    reach: Reach,
    held: Mutex<Vec<Event>>,
    /// A host's or a rail's children have other settings, so their logs stay out of the job's proof.
    own_log: Option<Mutex<(ParsedLog, LogSettings)>>,
}

impl<'a> Team<'a> {
    /// Every process calls this and the other methods. Those with no group only wait.
    pub fn form(ground: Ground<'a>, group: Option<usize>, reach: Reach) -> Result<Self> {
        let own_log = || Mutex::new((ParsedLog::default(), ground.log.clone()));
        Ok(Self {
            job: ground.job.split(group.map_or(0, |group| group + 1))?,
            is_in: group.is_some(),
            held: Mutex::default(),
            own_log: (reach.kind != ScopeKind::Job).then(own_log),
            ground,
            reach,
        })
    }

    /// Returns whether every team finished. An error that a team agrees on ends only its own work.
    pub fn run<'t>(&'t self, work: impl FnOnce(BenchContext<'t>) -> Result<()>) -> Result<bool> {
        let Ground {
            job,
            machine,
            host,
            desk,
            ..
        } = self.ground;
        let ctx = BenchContext {
            job: &self.job,
            machine,
            host,
            sink: self,
        };
        let error = self.is_in.then(|| work(ctx)).and_then(Result::err);
        error.iter().for_each(|error| self.report(error));
        job.world.rest()?;
        let held = std::mem::take(&mut *lock(&self.held));
        for event in job.gather(&held)?.into_iter().flatten().flatten() {
            desk.take(self.reach, event);
        }
        Ok(job.world.max(f64::from(error.is_some()))? == 0.0)
    }

    pub fn close(self) -> Result<()> {
        self.job.world.close()
    }

    fn report(&self, error: &Error) {
        let Some(origin) = &error.origin else {
            self.fail(error.clone())
        };
        let has_place =
            self.reach.kind == ScopeKind::Node || origin.others + 1 < self.job.world.size();
        let mut finding = console::finding(error, None);
        // No host is to blame for how the job was started.
        if has_place && error.kind != ErrorKind::Usage {
            finding.message = format!("host {}: {}", origin.host, finding.message);
            finding = finding.at(&origin.host);
        }
        self.send(Event::Finding(finding));
        for mut cause in wire::troubles(&self.log(), false) {
            cause.soften();
            self.send(Event::Finding(cause));
        }
    }
}

impl Sink for Team<'_> {
    fn send(&self, event: Event) {
        if self.ground.job.rank() == 0 {
            self.ground.desk.take(self.reach, event);
        } else if self.job.rank() == 0 && !matches!(event, Event::Progress { .. }) {
            lock(&self.held).push(event);
        }
    }

    /// A suite has no table for a log to split.
    fn relay_logs(&self) -> Result<()> {
        Ok(())
    }

    fn log(&self) -> ParsedLog {
        match &self.own_log {
            Some(log) => lock(log).0.clone(),
            None => self.ground.session.log(),
        }
    }

    fn add_to_log(&self, line: &str) {
        let Some(log) = &self.own_log else {
            return self.ground.session.add_to_log(line);
        };
        let (reading, transport_request) = &mut *lock(log);
        reading.add_line(line);
        if let Some(line) = transport_request.filter(line) {
            self.ground.session.console.remark(&format!("{line}\n"));
        }
    }

    fn take_tuning(&self) -> Option<Tuning> {
        self.ground.session.take_tuning()
    }

    fn saw_puts(&self, backend: GinBackend) {
        self.ground.session.saw_puts(backend);
    }

    fn fail(&self, error: Error) -> ! {
        self.ground.session.fail(error)
    }

    fn fail_stuck(&self, error: Error) -> ! {
        self.ground.session.fail_stuck(error)
    }
}
