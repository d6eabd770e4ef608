//! nccl-tests' `broadcast_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("broadcast")
}
