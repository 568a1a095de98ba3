//! `auto-parallel`: sharding a GPT of 151M parameters, the planner's predictions, and a pipeline.

use sconce::Result;

use crate::digits::STEPS_ONLY;
use crate::measure::Target::{AtMost, Faster, Within};
use crate::measure::{Bench, Measured, medians, report};
use crate::transformer::characters;

const AUTO: &str = "strategy.name=auto-parallel";

/// The character GPT, with `settings` as `key=value` words, on one thread a rank.
fn run(bench: &Bench, command: &str, settings: &str) -> Result<Measured> {
    let settings =
        format!("accelerator.threads=1 trainer.logger=false trainer.enable_progress_bar=false {settings}");
    let settings: String = settings.split_whitespace().map(|setting| format!(" --set {setting}")).collect();
    let config = characters(bench)?;
    bench.sconce(&format!(
        "{command} {} {STEPS_ONLY}{settings}",
        if command == "fit" { &config } else { config.trim_end_matches("--overwrite") }
    ))
}

fn step_ms(run: &Measured) -> Result<f64> {
    run.number("/steps_per_second").map(|speed| 1e3 / speed)
}

fn gpt(layers: usize, width: usize) -> String {
    format!("model.layers={layers} model.width={width} model.heads={}", width / 64)
}

pub fn sharding(bench: &Bench) -> Result<()> {
    let large = |ranks: usize, steps: usize, strategy: &str| {
        run(
            bench,
            "fit",
            &format!(
                "{} accelerator.devices={ranks} data.batch_size={ranks} trainer.max_steps={steps} {strategy}",
                gpt(12, 1024)
            ),
        )
    };
    let sharded = format!("{AUTO} strategy.shard=parameters");
    let weights =
        4e-6 * run(bench, "check", &format!("{} {AUTO}", gpt(12, 1024)))?.number("/model/parameters")?;
    for (ranks, target) in [(2, 0.65), (4, 0.45)] {
        let (ours, ddp) = (large(ranks, 3, &sharded)?, large(ranks, 3, "")?);
        let peaks = [ours.most("/peak_memory_bytes")? / 1e6, ddp.most("/peak_memory_bytes")? / 1e6];
        report(
            &format!("151M parameters, sharded on {ranks} ranks: peak memory"),
            peaks,
            "MB",
            "Sconce's `ddp`",
            AtMost(target),
        );
        let least = 3.0 * weights * (ranks - 1) as f64 / ranks as f64;
        report(
            "what a rank sends in a step",
            [ours.most("/bytes_sent_per_step")? / 1e6, least],
            "MB",
            "two all-gathers and a reduce-scatter",
            Within(0.05),
        );
    }
    let [ours, ddp, theirs] = medians(3, || {
        let time = |strategy: &str| {
            step_ms(&large(2, 10, &format!("{strategy} trainer.enable_checkpointing=false"))?)
        };
        Ok([time(&sharded)?, time("")?, step_ms(&bench.peer("fully_shard.py")?)?])
    })?;
    report("on 2 ranks: one step", [ours, ddp], "ms", "Sconce's `ddp`", AtMost(1.2));
    report("on 2 ranks: one step", [ours, theirs], "ms", "PyTorch's `fully_shard` on Gloo", Faster(1.0));
    Ok(())
}

pub fn planner(bench: &Bench) -> Result<()> {
    let long = "data.context=256 data.batch_size=16";
    let cases = [
        ("GPT 4 x 256", format!("{} {long} accelerator.devices=2", gpt(4, 256)), 1000),
        ("GPT 4 x 256", format!("{} {long} accelerator.devices=2", gpt(4, 256)), 360),
        ("GPT 8 x 512", format!("{} data.batch_size=8 accelerator.devices=2", gpt(8, 512)), 1000),
        ("GPT 8 x 512", format!("{} data.batch_size=8 accelerator.devices=4", gpt(8, 512)), 400),
        ("GPT 8 x 512", format!("{} {long} accelerator.devices=4", gpt(8, 512)), 550),
        ("GPT 12 x 1,024", format!("{} data.batch_size=4 accelerator.devices=4", gpt(12, 1024)), 1100),
    ];
    for (model, settings, limit) in cases {
        let settings = format!("{settings} {AUTO} strategy.memory_limit={limit}MB trainer.max_steps=3");
        let (planned, measured) = (run(bench, "check", &settings)?, run(bench, "fit", &settings)?);
        let both = |predicted: &str, found: &str| {
            Ok::<_, sconce::Error>([planned.number(predicted)? / 1e6, measured.most(found)? / 1e6])
        };
        let memory = both("/strategy/predicted_memory_bytes", "/peak_memory_bytes")?;
        let verdict = if memory[1] <= f64::from(limit) { "measured" } else { "measured, **over the limit**" };
        report(
            &format!("{model} in {limit} MB ({}): predicted memory", planned.text("/strategy/plan")?),
            memory,
            "MB",
            verdict,
            Within(0.15),
        );
        report(
            "its predicted traffic",
            both("/strategy/predicted_bytes_sent_per_step", "/bytes_sent_per_step")?,
            "MB",
            "counted",
            Within(0.05),
        );
    }
    Ok(())
}

pub fn pipeline(bench: &Bench) -> Result<()> {
    let common = format!(
        "{} data.batch_size=32 trainer.max_steps=8 trainer.enable_checkpointing=false {AUTO} strategy.micro_batches=8",
        gpt(6, 256)
    );
    let time = |stages: usize| {
        step_ms(&run(
            bench,
            "fit",
            &format!("{common} accelerator.devices={stages} strategy.mesh.pipeline={stages}"),
        )?)
    };
    report(
        "GPT 6 x 256, two stages, 8 micro-batches: one step",
        medians(3, || Ok([time(2)?, time(1)?]))?,
        "ms",
        "one rank",
        Faster(1.5),
    );
    Ok(())
}
