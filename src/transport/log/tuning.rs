//! The line in which NCCL says how it runs an operation. Only a communicator's rank 0 logs it.

use crate::record::{Implementation, Tuning};

/// In the order of their numbers, which are what NCCL logs before 2.24.
const ALGORITHMS: [&str; 7] = [
    "TREE",
    "RING",
    "COLLNET_DIRECT",
    "COLLNET_CHAIN",
    "NVLS",
    "NVLS_TREE",
    "PAT",
];
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "SIMPLE"];
const WARP_THREADS: u32 = 32;

pub fn parse(line: &str) -> Option<Tuning> {
    let (operation, choice) = line.split_once("NCCL INFO ")?.1.split_once(" Bytes -> ")?;
    let word_after = |key: &str| choice.split_once(key)?.1.split_ascii_whitespace().next();
    let number_after = |key| word_after(key)?.parse::<u32>().ok();
    if choice.starts_with("Algo ") {
        Some(Tuning {
            implementation: Some(Implementation::General),
            algorithm: name(word_after("Algo ")?, &ALGORITHMS),
            protocol: name(word_after(" proto ")?, &PROTOCOLS),
            channels: word_after("{Lo..Hi}={").and_then(channels),
            ..Tuning::default()
        })
    } else if choice.starts_with("Kernel ") {
        // The name starts with that of the collective.
        let kernel = word_after("Kernel ")?;
        Some(Tuning {
            implementation: Some(Implementation::Symmetric),
            algorithm: Some(
                kernel
                    .split_once('_')
                    .map_or(kernel, |parts| parts.1)
                    .into(),
            ),
            channels: number_after(" nchannels "),
            warps: number_after(" nthreads ").map(|threads| threads / WARP_THREADS),
            ..Tuning::default()
        })
    } else if operation.contains("[Copy Engine]") || operation.contains("[Hierarchical CE]") {
        Some(Tuning {
            implementation: Some(Implementation::CopyEngine),
            ..Tuning::default()
        })
    } else {
        None
    }
}

fn name(word: &str, names: &[&str]) -> Option<String> {
    match word.parse::<usize>() {
        Ok(number) => names.get(number).map(|&name| name.into()),
        Err(_) => word.starts_with(char::is_uppercase).then(|| word.into()),
    }
}

/// The number of channels in a range like `0..15}`.
fn channels(range: &str) -> Option<u32> {
    let (first, last) = range.split_once('}')?.0.split_once("..")?;
    let (first, last) = (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
    last.checked_sub(first)?.checked_add(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn summary(message: &str) -> Option<String> {
        let tuning = parse(&format!("h:1:1 [0] NCCL INFO {message}"))?;
        serde_json::to_string(&tuning)
            .ok()
            .map(|text| text.replace('"', ""))
    }

    #[test]
    fn each_wording_gives_nccls_names() {
        for (message, expected) in [
            (
                "33554432 Bytes -> Algo 4 proto 2 time 145.1",
                "{algorithm:NVLS,protocol:SIMPLE,channels:null,implementation:GEN}",
            ),
            (
                "AllReduce: 8 Bytes -> Algo RING proto LL channel{Lo..Hi}={4..7}",
                "{algorithm:RING,protocol:LL,channels:4,implementation:GEN}",
            ),
            (
                "AllReduce [Symmetric]: 64 Bytes -> Kernel AllReduce_AGxLLMC_R nchannels 1 nthreads 512 nWorks 1",
                "{algorithm:AGxLLMC_R,protocol:null,channels:1,implementation:SYM,warps:16}",
            ),
            (
                "AllGather [Copy Engine]: 64 Bytes -> cudaMemcpy",
                "{algorithm:null,protocol:null,channels:null,implementation:CE}",
            ),
        ] {
            assert_eq!(summary(message).as_deref(), Some(expected));
        }
        assert_eq!(summary("AllReduce: opCount 0 sendbuff 0x1"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]
        #[test]
        fn a_damaged_line_gives_no_empty_range_of_channels(
            choice in "(Algo |Kernel | proto |RING|channel\\{Lo..Hi\\}=\\{|\\.\\.|\\}|4294967295|[0-9 é_-]){0,12}"
        ) {
            let tuning = parse(&format!("NCCL INFO 8 Bytes -> Algo {choice}"));
            prop_assert_ne!(tuning.and_then(|tuning| tuning.channels), Some(0));
        }
    }
}
