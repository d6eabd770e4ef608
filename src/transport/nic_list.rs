//! Lists of ports in the syntax of `NCCL_IB_HCA`, which `--nics` shares.
//!
//! This follows `parseStringList` and `matchIfList` in NCCL's `src/misc/utils.cc`.

use super::{TransportRequest, Variables};
use crate::record::{Host, NicList, NicListSource, Port, Wire};

pub const VARIABLE: &str = "NCCL_IB_HCA";

/// The list in force. The flag wins over the variable.
pub fn given(request: &TransportRequest, user: &Variables) -> Option<NicList> {
    let flag = request
        .nics
        .as_ref()
        .map(|list| (list, NicListSource::Flag));
    let variable = user.get(VARIABLE);
    let (list, source) = flag.or(variable.map(|list| (list, NicListSource::Variable)))?;
    Some(NicList {
        list: list.clone(),
        source,
    })
}

/// Whether NCCL reads its variable for ports of this kind. EFA's plugin does not.
pub fn is_verbs(kind: Option<Wire>) -> bool {
    matches!(kind, Some(Wire::Infiniband | Wire::Roce))
}

/// A parsed list.
pub struct NicFilter<'a> {
    source: NicListSource,
    excludes: bool,
    is_exact: bool,
    /// A device's name or the start of it, and perhaps a port's number.
    entries: Vec<(&'a str, Option<i64>)>,
}

impl<'a> NicFilter<'a> {
    pub fn new(given: &'a NicList) -> Self {
        let after_caret = given.list.strip_prefix('^');
        let rest = after_caret.unwrap_or(&given.list);
        let after_equals = rest.strip_prefix('=');
        let entry = |text: &'a str| match text.split_once(':') {
            Some((name, port)) => (name, port_number(port)),
            None => (text, None),
        };
        let entries = after_equals.unwrap_or(rest).split(',').map(entry);
        Self {
            source: given.source,
            excludes: after_caret.is_some(),
            is_exact: after_equals.is_some(),
            entries: entries.filter(|(name, _)| !name.is_empty()).collect(),
        }
    }

    /// The host's list, unless it selects none of the ports. Such a list says nothing about where
    /// the fabric is, and must not hide that NCCL will leave the fabric unused.
    pub fn of(host: &'a Host) -> Option<Self> {
        let filter = Self::new(host.nic_list.as_ref()?);
        let mut covered = host.ports.iter().filter(|port| filter.covers(port));
        covered.any(|port| filter.selects(port)).then_some(filter)
    }

    fn covers(&self, port: &Port) -> bool {
        self.source == NicListSource::Flag || is_verbs(port.kind)
    }

    fn matches(&self, (name, number): (&str, Option<i64>), port: &Port) -> bool {
        let has_name = match self.is_exact {
            true => port.device == name,
            false => port.device.starts_with(name),
        };
        has_name && number.is_none_or(|number| number == i64::from(port.number))
    }

    pub fn selects(&self, port: &Port) -> bool {
        let is_listed =
            self.entries.is_empty() || self.entries.iter().any(|&entry| self.matches(entry, port));
        !self.covers(port) || is_listed != self.excludes
    }

    /// Whether the list asks for the port by its whole name.
    pub fn names(&self, port: &Port) -> bool {
        let mut entries = self.entries.iter();
        !self.excludes && entries.any(|&entry| entry.0 == port.device && self.matches(entry, port))
    }

    /// The entries that ask for a port that the host does not have.
    pub fn absent(&self, ports: &[Port]) -> Vec<String> {
        let wanted = self.entries.iter().filter(|_| !self.excludes);
        wanted
            .filter(|&&entry| !ports.iter().any(|port| self.matches(entry, port)))
            .map(|(name, number)| number.map_or(name.to_string(), |n| format!("{name}:{n}")))
            .collect()
    }
}

/// Reads a number as `atoi` does. NCCL takes -1 for any port, and newer releases also take an empty
/// field, as in `mlx5_0::1`, where a rail and a plane may follow.
fn port_number(text: &str) -> Option<i64> {
    let field = text.split(':').next().filter(|field| !field.is_empty())?;
    let field = field.trim_start();
    let mut starts = (1..=field.len()).rev().filter_map(|end| field.get(..end));
    let number = starts.find_map(|start| start.parse().ok()).unwrap_or(0);
    (number != -1).then_some(number)
}
