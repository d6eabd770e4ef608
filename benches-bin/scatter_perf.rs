//! nccl-tests' `scatter_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("scatter")
}
