//! nccl-tests' `sendrecv_perf`.

fn main() -> std::process::ExitCode {
    busbw::collective_main("sendrecv")
}
