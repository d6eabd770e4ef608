//! Kernel modules, and the limits that this process runs under.

use super::Machine;
use crate::record::{Drivers, Limits};

const CAP_IPC_LOCK: u64 = 1 << 14;

impl Machine {
    /// An id that differs between machines, but is the same in all containers of one machine.
    pub fn boot_id(&self) -> Option<String> {
        self.text("proc/sys/kernel/random/boot_id")
    }

    pub(super) fn drivers(&self) -> Drivers {
        let module = |name| self.text(format!("sys/module/{name}/version"));
        let older_peer = |name| self.text(format!("sys/kernel/mm/memory_peers/{name}/version"));
        let banner = self
            .lines("proc/driver/nvidia/version", &["NVRM"])
            .filter(|line| !line.is_empty());
        let is_version =
            |word: &&str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit());
        let stated = banner
            .as_ref()
            .and_then(|banner| banner.split_whitespace().find(is_version));
        Drivers {
            nvidia: stated.map(String::from).or_else(|| module("nvidia")),
            nvidia_is_open: banner
                .as_ref()
                .map(|banner| banner.contains("Open Kernel Module")),
            nvidia_options: self.lines("proc/driver/nvidia/params", &["Grdma", "RegistryDwords:"]),
            peer_memory: module("nvidia_peermem")
                .or_else(|| older_peer("nv_mem"))
                .or_else(|| older_peer("nv_mem_nc")),
            gdrdrv: module("gdrdrv"),
            efa: module("efa"),
        }
    }

    pub(super) fn limits(&self) -> Limits {
        let after = |path, key| {
            let line = self.lines(path, &[key])?;
            Some(
                line.lines()
                    .last()?
                    .split_once(key)?
                    .1
                    .split_whitespace()
                    .collect::<Vec<_>>()
                    .join(" "),
            )
        };
        let capabilities =
            after("proc/self/status", "CapEff:").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        let locked = after("proc/self/limits", "Max locked memory")
            .and_then(|line| line.split(' ').next()?.parse().ok());
        let shm_kib =
            after("proc/self/mounts", " /dev/shm ").or_else(|| after("proc/mounts", " /dev/shm "));
        let shm_kib = shm_kib.and_then(|line| {
            line.split_once("size=")?
                .1
                .split_once('k')?
                .0
                .parse::<u64>()
                .ok()
        });
        Limits {
            locked_bytes: locked.filter(|_| capabilities.unwrap_or(0) & CAP_IPC_LOCK == 0),
            shm_bytes: shm_kib.map(|kib| kib.saturating_mul(1024)),
        }
    }
}
