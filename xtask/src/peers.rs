//! Installs the Python packages that tests take expected values from, and that benchmarks race against.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Error, Result};

/// Returns the folder to put on `PYTHONPATH`.
pub fn install() -> Result<PathBuf> {
    if let Some(folder) = env::var_os("SCONCE_PEERS") {
        return Ok(folder.into());
    }
    let requirements = crate::root().join("xtask/peers.txt");
    let python = Command::new("python3").arg("--version").output();
    let python = python.context("Python is needed for the peers, and `python3` does not run")?.stdout;
    let mut key = DefaultHasher::new();
    (fs::read(&requirements)?, python, env::consts::ARCH).hash(&mut key);
    let home = sconce_libtorch::home().context("there is no home folder for the peers: set SCONCE_HOME")?;
    let folder = home.join("peers").join(format!("{:016x}", key.finish()));
    sconce_libtorch::staged(&folder, |staging| {
        eprintln!("Installing PyTorch and the other peers (about 3 GB, once) into {}", folder.display());
        sconce_libtorch::pip(|pip| {
            pip.args(["install", "--no-warn-conflicts", "--requirement"])
                .arg(&requirements)
                .arg("--target")
                .arg(staging)
        })
    })
    .map_err(Error::msg)?;
    Ok(folder)
}
