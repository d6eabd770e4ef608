//! The transport's part in a run: agreed before it, and judged after it.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::setup::Setup;
use crate::backend::affinity;
use crate::backend::cuda::Driver;
use crate::backend::nccl::Nccl;
use crate::bench::Venue;
use crate::error::{ErrorKind, Result};
use crate::job::Job;
use crate::machine::Counters;
use crate::record::{Backend, Event, Finding, PortActivity, Severity, Sweep, Transport};
use crate::transport::log::{Fact, Facts, NVLINK_DEGRADED, Reading};
use crate::transport::{Feature, Wish};
use crate::verdict::fleet::Census;
use crate::verdict::wire::{self, Circumstances, Witnessed};
use crate::verdict::{nvlink, platforms};
use crate::{output, verdict};

/// Drivers answer from a cache of this age.
const COUNTER_LIFESPAN: Duration = Duration::from_millis(12);

pub struct Proof<'a> {
    venue: Venue<'a>,
    wish: &'a Wish,
    transport: Transport,
    /// Only rank 0's is filled in.
    job: Circumstances,
    /// Only one process of each host has them.
    before: Option<Counters>,
    /// This process never calls NCCL, so its empty log is no gap in the proof.
    is_idle: bool,
    /// Communicators may span hosts and yet move nothing, so the log cannot tell what is needed.
    is_limited: bool,
}

#[derive(Serialize, Deserialize)]
struct Outset {
    host: String,
    group: usize,
    wire: String,
    has_fabric: bool,
    is_makeshift: bool,
    faults: Vec<Finding>,
    conflicts: Vec<Finding>,
}

#[derive(Serialize, Deserialize)]
struct Outcome {
    host: String,
    facts: Option<Facts>,
    has_nvlink: bool,
    connects_within_machine: bool,
    /// It uses the network, and has one core.
    shares_core_with_proxy: bool,
    activity: Vec<PortActivity>,
}

impl<'a> Proof<'a> {
    /// Every process calls this. Without a collective's sweep, all ranks are one group.
    pub fn begin(
        setup: &Setup,
        wish: &'a Wish,
        sweep: Option<&Sweep>,
        venue: Venue<'a>,
    ) -> Result<Self> {
        let tell = |finding| venue.sink.send(Event::Finding(finding));
        Self::begin_telling(setup, wish, sweep, venue, tell)
    }

    /// `tell` gets what is known of the hosts before any traffic.
    pub fn begin_telling(
        setup: &Setup,
        wish: &'a Wish,
        sweep: Option<&Sweep>,
        venue: Venue<'a>,
        tell: impl Fn(Finding),
    ) -> Result<Self> {
        let Venue {
            job, sink, machine, ..
        } = venue;
        let speaks_for_host = job.local_rank == 0;
        let outset = Outset {
            host: job.host.clone(),
            group: sweep.map_or(0, |sweep| sweep.group_of(job.rank())),
            wire: setup.choice.wire.to_string(),
            has_fabric: setup.choice.has_fabric,
            is_makeshift: setup.choice.is_makeshift,
            faults: if speaks_for_host {
                verdict::host::findings(&setup.host)
            } else {
                Vec::new()
            },
            conflicts: setup.settings.conflicts.clone(),
        };
        let all = job.gather(&outset)?.unwrap_or_default();
        let mut first_hosts = HashMap::new();
        let spans_hosts = all
            .iter()
            .any(|own| *first_hosts.entry(own.group).or_insert(&own.host) != &own.host);
        let needs_network = spans_hosts
            || (wish.network_only
                && job.world.size() * sweep.map_or(1, Sweep::ranks_per_process) > 1);
        let circumstances = Circumstances {
            needs_network,
            has_fabric: all.iter().any(|own| own.has_fabric),
            makeshift: all
                .iter()
                .find(|own| own.is_makeshift)
                .map(|own| own.host.clone()),
            ..Circumstances::default()
        };

        let transport = setup.transport(wish);
        sink.send(Event::Transport(Box::new(transport.clone()), Vec::new()));
        let notes = output::transport::variables_note(&transport).into_iter();
        notes.chain(warnings(&all, needs_network)).for_each(tell);

        let census = Census::new(all.iter().map(|own| (&*own.host, own.wire.clone())));
        job.agree_with_first(census.disagreement().map(|disagreement| {
            let cause = format!("ranks selected different transports: {disagreement}");
            ErrorKind::Unsupported.error(
                cause,
                "Run busbw doctor over these hosts, or name one with --transport.",
            )
        }))?;
        let before = speaks_for_host.then(|| machine.counters());
        Ok(Self {
            venue,
            wish,
            transport,
            job: circumstances,
            before,
            is_idle: false,
            is_limited: false,
        })
    }

    /// Whether the work includes a collective that the switches can run.
    pub fn may_use_nvls(mut self, may: bool) -> Self {
        let is_asked = may && self.wish.required.contains(&Feature::Nvls);
        let is_allowed = std::env::var("NCCL_ALGO").map_or(true, |list| allows_nvls(&list));
        self.job.hides_nvls =
            is_asked && is_allowed && Nccl::load().is_ok_and(|nccl| !nccl.logs_algorithm());
        self
    }

    /// Every process calls this, if only the first `active` ranks call NCCL and data moves only
    /// within `groups`.
    pub fn limit_to(&mut self, active: usize, groups: &[Range<usize>]) -> Result<()> {
        let machines = self.venue.job.machines()?;
        self.job.needs_network = groups.iter().any(|group| {
            let mut neighbours = machines[group.clone()].windows(2);
            neighbours.any(|pair| self.wish.network_only || pair[0] != pair[1])
        });
        (self.is_idle, self.is_limited) = (self.venue.job.rank() >= active, true);
        Ok(())
    }

    /// Every process calls this, after its last collective: NCCL connects at first use.
    pub fn finish(mut self, backend: Backend, witnessed: Option<Witnessed>) -> Result<()> {
        let Venue {
            job, sink, machine, ..
        } = self.venue;
        let since = |before: Counters| {
            std::thread::sleep(COUNTER_LIFESPAN);
            machine.counters().since(&before, &job.host)
        };
        let mut own = sink.log();
        let connects_within_machine = connects_within_machine(job, &own);
        own.infer_connections();
        let uses_network = own.has(|fact| matches!(fact, Fact::Connection { .. }));
        let outcome = Outcome {
            host: job.host.clone(),
            facts: (own.lines > 0 || self.is_idle).then(|| own.to_facts()),
            has_nvlink: backend == Backend::Nccl && has_nvlink(),
            connects_within_machine,
            shares_core_with_proxy: uses_network && machine.cores(&affinity::cpus()) == 1,
            activity: self.before.map(since).unwrap_or_default(),
        };
        let (mut reading, mut activity) = (Reading::default(), Vec::new());
        let outcomes = job.gather(&outcome)?.unwrap_or_default();
        self.job.has_nvlink = outcomes.iter().all(|outcome| outcome.has_nvlink);
        // Not by the log's count of nodes: without peer access and shared memory, NCCL takes each
        // GPU for a node.
        self.job.connects_within_machine = !self.wish.network_only
            && !self.job.needs_network
            && (outcomes.iter()).any(|outcome| outcome.connects_within_machine);
        let bound = outcomes
            .iter()
            .filter(|outcome| outcome.shares_core_with_proxy);
        let bound = Vec::from_iter(bound.map(|outcome| outcome.host.clone()));
        for outcome in outcomes {
            match outcome.facts {
                Some(facts) => reading.merge(facts, &outcome.host),
                None => self.job.unread.push(outcome.host),
            }
            activity.extend(outcome.activity);
        }

        let mut findings = match backend {
            Backend::Nccl => {
                reading.describe(&mut self.transport);
                // Containers on different machines may have the same host name.
                self.job.needs_network |= !self.is_limited
                    && reading.has(|fact| {
                        matches!(
                            fact,
                            Fact::Shape {
                                several_nodes: true,
                                ..
                            }
                        )
                    });
                self.job.hides_nvls &= reading.has(|fact| *fact == Fact::NvlsAvailable(true));
                // The run has got past whatever the log called fatal.
                let mut findings =
                    wire::troubles(&reading, self.wish.gpu_initiated && self.job.needs_network);
                findings.iter_mut().for_each(Finding::soften);
                findings.extend(wire::of_nccl(
                    &self.transport,
                    &reading,
                    self.wish,
                    &self.job,
                ));
                // With this, NCCL's threads leave the core that the launcher chose.
                if std::env::var("NCCL_IGNORE_CPU_AFFINITY").as_deref() != Ok("1") {
                    findings.extend(wire::of_binding(&bound));
                }
                findings
            }
            Backend::Mpi => wire::of_mpi(&self.transport, &activity, self.wish, &self.job),
            _ => Vec::new(),
        };
        if let Some(witnessed) = witnessed.filter(|_| backend != Backend::Nccl) {
            witnessed.describe(&mut self.transport);
            findings.extend(wire::of_pairs(
                &self.transport,
                &witnessed,
                backend == Backend::Mpi,
                self.wish,
                &self.job,
            ));
        }
        findings.extend(wire::of_counters(&activity));
        if self.job.needs_network {
            let summary = output::transport::summary(&self.transport);
            findings.insert(
                0,
                Finding::new(
                    Severity::Info,
                    "transport",
                    summary,
                    "The Record has the evidence.",
                ),
            );
        }
        sink.send(Event::Transport(Box::new(self.transport), activity));
        findings
            .into_iter()
            .for_each(|finding| sink.send(Event::Finding(finding)));
        Ok(())
    }
}

/// Every process of one host calls this, after collectives among them alone.
pub fn prove_nvlink(venue: Venue) -> Result<()> {
    let Venue { job, sink, .. } = venue;
    let mut reading = Reading::default();
    for facts in job.gather(&sink.log().to_facts())?.unwrap_or_default() {
        reading.merge(facts, &job.host);
    }
    let circumstances = Circumstances {
        has_nvlink: has_nvlink(),
        connects_within_machine: connects_within_machine(job, &reading),
        ..Circumstances::default()
    };
    let mut findings = wire::troubles(&reading, false);
    findings.retain(|finding| finding.code == NVLINK_DEGRADED);
    findings.extend(nvlink::fallback(&reading, &circumstances));
    for finding in findings {
        sink.send(Event::Finding(finding));
    }
    Ok(())
}

/// `NCCL_HOSTID` is the usual way to make NCCL treat one machine as several.
fn connects_within_machine(job: &Job, log: &Reading) -> bool {
    job.local_size == job.world.size()
        && std::env::var_os("NCCL_HOSTID").is_none()
        && log.has(|fact| matches!(fact, Fact::Connection { .. }))
}

/// Whether a value of `NCCL_ALGO` leaves NCCL an algorithm that runs in the switches.
fn allows_nvls(algorithms: &str) -> bool {
    let excluded = algorithms.strip_prefix('^');
    let listed = excluded.unwrap_or(algorithms).split(',');
    let is_listed = |name: &str| listed.clone().any(|own| own.eq_ignore_ascii_case(name));
    (["NVLS", "NVLSTree"].into_iter()).any(|name| is_listed(name) != excluded.is_some())
}

fn has_nvlink() -> bool {
    let model = Driver::load().and_then(|driver| driver.device(0)?.name());
    model.is_ok_and(|model| platforms::nvlink_gb_s(&model).is_some())
}

/// A host's faults explain a result, but only what was measured decides it. Hosts that have the
/// same fault share a finding.
fn warnings(all: &[Outset], needs_network: bool) -> Vec<Finding> {
    let matters = |fault: &&Finding| {
        fault.severity == Severity::Error || (needs_network && fault.severity == Severity::Warning)
    };
    let mut warnings: Vec<(Finding, Vec<&str>)> = Vec::new();
    for own in all {
        for finding in own.faults.iter().filter(matters).chain(&own.conflicts) {
            match warnings
                .iter_mut()
                .find(|(old, _)| old.message == finding.message)
            {
                Some((_, hosts)) => hosts.push(&own.host),
                None => warnings.push((finding.clone(), vec![&own.host])),
            }
        }
    }
    let placed = |(mut finding, mut hosts): (Finding, Vec<&str>)| {
        hosts.dedup();
        let more = if hosts.len() > 1 {
            format!(" and {} more", hosts.len() - 1)
        } else {
            String::new()
        };
        finding.message = format!("host {}{more}: {}", hosts[0], finding.message);
        finding.soften();
        finding.at(hosts[0])
    };
    warnings.into_iter().map(placed).collect()
}
