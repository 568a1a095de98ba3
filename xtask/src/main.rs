//! Every chore of the repository: `cargo xtask help` lists them.

mod dist;
mod pack;
mod peers;
mod setup;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};

const HELP: &str = "\
cargo xtask setup            fetch libtorch, so that plain cargo commands and rust-analyzer work
cargo xtask build            leave target/release/sconce working with every standard plugin
cargo xtask run ARGS..       build, then run `sconce ARGS..`
cargo xtask test [ARGS..]    run every test; ARGS go to the test harness
cargo xtask bench [NAME]     measure Sconce beside its peers
cargo xtask dist             write an archive of the command, the standard plugins and the SDK to target/dist
cargo xtask gpu-check [DIR]  pack the device tests and benchmarks, for a machine with a GPU and no Rust
cargo xtask peers            install those peers, and print the folder to put on PYTHONPATH";

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let task = arguments.next().unwrap_or_else(|| "help".into());
    // People who are used to `cargo test` put `--` first.
    let rest: Vec<OsString> = arguments.skip_while(|argument| argument == "--").collect();
    let done = match task.to_str() {
        Some("setup") => setup::setup().map(drop),
        Some("build") => build().map(|command| eprintln!("Built {}", command.display())),
        Some("run") => build().and_then(|command| Err(Command::new(command).args(rest).exec().into())),
        Some("test") => test(&rest),
        Some("bench") => bench(&rest),
        Some("dist") => dist::dist().map(|archive| println!("{}", archive.display())),
        Some("gpu-check") => pack::pack(&rest.first().map_or(root().join("target/gpu-check"), PathBuf::from)),
        Some("peers") => peers::install().map(|folder| println!("{}", folder.display())),
        Some("help" | "--help" | "-h") => {
            println!("{HELP}");
            Ok(())
        }
        _ => {
            eprintln!("error: unknown task `{}`\n\n{HELP}", task.display());
            return ExitCode::from(2);
        }
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns the path of the command.
fn build() -> Result<PathBuf> {
    let libtorch = setup::setup()?;
    run(&mut cargo("build"))?;
    // xtask is built by the same profile, so it lies in the same folder, wherever the user put that.
    let command = env::current_exe()?.with_file_name("sconce");
    libtorch.place_beside(&command).map_err(anyhow::Error::msg)?;
    Ok(command)
}

fn test(arguments: &[OsString]) -> Result<()> {
    run(with_peers("test")?.arg("--").args(arguments))
}

fn bench(arguments: &[OsString]) -> Result<()> {
    run(with_peers("bench")?.args(["--bench", "peers", "--"]).args(arguments))
}

/// Builds, and gives a cargo command that knows where the peers and the data are, from any folder.
fn with_peers(task: &str) -> Result<Command> {
    build()?;
    let mut cargo = cargo(task);
    if let Some(data) = env::var_os("SCONCE_DATA") {
        let found = Path::new(&data).canonicalize();
        cargo.env("SCONCE_DATA", found.with_context(|| format!("SCONCE_DATA is `{}`", data.display()))?);
    }
    cargo.env("SCONCE_PEERS", peers::install()?);
    Ok(cargo)
}

/// One profile and one set of packages for every task, so that torch-sys compiles once.
fn cargo(task: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Build scripts that watch these would run again if they saw xtask's own values.
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&*name);
        }
    }
    cargo.current_dir(root()).args([task, "--workspace", "--exclude", "xtask", "--profile", "release"]);
    cargo
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    if !command.status().with_context(|| format!("cannot start {program}"))?.success() {
        bail!("{program} failed, for the reason above");
    }
    Ok(())
}

fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}
