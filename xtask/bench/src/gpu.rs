//! A GPU beside PyTorch on the same one. With `cpu` as the device, small sizes test the packed script.

use sconce::Result;

use crate::digits::{QUIET, STEPS_ONLY};
use crate::fixed_model::Fixed;
use crate::measure::Target::Faster;
use crate::measure::{Bench, medians, report};
use crate::transformer::text;

pub fn gpu(bench: &Bench) -> Result<()> {
    let accelerator = std::env::var("SCONCE_TEST_DEVICE").unwrap_or("cuda-gpu".to_owned());
    let (device, rounds, steps, large, [layers, heads, width, context, vocabulary]) =
        match accelerator.as_str() {
            "cpu" => ("cpu", 1, 20, 1 << 16, [1, 2, 16, 16, 100]),
            _ => ("cuda", 3, 200, 1 << 23, [12, 12, 768, 1024, 50_257]),
        };
    let choice = format!(
        "enable_checkpointing = false\n[optimizer]\nweight_decay = 0.01\n[accelerator]\nname = '{accelerator}'"
    );
    for (count, size) in [(400, 4096), (32, large)] {
        let [ours, theirs, copy] = medians(rounds, || {
            let ours = Fixed::new(count, size).step_seconds(bench, steps, &choice)?;
            let peer = bench.peer(&format!("adamw.py {count} {size} {steps} 0 {device}"))?;
            Ok([ours, peer.number("/seconds")? / steps as f64, peer.number("/copy_seconds")?]
                .map(|seconds| seconds * 1e3))
        })?;
        let work = format!("{device}: AdamW, {count} tensors of {size}");
        match size == large {
            true => report(&work, [ours, copy], "ms", "a copy that moves as many bytes", Faster(0.85)),
            false => report(&work, [ours, theirs], "ms", "PyTorch", Faster(1.5)),
        }
    }

    let fit = |config: &str, options: &str| {
        let common = format!("--set accelerator.name={accelerator} {QUIET} {STEPS_ONLY}");
        Ok::<_, sconce::Error>(
            1e3 / bench.sconce(&format!("fit {config} {common} {options}"))?.number("/steps_per_second")?,
        )
    };
    let peer = |script: &str| Ok::<_, sconce::Error>(1e3 / bench.peer(script)?.number("/steps_per_second")?);
    let config = text(bench, vocabulary)?;
    let sizes = format!(
        "--set model.layers={layers} --set model.heads={heads} --set model.width={width} --set data.context={context} \
         --set trainer.precision=bf16-mixed --set trainer.max_steps={}",
        steps + 101
    );
    let script = format!(
        "gpt.py --seconds {rounds} --bf16 --device {device} --sizes {layers} {heads} {width} {context}"
    );
    let costs = [fit(&config, &sizes)?, peer(&script)?];
    report(
        &format!("{device}: GPT {layers} x {width}, `bf16-mixed`: one step"),
        costs,
        "ms",
        "PyTorch",
        Faster(1.0),
    );

    let epochs = steps / 4;
    let costs = [
        fit("digits.toml --set output=run --overwrite", &format!("--set trainer.max_epochs={epochs}"))?,
        peer(&format!("digits.py --steps-only --epochs {epochs} --accelerator {device}"))?,
    ];
    report(&format!("{device}: digits: one step"), costs, "ms", "Lightning", Faster(3.0));
    Ok(())
}
