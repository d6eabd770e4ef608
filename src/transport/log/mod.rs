//! What an `NCCL_DEBUG=INFO` log shows, in bounded memory however long it is.

mod line;
mod trouble;
pub mod tuning;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, Read};

use serde::{Deserialize, Serialize};

pub use self::trouble::TROUBLES;
use super::descriptor::LogEvidence;
use super::kinds;
use crate::record::{Code, Finding, GinBackend, Transport, Wire, spelling};

/// The rest of a longer line is read as further lines.
const MAX_LINE_BYTES: u64 = 64 << 10;
const MAX_EVIDENCE_CHARS: usize = 400;
/// Of facts with a name or number in them, which a damaged log can vary without end.
const MAX_FACTS: usize = 512;
const MAX_HOSTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fact {
    /// Chosen, but not necessarily used.
    Network(String),
    Provider(String),
    /// Of a verbs device that NCCL took.
    LinkLayer(Wire),
    Connection {
        network: String,
        gpudirect: bool,
    },
    /// Over NVLink or PCI.
    LocalConnection,
    SharedMemory,
    MnnvlConnection,
    /// NCCL counts an NVLink clique as one node.
    Shape {
        several_nodes: bool,
        mnnvl: bool,
    },
    Clique(String),
    NvlsAvailable(bool),
    /// An operation's algorithm was logged.
    NvlsUsed(bool),
    Gin(String),
    /// The plugin that carries the puts of NCCL's proxy.
    Rma(String),
    /// Connections were made for puts, whether or not any followed.
    PutsReady {
        by_proxy: bool,
    },
    /// One of NCCL's own operations went as puts.
    PutsChosen {
        by_proxy: bool,
    },
    GdaUsed,
    /// Not from the log: puts arrived through this backend of a device communicator.
    Puts(GinBackend),
    /// An index into `TROUBLES`.
    Trouble(usize),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sighting {
    pub count: u64,
    pub first_line: String,
    pub hosts: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct ParsedLog {
    facts: BTreeMap<Fact, Sighting>,
    /// How many lines were NCCL's.
    pub lines: u64,
    pub nccl_version: Option<u32>,
}

/// A reading, as it travels between processes.
pub type Facts = Vec<(Fact, Sighting)>;

impl ParsedLog {
    pub fn of(mut log: impl BufRead) -> io::Result<Self> {
        let (mut reading, mut line) = (Self::default(), Vec::new());
        while log
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)?
            > 0
        {
            // The strict check is several times faster, and nearly every line passes it.
            let text =
                str::from_utf8(&line).map_or_else(|_| String::from_utf8_lossy(&line), Into::into);
            reading.add_line(&text);
            line.clear();
        }
        reading.infer_connections();
        Ok(reading)
    }

    pub fn add_line(&mut self, text: &str) {
        let plain = memchr::memchr(0x1b, text.as_bytes())
            .map(|_| anstream::adapter::strip_str(text).to_string());
        let text = plain.as_deref().unwrap_or(text).trim_end();
        for (prefix, message) in line::messages(text) {
            self.lines += 1;
            self.nccl_version = self.nccl_version.or_else(|| line::version(message));
            line::facts(message, |fact| {
                if let Some(sighting) = self.sighting(fact, text) {
                    sighting.count += 1;
                    sighting.add_host(line::host(prefix));
                }
            });
        }
    }

    pub fn add_puts(&mut self, backend: GinBackend) {
        let evidence = format!(
            "puts arrived through a device communicator whose backend is {}",
            spelling(backend)
        );
        self.add_connections_of_puts(backend == GinBackend::Proxy, &evidence);
        if let Some(sighting) = self.sighting(Fact::Puts(backend), &evidence) {
            sighting.count += 1;
        }
    }

    /// NCCL logs no `via NET/` line for puts, which its collectives use over symmetric windows.
    /// Call this when the log has ended.
    pub fn infer_connections(&mut self) {
        let chosen = self.seen(|fact| matches!(fact, Fact::PutsChosen { .. }));
        // Only rank 0 logs the choice, and not at every level. With no other connection, puts are
        // all that can have joined the hosts.
        let is_unconnected = !self.has(|fact| matches!(fact, Fact::Connection { .. }));
        let ready = self.seen(|fact| matches!(fact, Fact::PutsReady { .. }));
        if let Some(seen) = chosen.or(ready.filter(|_| is_unconnected)) {
            let by_proxy = self.has(|fact| {
                matches!(
                    fact,
                    Fact::PutsReady { by_proxy: true } | Fact::PutsChosen { by_proxy: true }
                )
            });
            self.add_connections_of_puts(by_proxy, &seen.first_line);
        }
    }

    /// Puts take the network that NCCL has named, unless its proxy has only sockets for them.
    fn add_connections_of_puts(&mut self, by_proxy: bool, evidence: &str) {
        let over_sockets =
            by_proxy && self.has(|fact| matches!(fact, Fact::Rma(name) if name.contains("SOCKET")));
        let connection = |fact: &Fact| {
            let Fact::Network(named) = fact else {
                return None;
            };
            let network = if over_sockets { "Socket" } else { named };
            Some(Fact::Connection {
                network: network.into(),
                gpudirect: self.wire(network) != Some(Wire::Socket),
            })
        };
        for fact in Vec::from_iter(self.facts.keys().filter_map(connection)) {
            if let Some(sighting) = self.sighting(fact, evidence) {
                sighting.count += 1;
            }
        }
    }

    /// What the device communicators say outranks the log, and one proxy among them is enough.
    fn used_gda(&self) -> bool {
        !self.has(|fact| matches!(fact, &Fact::Puts(backend) if backend != GinBackend::EfaGda))
            && self.has(|fact| matches!(fact, Fact::GdaUsed | Fact::Puts(_)))
    }

    pub fn to_facts(&self) -> Facts {
        self.facts.clone().into_iter().collect()
    }

    /// Add what one process saw, under the name by which the job knows its host.
    pub fn merge(&mut self, facts: Facts, host: &str) {
        for (fact, theirs) in facts {
            if let Some(ours) = self.sighting(fact, &theirs.first_line) {
                ours.count += theirs.count;
                ours.add_host(host);
            }
        }
    }

    fn sighting(&mut self, mut fact: Fact, line: &str) -> Option<&mut Sighting> {
        if self.facts.len() >= MAX_FACTS && !self.facts.contains_key(&fact) {
            match &mut fact {
                // A connection over sockets must never go unseen.
                Fact::Connection { network, .. }
                    if kinds::with_network_name(network).any(|kind| kind.wire == Wire::Socket) =>
                {
                    *network = "Socket".into()
                }
                Fact::Connection { .. }
                | Fact::Network(_)
                | Fact::Provider(_)
                | Fact::Clique(_)
                | Fact::Rma(_)
                | Fact::Gin(_) => return None,
                _ => {}
            }
        }
        let first_line = || line.chars().take(MAX_EVIDENCE_CHARS).collect();
        Some(self.facts.entry(fact).or_insert_with(|| Sighting {
            first_line: first_line(),
            ..Sighting::default()
        }))
    }

    pub fn facts(&self) -> impl Iterator<Item = (&Fact, &Sighting)> {
        self.facts.iter()
    }

    pub fn has(&self, is_it: impl Fn(&Fact) -> bool) -> bool {
        self.facts.keys().any(is_it)
    }

    /// All the sightings of some facts, as one.
    pub fn seen(&self, is_it: impl Fn(&Fact) -> bool) -> Option<Sighting> {
        let sightings = self
            .facts()
            .filter(|(fact, _)| is_it(fact))
            .map(|(_, sighting)| sighting.clone());
        sightings.reduce(|mut all, next| {
            all.count += next.count;
            next.hosts.iter().for_each(|host| all.add_host(host));
            all
        })
    }

    /// What a network of this name is here.
    pub fn wire(&self, network: &str) -> Option<Wire> {
        kinds::with_network_name(network).find_map(|kind| match kind.identify {
            Some(identify) => identify(&self.evidence()),
            None => Some(kind.wire),
        })
    }

    fn evidence(&self) -> LogEvidence<'_> {
        let (mut providers, mut link_layers) = (Vec::new(), Vec::new());
        for fact in self.facts.keys() {
            match fact {
                Fact::Provider(name) => providers.push(name.as_str()),
                Fact::LinkLayer(layer) => link_layers.push(*layer),
                _ => {}
            }
        }
        LogEvidence {
            providers,
            link_layers,
            used_gda: self.used_gda(),
        }
    }

    /// Fill in all that the log can say.
    pub fn describe(&self, transport: &mut Transport) {
        let names = |name: fn(&Fact) -> Option<&String>| {
            Vec::from_iter(BTreeSet::from_iter(
                self.facts.keys().filter_map(name).map(String::as_str),
            ))
        };
        let listed = |names: &[&str]| (!names.is_empty()).then(|| names.join(", "));
        let connected = names(|fact| {
            if let Fact::Connection { network, .. } = fact {
                Some(network)
            } else {
                None
            }
        });
        transport.proven = !connected.is_empty();
        let chosen = names(|fact| {
            if let Fact::Network(name) = fact {
                Some(name)
            } else {
                None
            }
        });
        let networks = if transport.proven { connected } else { chosen };
        let wires = BTreeSet::from_iter(networks.iter().map(|network| self.wire(network)));
        transport.observed = match wires.first() {
            _ if wires.contains(&Some(Wire::Socket)) => Some(Wire::Socket),
            Some(&wire) if wires.len() == 1 => wire,
            _ => None,
        };
        transport.network = listed(&networks);
        transport.provider = listed(&names(|fact| {
            if let Fact::Provider(name) = fact {
                Some(name)
            } else {
                None
            }
        }));
        transport.gin = listed(&names(|fact| {
            if let Fact::Gin(name) = fact {
                Some(name)
            } else {
                None
            }
        }));

        let used = |fact: &Fact| {
            if let Fact::Puts(backend) = fact {
                Some(spelling(backend))
            } else {
                None
            }
        };
        let used = Vec::from_iter(self.facts.keys().filter_map(used));
        if !used.is_empty() {
            transport.gin = Some(used.join(", "));
        }

        let staged = self.has(|fact| {
            matches!(
                fact,
                Fact::Connection {
                    gpudirect: false,
                    ..
                }
            )
        });
        transport.gpudirect = transport.proven.then_some(!staged);
        let known = |yes: Fact, no: bool| {
            if self.facts.contains_key(&yes) {
                Some(true)
            } else {
                no.then_some(false)
            }
        };
        transport.mnnvl = known(
            Fact::MnnvlConnection,
            self.has(|fact| matches!(fact, Fact::Shape { mnnvl: false, .. })),
        );
        let unavailable = self.has(|fact| *fact == Fact::NvlsAvailable(false))
            && !self.has(|fact| *fact == Fact::NvlsAvailable(true));
        transport.nvls = known(
            Fact::NvlsUsed(true),
            unavailable || self.has(|fact| *fact == Fact::NvlsUsed(false)),
        );

        transport.evidence = self
            .facts
            .values()
            .map(|sighting| sighting.first_line.clone())
            .collect();
        transport.evidence.dedup();
    }
}

impl Sighting {
    /// A finding that names the hosts, and quotes the first line as its evidence.
    pub fn to_finding(&self, code: Code, message: &str, remedy: &str) -> Finding {
        let hosts = Vec::from_iter(self.hosts.iter().map(String::as_str));
        let place = match hosts.len() {
            0 => String::new(),
            1..=8 => format!(" (seen at {})", hosts.join(", ")),
            MAX_HOSTS => format!(" (seen at {} and many more)", hosts[..8].join(", ")),
            count => format!(
                " (seen at {} and {} more)",
                hosts[..8].join(", "),
                count - 8
            ),
        };
        Finding {
            host: hosts
                .first()
                .filter(|_| hosts.len() == 1)
                .map(|&host| host.into()),
            evidence: Some(self.first_line.clone()),
            ..Finding::new(code, format!("{message}{place}"), remedy)
        }
    }

    fn add_host(&mut self, host: &str) {
        if !host.is_empty() && self.hosts.len() < MAX_HOSTS && !self.hosts.contains(host) {
            self.hosts.insert(host.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_log_of_endless_variety_takes_bounded_memory_and_still_shows_sockets() {
        let mut reading = ParsedLog::default();
        for n in 0..5000 {
            reading.add_line(&format!(
                "h{n}:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] [send] via NET/X{n}/0"
            ));
            reading.add_line(&format!("h{n}:1:1 [0] NCCL INFO Using network IB"));
        }
        reading.add_line("h:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0");
        assert_eq!(reading.facts.len(), MAX_FACTS + 1);
        assert!(
            reading
                .facts
                .values()
                .all(|sighting| sighting.hosts.len() <= MAX_HOSTS)
        );
        let mut transport = Transport::default();
        reading.describe(&mut transport);
        assert_eq!(transport.observed, Some(Wire::Socket));
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]
        #[test]
        fn nothing_is_proven_without_a_connection(
            text in "((NCCL INFO |NCCL WARN |Using network |Channel | via |NET/|IB|comm 0x|nNodes |MNNVL |NCCL version |[0-9:./é\\[\\] ]|\x1b\\[0m){0,12}\n){1,3}"
        ) {
            let mut transport = Transport::default();
            ParsedLog::of(text.as_bytes()).unwrap().describe(&mut transport);
            prop_assert!(!transport.proven || text.replace("\x1b[0m", "").contains(" via NET/"));
        }
    }
}
