//! The time to create, split, shrink and grow NCCL's communicators.

fn main() -> std::process::ExitCode {
    busbw::comm_ops_main()
}
