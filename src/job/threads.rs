//! Collective steps over all the measuring threads of all processes.
//!
//! Only member 0 calls MPI, and only while every other member is waiting here. A thread that fails
//! elsewhere therefore knows that MPI is free for it to abort the job.

use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{decode, encode};
use crate::backend::mpi::Comm;
use crate::error::Result;

/// How a crew reaches the other processes: through MPI, or through a parent that has it.
pub trait ProcessGroup: Sync {
    fn barrier(&self) -> Result<()>;
    fn max(&self, value: f64) -> Result<f64>;
    fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>>;
}

impl ProcessGroup for Comm {
    fn barrier(&self) -> Result<()> {
        Comm::barrier(self)
    }

    fn max(&self, value: f64) -> Result<f64> {
        Comm::max(self, value)
    }

    fn gather(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>> {
        Comm::gather(self, bytes)
    }
}

pub struct ThreadGroup<'a> {
    world: &'a dyn ProcessGroup,
    meeting: Barrier,
    /// What each thread has brought to the current step.
    brought: Vec<Mutex<Vec<u8>>>,
    answer: Mutex<f64>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    group: &'a ThreadGroup<'a>,
    index: usize,
}

impl<'a> ThreadGroup<'a> {
    pub fn new(world: &'a dyn ProcessGroup, threads: usize) -> Self {
        Self {
            world,
            meeting: Barrier::new(threads),
            brought: (0..threads).map(|_| Mutex::default()).collect(),
            answer: Mutex::default(),
        }
    }

    pub fn member(&self, index: usize) -> Member<'_> {
        Member { group: self, index }
    }
}

impl Member<'_> {
    pub fn barrier(self) -> Result<()> {
        self.meet(|| self.group.world.barrier()).map(drop)
    }

    pub fn max(self, value: f64) -> Result<f64> {
        self.bring(&value)?;
        self.meet(|| {
            let local = self.brought()?.into_iter().fold(f64::MIN, f64::max);
            *lock(&self.group.answer) = self.group.world.max(local)?;
            Ok(())
        })?;
        Ok(*lock(&self.group.answer))
    }

    /// Every thread's value, by process, for the first thread of rank 0.
    pub fn gather<T: Serialize + DeserializeOwned>(self, value: &T) -> Result<Option<Vec<Vec<T>>>> {
        self.bring(value)?;
        let all = self.meet(|| self.group.world.gather(encode(&self.brought::<T>()?)?))?;
        all.flatten()
            .map(|all| all.iter().map(|bytes| decode(bytes)).collect())
            .transpose()
    }

    fn bring(self, value: &impl Serialize) -> Result<()> {
        *lock(&self.group.brought[self.index]) = encode(value)?;
        Ok(())
    }

    fn brought<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        self.group
            .brought
            .iter()
            .map(|slot| decode(&lock(slot)))
            .collect()
    }

    /// Member 0 acts once all have come, and none leaves before it has done so.
    pub fn meet<T>(self, act: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if self.group.brought.len() == 1 {
            return act().map(Some);
        }
        self.group.meeting.wait();
        let outcome = (self.index == 0).then(act).transpose()?;
        self.group.meeting.wait();
        Ok(outcome)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
