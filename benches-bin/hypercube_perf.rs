//! nccl-tests' `hypercube_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("hypercube")
}
