//! Transfers between NICs, and a scan that names the slow part.

fn main() -> std::process::ExitCode {
    busbw::p2p_main()
}
