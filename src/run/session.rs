//! A running job's link to its recorder, and every way in which the job ends.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::console::{Console, Convention, finding};
use super::line::{LAST_SAVE, Line, Order};
use super::recorder::Recorder;
use super::relay::Relay;
use super::vigil::Vigil;
use super::{Request, tools};
use crate::backend::process;
use crate::bench::Sink;
use crate::error::{Error, ErrorKind, Origin, Result};
use crate::job::{DEFER, Job};
use crate::measure::heartbeat;
use crate::record::{Code, Event, Finding, GinBackend, Record, Status, Tuning};
use crate::transport::log::ParsedLog;
use crate::transport::logging::LogSettings;
use crate::verdict::wire;

pub struct Session<'a> {
    job: &'a Job,
    pub console: Arc<Console>,
    vigil: Arc<Vigil>,
    recorder: Option<Line>,
    relay: Option<Relay>,
    /// With a table, logs wait for the gaps between its rows.
    has_table: bool,
}

impl<'a> Session<'a> {
    pub fn new(job: &'a Job, vigil: Arc<Vigil>) -> Self {
        Self {
            job,
            console: vigil.console(),
            vigil,
            recorder: None,
            relay: None,
            has_table: false,
        }
    }

    /// Every process calls this.
    pub fn open(&mut self, request: &Request) -> Result<()> {
        let mpi_init_time_us = self.job.world.max(self.job.init_time.as_secs_f64() * 1e6)?;
        let open = || {
            let signals = Signals::new([SIGINT, SIGTERM]).map_err(Error::bug)?;
            let record = Record {
                mpi_init_time_us: Some(mpi_init_time_us),
                ..self.vigil.blank()
            };
            let (outputs, console) = (request.outputs.clone(), self.console.clone());
            let recorder = Recorder::open(
                record,
                outputs,
                request.view(),
                console,
                request.min_busbw_gb_s,
            )?;
            let (line, vigil) = (Line::to(recorder), self.vigil.clone());
            let signal_line = line.clone();
            thread::spawn(move || save_on_signal(signals, &signal_line, &vigil));
            Ok(line)
        };
        let opened = (self.job.rank() == 0).then(open).transpose();
        let start_time = self.job.broadcast(&self.vigil.blank().start_time)?;
        self.recorder = opened.clone().ok().flatten();
        self.vigil.opened(start_time, self.recorder.clone());
        self.job.agree(opened)?;
        self.has_table = !request.outputs.is_document();
        Ok(())
    }

    /// Every process calls this, before NCCL starts.
    pub fn capture_logs(&mut self, transport_request: LogSettings) -> Result<()> {
        let relay = Relay::start(self.job.world.size(), transport_request).map_err(Error::bug);
        self.relay = Some(self.job.agree(relay)?);
        Ok(())
    }

    /// Read or change the Record. Only rank 0 has one.
    pub fn edit<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Record) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        let change = move |record: &mut Record| drop(reply.send(change(record)));
        self.ask(Order::Edit(Box::new(change)), Duration::MAX);
        answer.try_recv().ok()
    }

    /// Every process calls this, and gets the same exit code.
    pub fn close(self, outcome: Result<()>) -> u8 {
        self.release_logs();
        let code = match outcome {
            Err(error) if error.origin.is_none() => self.fail(error),
            _ if self.job.rank() > 0 => 0,
            Err(error) => self.report(&error),
            Ok(()) => self.conclude(),
        };
        // No process leaves before rank 0 has written: launchers end a job at the first failure.
        let code = self
            .job
            .broadcast(&code)
            .unwrap_or_else(|error| self.fail(error));
        self.vigil.concluded();
        let finalized = self.job.world.finalize();
        self.vigil.watch.leave();
        self.release_logs();
        match finalized {
            Err(error) if code == 0 => self.console.refuse(&error),
            _ => code,
        }
    }

    /// A peer that has stopped is the likeliest cause of some errors, and the watchdog can name it.
    /// Otherwise it gives `end` the time to report.
    fn give_up(&self, error: &Error, end: impl FnOnce() -> Infallible) -> ! {
        self.release_logs();
        match heartbeat::unseen(DEFER / 3, || {
            if matches!(error.kind, ErrorKind::Timeout | ErrorKind::Nccl) {
                self.vigil.watch.inquire();
            }
            end()
        }) {}
    }

    fn release_logs(&self) {
        self.relay.iter().for_each(Relay::release);
    }

    fn conclude(&self) -> u8 {
        match self.ask(Order::Finish(None), Duration::MAX) {
            Some(Ok(Status::Failed)) => {
                self.console.mark_failure(&self.job.host, None);
                self.console.exit_code(None)
            }
            Some(Ok(status)) if self.console.convention == Convention::Busbw => tools::exit_code(status),
            Some(Err(error)) => self.report(&error),
            _ => 0,
        }
    }

    /// Print an error, and on rank 0 end the Record with it. Returns the exit code.
    fn report(&self, error: &Error) -> u8 {
        let (size, host) = (self.job.world.size(), &self.job.host);
        let own = Origin {
            rank: self.job.rank(),
            host: host.clone(),
            others: 0,
        };
        let origin = error.origin.as_ref().unwrap_or(&own);
        let finding = finding(error, (origin.others + 1 < size).then_some(origin));
        self.console.notice(&finding);
        // The log may be one that the user did not ask to see.
        for mut cause in wire::troubles(&self.log(), false) {
            cause.soften();
            if self
                .ask(
                    Order::Apply(Box::new(Event::Finding(cause.clone()))),
                    LAST_SAVE,
                )
                .is_none()
            {
                self.console.notice(&cause);
            }
        }
        if let Some(Err(unsaved)) = self.ask(Order::Finish(Some(finding)), LAST_SAVE)
            && unsaved.cause != error.cause
        {
            self.console.refuse(&unsaved);
        }
        self.console.mark_failure(&origin.host, Some(error.kind));
        self.console.exit_code(Some(error.kind))
    }

    fn ask(&self, order: Order, patience: Duration) -> Option<Result<Status>> {
        let answer = self.recorder.as_ref()?.ask(order, patience);
        while answer.is_none() && patience == Duration::MAX {
            // Another thread has finished the Record and is ending the process.
            thread::park();
        }
        answer
    }
}

impl Sink for Session<'_> {
    fn send(&self, event: Event) {
        heartbeat::beat();
        if let Some(Err(error)) = self.ask(Order::Apply(Box::new(event)), Duration::MAX) {
            self.fail(error);
        }
    }

    fn relay_logs(&self) -> Result<()> {
        let Some(relay) = self.relay.as_ref().filter(|_| self.has_table) else {
            return Ok(());
        };
        let lines = self
            .job
            .gather(&relay.collect())?
            .unwrap_or_default()
            .concat();
        if !lines.is_empty() {
            self.send(Event::Log(lines));
        }
        Ok(())
    }

    fn log(&self) -> ParsedLog {
        self.relay
            .as_ref()
            .map(|relay| relay.reading(|_| {}))
            .unwrap_or_default()
    }

    fn add_to_log(&self, line: &str) {
        if let Some(relay) = &self.relay {
            relay.reading(|reading| reading.add_line(line));
        }
    }

    fn take_tuning(&self) -> Option<Tuning> {
        self.relay.as_ref()?.take_tuning()
    }

    fn saw_puts(&self, backend: GinBackend) {
        if let Some(relay) = &self.relay {
            relay.reading(|reading| reading.add_puts(backend));
        }
    }

    fn fail(&self, error: Error) -> ! {
        let code = self.console.exit_code(Some(error.kind));
        self.give_up(&error, || {
            self.job.abandon(code, || _ = self.report(&error))
        })
    }

    fn fail_stuck(&self, error: Error) -> ! {
        self.give_up(&error, || {
            // Without MPI the ranks cannot confer, so the others give rank 0 time to speak for them.
            if self.job.rank() > 0 {
                thread::sleep(DEFER);
            }
            process::exit_now(self.report(&error))
        })
    }
}

fn save_on_signal(mut signals: Signals, recorder: &Line, vigil: &Vigil) {
    let console = vigil.console();
    for signal in signals.forever() {
        vigil.watch.read_post();
        let finding = Finding::new(
            Code::Interrupted,
            format!(
                "the run was stopped by {}",
                signal_name(signal).unwrap_or("a signal")
            ),
            "Launchers send SIGTERM at a time limit, and when another rank has ended.",
        );
        if let Some(saved) = recorder.ask(Order::Finish(Some(finding.clone())), LAST_SAVE) {
            console.notice(&finding);
            if let Err(error) = saved {
                console.refuse(&error);
            }
        }
        // It fails only for a signal that it does not know.
        let _ = emulate_default_handler(signal);
    }
}
