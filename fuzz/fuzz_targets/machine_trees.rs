//! An input picks one of the tests' machines, and splices text into some of its files.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/executables/trees.rs"]
mod trees;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use busbw::internals::parsers::{Machine, host};
use tempfile::TempDir;
use trees::Tree;

/// Those that the tests' machines lack.
const FILES: [(&str, &str); 4] = [
    ("proc/meminfo", "MemAvailable: 1024 kB\n"),
    (
        "proc/self/limits",
        "Max locked memory  8388608  8388608  bytes\n",
    ),
    ("sys/devices/system/node/online", "0-1\n"),
    ("sys/devices/system/node/node0/cpulist", "0-3,8\n"),
];

static MACHINES: LazyLock<[(TempDir, Vec<PathBuf>); 3]> = LazyLock::new(|| {
    [Tree::gb200(), Tree::roce(), Tree::tcpxo()].map(|tree| {
        let root = tempfile::tempdir().unwrap();
        let tree = FILES
            .iter()
            .fold(tree, |tree, (path, text)| tree.with(path, text));
        tree.write(root.path());
        let entries = walkdir::WalkDir::new(&root)
            .sort_by_file_name()
            .into_iter()
            .flatten();
        let files = entries.filter(|entry| entry.file_type().is_file());
        (root, files.map(|entry| entry.into_path()).collect())
    })
});

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(u16, u8, &[u8])>)| {
    let (root, files) = &MACHINES[usize::from(input.0) % MACHINES.len()];
    let mut originals = Vec::new();
    for (file, kept, text) in input.1 {
        let path = &files[usize::from(file) % files.len()];
        let old = fs::read(path).unwrap();
        fs::write(
            path,
            [&old[..usize::from(kept) % (old.len() + 1)], text].concat(),
        )
        .unwrap();
        originals.push((path, old));
    }
    let machine = Machine::new(Some(root.path()));
    let mut found = machine.survey("");
    machine.inspect(&mut found);
    host::findings(&found);
    machine.counters().since(&machine.counters(), "");
    machine.numa_nodes(&[0, 8]);
    machine.available_memory();
    for (path, old) in originals.into_iter().rev() {
        fs::write(path, old).unwrap();
    }
});
