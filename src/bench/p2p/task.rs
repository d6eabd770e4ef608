//! One end's part in a run, over a channel. Nothing here allocates for a message.

use std::time::{Duration, Instant};

use crate::backend::channel::{Channel, Counts, Work};
use crate::error::{Error, ErrorKind, Result};
use crate::measure::heartbeat;
use crate::record::Verb;

/// The clock is read once in this many idle polls.
const POLLS: u32 = 64;
/// After this, a wait is long enough that the core can be offered to others.
const SPIN: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub verb: Verb,
    /// It posts the work, and takes the time.
    pub leads: bool,
    pub peer_leads: bool,
    pub bytes: usize,
    /// At least one, which also brings the two ends into step.
    pub warmups: usize,
    pub count: usize,
}

/// A stream of messages: first the warm-up, then the timed ones.
///
/// A send may complete before it has arrived, so its receiver ends each phase with a note. When both
/// ends lead, each does so, and the time is that of the slower direction.
pub struct Stream {
    part: Part,
    counts: Counts,
    posted: usize,
    expected: usize,
    notes_sent: usize,
    phase: usize,
    started: Instant,
    pub elapsed: Duration,
}

/// Notices that nothing is happening.
pub struct Watch {
    patience: Duration,
    idle_polls: u32,
    idle_since: Option<Instant>,
}

impl Watch {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            idle_polls: 0,
            idle_since: None,
        }
    }

    #[inline]
    pub fn poll(&mut self, has_moved: bool) -> Result<()> {
        if has_moved {
            heartbeat::beat();
            (self.idle_polls, self.idle_since) = (0, None);
            return Ok(());
        }
        self.idle_polls = self.idle_polls.wrapping_add(1);
        if self.idle_polls.is_multiple_of(POLLS) {
            self.look()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn look(&mut self) -> Result<()> {
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        if idle > self.patience {
            return Err(ErrorKind::Timeout.error(
                format!("nothing moved for {:.1} s", idle.as_secs_f64()),
                "Check both ports, their routes and any firewall or security group. For a very slow link, raise the timeout.",
            ));
        } else if idle > SPIN {
            std::thread::yield_now();
        }
        Ok(())
    }
}

impl Part {
    fn work(self) -> Work {
        match self.verb {
            Verb::Write => Work::Write,
            Verb::Read => Work::Read,
            Verb::Send => Work::Send,
        }
    }

    fn receives(self) -> bool {
        self.peer_leads && self.verb == Verb::Send
    }

    fn has_notes(self) -> bool {
        self.verb == Verb::Send || (self.leads && self.peer_leads)
    }

    fn check_lengths(self, counts: Counts) -> Result<()> {
        if self.verb != Verb::Send || counts.arrived_bytes == counts.arrived * self.bytes {
            return Ok(());
        }
        let cause = format!(
            "{} messages of {} bytes brought {} bytes",
            counts.arrived, self.bytes, counts.arrived_bytes
        );
        Err(ErrorKind::Internal.error(cause, "Look in the kernel's log of both hosts."))
    }
}

impl Stream {
    /// It posts the first receives, so it comes before the peer may start.
    pub fn new(part: Part, channel: &mut dyn Channel) -> Result<Self> {
        let mut stream = Self {
            part,
            counts: Counts::default(),
            posted: 0,
            expected: 0,
            notes_sent: 0,
            phase: 0,
            started: Instant::now(),
            elapsed: Duration::ZERO,
        };
        for _ in 0..if part.leads && part.has_notes() { 2 } else { 0 } {
            if !channel.expect(Work::Control, 0)? {
                return Err(Error::bug("a new channel has no room for a receive"));
            }
        }
        stream.expect(channel)?;
        Ok(stream)
    }

    pub fn is_finished(&self) -> bool {
        self.phase == 2
    }

    fn expect(&mut self, channel: &mut dyn Channel) -> Result<()> {
        let all = if self.part.receives() {
            self.part.warmups + self.part.count
        } else {
            0
        };
        while self.expected < all && channel.expect(Work::Send, self.part.bytes)? {
            self.expected += 1;
        }
        Ok(())
    }

    /// Returns whether anything happened.
    pub fn advance(&mut self, channel: &mut dyn Channel) -> Result<bool> {
        let (part, before) = (self.part, self.counts);
        let goal = part.warmups + self.phase * part.count;
        while part.leads
            && self.posted < goal
            && channel.post(part.work(), part.bytes, goal - self.posted - 1)?
        {
            self.posted += 1;
        }
        channel.poll(&mut self.counts)?;
        self.expect(channel)?;

        let (is_done, has_all) = (
            !part.leads || self.counts.done >= goal,
            !part.receives() || self.counts.arrived >= goal,
        );
        let owes_note = |stream: &Self| {
            part.peer_leads && part.has_notes() && stream.notes_sent == stream.phase
        };
        if owes_note(self)
            && (if part.receives() { has_all } else { is_done })
            && channel.post(Work::Control, 0, 0)?
        {
            self.notes_sent += 1;
        }
        let awaits_note =
            part.leads && part.has_notes() && self.counts.control_messages <= self.phase;
        if is_done && has_all && !owes_note(self) && !awaits_note {
            let now = Instant::now();
            (self.elapsed, self.started) = (now - self.started, now);
            self.phase += 1;
            part.check_lengths(self.counts)?;
            return Ok(true);
        }
        Ok(self.counts != before)
    }
}

/// Round trips, one at a time: a message and its answer, or a read.
pub struct PingPong {
    part: Part,
    counts: Counts,
    expected: usize,
    watch: Watch,
}

impl PingPong {
    /// It posts the first receives, so it comes before the peer may start.
    pub fn new(part: Part, channel: &mut dyn Channel, patience: Duration) -> Result<Self> {
        let mut ping_pong = Self {
            part,
            counts: Counts::default(),
            expected: 0,
            watch: Watch::new(patience),
        };
        ping_pong.expect(channel)?;
        Ok(ping_pong)
    }

    /// A sample runs from one post to the next, so there is one more trip than samples.
    fn trips(&self) -> usize {
        self.part.warmups + self.part.count + 1
    }

    fn work(&self) -> Work {
        if self.part.verb == Verb::Write {
            Work::WriteWithImm
        } else {
            self.part.work()
        }
    }

    fn expect(&mut self, channel: &mut dyn Channel) -> Result<()> {
        // A few ahead is enough, and keeps a library's matching short.
        let goal = if self.part.verb == Verb::Read {
            0
        } else {
            self.trips().min(self.counts.arrived + 4)
        };
        while self.expected < goal && channel.expect(self.work(), self.part.bytes)? {
            self.expected += 1;
        }
        Ok(())
    }

    #[inline]
    fn wait(&mut self, channel: &mut dyn Channel, is_over: impl Fn(&Counts) -> bool) -> Result<()> {
        while !is_over(&self.counts) {
            channel.poll(&mut self.counts)?;
            self.watch.poll(false)?;
            if self.expected == self.counts.arrived && !is_over(&self.counts) {
                self.expect(channel)?;
            }
        }
        self.watch.poll(true)
    }

    /// Returns each timed trip in microseconds, for the end that leads.
    pub fn play(mut self, channel: &mut dyn Channel) -> Result<Vec<f64>> {
        let (part, trips, work) = (self.part, self.trips(), self.work());
        if work == Work::Read && !part.leads {
            return Ok(Vec::new());
        }
        let mut stamps = vec![Instant::now(); if part.leads { trips } else { 0 }];
        for trip in 0..trips {
            if !part.leads {
                self.wait(channel, |counts| counts.arrived > trip)?;
            }
            while !channel.post(
                work,
                part.bytes,
                if work == Work::Read {
                    0
                } else {
                    trips - trip - 1
                },
            )? {
                channel.poll(&mut self.counts)?;
                self.watch.poll(false)?;
            }
            // While the message is on its way, this costs it nothing.
            stamps
                .get_mut(trip)
                .into_iter()
                .for_each(|stamp| *stamp = Instant::now());
            self.expect(channel)?;
            if part.leads {
                self.wait(channel, |counts| {
                    if work == Work::Read {
                        counts.done > trip
                    } else {
                        counts.arrived > trip
                    }
                })?;
            }
        }
        self.wait(channel, |counts| counts.done == trips)?;
        part.check_lengths(self.counts)?;
        let times = stamps
            .windows(2)
            .skip(part.warmups)
            .map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6);
        Ok(times.collect())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;
    use crate::measure::pattern::mix;

    /// Between two ends: what is on its way to each, and the receives that each has posted.
    #[derive(Default)]
    struct Wire {
        flying: [Vec<Work>; 2],
        receives: [usize; 2],
        landed: usize,
        dice: u32,
    }

    /// It delivers late and in any order, and completes a send at once.
    struct Unordered {
        wire: Rc<RefCell<Wire>>,
        side: usize,
        done: usize,
    }

    impl Channel for Unordered {
        fn address(&self) -> Vec<u8> {
            Vec::new()
        }

        fn connect(&mut self, _: &[u8]) -> Result<()> {
            Ok(())
        }

        fn post(&mut self, work: Work, _: usize, _: usize) -> Result<bool> {
            let flying = &mut self.wire.borrow_mut().flying[if work == Work::Write {
                self.side
            } else {
                1 - self.side
            }];
            let has_room = flying.len() < 5;
            flying.extend(has_room.then_some(work));
            self.done += usize::from(has_room && work == Work::Send);
            Ok(has_room)
        }

        fn expect(&mut self, work: Work, _: usize) -> Result<bool> {
            let receives = &mut self.wire.borrow_mut().receives[self.side];
            let has_room = work == Work::Control || *receives < 3;
            *receives += usize::from(has_room && work == Work::Send);
            Ok(has_room)
        }

        fn poll(&mut self, counts: &mut Counts) -> Result<()> {
            let wire = &mut *self.wire.borrow_mut();
            counts.done += std::mem::take(&mut self.done);
            wire.dice = mix(wire.dice.wrapping_add(1));
            let (flying, pick) = (&mut wire.flying[self.side], wire.dice as usize % 8);
            match flying.get(pick) {
                Some(Work::Control) => counts.control_messages += 1,
                Some(Work::Write) => counts.done += 1,
                Some(_) if wire.receives[self.side] > 0 => {
                    wire.receives[self.side] -= 1;
                    (counts.arrived, counts.arrived_bytes) =
                        (counts.arrived + 1, counts.arrived_bytes + 8);
                }
                _ => return Ok(()),
            }
            wire.landed += usize::from(flying.swap_remove(pick) != Work::Control);
            Ok(())
        }

        fn close(self: Box<Self>) -> Result<()> {
            Ok(())
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]
        #[test]
        fn the_clock_stops_only_when_every_message_has_landed(is_send: bool, both_lead: bool, warmups in 1..4usize, count in 1..30usize, dice: u32) {
            let wire = Rc::new(RefCell::new(Wire { dice, ..Wire::default() }));
            let mut ends = [0, 1].map(|side| {
                let verb = if is_send { Verb::Send } else { Verb::Write };
                let part = Part { verb, leads: side == 0 || both_lead, peer_leads: side == 1 || both_lead, bytes: 8, warmups, count };
                let mut channel = Unordered { wire: wire.clone(), side, done: 0 };
                (Stream::new(part, &mut channel).unwrap(), channel)
            });
            for _ in 0..100_000 {
                for (stream, channel) in ends.iter_mut().filter(|(stream, _)| !stream.is_finished()) {
                    stream.advance(channel).unwrap();
                    if stream.is_finished() && stream.part.leads {
                        prop_assert_eq!(wire.borrow().landed, (warmups + count) * (1 + usize::from(both_lead)));
                    }
                }
            }
            prop_assert!(ends.iter().all(|(stream, _)| stream.is_finished()));
        }
    }
}
