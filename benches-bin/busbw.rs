//! `busbw doctor`, `env` and `explain`.

fn main() -> std::process::ExitCode {
    busbw::main()
}
