//! Which cases are listed, and which are run.

use super::catalogue::{CASES, CopyPattern, Engine, TestCase};
use super::{Plan, Selection};
use crate::backend::cuda::Driver;
use crate::error::{ErrorKind, Result};

/// The index of each case that was asked for, or the word that names none.
pub fn select(plan: &Plan, has_gpus: bool) -> Result<Vec<std::result::Result<usize, String>>> {
    // Scripts written for nvbandwidth get the cases that they would get from it.
    let upstream_first = has_gpus || plan.as_nvbandwidth;
    let matches = |prefix: &str| {
        let mut all = indices(|case| {
            case.pattern != CopyPattern::CountedLatency && case.name.starts_with(prefix)
        });
        if upstream_first && all.iter().any(|&index| CASES[index].is_upstream()) {
            all.retain(|&index| CASES[index].is_upstream());
        }
        all
    };
    let mut indices = match &plan.selection {
        Selection::Default => matches(""),
        Selection::Prefixes(prefixes) => {
            prefixes.iter().flat_map(|prefix| matches(prefix)).collect()
        }
        Selection::Cases(words) => {
            let by_name = |word: &str| CASES.iter().position(|case| case.name == word);
            let find = |word: &String| {
                by_name(word)
                    .or(word.parse().ok().filter(|&index| index < CASES.len()))
                    .ok_or_else(|| word.clone())
            };
            return Ok(words.iter().map(find).collect());
        }
    };
    if indices.is_empty() {
        return Err(ErrorKind::Usage.error(
            "Specified list of testcase prefixes did not match any testcases",
            "See --list for their names.",
        ));
    }
    indices.sort_unstable();
    indices.dedup();
    Ok(indices.into_iter().map(Ok).collect())
}

/// The cases that `--list` shows. SuperBench fails if a case on nvbandwidth's list does not run by
/// default, so that list leaves out the cases that these GPUs do not support. Cases that only lack
/// peer access stay, because that may be a fault.
pub fn listed(as_nvbandwidth: bool, ranks: usize) -> Vec<usize> {
    if !as_nvbandwidth {
        return indices(|_| true);
    }
    // Listing must work without a GPU. A real run reports the driver's error.
    let capabilities = compute_capabilities().unwrap_or_default();
    let has_bulk_copies = capabilities.iter().all(|&capability| capability >= 90);
    indices(|case| {
        let has_enough_gpus = match case.is_multinode() {
            true => ranks > 1,
            false => !case.needs_peers() || capabilities.len() != 1,
        };
        case.is_upstream()
            && case.pattern != CopyPattern::CountedLatency
            && has_enough_gpus
            && (case.engine != Engine::Tma || has_bulk_copies)
    })
}

fn compute_capabilities() -> Result<Vec<u32>> {
    let driver = Driver::load()?;
    let capability = |index| Ok(driver.device(index)?.describe()?.compute_capability);
    (0..driver.device_count()?).map(capability).collect()
}

fn indices(is_wanted: impl Fn(&TestCase) -> bool) -> Vec<usize> {
    Vec::from_iter((0..CASES.len()).filter(|&index| is_wanted(&CASES[index])))
}
