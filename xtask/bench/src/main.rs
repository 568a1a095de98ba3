//! Measures Sconce beside its peers. `docs/benchmarks.md` explains each figure.

mod adam;
mod bare_loop;
mod digits;
mod fixed_model;
mod gpu;
mod graphs;
mod measure;
mod plugins;
mod ranks;
mod saving;
mod sharding;
mod table;
mod transformer;

use std::env;
use std::process::{Command, ExitCode};

use measure::Bench;
use sconce::Result;

/// Names the one benchmark that a child process is to run.
const ALONE: &str = "SCONCE_BENCHMARK";

type Benchmark = (&'static str, fn(&Bench) -> Result<()>);

const BENCHMARKS: [Benchmark; 20] = [
    ("steps", digits::steps),
    ("boundary", digits::boundary),
    ("command", digits::command),
    ("logging", digits::logging),
    ("listing", plugins::listing),
    ("memory", plugins::memory),
    ("adam", adam::adam),
    ("saving", saving::saving),
    ("table", table::table),
    ("ddp", ranks::ddp),
    ("all-reduce", ranks::all_reduce),
    ("graphs", graphs::graphs),
    ("cora", graphs::cora),
    ("gpt", transformer::gpt),
    ("mlp", transformer::mlp),
    ("norms", transformer::norms),
    ("sharding", sharding::sharding),
    ("planner", sharding::planner),
    ("pipeline", sharding::pipeline),
    ("gpu", gpu::gpu),
];

fn main() -> Result<ExitCode> {
    sconce::Program::new().enter();
    if let Some((_, run)) = BENCHMARKS.into_iter().find(|(name, _)| env::var(ALONE).as_deref() == Ok(name)) {
        return run(&Bench::new()?).map(|()| ExitCode::SUCCESS);
    }
    let wanted: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let names = BENCHMARKS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("error: there is no benchmark `{unknown}`; there are {}", names.join(", "));
        return Ok(ExitCode::from(2));
    }
    println!("| work | Sconce | peer | ratio | target |\n|---|---|---|---|---|");
    // Each in a process of its own, since a child's peak memory starts from what its parent holds.
    let is_wanted =
        |name: &&str| wanted.is_empty() && *name != "gpu" || wanted.iter().any(|other| other == name);
    for name in names.into_iter().filter(is_wanted) {
        if !Command::new(env::current_exe()?).env(ALONE, name).status()?.success() {
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}
