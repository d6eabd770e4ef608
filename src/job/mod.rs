//! The processes of a job, and the threads within one.

mod threads;
mod launcher;
pub mod watchdog;

use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::threads::{ThreadGroup, Member, ProcessGroup};
pub use self::launcher::Launch;
use crate::backend::mpi::{self, Comm};
use crate::error::{Error, ErrorKind, Origin, Result};
use crate::machine::host_name;
use crate::measure::heartbeat;

/// How long a failing process listens for its neighbour failing too. It is also long enough for
/// rank 0's next save: a launcher may kill it without warning.
const LISTEN: Duration = Duration::from_millis(1500);
/// How long it then waits to be ended by a process that has the same to say.
pub const DEFER: Duration = Duration::from_secs(5);

pub struct Job {
    pub world: Comm,
    pub host: String,
    /// This process's place among those on its host, and their number.
    pub local_rank: usize,
    pub local_size: usize,
    pub init_time: Duration,
    failing: Mutex<()>,
}

impl Job {
    /// `threads`: there will be more than one measuring thread.
    pub fn start(threads: bool) -> Result<Self> {
        heartbeat::step("the start of the job");
        let started = Instant::now();
        let world = mpi::start(threads)?;
        Self::of(world, started.elapsed())
    }

    /// The processes that name the same group, as a job of their own. Close its `world` after use.
    pub fn split(&self, group: usize) -> Result<Self> {
        Self::of(self.world.split(group)?, self.init_time)
    }

    fn of(world: Comm, init_time: Duration) -> Result<Self> {
        let local = world.split_by_host()?;
        let (local_rank, local_size) = (local.rank(), local.size());
        local.close()?;
        Ok(Self {
            world,
            host: host_name(),
            local_rank,
            local_size,
            init_time,
            failing: Mutex::new(()),
        })
    }

    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// For each process, the lowest rank that shares its memory. Host names cannot tell that:
    /// containers on different machines may have the same one.
    pub fn machines(&self) -> Result<Vec<usize>> {
        let local = self.world.split_by_host()?;
        let first = -local.max(-(self.rank() as f64))?;
        local.close()?;
        self.share(&(first as usize))
    }

    /// Rank 0's value.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<T> {
        decode(&self.world.broadcast(encode(value)?)?)
    }

    /// Rank 0's side of `broadcast`, when it has no use for a copy.
    pub fn announce(&self, value: &impl Serialize) -> Result<()> {
        self.world.broadcast(encode(value)?).map(drop)
    }

    /// Every process's value, for rank 0.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Option<Vec<T>>> {
        let all = self.world.gather(encode(value)?)?;
        all.map(|all| all.iter().map(|bytes| decode(bytes)).collect())
            .transpose()
    }

    /// Rank 0 works out an answer from every process's value, and all receive it.
    pub fn decide<T, A>(&self, value: &T, answer: impl FnOnce(Vec<T>) -> A) -> Result<A>
    where
        T: Serialize + DeserializeOwned,
        A: Serialize + DeserializeOwned,
    {
        let answer = self
            .gather(value)?
            .map(|all| encode(&answer(all)))
            .transpose()?;
        decode(&self.world.broadcast(answer.unwrap_or_default())?)
    }

    /// Every process's value, for all.
    pub fn share<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.decide(value, |all| all)
    }

    /// Go on only if every process can. Otherwise all return the lowest rank's error.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let failure = outcome
            .as_ref()
            .err()
            .map(|error| (self.host.clone(), error.clone()));
        let first = self.decide(&failure, |all| {
            let mut failures = all
                .into_iter()
                .enumerate()
                .filter_map(|(rank, f)| Some((rank, f?)));
            let (rank, (host, error)) = failures.next()?;
            let others = failures.count();
            let origin = Some(Origin { rank, host, others });
            Some(Error { origin, ..error })
        })?;
        first.map_or(outcome, Err)
    }

    /// The same, for an error about the whole job that rank 0 has found.
    pub fn agree_with_first(&self, error: Option<Error>) -> Result<()> {
        let origin = Some(Origin {
            rank: 0,
            host: self.host.clone(),
            others: self.world.size() - 1,
        });
        self.broadcast(&error)?
            .map_or(Ok(()), |error| Err(Error { origin, ..error }))
    }

    /// End the job over an error that the other processes may know nothing of.
    ///
    /// Often they have all met the same one. Each tells the next rank, and keeps quiet if it is
    /// told by the rank before: `report` then runs once for each run of neighbouring ranks.
    pub fn abandon(&self, code: u8, report: impl FnOnce()) -> ! {
        // Held for good, so that of several failing threads one speaks and one calls MPI.
        let _first = self.failing.lock();
        let (rank, size) = (self.rank(), self.world.size());
        if rank + 1 < size {
            self.world.signal(rank + 1, code);
        }
        let (started, mut patience) = (Instant::now(), LISTEN);
        while size > 1 && started.elapsed() < patience {
            if self.world.was_signalled((rank + size - 1) % size, code) {
                patience = DEFER;
            }
            sleep(Duration::from_millis(1));
        }
        report();
        self.world.abort(code)
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::bug)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        ErrorKind::Usage.error(
            format!("a message from another rank cannot be read: {cause}"),
            "Run the same build of busbw in every process.",
        )
    })
}
