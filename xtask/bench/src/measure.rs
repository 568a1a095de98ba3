//! Runs each side, and reports their ratio.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use sconce::{Error, Result};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

/// The checkout, or where the script of `cargo xtask gpu-check` has unpacked its parts.
pub fn root() -> PathBuf {
    std::env::var_os("SCONCE_PACKED")
        .map_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../..").into(), PathBuf::from)
}

pub struct Bench {
    /// The folder of the command and the plugins.
    pub built: PathBuf,
    peers: PathBuf,
    scratch: TempDir,
}

/// What one process took, and the JSON that it printed.
pub struct Measured {
    pub seconds: f64,
    pub peak_bytes: f64,
    output: String,
}

impl Measured {
    pub fn text(&self, pointer: &str) -> Result<String> {
        let json: Value = serde_json::from_str(&self.output)?;
        json.pointer(pointer)
            .and_then(Value::as_str)
            .map(str::to_owned)
            .ok_or_else(|| Error::failure(format!("no {pointer} in {json}")))
    }

    /// The greatest of a list that has a number for each rank.
    pub fn most(&self, pointer: &str) -> Result<f64> {
        (0..)
            .map_while(|rank| self.number(&format!("{pointer}/{rank}")).ok())
            .reduce(f64::max)
            .ok_or_else(|| Error::failure(format!("no {pointer}")))
    }

    pub fn number(&self, pointer: &str) -> Result<f64> {
        let json: Value = serde_json::from_str(&self.output)?;
        json.pointer(pointer)
            .and_then(Value::as_f64)
            .ok_or_else(|| Error::failure(format!("no {pointer} in {json}")))
    }
}

impl Bench {
    pub fn new() -> Result<Self> {
        let peers =
            std::env::var_os("SCONCE_PEERS").ok_or_else(|| Error::input("run `cargo xtask bench`"))?;
        let built = std::env::current_exe()?.ancestors().nth(2).map(Path::to_owned).unwrap_or_default();
        // Not in /tmp, which may be memory.
        let bench = Self { scratch: TempDir::new_in(&built)?, built, peers: peers.into() };
        bench.sconce("init .").map(|_| bench)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Arguments are separated by spaces.
    pub fn sconce(&self, arguments: &str) -> Result<Measured> {
        self.run(Command::new(self.built.join("sconce")).arg("--json").args(arguments.split_whitespace()))
    }

    /// The first argument is a script of `peers/`.
    pub fn peer(&self, arguments: &str) -> Result<Measured> {
        self.script(Command::new("python3").env("PYTHONPATH", &self.peers), arguments)
    }

    /// The same, with glibc's allocator set as the `cpu` accelerator sets it.
    pub fn peer_keeping_memory(&self, arguments: &str) -> Result<Measured> {
        let settings = [("MALLOC_MMAP_THRESHOLD_", "33554432"), ("MALLOC_TRIM_THRESHOLD_", "1073741824")];
        self.script(Command::new("python3").env("PYTHONPATH", &self.peers).envs(settings), arguments)
    }

    /// The same, on a Python that has its own packages.
    pub fn peer_on(&self, python: &Path, arguments: &str) -> Result<Measured> {
        self.script(&mut Command::new(python), arguments)
    }

    fn script(&self, python: &mut Command, arguments: &str) -> Result<Measured> {
        let mut arguments = arguments.split_whitespace();
        let script = root().join("xtask/bench/peers").join(arguments.next().unwrap_or_default());
        self.run(python.arg(script).args(arguments))
    }

    /// `wait4` reaps the child, and alone can tell its peak memory.
    #[allow(unsafe_code, clippy::zombie_processes)]
    fn run(&self, command: &mut Command) -> Result<Measured> {
        let (output, errors) = (NamedTempFile::new()?, NamedTempFile::new()?);
        command
            .current_dir(self.scratch.path())
            .stdout(File::create(&output)?)
            .stderr(File::create(&errors)?);
        // A child's peak starts from its parent's, so that is reset.
        fs::write("/proc/self/clear_refs", "5")?;
        let start = Instant::now();
        let (pid, mut status) = (command.spawn()?.id() as i32, 0);
        // SAFETY: `rusage` is plain numbers, and both pointers are to locals.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::wait4(pid, &raw mut status, 0, &raw mut usage);
            usage
        };
        let seconds = start.elapsed().as_secs_f64();
        if status != 0 {
            return Err(Error::failure(format!("{command:?} failed:\n{}", fs::read_to_string(errors)?)));
        }
        Ok(Measured {
            seconds,
            peak_bytes: usage.ru_maxrss as f64 * 1024.0,
            output: fs::read_to_string(output)?,
        })
    }
}

/// The median of each figure over `rounds`. A round measures both sides, so that both meet the same noise.
pub fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let mut figures = (0..rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| {
        figures.sort_by(|a, b| a[index].total_cmp(&b[index]));
        figures[rounds / 2][index]
    }))
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The peer's cost over Sconce's.
    Faster(f64),
    /// Sconce's cost over the peer's.
    AtMost(f64),
    /// The same, which may be this far from 1 either way.
    Within(f64),
}

/// Prints one row. Both figures are costs, in `unit`.
pub fn report(work: &str, [ours, theirs]: [f64; 2], unit: &str, peer: &str, target: Target) {
    let (ratio, goal, is_met) = match target {
        Target::Faster(goal) => {
            (format!("{:.2}x as fast", theirs / ours), format!("{goal}x"), theirs / ours >= goal)
        }
        Target::AtMost(goal) => {
            (format!("{:.2}", ours / theirs), format!("at most {goal}"), ours / theirs <= goal)
        }
        Target::Within(goal) => (
            format!("{:.2}", ours / theirs),
            format!("within {}%", 100.0 * goal),
            (ours / theirs - 1.0).abs() <= goal,
        ),
    };
    let show = |cost: f64| format!("{cost:.*} {unit}", (2.0 - cost.log10().floor()).clamp(0.0, 4.0) as usize);
    println!(
        "| {work} | {} | {}, {peer} | {ratio} | {goal}{} |",
        show(ours),
        show(theirs),
        if is_met { "" } else { ": **missed**" }
    );
}
