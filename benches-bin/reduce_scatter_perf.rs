//! nccl-tests' `reduce_scatter_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("reduce_scatter")
}
