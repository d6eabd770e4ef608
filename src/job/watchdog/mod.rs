//! The watchdog: a thread in every process that ends a job which has stalled, and says who stopped.
//!
//! It never calls MPI. `sentry` decides, `post` carries its messages, and `stall` finds the words.

mod post;
mod sentry;
mod stall;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::post::{Key, Letter, Post};
use self::sentry::{BATCH_PAUSE, INQUIRY, Message, Sentry, Vitals};
pub use self::stall::Verdict;
use super::Job;
use crate::backend::process::exit_now;
use crate::error::{Error, Result};
use crate::machine::host_name;
use crate::measure::heartbeat;
use crate::record::{Code, Finding};

/// For saving and printing, which may be what is stuck.
const LAST_WORDS: Duration = Duration::from_secs(4);
/// Ranks that time out alone all get to say so before the launcher ends them.
const LINGER: Duration = Duration::from_secs(1);

pub enum Ending {
    /// This rank is the one to report it.
    Found(Verdict),
    /// Another has, taking rank 0 for dead. Only rank 0 gets this.
    Told(Verdict),
}

pub struct Watch {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct Shared {
    post: OnceLock<Post>,
    roster: OnceLock<Roster>,
    is_clear: AtomicBool,
    has_woken: AtomicBool,
    is_stopped: AtomicBool,
    is_ending: AtomicBool,
}

/// By rank.
#[derive(Serialize, Deserialize)]
struct Roster {
    addresses: Vec<SocketAddr>,
    hosts: Vec<String>,
}

impl Watch {
    /// `rank` and `turn_to_leave` follow from the launcher. After `end`, the process exits with `code`.
    pub fn start(
        timeout: Duration,
        rank: usize,
        turn_to_leave: Duration,
        code: u8,
        end: impl Fn(Ending) + Send + 'static,
    ) -> Self {
        let shared = Arc::<Shared>::default();
        let mut dog = Dog {
            shared: shared.clone(),
            timeout,
            rank,
            turn_to_leave,
            code,
            end: Box::new(end),
            sentry: None,
            saw_leaving: false,
        };
        let thread = thread::spawn(move || dog.run());
        Self { shared, thread }
    }

    /// Only before `connect`. The thread is gone afterwards.
    pub fn stop(self) {
        self.shared.is_stopped.store(true, Relaxed);
        self.thread.thread().unpark();
        // A panic has ended the process already.
        let _ = self.thread.join();
    }

    /// Every process calls this. With a warning, the watchdogs stay alone.
    pub fn connect(&self, job: &Job) -> Result<Option<Finding>> {
        let (rank, size) = (job.rank(), job.world.size());
        if size == 1 {
            return Ok(None);
        }
        let mut key = Key::default();
        getrandom::fill(&mut key).map_err(Error::bug)?;
        let mut post = Post::open(job.broadcast(&key)?, rank, job.local_size == size).ok();
        let addresses = post.iter().flat_map(|post| post.addresses.clone());
        let offer = (job.host.clone(), Vec::from_iter(addresses));
        if rank > 0 {
            self.listen(post.take());
        }
        let roster = job.decide(&offer, |offers| {
            let greeted = post.as_ref().map_or(Err(0), |post| post.greet(&offers));
            let hosts = Vec::from_iter(offers.into_iter().map(|(host, _)| host));
            match greeted {
                Ok(addresses) => Ok(Roster { addresses, hosts }),
                Err(rank) => Err(format!("rank {rank} (host {})", hosts[rank])),
            }
        })?;
        self.listen(post);
        let unreached = roster.map(|roster| self.shared.roster.set(roster)).err();
        Ok(unreached.map(|rank| {
            Finding::new(Code::WatchdogAlone, format!("the watchdog cannot reach {rank}, so after a stall it will not know who stopped"), "Allow UDP between the job's hosts.")
        }))
    }

    fn listen(&self, post: Option<Post>) {
        if post.is_some_and(|post| self.shared.post.set(post).is_ok()) {
            self.thread.thread().unpark();
        }
    }

    /// A wait has failed, perhaps because a peer is gone. If one is, the job ends in its name.
    pub fn inquire(&self) {
        self.wake(&self.shared.is_clear, Message::Alarm, INQUIRY);
    }

    /// A signal may follow from a verdict that is still in the post. If so, that ends the process.
    pub fn read_post(&self) {
        self.wake(
            &self.shared.has_woken,
            Message::Wake,
            Duration::from_millis(200),
        );
    }

    fn wake(&self, answer: &AtomicBool, message: Message, patience: Duration) {
        let (shared, started) = (&self.shared, Instant::now());
        let (Some(post), Some(roster)) = (shared.post.get(), shared.roster.get()) else {
            return;
        };
        answer.store(false, Relaxed);
        post.send(roster.addresses[post.rank], message);
        while !(answer.load(Relaxed) || started.elapsed() > patience)
            || shared.is_ending.load(Relaxed)
        {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// MPI has ended, so from now on silence is no fault. Of the ranks that remain, one is the
    /// neighbour of one that has left.
    pub fn leave(&self) {
        if let (Some(post), Some(roster)) = (self.shared.post.get(), self.shared.roster.get()) {
            let near = roster.addresses.iter().skip(post.rank.saturating_sub(1));
            near.take(3).for_each(|&to| post.send(to, Message::Left));
        }
    }
}

struct Dog {
    shared: Arc<Shared>,
    timeout: Duration,
    rank: usize,
    turn_to_leave: Duration,
    code: u8,
    end: Box<dyn Fn(Ending) + Send>,
    sentry: Option<Sentry>,
    saw_leaving: bool,
}

impl Dog {
    fn run(&mut self) {
        let shared = self.shared.clone();
        let tick = (self.timeout / 20).clamp(BATCH_PAUSE, Duration::from_secs(1));
        let (mut now, mut moved, mut woke) = (Duration::ZERO, Duration::ZERO, Instant::now());
        while !shared.is_stopped.load(Relaxed) {
            let is_calling = self.sentry.as_ref().is_some_and(Sentry::is_calling);
            let nap = if is_calling { BATCH_PAUSE } else { tick };
            let letter = match shared.post.get() {
                Some(post) => post.receive(nap).map(|letter| (post, letter)),
                None => {
                    thread::park_timeout(nap);
                    None
                }
            };
            // The time for which a job was suspended does not count.
            let slept = std::mem::replace(&mut woke, Instant::now()).elapsed();
            now += slept.min(2 * tick + BATCH_PAUSE);
            if heartbeat::has_moved() {
                moved = now;
            }
            if moved == now && letter.is_none() && !is_calling {
                continue;
            }
            let own = Vitals {
                idle: now - moved,
                allowance: heartbeat::allowance(),
                whereabouts: heartbeat::whereabouts(),
                saw_leaving: self.saw_leaving,
            };
            if let (None, Some(post), Some(roster)) =
                (&self.sentry, shared.post.get(), shared.roster.get())
            {
                self.sentry = Some(Sentry::new(post.rank, roster.hosts.len(), self.timeout));
            }
            if let Some((post, (letter, source))) = letter {
                self.read(post, letter, source, &own);
            }
            self.look(now, &own);
        }
    }

    fn read(&mut self, post: &Post, letter: Letter, source: SocketAddr, own: &Vitals) {
        match (letter.message, &mut self.sentry) {
            (Message::Call { is_alarm }, sentry) => {
                post.send(source, Message::Answer(own.clone()));
                let sentry = sentry.as_mut();
                sentry
                    .into_iter()
                    .for_each(|sentry| sentry.called(letter.from, is_alarm));
            }
            (Message::Answer(vitals), Some(sentry)) => sentry.answered(letter.from, vitals),
            (Message::Clear, _) => self.shared.is_clear.store(true, Relaxed),
            (Message::Alarm, Some(sentry)) => sentry.alarm(),
            (Message::Wake, _) => self.shared.has_woken.store(true, Relaxed),
            (Message::Left, _) => self.saw_leaving = true,
            (Message::End(verdict), _) => {
                self.conclude(verdict.map(|verdict| Ending::Told(*verdict)));
                thread::sleep(self.turn_to_leave);
                exit_now(self.code)
            }
            _ => {}
        }
    }

    fn look(&mut self, now: Duration, own: &Vitals) {
        let shared = self.shared.clone();
        let (Some(sentry), Some(post), Some(roster)) =
            (&mut self.sentry, shared.post.get(), shared.roster.get())
        else {
            if own.patience(self.timeout).is_zero() {
                let verdict = Verdict::alone(self.rank, &host_name(), own);
                self.conclude(Some(Ending::Found(verdict)));
                thread::sleep(LINGER + self.turn_to_leave);
                exit_now(self.code)
            }
            return;
        };

        let stall = sentry.tick(now, own);
        for (rank, message) in sentry.outbox.drain(..) {
            post.send(roster.addresses[rank], message);
        }
        let Some(stall) = stall else {
            return;
        };
        let (verdict, others) = (stall.verdict(&roster.hosts), sentry.others());
        // The first exit has the launcher end all, so the others hear of it last.
        self.conclude(Some(Ending::Found(verdict.clone())));
        for rank in others {
            let verdict = (rank == 0).then(|| Box::new(verdict.clone()));
            post.send(roster.addresses[rank], Message::End(verdict));
        }
        exit_now(self.code)
    }

    fn conclude(&self, ending: Option<Ending>) {
        self.shared.is_ending.store(true, Relaxed);
        let code = self.code;
        thread::spawn(move || {
            thread::sleep(LAST_WORDS);
            exit_now(code)
        });
        ending.into_iter().for_each(&self.end);
    }
}
