//! How much host memory can be taken before the kernel kills something.

use std::path::Path;

use super::Machine;

impl Machine {
    /// The host's available bytes, or the tightest control-group limit above this process.
    pub fn available_memory(&self) -> Option<usize> {
        let meminfo = self.text("proc/meminfo").unwrap_or_default();
        let available = meminfo.lines().find_map(|line| {
            let kib = line.strip_prefix("MemAvailable:")?.trim_end_matches("kB");
            kib.trim().parse::<usize>().ok()?.checked_mul(1024)
        });
        let groups = self.text("proc/self/cgroup").unwrap_or_default();
        let limits = groups.lines().filter_map(|line| self.group_limit(line));
        limits.chain(available).min()
    }

    /// Whether a program that asks for transparent huge pages can get them.
    pub fn has_huge_pages(&self) -> bool {
        let mode = self.text("sys/kernel/mm/transparent_hugepage/enabled");
        mode.is_some_and(|mode| !mode.contains("[never]"))
    }

    /// `membership` is a line of `/proc/self/cgroup`.
    fn group_limit(&self, membership: &str) -> Option<usize> {
        let (controllers, group) = membership.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        // Slurm limits the job's group and puts tasks in groups below it.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups
            .filter_map(|group| self.text(Path::new(mount).join(group).join(file)))
            .filter_map(|limit| limit.parse().ok())
            .min()
    }
}

#[cfg(test)]
mod tests {
    use crate::machine::tree;

    const MEMINFO: (&str, &str) = (
        "proc/meminfo",
        "MemTotal: 9000 kB\nMemAvailable:  8000 kB\n",
    );

    #[test]
    fn the_tightest_limit_wins() {
        assert_eq!(tree(&[]).1.available_memory(), None);
        assert_eq!(tree(&[MEMINFO]).1.available_memory(), Some(8_192_000));
        let unified = tree(&[
            MEMINFO,
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
        ]);
        assert_eq!(unified.1.available_memory(), Some(5000));
        let legacy = tree(&[
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/pod\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n"),
        ]);
        assert_eq!(legacy.1.available_memory(), Some(7000));
    }
}
