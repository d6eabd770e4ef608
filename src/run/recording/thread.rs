//! The recorder's thread. It never calls MPI, so results are saved even when the measuring thread
//! is stuck.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::recorder::Recorder;
use crate::error::Result;
use crate::job::watchdog::{PeerFailure, StallReport};
use crate::record::{Event, Finding, Record, Status};

/// How long a job that is being ended waits for its last save.
pub const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Each command carries the channel for its reply.
enum Command {
    Apply(Box<Event>, Sender<Result<()>>),
    Snapshot(Sender<Arc<Record>>),
    Finish(Option<Finding>, Sender<Result<Status>>),
    // Only the commands below are carried out after `Finish`. Several ranks can fail at once, and a
    // job can stall while it shuts down.
    Abort(Box<Finding>, Sender<Result<Status>>),
    PeerFailed(Box<PeerFailure>, Sender<Result<Status>>),
    Stall(Box<StallReport>, Sender<Result<Status>>),
}

/// Each method returns `None` if the recorder has finished already, or does not answer in time.
#[derive(Clone)]
pub struct RecorderHandle(Sender<Command>);

impl RecorderHandle {
    pub fn spawn(recorder: Recorder) -> Self {
        let (sender, commands) = mpsc::channel();
        thread::spawn(move || serve(recorder, &commands));
        Self(sender)
    }

    pub fn apply(&self, event: Event, timeout: Duration) -> Option<Result<()>> {
        self.call(|reply| Command::Apply(Box::new(event), reply), timeout)
    }

    pub fn snapshot(&self) -> Option<Arc<Record>> {
        self.call(Command::Snapshot, Duration::MAX)
    }

    /// `error` is what ended the run early, if anything did.
    pub fn finish(&self, error: Option<Finding>, timeout: Duration) -> Option<Result<Status>> {
        self.call(|reply| Command::Finish(error, reply), timeout)
    }

    /// End the Record with this rank's error.
    pub fn abort(&self, error: Finding) -> Option<Result<Status>> {
        self.call(
            |reply| Command::Abort(Box::new(error), reply),
            LAST_SAVE_TIMEOUT,
        )
    }

    pub fn peer_failed(&self, failure: PeerFailure) -> Option<Result<Status>> {
        self.call(
            |reply| Command::PeerFailed(Box::new(failure), reply),
            LAST_SAVE_TIMEOUT,
        )
    }

    pub fn stall(&self, report: StallReport) -> Option<Result<Status>> {
        self.call(
            |reply| Command::Stall(Box::new(report), reply),
            LAST_SAVE_TIMEOUT,
        )
    }

    fn call<T>(&self, command: impl FnOnce(Sender<T>) -> Command, timeout: Duration) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.0.send(command(reply)).ok()?;
        answer.recv_timeout(timeout).ok()
    }
}

fn serve(mut recorder: Recorder, commands: &Receiver<Command>) {
    loop {
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        // A caller that has stopped waiting needs no answer, so errors in sending are dropped.
        match commands.recv_timeout(recorder.save_deadline().map_or(Duration::MAX, until)) {
            Err(RecvTimeoutError::Disconnected) => return,
            // Ignore an error here. If it persists, the next save reports it.
            Err(RecvTimeoutError::Timeout) => drop(recorder.save()),
            Ok(Command::Stall(report, reply)) => drop(reply.send(recorder.stall(*report))),
            Ok(Command::Abort(error, reply)) => drop(reply.send(recorder.abort(*error))),
            Ok(Command::PeerFailed(failure, reply)) => {
                drop(reply.send(recorder.peer_failed(*failure)));
            }
            Ok(_) if recorder.has_finished() => {}
            Ok(Command::Apply(event, reply)) => drop(reply.send(recorder.apply(*event))),
            Ok(Command::Snapshot(reply)) => drop(reply.send(recorder.snapshot())),
            Ok(Command::Finish(error, reply)) => drop(reply.send(recorder.finish(error))),
        }
    }
}
