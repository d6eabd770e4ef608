//! Expert-parallel dispatch and combine.

fn main() -> std::process::ExitCode {
    busbw::dispatch_combine_main()
}
