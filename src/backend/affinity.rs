//! Which CPUs a thread runs on, and which NUMA node has its memory.

use std::mem::zeroed;

use libc::{c_int, c_ulong, cpu_set_t};

/// The CPUs that the calling thread may run on.
pub fn cpus() -> Vec<usize> {
    // SAFETY: an empty set is all zeros, and the kernel is told its size.
    unsafe {
        let mut set: cpu_set_t = zeroed();
        libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &mut set);
        (0..libc::CPU_SETSIZE as usize)
            .filter(|&cpu| libc::CPU_ISSET(cpu, &set))
            .collect()
    }
}

/// Bind the calling thread to these CPUs. If its cgroup allows none of them, nothing changes.
pub fn run_on(cpus: impl IntoIterator<Item = usize>) -> bool {
    // SAFETY: as in `cpus`; only numbers that fit are set.
    unsafe {
        let mut set: cpu_set_t = zeroed();
        cpus.into_iter()
            .filter(|&cpu| cpu < libc::CPU_SETSIZE as usize)
            .for_each(|cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &set) == 0
    }
}

/// Undo a launcher's binding of the calling thread.
pub fn run_anywhere() {
    run_on(0..libc::CPU_SETSIZE as usize);
}

/// Ask the kernel to allocate these untouched pages on a NUMA node, and not to migrate them later.
/// A container may forbid this. Each page then goes to the node of the thread that first touches
/// it.
pub fn prefer_node(memory: &mut [u8], node: usize) {
    const PREFERRED: c_int = 1;
    const BITS: usize = c_ulong::BITS as usize;
    let mut mask: Vec<c_ulong> = vec![0; node / BITS + 2];
    mask[node / BITS] = 1 << (node % BITS);
    // SAFETY: the range is ours and its contents do not change; the mask has this many bits.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            memory.as_mut_ptr(),
            memory.len(),
            PREFERRED,
            mask.as_ptr(),
            mask.len() * BITS,
            0,
        )
    };
}

/// The NUMA node that holds this byte, if the kernel reports it.
pub fn node_of(byte: &u8) -> Option<usize> {
    const NODE_OF_ADDRESS: c_ulong = 0b11;
    let (mut node, no_mask): (c_int, c_ulong) = (0, 0);
    // SAFETY: the first pointer is to an int, and the address is only looked up.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            no_mask,
            no_mask,
            std::ptr::from_ref(byte),
            NODE_OF_ADDRESS,
        )
    };
    (status == 0).then_some(node as usize)
}
