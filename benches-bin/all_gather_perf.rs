//! nccl-tests' `all_gather_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("all_gather")
}
