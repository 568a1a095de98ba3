//! The `sconce` command.

fn main() -> std::process::ExitCode {
    sconce::cli::main()
}
