//! What one rank's watchdog decides, as a function of time and messages.
//!
//! A job that advances sends nothing. A rank that has been idle for nearly the timeout asks a few
//! lower ranks whether they are there, and leaves the matter to any that is. So only the lowest
//! living rank calls the roll of all. Silence alone ends no job: the rest must be waiting too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::stall::{Stall, Verdict};

/// A roll asks the silent again so often, for datagrams get lost.
const PASS: Duration = Duration::from_millis(250);
const PASSES_OF_ALL: u32 = 16;
const PASSES_OF_SENIORS: u32 = 6;
/// The answers to so many calls fit into a socket's buffer.
pub const BATCH: usize = 128;
pub const BATCH_PAUSE: Duration = Duration::from_millis(10);
/// Waits that have the same deadline of their own know more, so they speak first.
const MARGIN: Duration = Duration::from_secs(3);
/// From an alarm to its outcome, with a little to spare.
pub const INQUIRY: Duration = Duration::from_secs(7);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Call {
        is_alarm: bool,
    },
    Answer(Vitals),
    /// After an alarm, everybody has answered.
    Clear,
    /// These two are from a rank to itself.
    Alarm,
    Wake,
    /// The sender has ended in good order.
    Left,
    /// Only rank 0 is told why.
    End(Option<Box<Verdict>>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vitals {
    pub idle: Duration,
    /// So much of that was to be expected.
    pub allowance: Duration,
    pub whereabouts: String,
    pub saw_leaving: bool,
}

impl Vitals {
    /// How much longer it may be idle.
    pub fn patience(&self, timeout: Duration) -> Duration {
        let limit = timeout.saturating_add(MARGIN);
        limit
            .saturating_add(self.allowance)
            .saturating_sub(self.idle)
    }
}

pub struct Sentry {
    rank: usize,
    size: usize,
    timeout: Duration,
    roll: Option<Roll>,
    next_look: Duration,
    /// A wait has given up, and the job will end whoever is to blame.
    is_alarmed: bool,
    pub outbox: Vec<(usize, Message)>,
}

struct Roll {
    is_of_all: bool,
    silent: BTreeSet<usize>,
    answers: BTreeMap<usize, Vitals>,
    passes_left: u32,
    /// The pass under way has called the ranks below this.
    cursor: usize,
    next_batch: Duration,
}

impl Sentry {
    pub fn new(rank: usize, size: usize, timeout: Duration) -> Self {
        Self {
            rank,
            size,
            timeout,
            roll: None,
            next_look: Duration::ZERO,
            is_alarmed: false,
            outbox: Vec::new(),
        }
    }

    pub fn is_calling(&self) -> bool {
        self.roll.is_some()
    }

    pub fn alarm(&mut self) {
        if !std::mem::replace(&mut self.is_alarmed, true) {
            // Its seniors are asked again, to pass the alarm on.
            self.roll.take_if(|roll| !roll.is_of_all);
        }
    }

    pub fn called(&mut self, by: usize, is_alarm: bool) {
        if is_alarm && by > self.rank {
            self.alarm();
        }
    }

    pub fn answered(&mut self, rank: usize, vitals: Vitals) {
        if let Some(roll) = &mut self.roll
            && roll.silent.remove(&rank)
        {
            roll.answers.insert(rank, vitals);
        }
    }

    pub fn tick(&mut self, now: Duration, own: &Vitals) -> Option<Stall> {
        let Some(roll) = &mut self.roll else {
            if self.is_alarmed || (own.idle >= self.worry() && now >= self.next_look) {
                // Near and far, so that a dead host or rack does not hold them all.
                let steps = (0..usize::BITS).map_while(|power| self.rank.checked_sub(1 << power));
                self.roll = Some(Roll::new(steps.collect(), false));
            }
            return None;
        };
        if roll.answers.range(..self.rank).next().is_some() {
            (self.roll, self.is_alarmed) = (None, false);
            self.next_look = now.saturating_add(self.worry());
            return None;
        }
        if roll.goes_on(now, self.is_alarmed, &mut self.outbox) {
            return None;
        }
        let roll = self.roll.take()?;
        if !roll.is_of_all {
            self.roll = Some(Roll::new(self.others().collect(), true));
            return None;
        }
        self.judge(roll, now, own)
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.size)
    }

    /// So early that a roll with a silent rank is over at the timeout.
    fn worry(&self) -> Duration {
        self.timeout - (PASS * PASSES_OF_ALL).min(self.timeout / 2)
    }

    fn judge(&mut self, mut roll: Roll, now: Duration, own: &Vitals) -> Option<Stall> {
        let others = roll.answers.values();
        // This rank's own wait may have given up during the roll.
        let idle = others
            .map(|vitals| vitals.idle)
            .min()
            .unwrap_or(Duration::MAX);
        roll.answers.insert(self.rank, own.clone());
        let patience = |vitals: &Vitals| vitals.patience(self.timeout);
        let patience = roll.answers.values().map(patience).max()?;
        let has_stalled = match roll.silent.is_empty() {
            true => patience.is_zero() && !self.is_alarmed,
            // Ranks begin to wait at slightly different times.
            false => self.is_alarmed || idle >= self.worry() / 5 * 4,
        };
        if has_stalled {
            return Some(Stall {
                judge: self.rank,
                silent: roll.silent,
                waiting: roll.answers,
            });
        }
        if std::mem::take(&mut self.is_alarmed) {
            let all = (0..self.size).map(|rank| (rank, Message::Clear));
            self.outbox.extend(all);
        }
        let until_worry = self.worry().checked_sub(idle).unwrap_or(self.worry());
        self.next_look = now.saturating_add(until_worry.min(patience).max(PASS));
        None
    }
}

impl Roll {
    fn new(silent: BTreeSet<usize>, is_of_all: bool) -> Self {
        Self {
            is_of_all,
            silent,
            answers: BTreeMap::new(),
            passes_left: if is_of_all {
                PASSES_OF_ALL
            } else {
                PASSES_OF_SENIORS
            },
            cursor: 0,
            next_batch: Duration::ZERO,
        }
    }

    fn goes_on(
        &mut self,
        now: Duration,
        is_alarm: bool,
        outbox: &mut Vec<(usize, Message)>,
    ) -> bool {
        let is_due = now >= self.next_batch;
        if self.silent.is_empty() || (is_due && self.passes_left == 0) {
            return false;
        }
        if is_due {
            let mut left = self.silent.range(self.cursor..);
            let batch = left.by_ref().take(BATCH);
            outbox.extend(batch.map(|&rank| (rank, Message::Call { is_alarm })));
            (self.cursor, self.next_batch) = match left.next() {
                Some(&rank) => (rank, now + BATCH_PAUSE),
                None => (0, now + PASS),
            };
            self.passes_left -= u32::from(self.cursor == 0);
        }
        true
    }
}
