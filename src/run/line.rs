//! The recorder's thread, which never calls MPI, so that results are saved even when the measuring
//! thread is stuck.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::recorder::Recorder;
use crate::error::Result;
use crate::job::watchdog::Verdict;
use crate::record::{Event, Finding, Record, Status};

/// How long a job that is being ended waits for its last save.
pub const LAST_SAVE: Duration = Duration::from_secs(5);

pub enum Order {
    Apply(Box<Event>),
    Edit(Box<dyn FnOnce(&mut Record) + Send>),
    Finish(Option<Finding>),
    /// The only one that is obeyed after `Finish`, since a job can stall in shutting down.
    Stall(Box<Verdict>),
}

type Slip = (Order, Sender<Result<Status>>);

/// The way to the thread.
#[derive(Clone)]
pub struct Line(Sender<Slip>);

impl Line {
    pub fn to(recorder: Recorder) -> Self {
        let (line, orders) = mpsc::channel();
        thread::spawn(move || serve(recorder, &orders));
        Self(line)
    }

    /// `None` if the recorder has finished already, or does not answer in time.
    pub fn ask(&self, order: Order, patience: Duration) -> Option<Result<Status>> {
        let (reply, answer) = mpsc::channel();
        self.0.send((order, reply)).ok()?;
        answer.recv_timeout(patience).ok()
    }
}

fn serve(mut recorder: Recorder, orders: &Receiver<Slip>) {
    loop {
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        let (order, reply) =
            match orders.recv_timeout(recorder.save_deadline().map_or(Duration::MAX, until)) {
                Ok(slip) => slip,
                Err(RecvTimeoutError::Timeout) => {
                    // If the fault lasts, the next save reports it.
                    let _ = recorder.save();
                    continue;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            };
        let answer = match order {
            Order::Stall(verdict) => recorder.stall(*verdict),
            _ if recorder.has_finished() => continue,
            Order::Apply(event) => recorder.apply(*event).map(|()| Status::Running),
            Order::Edit(change) => {
                recorder.edit(change);
                Ok(Status::Running)
            }
            Order::Finish(error) => recorder.finish(error),
        };
        // A sender that has gone no longer wants the answer.
        let _ = reply.send(answer);
    }
}
