//! One size's rounds. The calls, barriers and timers come in nccl-tests' order.

use std::ops::Range;

use super::all_reduce::AllReduce;
use super::sizes::Size;
use super::timers::Timers;
use crate::backend::nccl::{CommFactory, PlainComm, UNIQUE_ID_BYTES};
use crate::error::Result;
use crate::job::Job;
use crate::record::{CommOperation, CommOps, Timer};

pub struct Rounds<'a> {
    pub settings: &'a CommOps,
    pub size: Size,
    /// The ranks that take part at this size. They keep their rank numbers from the whole job.
    pub job: &'a Job,
    pub factory: CommFactory,
    pub all_reduce: &'a AllReduce,
    pub timers: Timers<'a>,
    /// The number of wrong elements, over all of this rank's communicators.
    pub wrong: u64,
}

impl Rounds<'_> {
    pub fn run(&mut self) -> Result<()> {
        // The parent communicator is created before the first round, so it is timed only if there
        // is no warm-up.
        self.timers.is_on = self.settings.warmup_iterations == 0;
        self.timed_barrier()?;
        match self.settings.operation {
            CommOperation::Init => self.repeat(Self::init),
            CommOperation::Split | CommOperation::Shrink => self.divide(),
            CommOperation::Grow => self.grow(),
        }
    }

    /// `create` returns `None` on a rank that is not in the new communicator.
    fn repeat(
        &mut self,
        mut create: impl FnMut(&mut Self) -> Result<Option<PlainComm>>,
    ) -> Result<()> {
        let settings = self.settings;
        let mut groups = self.size.groups(settings.operation).into_iter();
        let members = groups.find(|group| group.contains(&self.job.rank()));
        for round in 0..settings.warmup_iterations + settings.iterations {
            self.timers.is_on = round >= settings.warmup_iterations;
            let comm = create(self)?;
            self.work(comm.as_ref(), members.clone().unwrap_or_default())?;
            self.close(comm)?;
        }
        Ok(())
    }

    fn init(&mut self) -> Result<Option<PlainComm>> {
        let roots = self.exchange_roots(Some(self.job))?;
        self.timed_barrier()?;
        self.connect(self.size.ranks, roots)
    }

    fn divide(&mut self) -> Result<()> {
        let (Size { ranks, kept }, settings) = (self.size, self.settings);
        let roots = self.exchange_roots(Some(self.job))?;
        let parent = self.connect(ranks, roots)?;
        let is_kept = self.job.rank() < kept;
        let mut excluded = Vec::from_iter(kept as i32..ranks as i32);
        self.repeat(|Self { job, timers, .. }| {
            job.barrier()?;
            match settings.operation {
                CommOperation::Split => timers.time_with(Timer::Split, parent.as_ref(), |parent| {
                    parent.split(usize::from(!is_kept))
                }),
                _ => {
                    let parent = parent.as_ref().filter(|_| is_kept);
                    timers.time_with(Timer::Shrink, parent, |parent| {
                        parent.shrink(&mut excluded, settings.abort)
                    })
                }
            }
        })?;
        self.close(parent)
    }

    fn grow(&mut self) -> Result<()> {
        let (Size { ranks, kept }, rank) = (self.size, self.job.rank());
        let part = self.job.split(usize::from(rank < kept))?;
        let roots = self.exchange_roots((rank < kept).then_some(&part))?;
        part.close()?;
        let parent = self.connect(kept, roots)?;
        self.work(parent.as_ref(), 0..kept)?;
        self.repeat(|rounds| {
            let (job, factory) = (rounds.job, rounds.factory);
            job.barrier()?;
            let root = parent.as_ref().filter(|_| rank == 0);
            let id = root.map(PlainComm::grow_id).transpose()?;
            let id = job.broadcast(&id.unwrap_or_default())?;
            let grow = || match &parent {
                Some(parent) => parent.grow(ranks, root.and(Some(&id))),
                None => factory.join(ranks, rank, &id),
            };
            rounds.timers.time(Timer::Grow, grow).map(Some)
        })?;
        self.close(parent)
    }

    /// Exchange the unique ids of the bootstrap roots. Ranks for which `members` is `None` do not
    /// take part.
    fn exchange_roots(&mut self, members: Option<&Job>) -> Result<Option<Vec<u8>>> {
        let root_every = self.settings.root_every.unwrap_or(usize::MAX);
        let is_root = |rank: usize| rank.is_multiple_of(root_every);
        let id = match members {
            Some(members) if is_root(members.rank()) => self.factory.nccl.unique_id()?,
            _ => Vec::new(),
        };
        let ranks = 0..members.map_or(0, Job::size);
        let lengths =
            Vec::from_iter(ranks.map(|rank| UNIQUE_ID_BYTES * usize::from(is_root(rank))));
        let exchange = |members: &Job| members.all_gather_bytes(&id, &lengths);
        self.timers
            .time_with(Timer::MpiAllgatherv, members, exchange)
    }

    fn connect(&mut self, ranks: usize, roots: Option<Vec<u8>>) -> Result<Option<PlainComm>> {
        let init = |roots: Vec<u8>| self.factory.init(ranks, self.job.rank(), &roots);
        self.timers.time_with(Timer::Init, roots, init)
    }

    fn work(&mut self, comm: Option<&PlainComm>, members: Range<usize>) -> Result<()> {
        let (timers, all_reduce) = (&mut self.timers, self.all_reduce);
        for _ in 0..self.settings.work_iterations {
            timers.time_with(Timer::AllReduce, comm, |comm| all_reduce.issue(comm))?;
            timers.time_with(Timer::StreamSynchronize, comm, |comm| all_reduce.wait(comm))?;
        }
        if let Some(comm) = comm {
            comm.check_health()?;
            if self.settings.check {
                self.wrong += all_reduce.count_wrong(members)?;
            }
        }
        Ok(())
    }

    fn close(&mut self, comm: Option<PlainComm>) -> Result<()> {
        let timers = &mut self.timers;
        if self.settings.abort {
            timers.time_with(Timer::Abort, comm, PlainComm::abort)?;
        } else {
            timers.time_with(Timer::Finalize, comm.as_ref(), PlainComm::finalize)?;
            timers.time_with(Timer::Destroy, comm, PlainComm::destroy)?;
        }
        Ok(())
    }

    fn timed_barrier(&mut self) -> Result<()> {
        self.timers.time(Timer::MpiBarrier, || self.job.barrier())
    }
}
