//! A subset of the job's processes that runs a benchmark as if it were the whole job.

use std::sync::Mutex;

use super::collector::{TeamScope, lock};
use super::context::SuiteContext;
use crate::bench::{Abort, BenchContext, EventSink, NcclLog};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::record::{Event, GinBackend, ScopeKind, Tuning};
use crate::run::console;
use crate::transport::log::ParsedLog;
use crate::transport::logging::LogSettings;
use crate::verdict::wire;

/// If the team has the job's rank 0, its events reach the collector at once. Otherwise they are
/// held until all teams have finished, so that concurrent teams never mix their rows.
pub struct Team<'a> {
    context: SuiteContext<'a>,
    job: Job,
    is_member: bool,
    scope: TeamScope,
    held: Mutex<Vec<Event>>,
    /// The child processes of a host or a rail have different settings. Their logs are kept here,
    /// so that they do not affect the job's proof of the transport.
    team_log: Option<Mutex<(ParsedLog, LogSettings)>>,
}

impl<'a> Team<'a> {
    /// Every process calls this and the other methods. Those with no group only wait.
    pub fn form(context: SuiteContext<'a>, group: Option<usize>, scope: TeamScope) -> Result<Self> {
        let team_log = || Mutex::new((ParsedLog::default(), context.log_settings.clone()));
        Ok(Self {
            job: context.job.split(group.map_or(0, |group| group + 1))?,
            is_member: group.is_some(),
            held: Mutex::default(),
            team_log: (scope.kind != ScopeKind::Job).then(team_log),
            context,
            scope,
        })
    }

    /// Returns whether every team finished. An error that a team agrees on ends only its own work.
    pub fn run<'t>(&'t self, work: impl FnOnce(BenchContext<'t>) -> Result<()>) -> Result<bool> {
        let SuiteContext {
            job,
            machine,
            host,
            collector,
            session,
            ..
        } = self.context;
        let ctx = BenchContext {
            job: &self.job,
            machine,
            host,
            sink: self,
            log: self,
            abort: session,
        };
        let error = self.is_member.then(|| work(ctx)).and_then(Result::err);
        error.iter().for_each(|error| self.report(error));
        job.sleeping_barrier()?;
        let held = std::mem::take(&mut *lock(&self.held));
        for event in job.gather(&held)?.into_iter().flatten().flatten() {
            collector.receive(self.scope, event);
        }
        Ok(!job.any(error.is_some())?)
    }

    pub fn close(self) -> Result<()> {
        self.job.close()
    }

    fn report(&self, error: &Error) {
        let Some(origin) = &error.origin else {
            self.context.session.fail(error.clone())
        };
        let has_place = self.scope.kind == ScopeKind::Node
            || (error.is_local && origin.others + 1 < self.job.size());
        let mut finding = console::finding(error, None);
        // No host is to blame for how the job was started.
        if has_place && error.kind != ErrorKind::Usage {
            finding.message = format!("host {}: {}", origin.host, finding.message);
            finding = finding.at(&origin.host);
        }
        self.send(Event::Finding(finding));
        for mut cause in wire::troubles(&self.parsed(), false) {
            cause.soften();
            self.send(Event::Finding(cause));
        }
    }
}

impl EventSink for Team<'_> {
    fn send(&self, event: Event) {
        if self.context.job.rank() == 0 {
            self.context.collector.receive(self.scope, event);
        } else if self.job.rank() == 0 && !matches!(event, Event::Progress { .. }) {
            lock(&self.held).push(event);
        }
    }
}

impl NcclLog for Team<'_> {
    /// A suite has no table whose rows a log could split.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn parsed(&self) -> ParsedLog {
        match &self.team_log {
            Some(log) => lock(log).0.clone(),
            None => self.context.session.log().parsed(),
        }
    }

    fn add_line(&self, line: &str) {
        let Some(log) = &self.team_log else {
            return self.context.session.log().add_line(line);
        };
        let (parsed, settings) = &mut *lock(log);
        parsed.add_line(line);
        if let Some(line) = settings.filter(line) {
            self.context
                .session
                .console
                .print_stderr(&format!("{line}\n"));
        }
    }

    fn add_puts(&self, backend: GinBackend) {
        self.context.session.log().add_puts(backend);
    }

    fn take_tuning(&self) -> Option<Tuning> {
        self.context.session.log().take_tuning()
    }
}
