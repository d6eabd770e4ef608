//! The processor's NUMA nodes and caches.

use std::collections::{BTreeMap, BTreeSet};

use super::{Machine, pci};

const NODES: &str = "sys/devices/system/node";
/// No kernel is built for more.
const MAX_CPUS: usize = 8192;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumaNode {
    pub number: usize,
    pub cpus: Vec<usize>,
}

impl Machine {
    /// The NUMA nodes that have memory and some of the allowed CPUs. On Grace, nodes without CPUs
    /// are the GPUs' memory.
    pub fn numa_nodes(&self, allowed: &[usize]) -> Vec<NumaNode> {
        let node = |number| {
            let mut cpus = self.list(format!("{NODES}/node{number}/cpulist"));
            cpus.retain(|cpu| allowed.contains(cpu));
            (!cpus.is_empty()).then_some(NumaNode { number, cpus })
        };
        let nodes = self
            .list(format!("{NODES}/has_memory"))
            .into_iter()
            .filter_map(node);
        match Vec::from_iter(nodes) {
            nodes if nodes.is_empty() => vec![NumaNode {
                number: 0,
                cpus: allowed.to_vec(),
            }],
            nodes => nodes,
        }
    }

    /// The CPUs near a PCI device. `address` is like `0000:1b:00.0`.
    pub fn cpus_near(&self, address: &str) -> Vec<usize> {
        self.list(format!("{}/{address}/local_cpulist", pci::DEVICES))
    }

    pub fn numa_node_of(&self, address: &str) -> Option<u32> {
        self.number(format!("{}/{address}/numa_node", pci::DEVICES))
    }

    /// How many cores these CPUs are: two hardware threads of one core count once.
    pub fn cores(&self, cpus: &[usize]) -> usize {
        let first_sibling = |&cpu: &usize| {
            let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            self.list(path).first().copied().unwrap_or(cpu)
        };
        BTreeSet::from_iter(cpus.iter().map(first_sibling)).len()
    }

    /// The total size of the L3 caches of these CPUs.
    pub fn cache_bytes(&self, cpus: &[usize]) -> usize {
        let cache = |cpu| {
            let folder = format!("sys/devices/system/cpu/cpu{cpu}/cache/index3");
            let kib: u32 = self
                .text(format!("{folder}/size"))?
                .strip_suffix('K')?
                .parse()
                .ok()?;
            Some((
                self.text(format!("{folder}/shared_cpu_list"))?,
                (kib as usize) << 10,
            ))
        };
        BTreeMap::from_iter(cpus.iter().filter_map(cache))
            .values()
            .sum()
    }

    /// Reads a list in the kernel's format, like `0-3,8`.
    fn list(&self, path: String) -> Vec<usize> {
        let range = |part: &str| {
            let (first, last) = part
                .trim()
                .split_once('-')
                .unwrap_or((part.trim(), part.trim()));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        self.text(path)
            .unwrap_or_default()
            .split(',')
            .filter_map(range)
            .flatten()
            .take(MAX_CPUS)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::machine::tree;

    #[test]
    fn a_node_counts_if_it_has_memory_and_cpus_of_ours() {
        let (_folder, machine) = tree(&[
            ("sys/devices/system/node/has_memory", "0,2-4\n"),
            ("sys/devices/system/node/node0/cpulist", "0-1,8\n"),
            ("sys/devices/system/node/node1/cpulist", "2\n"),
            ("sys/devices/system/node/node2/cpulist", "3-99999999999\n"),
            ("sys/devices/system/node/node3/cpulist", "\n"),
        ]);
        let nodes = machine
            .numa_nodes(&[1, 2, 3])
            .into_iter()
            .map(|node| (node.number, node.cpus));
        assert_eq!(Vec::from_iter(nodes), [(0, vec![1]), (2, vec![3])]);
        assert_eq!(tree(&[]).1.numa_nodes(&[5])[0].cpus, [5]);
    }
}
