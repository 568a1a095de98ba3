//! Two ranks of one thread each.

use std::path::PathBuf;
use std::time::Instant;

use schemars::JsonSchema;
use sconce::plugin::{Component, Context, Operation, Optimizer, Reduce, Update, register};
use sconce::{Config, Data, Error, Result, Tensor, Trainer, json};
use serde::Deserialize;

use crate::digits::{QUIET, STEPS_ONLY};
use crate::measure::Target::{AtMost, Faster};
use crate::measure::{Bench, medians, report};

/// Bytes, the times to repeat, and the target.
const SIZES: [(usize, usize, f64); 3] = [(1 << 10, 2000, 20.0), (1 << 20, 300, 4.0), (16 << 20, 40, 2.0)];

fn step_ms(bench: &Bench, run: &str, options: &str) -> Result<f64> {
    let fit = format!("fit digits.toml --set output={run} --overwrite --set accelerator.threads=1");
    Ok(1e3 / bench.sconce(&format!("{fit} {QUIET} {STEPS_ONLY} {options}"))?.number("/steps_per_second")?)
}

pub fn ddp(bench: &Bench) -> Result<()> {
    let lightning =
        || bench.peer("digits.py --steps-only --epochs 50 --devices 2")?.number("/steps_per_second");
    let ours = || step_ms(bench, "run", "--set accelerator.devices=2 --set trainer.max_epochs=50");
    report(
        "digits, two ranks: one step",
        medians(3, || Ok([ours()?, 1e3 / lightning()?]))?,
        "ms",
        "Lightning's `ddp`",
        Faster(10.0),
    );

    let wide = |run, options: &str| step_ms(bench, run, &format!("--set model.hidden=[1024,1024] {options}"));
    let costs = medians(5, || {
        let together =
            wide("run", "--set accelerator.devices=2 --set data.batch_size=256 --set trainer.max_epochs=40")?;
        let alone = |run| wide(run, "--set data.batch_size=128 --set trainer.max_epochs=20");
        let (first, second) = std::thread::scope(|scope| {
            let second = scope.spawn(|| alone("second"));
            (alone("first"), second.join())
        });
        Ok([together, (first? + second.map_err(|_| Error::failure("a run panicked"))??) / 2.0])
    })?;
    report(
        "MLP 1024 x 1024, two ranks, batch 256: one step",
        costs,
        "ms",
        "two runs side by side at 128",
        AtMost(1.25),
    );
    Ok(())
}

pub fn all_reduce(bench: &Bench) -> Result<()> {
    for (bytes, repeats, target) in SIZES {
        let costs = medians(3, || {
            let mut config = Config::load(bench.path("digits.toml"))?;
            let options = json!({"name": "all-reduce", "bytes": bytes, "repeats": repeats, "to": bench.path("seconds")});
            config
                .set("optimizer", options)?
                .set("output", bench.path("run"))?
                .set("trainer.max_epochs", 0)?
                .set("schedule", ())?;
            config.set("accelerator", json!({"devices": 2, "threads": 1}))?;
            Trainer::new(config).plugin_path(&bench.built).overwrite().fit(Data::from_config())?;
            let ours: f64 = std::fs::read_to_string(bench.path("seconds"))?.parse()?;
            let theirs = bench.peer(&format!("all_reduce.py {bytes} {repeats}"))?.number("/seconds")?;
            Ok([ours, theirs].map(|seconds| seconds * 1e3 / repeats as f64))
        })?;
        let size =
            if bytes < 1 << 20 { format!("{} KB", bytes >> 10) } else { format!("{} MB", bytes >> 20) };
        report(&format!("all-reduce of {size}"), costs, "ms", "PyTorch's Gloo", Faster(target));
    }
    Ok(())
}

/// An optimizer only so that every rank makes it, and is handed the group as any plugin would be.
#[derive(Deserialize, JsonSchema)]
struct Timer {
    bytes: usize,
    repeats: usize,
    to: PathBuf,
}

impl Component for Timer {
    type Options = Self;

    fn new(timer: Self, context: &Context) -> Result<Self> {
        let group = context.collectives()?.ok_or_else(|| Error::failure("there is only one rank"))?;
        let tensor = Tensor::from_vec(vec![0f32; timer.bytes / 4], &[timer.bytes / 4])?;
        let sum = |_| group.run(Operation::AllReduce { tensor: tensor.clone(), reduce: Reduce::Sum });
        (0..10).try_for_each(sum)?;
        let start = Instant::now();
        (0..timer.repeats).try_for_each(sum)?;
        if group.rank() == 0 {
            std::fs::write(&timer.to, start.elapsed().as_secs_f64().to_string())?;
        }
        Ok(timer)
    }
}

impl Optimizer for Timer {
    fn step(&mut self, _: &Update<'_>) -> Result<()> {
        Ok(())
    }
}

register!(Optimizer, "all-reduce", Timer);
