//! All the memory of a run's GPU cases, allocated once.

use std::collections::BTreeMap;

use super::trial::{Place, Region};
use crate::backend::cuda::{
    Context, DeviceBuffer, Mapping, PinnedBuffer, RegisteredBuffer, Shareable, Span,
};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;

/// A value, or the reason why the cases that need it are waived.
pub type OrWaived<T> = std::result::Result<T, String>;

#[derive(Default)]
pub struct Arenas(BTreeMap<Place, Arena>);

enum Arena {
    Device(DeviceBuffer),
    Pinned(PinnedBuffer),
    Registered(RegisteredBuffer),
    Mapped(Mapping),
}

impl Arenas {
    /// `bind_near` binds this thread to the CPUs near a GPU, so that the driver pins memory on that
    /// NUMA node.
    pub fn local(
        allocation_sizes: BTreeMap<Place, usize>,
        contexts: &[(usize, Context)],
        huge_pages: bool,
        mut bind_near: impl FnMut(usize),
    ) -> Result<Self> {
        let allocate = |(place, bytes)| match place {
            Place::Host(gpu) => {
                bind_near(gpu);
                let arena = match huge_pages {
                    true => Arena::Registered(RegisteredBuffer::new(contexts[gpu].1, bytes)?),
                    false => Arena::Pinned(PinnedBuffer::new(contexts[gpu].1, bytes)?),
                };
                Ok((place, arena))
            }
            Place::Gpu(gpu) => Ok((
                place,
                Arena::Device(DeviceBuffer::new(contexts[gpu].1, bytes)?),
            )),
            _ => Err(Error::bug("only ranks have multicast memory")),
        };
        allocation_sizes
            .into_iter()
            .map(allocate)
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Every process calls this, and maps every rank's memory. `in_one_clique` means that NVML
    /// reports one NVLink domain. A failure to map is then an error, and not a waiver.
    pub fn shared(
        allocation_sizes: &BTreeMap<Place, usize>,
        context: Context,
        job: &Job,
        in_one_clique: bool,
    ) -> Result<OrWaived<Self>> {
        let bytes = allocation_sizes
            .get(&Place::Gpu(job.rank()))
            .copied()
            .unwrap_or(1);
        let memory = job.agree(Shareable::allocate(context, bytes))?;
        let token = job.agree(memory.as_ref().map(Shareable::export).transpose())?;
        let all = job.all_gather(&(job.host.clone(), token))?;
        if let Some((host, _)) = all.iter().find(|(_, token)| token.is_none()) {
            memory.into_iter().try_for_each(Shareable::close)?;
            return Ok(Err(format!(
                "host {host} has no IMEX channel, so its GPUs cannot share memory"
            )));
        }

        let mut arenas = Self::default();
        let mut map = |rank, memory: Result<Shareable>| {
            arenas
                .0
                .insert(Place::Gpu(rank), Arena::Mapped(memory?.map()?));
            Ok(())
        };
        job.agree(
            memory
                .into_iter()
                .try_for_each(|memory| map(job.rank(), Ok(memory))),
        )?;
        let tokens = all.into_iter().filter_map(|(_, token)| token).enumerate();
        let mapped = tokens
            .filter(|(rank, _)| *rank != job.rank())
            .try_for_each(|(rank, token)| map(rank, Shareable::import(context, token)));
        match job.agree(mapped) {
            Ok(()) => Ok(Ok(arenas)),
            Err(error) if in_one_clique => Err(Error { remedy: "The GPUs are in one NVLink domain: check the IMEX service with nvidia-imex-ctl -N.".into(), ..error }),
            Err(error) => arenas.close().map(|()| Err(format!("the ranks' GPUs are not in one NVLink domain ({})", error.cause))),
        }
    }

    /// Every process calls this.
    pub fn add_multicast(&mut self, bytes: usize, context: Context, job: &Job) -> Result<()> {
        let created = (job.rank() == 0).then(|| Shareable::multicast(context, bytes, job.size()));
        let created = job.agree(created.transpose())?;
        let token = job.agree(created.as_ref().map(Shareable::export).transpose())?;
        let token = job.broadcast(&token)?.unwrap_or_default();
        let object = created.map_or_else(|| Shareable::import(context, token), Ok);
        let object = job.agree(object.and_then(|object| object.join().map(|()| object)))?;
        let bind = || {
            let memory = Shareable::allocate(context, object.bytes)?;
            let memory = memory.ok_or_else(|| {
                ErrorKind::Cuda.error(
                    "the driver has stopped giving fabric handles",
                    "Check the IMEX service.",
                )
            })?;
            object.bind(&memory)?;
            Ok([
                (Place::Replica(job.rank()), memory.map()?),
                (Place::Multicast, object.map()?),
            ])
        };
        let mappings = job.agree(bind())?;
        self.0
            .extend(mappings.map(|(place, mapping)| (place, Arena::Mapped(mapping))));
        Ok(())
    }

    pub fn span(&self, region: Region) -> Result<Span<'_>> {
        let whole = match self.0.get(&region.place) {
            Some(Arena::Device(buffer)) => buffer.span(),
            Some(Arena::Pinned(buffer)) => buffer.span(),
            Some(Arena::Registered(buffer)) => buffer.span(),
            Some(Arena::Mapped(mapping)) => mapping.span(),
            None => return Err(Error::bug(format!("{region:?} was not allocated"))),
        };
        Ok(whole.slice(region.offset..region.offset + region.bytes))
    }

    /// `Place::Multicast` sorts before `Place::Replica`, so multicast memory is unbound before its
    /// replica is freed.
    pub fn close(self) -> Result<()> {
        self.0
            .into_iter()
            .try_for_each(|(place, arena)| match arena {
                Arena::Device(buffer) => buffer.close(),
                Arena::Pinned(buffer) => buffer.close(),
                Arena::Registered(buffer) => buffer.close(),
                Arena::Mapped(mapping) if place == Place::Multicast => {
                    mapping.unbind().and_then(|()| mapping.close())
                }
                Arena::Mapped(mapping) => mapping.close(),
            })
    }
}
