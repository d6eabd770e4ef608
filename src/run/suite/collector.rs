//! Merges the teams' events into one Record, and decides each stage's outcome. Only the collector
//! on rank 0 is used.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::soak_tally::SoakTally;
use crate::bench::EventSink;
use crate::record::{
    Code, Details, End, Event, ExpertRow, Finding, GpuVersions, InSuite, Outcome, Rank,
    Requirement, Row, Scope, ScopeKind, Severity, Soak, Suspect, Transport,
};
use crate::run::recording::Session;
use crate::verdict::allowance::Allowance;

/// The scope that a team's benchmarks get in the Record.
#[derive(Clone, Copy, Debug)]
pub struct TeamScope {
    pub kind: ScopeKind,
    pub network_only: bool,
}

impl TeamScope {
    pub const NODE: Self = Self {
        kind: ScopeKind::Node,
        network_only: false,
    };
    pub const JOB: Self = Self {
        kind: ScopeKind::Job,
        ..Self::NODE
    };
}

/// The faults of a stage, which rank 0 broadcasts to every process.
#[derive(Default, Serialize, Deserialize)]
pub struct Blame {
    pub hosts: HashSet<String>,
    pub has_dead_flow: bool,
}

pub struct Collector<'a> {
    session: &'a Session<'a>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The job's ranks, by host.
    ranks_by_host: HashMap<String, Vec<Rank>>,
    /// For each rank of the latest benchmark, its number in the job.
    job_ranks: Vec<usize>,
    required: HashSet<Requirement>,
    allowance: Allowance,
    /// The findings already reported, because many stages can find the same fault.
    reported: HashSet<(Option<String>, String)>,
    stage: CurrentStage,
    soak: Option<SoakTally>,
}

#[derive(Default)]
struct CurrentStage {
    name: String,
    blames_hosts: bool,
    first_fault: Option<String>,
    first_unjudged: Option<String>,
    /// Each host's first fault. `None` if the host is a suspect already.
    faulty_hosts: BTreeMap<String, Option<String>>,
    has_dead_flow: bool,
}

impl<'a> Collector<'a> {
    pub fn new(session: &'a Session<'a>) -> Self {
        let allowance = session.record().map(|record| Allowance::of(&record));
        Self {
            session,
            state: Mutex::new(State {
                allowance: allowance.unwrap_or_default(),
                ..State::default()
            }),
        }
    }

    /// From now on, a warning that `requirement` is not met fails the stage.
    pub fn require(&self, requirement: Requirement) {
        lock(&self.state).required.insert(requirement);
    }

    pub fn set_ranks(&self, mut ranks: Vec<Rank>, versions: GpuVersions) {
        for (number, rank) in ranks.iter_mut().enumerate() {
            rank.rank = number;
            let ranks_by_host = &mut lock(&self.state).ranks_by_host;
            ranks_by_host
                .entry(rank.host.clone())
                .or_default()
                .push(rank.clone());
        }
        self.session.send(Event::Placed { ranks, versions });
    }

    /// With `blames_hosts`, a host that has a fault is left out.
    pub fn begin_stage(&self, name: &str, blames_hosts: bool) {
        lock(&self.state).stage = CurrentStage {
            name: name.into(),
            blames_hosts,
            ..CurrentStage::default()
        };
    }

    /// While there is a tally, the rows go to it and not to the Record.
    pub fn set_soak(&self, tally: Option<SoakTally>) {
        lock(&self.state).soak = tally;
    }

    pub fn soak_summaries(&self) -> Vec<Soak> {
        let tally = &lock(&self.state).soak;
        tally.iter().flat_map(SoakTally::summaries).collect()
    }

    pub fn report(&self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.receive(TeamScope::JOB, Event::Finding(finding));
        }
    }

    pub fn report_suspects(&self, suspects: Vec<Suspect>) {
        for suspect in suspects {
            self.receive(TeamScope::JOB, Event::Suspect(suspect));
        }
    }

    pub fn receive(&self, scope: TeamScope, mut event: Event) {
        let state = &mut *lock(&self.state);
        if let Event::Finding(finding) = &mut event
            && !state.count(finding)
        {
            return;
        }
        match (&mut event, &mut state.soak) {
            (Event::Finding(_), _) => {}
            (Event::Suspect(suspect), _) if state.allowance.excuses(suspect) => return,
            (Event::Suspect(suspect), _) => state.stage.suspect(suspect),
            (_, Some(tally)) => return tally.add(event),
            (Event::Placed { ranks, .. }, _) => {
                state.job_ranks = ranks.iter().map(|rank| state.job_rank(rank)).collect();
                return;
            }
            (Event::Started(benchmark), _) => {
                let ports = benchmark
                    .pairs_mut()
                    .into_iter()
                    .flat_map(|pairs| &mut pairs.ports);
                ports.for_each(|port| state.renumber(&mut port.rank));
                benchmark.scope = Some(Scope {
                    kind: scope.kind,
                    ranks: state.job_ranks.clone(),
                    network_only: scope.network_only,
                });
            }
            (Event::Row(row), _) => state.renumber_row(row),
            (Event::Transport(transport, counters), _) => {
                if let Some(record) = self.session.record() {
                    keep_proven(transport, &record.transport);
                    if counters.is_empty() {
                        counters.clone_from(&record.counters);
                    }
                }
            }
            _ => {}
        }
        self.session.send(event);
    }

    /// Make suspects of the hosts that the stage has found at fault so far, and return them.
    pub fn take_blame(&self) -> Blame {
        let stage = &mut lock(&self.state).stage;
        let faulty_hosts = std::mem::take(&mut stage.faulty_hosts);
        for (host, reason) in &faulty_hosts {
            let suspect = reason.clone().map(|reason| Suspect {
                host: Some(host.clone()),
                reason,
                ..Suspect::default()
            });
            suspect
                .into_iter()
                .for_each(|suspect| self.session.send(Event::Suspect(suspect)));
        }
        Blame {
            hosts: faulty_hosts.into_keys().collect(),
            has_dead_flow: stage.has_dead_flow,
        }
    }

    /// Record the stage's result. `outcome` and `detail` are used unless the stage had a fault, or
    /// something that could not be judged.
    pub fn end_stage(&self, outcome: Outcome, detail: String, suffix: &str) {
        let stage = std::mem::take(&mut lock(&self.state).stage);
        let (outcome, detail) = match (stage.first_fault, stage.first_unjudged) {
            (Some(fault), _) => (Outcome::Failed, fault),
            (_, Some(unjudged)) => (Outcome::Inconclusive, unjudged),
            _ => (outcome, detail),
        };
        let judgement = outcome.of(stage.name, detail + suffix);
        self.session.send(Event::Stage(judgement));
    }
}

impl State {
    /// Count a finding towards the stage's outcome. Returns whether it is new.
    fn count(&mut self, finding: &mut Finding) -> bool {
        let stage = &mut self.stage;
        let fails = match finding.code.in_suite() {
            InSuite::Unchanged => false,
            InSuite::Fails => true,
            InSuite::FailsIfRequired(requirement) => self.required.contains(&requirement),
        };
        if finding.severity == Severity::Warning && fails {
            finding.severity = Severity::Error;
        }
        if let Some(host) = finding
            .host
            .as_ref()
            .filter(|host| !finding.message.contains(*host))
        {
            finding.message = format!("host {host}: {}", finding.message);
        }
        self.allowance.apply(finding);
        if finding.severity == Severity::Error {
            stage
                .first_fault
                .get_or_insert_with(|| finding.message.clone());
            stage.has_dead_flow |= finding.code == Code::DeadFlow;
            if let Some(host) = finding.host.clone().filter(|_| stage.blames_hosts) {
                let reason = format!("{}: {}", stage.name, finding.message);
                stage.faulty_hosts.entry(host).or_insert(Some(reason));
            }
        } else if finding.code == Code::Unjudged {
            // Report only the first, because every host or rail would give the same finding.
            if stage.first_unjudged.is_some() {
                return false;
            }
            stage.first_unjudged = Some(finding.message.clone());
        }
        // Do not remember findings of wrong data. A soak can produce any number of them, and the
        // Record keeps only the first few.
        finding.code == Code::WrongData
            || self
                .reported
                .insert((finding.host.clone(), finding.message.clone()))
    }

    /// Find a benchmark's rank in the job, by its GPU first. A benchmark with one GPU per process
    /// may use a GPU that the suite assigned to another process.
    fn job_rank(&self, rank: &Rank) -> usize {
        let uuid = |rank: &Rank| rank.gpu.as_ref().map(|gpu| gpu.uuid.clone());
        let neighbours = self.ranks_by_host.get(&rank.host).into_iter().flatten();
        let best =
            neighbours.min_by_key(|known| (uuid(known) != uuid(rank), known.pid != rank.pid));
        best.map_or(rank.rank, |known| known.rank)
    }

    fn renumber(&self, rank: &mut usize) {
        *rank = self.job_ranks.get(*rank).copied().unwrap_or(*rank);
    }

    fn renumber_row(&self, row: &mut Row) {
        let ends = row
            .src
            .iter_mut()
            .chain(&mut row.dst)
            .filter_map(|end| match end {
                End::Rank(rank) => Some(rank),
                End::Part(_) => None,
            });
        let mut exchanges = [].iter_mut();
        if let Details::Expert(ExpertRow {
            exchange: Some(exchange),
            ..
        }) = &mut row.details
        {
            exchanges = exchange.ranks.iter_mut();
        }
        let ranks = ends
            .chain(&mut row.slowest_rank)
            .chain(exchanges.map(|exchange| &mut exchange.rank));
        ranks.for_each(|rank| self.renumber(rank));
    }
}

impl CurrentStage {
    fn suspect(&mut self, suspect: &Suspect) {
        self.first_fault
            .get_or_insert_with(|| suspect.reason.clone());
        // A bad link within one host is that host's fault too.
        if let Some(host) = suspect.host.clone().filter(|_| self.blames_hosts) {
            self.faulty_hosts.insert(host, None);
        }
    }
}

/// Keep the transport that an earlier stage has proven, unless this stage has seen connections too.
fn keep_proven(new: &mut Transport, old: &Transport) {
    if old.proven && !new.proven {
        *new = Transport {
            mnnvl: new.mnnvl,
            nvls: new.nvls,
            evidence: [&old.evidence[..], &new.evidence].concat(),
            ..old.clone()
        };
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
