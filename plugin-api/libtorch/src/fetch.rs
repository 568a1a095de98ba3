//! Downloads libtorch as Python wheels, through pip, so that the user's index and proxy settings hold.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::find::cache;
use crate::{Libtorch, Result, VERSION, check_platform, failed};

/// Each wheel with its SHA-256 for x86-64 and for aarch64. `libtorch_cpu` links the two NVIDIA libraries
/// even on a machine with no GPU.
const WHEELS: [(&str, &str, [&str; 2]); 3] = [
    (
        "torch",
        VERSION,
        [
            "7aa2f9bbc6d4595ba72138026b2074be1233186150e9292865e04b7a63b8c67a",
            "d91aac77f24082809d2c5a93f52a5f085032740a1ebc9252a7b052ef5a4fddc6",
        ],
    ),
    (
        "nvidia-cuda-runtime",
        "13.0.96",
        [
            "7f82250d7782aa23b6cfe765ecc7db554bd3c2870c43f3d1821f1d18aebf0548",
            "ef9bcbe90493a2b9d810e43d249adb3d02e98dd30200d86607d8d02687c43f55",
        ],
    ),
    (
        "nvidia-cuda-cupti",
        "13.0.85",
        [
            "4eb01c08e859bf924d222250d2e8f8b8ff6d3db4721288cf35d14252a4d933c8",
            "796bd679890ee55fb14a94629b698b6db54bcfd833d391d5e94017dd9d7d3151",
        ],
    ),
];

/// Downloads libtorch into the cache, unless it is there. Progress goes to standard error.
pub fn fetch() -> Result<Libtorch> {
    check_platform()?;
    let cache = cache().ok_or("there is no home folder to keep libtorch in: set SCONCE_HOME")?;
    staged(&cache, |staging| {
        eprintln!("Downloading libtorch {VERSION} (about 550 MB, once) into {}", cache.display());
        let wheels = cache.with_file_name("wheels");
        download(&wheels)?;
        eprintln!("Unpacking libtorch");
        for entry in fs::read_dir(&wheels).map_err(failed("list", &wheels))?.flatten() {
            let wheel = entry.path();
            if wheel.extension().is_some_and(|extension| extension == "whl") {
                unpack(&wheel, staging).map_err(failed("unpack", &wheel))?;
            }
        }
        fs::remove_dir_all(&wheels).map_err(failed("remove", &wheels))
    })?;
    Libtorch::at(&cache.join("torch"), "the cache")
        .map_err(|why| format!("{why}; delete {} to fetch it again", cache.display()))
}

/// Makes `folder`, unless it exists, by having `fill` fill another and renaming that.
///
/// An interruption leaves no half-made `folder`, and of several processes only one does the work.
pub fn staged(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let (Some(parent), false) = (folder.parent(), folder.exists()) else { return Ok(()) };
    fs::create_dir_all(parent).map_err(failed("create", parent))?;
    let lock_path = parent.join(".lock");
    let lock = File::create(&lock_path).map_err(failed("create", &lock_path))?;
    if lock.try_lock().is_err() {
        eprintln!("Waiting for another process that is filling {}", parent.display());
        lock.lock().map_err(failed("lock", &lock_path))?;
    }
    if folder.exists() {
        return Ok(());
    }
    let staging = parent.join(".partial");
    _ = fs::remove_dir_all(&staging);
    fs::create_dir(&staging).map_err(failed("create", &staging))?;
    fill(&staging)?;
    fs::rename(&staging, folder).map_err(failed("create", folder))
}

/// Runs pip, with its output on standard error.
pub fn pip(arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<()> {
    let pip = || {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "--disable-pip-version-check"]).stdin(Stdio::null());
        pip
    };
    if !pip().arg("--version").output().is_ok_and(|output| output.status.success()) {
        return Err("Python's pip is needed for downloads, and `python3 -m pip` does not run: install it \
                    (Debian and Ubuntu: `apt install python3-pip`)"
            .to_owned());
    }
    match arguments(&mut pip()).stdout(io::stderr()).status() {
        Ok(status) if status.success() => Ok(()),
        _ => Err("pip failed, for the reason above; the same command will try again".to_owned()),
    }
}

/// Wheels that an interrupted run completed are checked against their hashes and kept.
fn download(wheels: &Path) -> Result<()> {
    fs::create_dir_all(wheels).map_err(failed("create", wheels))?;
    let requirements = wheels.join("requirements.txt");
    let lines = WHEELS.map(|(name, version, [x86, arm])| {
        format!("{name}=={version} --hash=sha256:{x86} --hash=sha256:{arm}\n")
    });
    fs::write(&requirements, lines.concat()).map_err(failed("write", &requirements))?;
    let platforms = ["manylinux_2_28", "manylinux_2_25", "manylinux2014"];
    pip(|pip| {
        // No Python code is taken, so one Python version's wheel serves whichever is installed.
        pip.args(["download", "--no-deps", "--only-binary", ":all:", "--python-version", "3.11"])
            .args(["--implementation", "cp", "--abi", "cp311"])
            .args(platforms.map(|platform| format!("--platform={platform}_{}", std::env::consts::ARCH)))
            .arg("--requirement")
            .arg(&requirements)
            .arg("--dest")
            .arg(wheels)
    })
}

/// Keeps the layout of `site-packages`, which the libraries' run paths assume.
fn unpack(wheel: &Path, into: &Path) -> io::Result<()> {
    let mut archive = zip::ZipArchive::new(io::BufReader::new(File::open(wheel)?))?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let Some(path) = entry.enclosed_name().filter(|path| entry.is_file() && is_needed(path)) else {
            continue;
        };
        let path = into.join(path);
        fs::create_dir_all(path.parent().unwrap_or(into))?;
        io::copy(&mut entry, &mut File::create(&path)?)?;
    }
    Ok(())
}

fn is_needed(path: &Path) -> bool {
    const UNUSED: [&str; 6] = ["cuda", "python", "shm", "nvrtc", "global_deps", "libtorch.so"];
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.starts_with("torch/include")
        || path == Path::new("torch/version.py")
        || ["libcudart.so.13", "libcupti.so.13"].contains(&&*name)
        || (path.parent() == Some(Path::new("torch/lib")) && !UNUSED.iter().any(|part| name.contains(part)))
}
