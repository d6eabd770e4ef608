//! NCCL looks for the profiler plugin of `-U` among the executable's dynamic symbols.

use std::path::Path;
use std::{env, fs};

fn main() {
    // Unlike --export-dynamic-symbol, a list works with linkers older than binutils 2.35.
    let list = Path::new(&env::var_os("OUT_DIR").unwrap()).join("exports");
    fs::write(&list, "{ ncclProfiler_v5; ncclProfiler_v6; };\n").unwrap();
    println!("cargo::rustc-link-arg-bins=-Xlinker");
    println!(
        "cargo::rustc-link-arg-bins=--dynamic-list={}",
        list.display()
    );
    println!("cargo::rerun-if-changed=build.rs");
}
