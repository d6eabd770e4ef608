//! Which GPUs a process takes.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Result};

const REMEDY: &str = "Start one rank for each GPU: processes per host times -t times -g.";

/// Processes on a host take successive GPUs. If the launcher shows each process only some of the
/// host's GPUs, the index wraps around. `check_unshared` then detects whether there are really too
/// few.
pub fn indices(
    first: Option<usize>,
    local_rank: usize,
    wanted: usize,
    visible: usize,
) -> Result<Range<usize>> {
    let in_turn = local_rank * wanted;
    let wraps = visible > 0 && visible.is_multiple_of(wanted);
    let first = first.unwrap_or_else(|| if wraps { in_turn % visible } else { in_turn });
    if first + wanted > visible {
        let cause = format!(
            "Invalid number of GPUs: {} requested but only {visible} were found",
            first + wanted
        );
        return Err(ErrorKind::Unsupported.error(cause, REMEDY));
    }
    Ok(first..first + wanted)
}

/// One rank's GPU, identified in the way that NCCL identifies it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub rank: usize,
    pub host: String,
    pub uuid: String,
    /// `NCCL_HOSTID`. NCCL treats ranks with different values as different hosts, so they may share
    /// a GPU.
    pub host_id: Option<String>,
}

pub fn check_unshared(claims: &[Claim]) -> Result<()> {
    let mut owners = HashMap::new();
    for claim in claims {
        if let Some(owner) = owners.insert((&claim.host, &claim.host_id, &claim.uuid), claim.rank) {
            let neighbours = || claims.iter().filter(|other| other.host == claim.host);
            let gpus: std::collections::HashSet<_> =
                neighbours().map(|other| &other.uuid).collect();
            let cause = format!(
                "Invalid number of GPUs: {} requested but only {} were found; \
                 ranks {owner} and {} would share {} of host {}",
                neighbours().count(),
                gpus.len(),
                claim.rank,
                claim.uuid,
                claim.host,
            );
            return Err(ErrorKind::Unsupported.error(cause, REMEDY));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_take_successive_gpus_or_their_own() {
        assert_eq!(indices(None, 3, 2, 8).unwrap(), 6..8);
        assert_eq!(indices(None, 3, 1, 1).unwrap(), 0..1);
        assert_eq!(indices(None, 3, 2, 2).unwrap(), 0..2);
        assert_eq!(indices(Some(5), 3, 2, 8).unwrap(), 5..7);
        for (first, local_rank, visible) in
            [(None, 0, 0), (None, 0, 1), (None, 1, 3), (Some(7), 0, 8)]
        {
            assert!(indices(first, local_rank, 2, visible).is_err());
        }
    }
}
