//! Creating the NCCL communicators of a group.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::lane::{Lane, MemoryGauge};
use super::survey::Survey;
use crate::backend::nccl::{Comm, Config, Nccl, UniqueId};
use crate::bench::BenchContext;
use crate::bench::collective::resolved_plan::{Group, ResolvedPlan};
use crate::error::Result;
use crate::measure::heartbeat;
use crate::record::Registration;

/// What the ranks of a group share in order to connect.
#[derive(Serialize, Deserialize)]
pub struct ConnectInfo {
    pub id: UniqueId,
    pub ranks: usize,
    pub config: Config,
    pub registration: Registration,
}

impl ConnectInfo {
    /// Every process calls this.
    pub fn new(
        survey: &Survey,
        resolved: &ResolvedPlan,
        group: Group,
        ctx: BenchContext,
    ) -> Result<Self> {
        let id = (group.job.rank() == 0).then(|| survey.nccl.unique_id());
        let id = ctx.job.agree(id.transpose())?.unwrap_or_default();
        Ok(Self {
            id: group.job.broadcast(&id)?,
            ranks: resolved.ranks,
            config: survey.config,
            registration: survey.registration,
        })
    }
}

pub fn connect(
    nccl: Nccl,
    connect_info: &ConnectInfo,
    lanes: Vec<Lane>,
) -> Result<(Vec<(Lane, Comm)>, ConnectCost)> {
    let ConnectInfo {
        ref id,
        ranks,
        config,
        registration,
    } = *connect_info;
    heartbeat::step("NCCL's set-up");
    let gauge = MemoryGauge::new(lanes.iter().map(|lane| lane.context))?;
    let started = Instant::now();
    let join = |lane: &Lane| Comm::join(nccl, lane.context, id, lane.rank, ranks, config);
    let mut comms: Vec<Comm> = nccl.set_up(|| lanes.iter().map(join).collect())?;
    if registration != Registration::Off {
        let mut pairs = comms.iter_mut().zip(&lanes);
        nccl.set_up(|| {
            pairs.try_for_each(|(comm, lane)| comm.register(&lane.buffers, registration))
        })?;
    }
    let cost = ConnectCost {
        time: started.elapsed(),
        bytes: gauge.largest_decrease()?,
    };
    Ok((lanes.into_iter().zip(comms).collect(), cost))
}

/// The time and the GPU memory that it took to create the communicators and register buffers.
#[derive(Clone, Copy)]
pub struct ConnectCost {
    pub time: Duration,
    pub bytes: f64,
}
