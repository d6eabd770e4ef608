//! nccl-tests' `all_reduce_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("all_reduce")
}
