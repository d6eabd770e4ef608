//! nccl-tests' `alltoall_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("alltoall")
}
