//! The variables with which a site configures NCCL's connections. Obeying them makes the network
//! treat our packets like those of a real job.
//!
//! They are read only when a run starts, because gIB's script sets some of them during start-up.

use super::plan::{Plan, TransferMethod};
use crate::backend::verbs::Route;
use crate::bench::BenchContext;
use crate::error::Result;
use crate::machine::Machine;
use crate::record::{Backend, Pairing, Queueing};
use crate::transport::Variables;

/// NCCL's own limit.
const MAX_QUEUE_PAIRS: usize = 128;
const GID_INDEX: &str = "NCCL_IB_GID_INDEX";

/// The variables of the environment and of NCCL's configuration files.
struct Site(Variables);

impl Site {
    fn read(machine: &Machine) -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self(machine.with_nccl_conf(&environment.collect()))
    }

    /// NCCL ignores a value that is not a number, so a site's jobs may run well with one.
    fn number<T: TryFrom<i64>>(&self, name: &str) -> Option<T> {
        parse(self.0.get(name)?)?.try_into().ok()
    }
}

/// Every process calls this. It fills in what the flags left open.
pub fn apply(plan: &Plan, method: &TransferMethod, ctx: BenchContext) -> Result<Plan> {
    if method.backend != Backend::Verbs {
        return Ok(plan.clone());
    }
    let (site, route) = (Site::read(ctx.machine), plan.route);
    // A hash may put several queue pairs on one member of a bond, so healthy flows would differ.
    let has_bond = ctx.host.fabric().any(|port| port.bond.is_some());
    let obeys_site = !(plan.has_queue_pairs || (has_bond && plan.pattern == Pairing::Scan));
    let own = match site.number("NCCL_IB_QPS_PER_CONNECTION") {
        Some(count) if obeys_site => usize::clamp(count, 1, MAX_QUEUE_PAIRS),
        _ => plan.queueing.queue_pairs,
    };
    // Both ends need the same number, and mpirun may have given the variable only to its own host.
    let queue_pairs = ctx
        .job
        .decide(&own, |all| all.into_iter().fold(1, usize::max))?;
    // The plan has the user's own variable already. If it has appeared since, busbw set it for NCCL.
    let gid_in_file = site
        .number(GID_INDEX)
        .filter(|_| std::env::var_os(GID_INDEX).is_none());
    Ok(Plan {
        queueing: Queueing {
            queue_pairs,
            ..plan.queueing
        },
        route: Route {
            gid_index: route.gid_index.or(gid_in_file),
            traffic_class: route.traffic_class.or(site.number("NCCL_IB_TC")),
            service_level: site.number("NCCL_IB_SL").unwrap_or(route.service_level),
            pkey_index: route.pkey_index.or(site.number("NCCL_IB_PKEY")),
            ..route
        },
        ..plan.clone()
    })
}

pub fn allows_data_direct(machine: &Machine) -> bool {
    let value = Site::read(machine).number::<i64>("NCCL_IB_DATA_DIRECT");
    value.is_none_or(|value| value > 0)
}

/// As `strtoll` does for NCCL: `0x10` is 16, `010` is 8, and what follows the digits is ignored.
fn parse(text: &str) -> Option<i64> {
    let text = text.trim().to_ascii_lowercase();
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let text = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let (text, radix) = match text.strip_prefix("0x") {
        Some(rest) => (rest, 16),
        None if text.starts_with('0') => (text, 8),
        None => (text, 10),
    };
    let digits = text.split(|letter: char| !letter.is_digit(radix)).next()?;
    Some(sign * i64::from_str_radix(digits, radix).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_nccl_reads_them() {
        assert_eq!(
            ["4", " 0X1f", "010", "0", "-1", "2,4"].map(parse),
            [4, 31, 8, 0, -1, 2].map(Some)
        );
        assert_eq!(["", "many", "--1"].map(parse), [None; 3]);
    }
}
