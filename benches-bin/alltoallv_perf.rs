//! nccl-tests' `alltoallv_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("alltoallv")
}
