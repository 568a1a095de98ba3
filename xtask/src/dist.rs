//! The archive that works wherever it is unpacked.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::pack::{copy_stripped, standard_plugins};
use crate::{build, root, run};

/// The command finds plugins beside itself, and the SDK's source in `share/sconce`.
pub fn dist() -> Result<PathBuf> {
    let built = build()?.with_file_name("");
    let name = format!("sconce-{}-{}-linux", env!("CARGO_PKG_VERSION"), env::consts::ARCH);
    let folder = built.parent().context("the build has no target folder")?.join("dist");
    let (top, archive) = (folder.join(&name), folder.join(format!("{name}.tar.gz")));
    _ = fs::remove_dir_all(&top);
    let (bin, share) = (top.join("bin"), top.join("share/sconce"));
    fs::create_dir_all(&bin).and_then(|()| fs::create_dir_all(&share))?;
    for file in standard_plugins(&built)?.into_iter().chain(["sconce".to_owned()]) {
        copy_stripped(&built.join(&file), &bin.join(&file))?;
    }
    let copy = |names: &[&str], to| run(Command::new("cp").current_dir(root()).arg("-r").args(names).arg(to));
    copy(&["README.md", "docs", "LICENSE-APACHE", "LICENSE-MIT"], &top)?;
    copy(&["plugin-api", "examples", "Cargo.lock"], &share)?;
    // The examples build on the SDK beside them, and the manual looks for them beside itself.
    symlink("share/sconce/examples", top.join("examples"))?;

    // The SDK's crates take their versions from the workspace, whose other members stay behind.
    let manifest = fs::read_to_string(root().join("Cargo.toml"))?;
    let members = manifest.lines().find(|line| line.starts_with("members = ")).unwrap_or_default();
    ensure!(members.ends_with(']'), "the workspace must list its members on one line");
    fs::write(share.join("Cargo.toml"), manifest.replace(members, r#"members = ["plugin-api/*"]"#))?;

    run(Command::new("tar")
        .current_dir(&folder)
        .args(["--owner=0", "--group=0", "--exclude=target", "--exclude=runs", "-czf"])
        .arg(&archive)
        .arg(&name))?;
    fs::remove_dir_all(top)?;
    Ok(archive)
}
