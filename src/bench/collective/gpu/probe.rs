//! Whether the collective runs inside the NVSwitches.
//!
//! NCCL says so only in a line for each operation, which would weigh on the timed loop, and it
//! reads its settings once in a process. So after the sweep, a child of each process runs the
//! largest size once more with that line switched on.

use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::engine::{GpuEngine, Lane};
use super::survey::Survey;
use super::{Link, connect};
use crate::backend::nccl::Nccl;
use crate::backend::process;
use crate::backend::step::Frame;
use crate::bench::Venue;
use crate::bench::collective::engine::{Engine, Operation};
use crate::bench::collective::schedule::Case;
use crate::bench::collective::{Collective, Course, Group, warn};
use crate::error::{Error, ErrorKind, Result};
use crate::measure::pulse;
use crate::record::{DataType, Op};
use crate::transport::log::Fact;

/// Holds a child's task.
pub const TASK: &str = "BUSBW_NVLS_PROBE";

#[derive(Serialize, Deserialize)]
struct Task {
    link: Link,
    /// Each GPU's index and rank.
    lanes: Vec<(usize, usize)>,
    collective: String,
    datatype: DataType,
    op: Op,
    bytes: usize,
    limit: Duration,
}

/// Every process calls this. Whatever goes wrong in a child leaves the answer unknown.
pub(super) fn run(
    survey: &Survey,
    course: &Course,
    group: Group,
    init_time: Duration,
    venue: Venue,
) -> Result<()> {
    let (plan, log) = (course.plan, venue.sink.log());
    let saw = (
        log.has(|fact| *fact == Fact::NvlsAvailable(true)),
        log.has(|fact| matches!(fact, Fact::NvlsUsed(_))),
    );
    let is_open = venue.job.decide(&saw, |all| {
        all.iter().any(|saw| saw.0) && !all.iter().any(|saw| saw.1)
    })?;
    if !is_open || !plan.collective.can_use_nvls || survey.recipe.is_some() {
        return Ok(());
    }
    let first_rank = group.comm.rank() * plan.sweep.ranks_per_process();
    let task = Task {
        link: Link::new(survey, course, group, venue)?,
        lanes: survey
            .devices
            .iter()
            .map(|device| device.index)
            .zip(first_rank..)
            .collect(),
        collective: plan.collective.name.into(),
        // The switches cannot reduce every type and op.
        datatype: plan.sweep.datatype.unwrap_or(DataType::Float),
        op: plan.sweep.op.unwrap_or(Op::Sum),
        bytes: course.largest_size(),
        limit: Duration::from_secs(30) + 3 * init_time,
    };
    let mut child = Command::new(std::env::current_exe().map_err(Error::bug)?);
    child
        .env(TASK, serde_json::to_string(&task).map_err(Error::bug)?)
        .stdin(Stdio::null());
    child
        .env("NCCL_DEBUG", "INFO")
        .env("NCCL_DEBUG_SUBSYS", "TUNING");
    pulse::step("the look for NVLS");
    let output = pulse::unseen(task.limit, || child.output()).map_err(Error::bug)?;
    let log = String::from_utf8_lossy(&output.stdout);
    log.lines()
        .filter(|line| line.contains(" Bytes -> "))
        .for_each(|line| venue.sink.add_to_log(line));

    let failure = (!output.status.success()).then(|| {
        format!(
            "{}; {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        )
    });
    if let Some(failure) = venue
        .job
        .gather(&failure)?
        .into_iter()
        .flatten()
        .flatten()
        .next()
    {
        let message = format!("the process that looks for NVLS did not finish ({failure})");
        warn(
            venue,
            "nvls_unknown",
            message,
            "It needs GPUs that are not in exclusive mode. NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=TUNING shows NVLS too.",
        );
    }
    Ok(())
}

/// The child's part.
pub fn serve(task: &str) -> Result<()> {
    let task: Task = serde_json::from_str(task).map_err(Error::bug)?;
    process::die_with_parent();
    let _stdout = process::claim_stdout(false);
    std::thread::spawn(move || {
        std::thread::sleep(task.limit);
        process::exit_now(ErrorKind::Timeout.exit_code());
    });
    let collective =
        Collective::named(&task.collective).ok_or_else(|| Error::bug("no such collective"))?;
    let nccl = Nccl::load()?;
    let lanes = Lane::open_all(nccl, &task.lanes, task.bytes)?;
    let mut engine = GpuEngine::new(nccl, connect(nccl, &task.link, lanes)?.0, None);

    let (ranks, width) = (task.link.ranks, task.datatype.width());
    let count = collective.shape(task.bytes, width, ranks).count;
    let case = |rank| Case {
        rank,
        ranks,
        root: 0,
        count,
        width,
        in_place: false,
        dialect: nccl.dialect(),
        flows: None,
    };
    let schedules = engine
        .ranks()
        .map(|rank| (collective.schedule)(&case(rank)))
        .collect();
    engine.select(task.datatype, task.op)?;
    engine.load(&Operation {
        schedules,
        frame: Frame { shift: 0, width },
        slot_bytes: 0,
        slots: 1,
    })?;
    engine.issue(0)?;
    engine.wait()?;
    engine.close()
}
