//! The time to create, split, shrink and grow NCCL's communicators.

fn main() -> std::process::ExitCode {
    busbw::benchmark_main("comm_ops_perf")
}
