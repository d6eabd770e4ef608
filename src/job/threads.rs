//! Collective steps over all the measuring threads of all processes.
//!
//! Only member 0 calls MPI, and only while every other member is waiting here. A thread that fails
//! elsewhere therefore knows that MPI is free for it to abort the job.

use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::message::{decode, encode};
use crate::error::Result;

/// How the threads reach the other processes: through the job, or through a parent process.
pub trait ProcessGroup: Sync {
    fn barrier(&self) -> Result<()>;
    fn max(&self, value: f64) -> Result<f64>;
    fn gather_bytes(&self, bytes: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>>;
}

pub struct ThreadGroup<'a> {
    processes: &'a dyn ProcessGroup,
    barrier: Barrier,
    /// Each thread's input to the current step.
    values: Vec<Mutex<Vec<u8>>>,
    result: Mutex<f64>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    group: &'a ThreadGroup<'a>,
    index: usize,
}

impl<'a> ThreadGroup<'a> {
    pub fn new(processes: &'a dyn ProcessGroup, threads: usize) -> Self {
        Self {
            processes,
            barrier: Barrier::new(threads),
            values: (0..threads).map(|_| Mutex::default()).collect(),
            result: Mutex::default(),
        }
    }

    pub fn member(&self, index: usize) -> Member<'_> {
        Member { group: self, index }
    }
}

impl Member<'_> {
    pub fn barrier(self) -> Result<()> {
        self.run_on_leader(|| self.group.processes.barrier())
            .map(drop)
    }

    pub fn max(self, value: f64) -> Result<f64> {
        self.offer(&value)?;
        self.run_on_leader(|| {
            let local = self.values()?.into_iter().fold(f64::MIN, f64::max);
            *lock(&self.group.result) = self.group.processes.max(local)?;
            Ok(())
        })?;
        Ok(*lock(&self.group.result))
    }

    /// The first thread of rank 0 gets every thread's value, grouped by process. The others get
    /// `None`.
    pub fn gather<T: Serialize + DeserializeOwned>(self, value: &T) -> Result<Option<Vec<Vec<T>>>> {
        self.offer(value)?;
        let all = self.run_on_leader(|| {
            self.group
                .processes
                .gather_bytes(encode(&self.values::<T>()?)?)
        })?;
        all.flatten()
            .map(|all| all.iter().map(|bytes| decode(bytes)).collect())
            .transpose()
    }

    fn offer(self, value: &impl Serialize) -> Result<()> {
        *lock(&self.group.values[self.index]) = encode(value)?;
        Ok(())
    }

    fn values<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        self.group
            .values
            .iter()
            .map(|slot| decode(&lock(slot)))
            .collect()
    }

    /// Wait for all threads, and then run `act` on member 0. No thread continues until it has
    /// finished.
    pub fn run_on_leader<T>(self, act: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if self.group.values.len() == 1 {
            return act().map(Some);
        }
        self.group.barrier.wait();
        let outcome = (self.index == 0).then(act).transpose()?;
        self.group.barrier.wait();
        Ok(outcome)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
