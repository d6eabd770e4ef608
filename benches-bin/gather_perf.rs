//! nccl-tests' `gather_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("gather")
}
