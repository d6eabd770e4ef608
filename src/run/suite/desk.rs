//! Where the teams' events become one Record, and a stage gets its outcome. Only rank 0's is used.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::lock;
use super::soak::Ledger;
use crate::bench::Sink;
use crate::record::{
    Code, End, Event, Finding, GpuVersions, InSuite, Outcome, PortActivity, Rank, Record,
    Requirement, Row, Scope, ScopeKind, Severity, Suspect, Transport,
};
use crate::run::session::Session;

/// What a team's benchmarks get for their scope.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    pub kind: ScopeKind,
    pub network_only: bool,
}

impl Reach {
    pub const NODE: Self = Self {
        kind: ScopeKind::Node,
        network_only: false,
    };
    pub const JOB: Self = Self {
        kind: ScopeKind::Job,
        ..Self::NODE
    };
}

/// What every process learns of a stage.
#[derive(Default, Serialize, Deserialize)]
pub struct Aftermath {
    pub left_out: HashSet<String>,
    pub has_dead_flow: bool,
}

pub struct Desk<'a> {
    session: &'a Session<'a>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The job's ranks, by host.
    roster: HashMap<String, Vec<Rank>>,
    /// For each rank of the latest benchmark, its number in the job.
    places: Vec<usize>,
    required: HashSet<Requirement>,
    /// Many stages meet the same fault.
    told: HashSet<(Option<String>, String)>,
    stage: Stage,
    soak: Option<Ledger>,
}

#[derive(Default)]
struct Stage {
    name: String,
    blames: bool,
    first_fault: Option<String>,
    first_doubt: Option<String>,
    /// Each host's first fault, unless it is a suspect already.
    culprits: BTreeMap<String, Option<String>>,
    has_dead_flow: bool,
}

impl<'a> Desk<'a> {
    pub fn new(session: &'a Session<'a>) -> Self {
        Self {
            session,
            state: Mutex::default(),
        }
    }

    /// From now on, a warning that this is not met fails the stage.
    pub fn require(&self, requirement: Requirement) {
        lock(&self.state).required.insert(requirement);
    }

    pub fn enrol(&self, mut ranks: Vec<Rank>, versions: GpuVersions) {
        for (number, rank) in ranks.iter_mut().enumerate() {
            rank.rank = number;
            let roster = &mut lock(&self.state).roster;
            roster
                .entry(rank.host.clone())
                .or_default()
                .push(rank.clone());
        }
        self.session.send(Event::Placed { ranks, versions });
    }

    /// With `blames`, a host that has a fault is left out.
    pub fn begin(&self, name: &str, blames: bool) {
        lock(&self.state).stage = Stage {
            name: name.into(),
            blames,
            ..Stage::default()
        };
    }

    /// While there is a ledger, it gets the rows in the Record's place.
    pub fn with_ledger<T>(&self, work: impl FnOnce(&mut Option<Ledger>) -> T) -> T {
        work(&mut lock(&self.state).soak)
    }

    pub fn tell(&self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.take(Reach::JOB, Event::Finding(finding));
        }
    }

    pub fn take(&self, reach: Reach, mut event: Event) {
        let state = &mut *lock(&self.state);
        if let Event::Finding(finding) = &mut event
            && !state.weigh(finding)
        {
            return;
        }
        match (&mut event, &mut state.soak) {
            (Event::Finding(_), _) => {}
            (Event::Suspect(suspect), _) => state.stage.suspect(suspect),
            (_, Some(ledger)) => return ledger.take(event),
            (Event::Placed { ranks, .. }, _) => {
                state.places = ranks.iter().map(|rank| state.place(rank)).collect();
                return;
            }
            (Event::Started(benchmark), _) => {
                let ports = benchmark
                    .pairs
                    .iter_mut()
                    .flat_map(|pairs| &mut pairs.ports);
                ports.for_each(|port| state.renumber(&mut port.rank));
                benchmark.scope = Some(Scope {
                    kind: reach.kind,
                    ranks: state.places.clone(),
                    network_only: reach.network_only,
                });
            }
            (Event::Row(row), _) => state.renumber_row(row),
            (Event::Transport(transport, counters), _) => {
                let (transport, counters) =
                    (std::mem::take(&mut **transport), std::mem::take(counters));
                self.session
                    .edit(move |record| add_transport(record, transport, counters));
                return;
            }
            _ => {}
        }
        self.session.send(event);
    }

    /// Name the hosts that the stage has found at fault so far.
    pub fn accuse(&self) -> Aftermath {
        let stage = &mut lock(&self.state).stage;
        let culprits = std::mem::take(&mut stage.culprits);
        for (host, reason) in &culprits {
            let suspect = reason.clone().map(|reason| Suspect {
                host: Some(host.clone()),
                reason,
                ..Suspect::default()
            });
            suspect
                .into_iter()
                .for_each(|suspect| self.session.send(Event::Suspect(suspect)));
        }
        Aftermath {
            left_out: culprits.into_keys().collect(),
            has_dead_flow: stage.has_dead_flow,
        }
    }

    /// `outcome` and `detail` stand unless the stage has met a fault or a doubt.
    pub fn end(&self, outcome: Outcome, detail: String, suffix: &str) {
        let stage = std::mem::take(&mut lock(&self.state).stage);
        let (outcome, detail) = match (stage.first_fault, stage.first_doubt) {
            (Some(fault), _) => (Outcome::Failed, fault),
            (_, Some(doubt)) => (Outcome::Inconclusive, doubt),
            _ => (outcome, detail),
        };
        let judgement = outcome.of(stage.name, detail + suffix);
        self.session.edit(|record| record.stages.push(judgement));
    }
}

impl State {
    /// Returns whether it is news.
    fn weigh(&mut self, finding: &mut Finding) -> bool {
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
        if finding.severity == Severity::Error {
            stage
                .first_fault
                .get_or_insert_with(|| finding.message.clone());
            stage.has_dead_flow |= finding.code == Code::DeadFlow;
            if let Some(host) = finding.host.clone().filter(|_| stage.blames) {
                let reason = format!("{}: {}", stage.name, finding.message);
                stage.culprits.entry(host).or_insert(Some(reason));
            }
        } else if finding.code == Code::Unjudged {
            // Every host or rail would have the same doubt.
            if stage.first_doubt.is_some() {
                return false;
            }
            stage.first_doubt = Some(finding.message.clone());
        }
        // A soak can bring wrong data without end, and the Record keeps only the first few.
        finding.code == Code::WrongData
            || self
                .told
                .insert((finding.host.clone(), finding.message.clone()))
    }

    /// A benchmark that takes one GPU in each process may take one that is another's here.
    fn place(&self, rank: &Rank) -> usize {
        let uuid = |rank: &Rank| rank.gpu.as_ref().map(|gpu| gpu.uuid.clone());
        let neighbours = self.roster.get(&rank.host).into_iter().flatten();
        let best = neighbours.min_by_key(|own| (uuid(own) != uuid(rank), own.pid != rank.pid));
        best.map_or(rank.rank, |own| own.rank)
    }

    fn renumber(&self, rank: &mut usize) {
        *rank = self.places.get(*rank).copied().unwrap_or(*rank);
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
        let exchanges = row
            .exchange
            .iter_mut()
            .flat_map(|exchange| &mut exchange.ranks);
        let ranks = ends
            .chain(&mut row.slowest_rank)
            .chain(exchanges.map(|own| &mut own.rank));
        ranks.for_each(|rank| self.renumber(rank));
    }
}

impl Stage {
    fn suspect(&mut self, suspect: &Suspect) {
        self.first_fault
            .get_or_insert_with(|| suspect.reason.clone());
        // A bad link within one host is that host's fault too.
        if let Some(host) = suspect.host.clone().filter(|_| self.blames) {
            self.culprits.insert(host, None);
        }
    }
}

/// A wire that an earlier stage has proven stands, unless this one has seen connections too.
fn add_transport(record: &mut Record, new: Transport, counters: Vec<PortActivity>) {
    let old = std::mem::take(&mut record.transport);
    record.transport = match old.proven && !new.proven {
        true => Transport {
            mnnvl: new.mnnvl,
            nvls: new.nvls,
            evidence: [old.evidence, new.evidence].concat(),
            ..old
        },
        false => new,
    };
    if !counters.is_empty() {
        record.counters = counters;
    }
}
