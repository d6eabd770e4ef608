//! nccl-tests' `reduce_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("reduce")
}
