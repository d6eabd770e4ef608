//! nvbandwidth's copies, and those of host memory.

fn main() -> std::process::ExitCode {
    busbw::memcpy_main()
}
