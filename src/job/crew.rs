//! Collective steps over all the measuring threads of all processes.
//!
//! Only member 0 calls MPI, and only while every other member is waiting here. A thread that fails
//! elsewhere therefore knows that MPI is free for it to abort the job.

use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Job, decode, encode};
use crate::error::Result;

pub struct Crew<'a> {
    job: &'a Job,
    meeting: Barrier,
    /// What each thread has brought to the current step.
    brought: Vec<Mutex<Vec<u8>>>,
    answer: Mutex<f64>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    crew: &'a Crew<'a>,
    index: usize,
}

impl<'a> Crew<'a> {
    pub fn new(job: &'a Job, threads: usize) -> Self {
        Self {
            job,
            meeting: Barrier::new(threads),
            brought: (0..threads).map(|_| Mutex::default()).collect(),
            answer: Mutex::default(),
        }
    }

    pub fn member(&self, index: usize) -> Member<'_> {
        Member { crew: self, index }
    }
}

impl Member<'_> {
    pub fn barrier(self) -> Result<()> {
        self.meet(|| self.crew.job.world.barrier()).map(drop)
    }

    pub fn max(self, value: f64) -> Result<f64> {
        self.bring(&value)?;
        self.meet(|| {
            let local = self.brought()?.into_iter().fold(f64::MIN, f64::max);
            *lock(&self.crew.answer) = self.crew.job.world.max(local)?;
            Ok(())
        })?;
        Ok(*lock(&self.crew.answer))
    }

    /// Every thread's value, by process, for the first thread of rank 0.
    pub fn gather<T: Serialize + DeserializeOwned>(self, value: &T) -> Result<Option<Vec<Vec<T>>>> {
        self.bring(value)?;
        Ok(self
            .meet(|| self.crew.job.gather(&self.brought::<T>()?))?
            .flatten())
    }

    fn bring(self, value: &impl Serialize) -> Result<()> {
        *lock(&self.crew.brought[self.index]) = encode(value)?;
        Ok(())
    }

    fn brought<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        self.crew
            .brought
            .iter()
            .map(|slot| decode(&lock(slot)))
            .collect()
    }

    /// Member 0 acts once all have come, and none leaves before it has done so.
    pub fn meet<T>(self, act: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if self.crew.brought.len() == 1 {
            return act().map(Some);
        }
        self.crew.meeting.wait();
        let outcome = (self.index == 0).then(act).transpose()?;
        self.crew.meeting.wait();
        Ok(outcome)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
