//! Packs the device tests and benchmarks for a machine that has a GPU and PyTorch, but no Rust and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{peers, root, run, with_peers};

/// Lightning, and what it needs beyond PyTorch's own dependencies and NumPy.
const PYTHON: [&str; 6] = ["lightning", "torchmetrics", "tqdm", "yaml", "pyyaml", "packaging"];

pub fn pack(folder: &Path) -> Result<()> {
    let mut tests = with_peers("test")?;
    tests.args(["--no-run", "--message-format=json-render-diagnostics"]);
    let mut benchmarks = with_peers("bench")?;
    benchmarks.args(["--bench", "peers", "--no-run", "--message-format=json-render-diagnostics"]);
    let programs = [(program(tests, "e2e")?, "deps/e2e"), (program(benchmarks, "peers")?, "deps/peers")];

    let built = std::env::current_exe()?.with_file_name("");
    let mut files = Vec::from(programs.map(|(path, name)| (path, name.to_owned())));
    let fixed = ["sconce", "examples/program", "examples/libfixtures.so", "examples/libtorch_fixtures.so"];
    files.extend(
        fixed
            .map(str::to_owned)
            .into_iter()
            .chain(standard_plugins(&built)?)
            .map(|name| (built.join(&name), name)),
    );

    let staging = built.join("gpu-check-staging");
    _ = fs::remove_dir_all(&staging);
    for place in ["built/deps", "built/examples", "python"] {
        fs::create_dir_all(staging.join(place))?;
    }
    for (path, name) in files {
        copy_stripped(&path, &staging.join("built").join(name))?;
    }
    let peers = peers::install()?;
    let packages = entries(&peers, |name| PYTHON.iter().any(|package| name.starts_with(package)))?;
    run(Command::new("cp").current_dir(&peers).arg("-r").args(packages).arg(staging.join("python")))?;

    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut tar = Command::new("tar");
    tar.args(["--exclude=__pycache__", "--exclude=target", "--exclude=runs", "-czf"])
        .arg(folder.join("sconce.tar.gz"));
    run(tar
        .arg("-C")
        .arg(&staging)
        .args(["built", "python", "-C"])
        .arg(root())
        .args(["examples", "xtask/bench/peers"]))?;
    fs::copy(root().join("xtask/gpu-check.sh"), folder.join("run"))?;
    fs::remove_dir_all(staging)?;
    eprintln!("Copy {} to the machine with the GPU, and start `run` in it.", folder.display());
    Ok(())
}

pub fn copy_stripped(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("strip").arg("-o").arg(to).arg(from))
}

pub fn standard_plugins(built: &Path) -> Result<Vec<String>> {
    entries(built, |name| name.starts_with("libsconce_") && name.ends_with(".so"))
}

fn entries(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
    let names = fs::read_dir(folder)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| is_wanted(name)).collect())
}

/// Builds with `cargo`, and finds a target's program among its messages.
fn program(mut cargo: Command, target: &str) -> Result<PathBuf> {
    let output = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cargo failed, for the reason above");
    let messages = String::from_utf8_lossy(&output.stdout);
    let mut programs =
        messages.lines().filter_map(|line| line.split_once(r#""executable":""#)?.1.split('"').next());
    let found = programs.find(|path| path.contains(&format!("/deps/{target}-")));
    found.map(PathBuf::from).with_context(|| format!("cargo built no `{target}`"))
}
