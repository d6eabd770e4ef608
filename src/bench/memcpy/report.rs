//! What rank 0 learns before any copy: who takes part, and what cannot run.

use std::collections::{BTreeMap, HashSet};

use super::gpus::Gpus;
use super::{CASES, NO_GPU, Plan, TestCase};
use crate::backend::nvml;
use crate::bench::BenchContext;
use crate::error::Result;
use crate::record::{Code, Event, Finding, GpuState, GpuVersions, Rank};

/// Report the ranks. A job of one process gets a rank for each GPU.
pub fn ranks(gpus: Option<&Gpus>, ctx: BenchContext) -> Result<()> {
    let job = ctx.job;
    let rank = |rank, state: Option<&GpuState>| Rank {
        rank,
        host: job.host.clone(),
        device: state.map_or("host memory".into(), |state| state.name.clone()),
        process: job.rank(),
        pid: std::process::id(),
        group: 0,
        gpu: state.map(|state| state.gpu.clone()),
    };
    let local_ranks = match gpus {
        Some(gpus) if job.size() == 1 => gpus
            .states
            .iter()
            .map(|state| rank(state.gpu.index, Some(state)))
            .collect(),
        _ => vec![rank(
            job.rank(),
            gpus.map(|gpus| &gpus.states[gpus.own_gpu]),
        )],
    };
    let Some(all) = job.gather(&(local_ranks, gpus.map_or(0, |gpus| gpus.states.len())))? else {
        return Ok(());
    };
    let mut hosts: BTreeMap<&str, (usize, HashSet<&String>)> = BTreeMap::new();
    for (rank, seen) in all
        .iter()
        .flat_map(|(ranks, seen)| ranks.iter().zip(std::iter::repeat(*seen)))
    {
        hosts
            .entry(&rank.host)
            .or_insert((seen, HashSet::new()))
            .1
            .extend(rank.gpu.as_ref().map(|gpu| &gpu.uuid));
    }
    for (host, (seen, used)) in hosts
        .into_iter()
        .filter(|(_, (seen, used))| *seen < used.len())
    {
        let message = format!(
            "the first rank of host {host} sees {seen} of its {} GPUs, and cases within a host use only those",
            used.len()
        );
        let remedy = "Let every rank see all of its host's GPUs: with Slurm, use --gpus-per-node.";
        ctx.sink.send(Event::Finding(
            Finding::new(Code::GpusHidden, message, remedy).at(host),
        ));
    }
    let versions = GpuVersions {
        nccl: None,
        cuda: gpus.map(|gpus| gpus.cuda_version),
        driver: gpus.and_then(|_| nvml::driver_version()),
    };
    ctx.sink.send(Event::Placed {
        ranks: all.into_iter().flat_map(|(ranks, _)| ranks).collect(),
        versions,
    });
    Ok(())
}

/// Warn about flags that will not have their full effect.
pub fn flags(plan: &Plan, cases: &[&TestCase], ctx: BenchContext) -> Result<()> {
    let (job, settings) = (ctx.job, plan.settings);
    let is_refused = settings.huge_pages && job.local_rank == 0 && !ctx.machine.has_huge_pages();
    let Some(hosts) = job.gather(&is_refused.then_some(&job.host).cloned())? else {
        return Ok(());
    };
    let warning = |code, message: String, remedy: &str| Finding::new(code, message, remedy);
    let mut findings = Vec::from_iter(hosts.into_iter().flatten().map(|host| {
        let message =
            format!("host {host} has transparent huge pages switched off, so -H gets small ones");
        let remedy = "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled.";
        warning(Code::NoHugePages, message, remedy).at(&host)
    }));
    let mut pairwise = cases.iter().filter(|case| case.is_pairwise());
    if plan.pair.is_some() && pairwise.clone().next().is_none() {
        let message = "--pair has no effect, since none of these cases takes two GPUs at a time";
        findings.push(warning(
            Code::PairUnused,
            message.into(),
            "Add -p device_to_device.",
        ));
    }
    let ranks = job.size();
    if let Some(pairs) = settings
        .pairs
        .filter(|&pairs| pairs > 0 && pairs < ranks.div_ceil(2))
        && pairwise.any(|case| case.is_multinode())
    {
        let message = format!("-P {pairs} measures only {} of the {ranks} GPUs", 2 * pairs);
        let remedy = format!("-P {} takes in all of them.", ranks.div_ceil(2));
        findings.push(warning(Code::GpusLeftOut, message, &remedy));
    }
    findings
        .into_iter()
        .for_each(|finding| ctx.sink.send(Event::Finding(finding)));
    Ok(())
}

/// Report each GPU once, as the first process that sees it describes it.
pub fn gpus(gpus: Option<&Gpus>, ctx: BenchContext) -> Result<()> {
    let local_states = gpus.map(|gpus| match ctx.job.local_rank {
        0 => gpus.states.clone(),
        _ => vec![gpus.states[gpus.own_gpu].clone()],
    });
    let mut all: Vec<GpuState> = Vec::new();
    for state in ctx
        .job
        .gather(&local_states)?
        .into_iter()
        .flatten()
        .flatten()
        .flatten()
    {
        match all
            .iter_mut()
            .rfind(|old| old.gpu.uuid == state.gpu.uuid && old.host == state.host)
        {
            Some(old) => old
                .health
                .iter_mut()
                .zip(state.health)
                .for_each(|(old, new)| old.absorb(new)),
            None => all.push(state),
        }
    }
    ctx.sink.send(Event::Gpus(all));
    Ok(())
}

/// `reasons` has this process's waiver, if any, for each known case. Returns the job's waiver for
/// each entry of `asked`. A case is waived only if no host can run it.
pub fn waivers(
    asked: &[std::result::Result<usize, String>],
    reasons: Vec<Option<String>>,
    ctx: BenchContext,
) -> Result<Vec<Option<String>>> {
    let (job, known) = (ctx.job, Vec::from_iter(asked.iter().flatten().copied()));
    let send = |finding| ctx.sink.send(Event::Finding(finding));
    let of_host = (job.local_rank == 0).then(|| (job.host.clone(), reasons));
    let waivers: Vec<Option<String>> = job.decide(&of_host, |all| {
        let hosts = Vec::from_iter(all.into_iter().flatten());
        let common = |at: usize| {
            hosts[0].1[at]
                .clone()
                .filter(|_| hosts.iter().all(|(_, reasons)| reasons[at].is_some()))
        };
        let waivers = Vec::from_iter((0..known.len()).map(common));
        for (host, reasons) in &hosts {
            let alone = reasons
                .iter()
                .zip(&waivers)
                .map(|(reason, common)| reason.as_ref().filter(|_| common.is_none()));
            for (reason, cases) in by_reason(&known, alone) {
                let message =
                    format!("host {host} cannot run {cases}, though others can: {reason}");
                send(
                    Finding::new(
                        Code::WaivedAtHost,
                        message,
                        "Compare the hosts with busbw doctor.",
                    )
                    .at(host),
                );
            }
        }
        waivers
    })?;

    for (reason, cases) in by_reason(&known, waivers.iter().map(Option::as_ref)) {
        send(Finding::new(
            Code::Waived,
            format!("waived {cases}: {reason}"),
            "--list describes each case.",
        ));
    }
    if !waivers.is_empty()
        && waivers
            .iter()
            .all(|reason| reason.as_deref() == Some(NO_GPU))
    {
        let message = format!("every case that was asked for needs a GPU, and {NO_GPU}");
        send(Finding::new(
            Code::NoGpu,
            message,
            "Give the job GPUs, or ask for host memory with -p host_to_host host_memory.",
        ));
    }
    for word in asked.iter().filter_map(|asked| asked.as_ref().err()) {
        send(Finding::new(
            Code::UnknownCase,
            format!("there is no test case '{word}'"),
            "See --list for their names and indices.",
        ));
    }
    let mut waivers = waivers.into_iter();
    Ok(asked
        .iter()
        .map(|asked| asked.as_ref().ok().and_then(|_| waivers.next()?))
        .collect())
}

/// Groups the cases by reason. Up to three cases are listed by name, and more by index.
fn by_reason<'a>(
    indices: &[usize],
    reasons: impl Iterator<Item = Option<&'a String>>,
) -> Vec<(&'a String, String)> {
    let mut groups: BTreeMap<&String, Vec<usize>> = BTreeMap::new();
    for (&index, reason) in indices.iter().zip(reasons) {
        reason
            .into_iter()
            .for_each(|reason| groups.entry(reason).or_default().push(index));
    }
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let list = |indices: Vec<usize>| match indices.len() {
        ..=3 => Vec::from_iter(indices.iter().map(|&index| CASES[index].name)).join(", "),
        _ => format!(
            "cases {}",
            Vec::from_iter(indices.chunk_by(|a, b| a + 1 == *b).map(range)).join(", ")
        ),
    };
    groups
        .into_iter()
        .map(|(reason, indices)| (reason, list(indices)))
        .collect()
}
