//! Moving data over channels. One thread drives all of its rank's, in turn.

use std::collections::HashMap;
use std::time::Duration;

use super::engine::{End, Engine, Timed};
use super::plan::Plan;
use super::task::{Part, PingPong, Stream, Watch};
use crate::backend::channel::{Channel, Counts, Nic};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::record::Mode;

/// A link is given this long for each byte of a message, beside the timeout: it is slow, not dead.
const SECONDS_PER_BYTE: f64 = 1e-6;

pub struct QueuedEngine<'a> {
    plan: &'a Plan,
    job: &'a Job,
    /// By port.
    nics: HashMap<usize, Result<Box<dyn Nic>>>,
    /// By end. `None` if it could not be opened.
    channels: Vec<Option<Box<dyn Channel>>>,
    /// A failure ends the job: MPI cannot take back what was posted.
    is_fragile: bool,
}

impl<'a> QueuedEngine<'a> {
    pub fn new(
        plan: &'a Plan,
        job: &'a Job,
        nics: HashMap<usize, Result<Box<dyn Nic>>>,
        is_fragile: bool,
    ) -> Self {
        Self {
            plan,
            job,
            nics,
            channels: Vec::new(),
            is_fragile,
        }
    }

    fn patience(&self, part: Part) -> Duration {
        let allowance = Duration::from_secs_f64(
            (part.bytes * self.plan.queueing.queue_pairs) as f64 * SECONDS_PER_BYTE,
        );
        let own = if self.is_fragile {
            Duration::MAX
        } else {
            self.plan.pair_patience.saturating_add(allowance)
        };
        own.min(self.plan.patience)
    }

    fn ping_pong(&mut self, index: usize, part: Part) -> Result<Result<Timed>> {
        let patience = self.patience(part);
        let channel = self.channels[index]
            .as_deref_mut()
            .ok_or_else(|| Error::bug("a closed channel was run"))?;
        let ping_pong = PingPong::new(part, channel, patience);
        self.job.barrier_while(std::thread::yield_now)?;
        Ok(ping_pong
            .and_then(|ping_pong| ping_pong.play(channel))
            .map(|times| {
                if part.leads {
                    Timed::Trips(times)
                } else {
                    Timed::No
                }
            }))
    }

    fn streams(&mut self, parts: &[Option<Part>]) -> Result<Vec<Result<Timed>>> {
        let mut outcomes = Vec::from_iter(parts.iter().map(|_| Ok(Timed::No)));
        let watches = Vec::from_iter(
            parts
                .iter()
                .map(|part| part.map(|part| Watch::new(self.patience(part)))),
        );
        let mut running = Vec::new();
        for (index, (channel, watch)) in self.channels.iter_mut().zip(watches).enumerate() {
            if let (Some(channel), Some(part), Some(watch)) =
                (channel.as_deref_mut(), parts[index], watch)
            {
                match Stream::new(part, channel) {
                    Ok(stream) => running.push((index, Some(stream), watch, channel)),
                    Err(error) => outcomes[index] = Err(error),
                }
            }
        }
        self.job.barrier_while(std::thread::yield_now)?;
        let mut left = running.len();
        while left > 0 {
            for (index, slot, watch, channel) in &mut running {
                let Some(stream) = slot else {
                    // Its peer may still be at work, and some providers move only when they are polled.
                    keep_moving(*channel, &mut outcomes[*index]);
                    continue;
                };
                outcomes[*index] = match stream
                    .advance(*channel)
                    .and_then(|has_moved| watch.poll(has_moved))
                {
                    Ok(()) if !stream.is_finished() => continue,
                    Ok(()) if parts[*index].is_some_and(|part| part.leads) => {
                        Ok(Timed::Seconds(stream.elapsed.as_secs_f64()))
                    }
                    outcome => outcome.map(|()| Timed::No),
                };
                (*slot, left) = (None, left - 1);
                if self.is_fragile && outcomes[*index].is_err() {
                    return Ok(outcomes);
                }
            }
        }
        Ok(outcomes)
    }
}

fn keep_moving(channel: &mut dyn Channel, outcome: &mut Result<Timed>) {
    if outcome.is_ok()
        && let Err(error) = channel.poll(&mut Counts::default())
    {
        *outcome = Err(error);
    }
}

impl Engine for QueuedEngine<'_> {
    fn connect(&mut self, ends: &mut [End]) -> Result<Vec<Result<()>>> {
        let open = |end: &mut End| {
            let nic = self
                .nics
                .get_mut(&end.port)
                .ok_or_else(|| Error::bug("a port has no NIC"))?;
            // SAFETY: the worker keeps an end's memory until it has disconnected, and touches it
            // only between runs.
            unsafe {
                nic.as_mut().map_err(|error| error.clone())?.channel(
                    end.memory.channel_buffers()?,
                    end.peer_rank,
                    self.plan.queueing,
                )
            }
        };
        let opened = Vec::from_iter(ends.iter_mut().map(open));
        // The first byte tells an empty address from none.
        let address = |channel: &Result<Box<dyn Channel>>| {
            channel
                .as_ref()
                .map(|channel| [vec![1], channel.address()].concat())
                .unwrap_or_default()
        };
        let addresses = Vec::from_iter(
            ends.iter()
                .zip(&opened)
                .map(|(end, channel)| (end.peer_rank, address(channel))),
        );
        let mut outcomes = Vec::new();
        for (mut channel, peer) in opened.into_iter().zip(self.job.exchange(&addresses)?) {
            outcomes.push(match (&mut channel, peer.split_first()) {
                (Ok(channel), Some((_, address))) => channel.connect(address),
                // The peer has the better story to tell.
                (Ok(_), None) => {
                    Err(ErrorKind::Timeout.error("the peer could not open its end", ""))
                }
                (Err(error), _) => Err(error.clone()),
            });
            self.channels.push(channel.ok());
        }
        Ok(outcomes)
    }

    fn run(&mut self, _ends: &[End], parts: &[Option<Part>]) -> Result<Vec<Result<Timed>>> {
        let mut outcomes = match parts {
            &[Some(part)] if self.plan.mode == Mode::Latency => vec![self.ping_pong(0, part)?],
            _ => self.streams(parts)?,
        };
        if self.is_fragile && outcomes.iter().any(Result::is_err) {
            return Ok(outcomes);
        }
        if parts.iter().all(Option::is_none) {
            self.job.sleeping_barrier()?;
            return Ok(outcomes);
        }
        self.job.barrier_while(|| {
            for ((channel, outcome), part) in self.channels.iter_mut().zip(&mut outcomes).zip(parts)
            {
                // Asking MPI whether the barrier is over takes far longer than a poll.
                for _ in 0..if part.is_some() { 64 } else { 0 } {
                    channel
                        .iter_mut()
                        .for_each(|channel| keep_moving(channel.as_mut(), outcome));
                }
            }
            std::thread::yield_now();
        })?;
        Ok(outcomes)
    }

    fn disconnect(&mut self) -> Result<()> {
        self.channels
            .drain(..)
            .flatten()
            .try_for_each(Channel::close)
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.nics.into_values().flatten().try_for_each(Nic::close)
    }
}
