//! `fused-adam`, through the trainer, beside `torch.optim.AdamW(fused=True)`. Both use every core.

use sconce::Result;

use crate::fixed_model::Fixed;
use crate::measure::{Bench, Target, medians, report};

pub fn adam(bench: &Bench) -> Result<()> {
    let cases = [
        ("AdamW, 400 tensors of 4,096", 400, 4096, 1000, 0.0, 2.5),
        ("AdamW, 32 tensors of 1M", 32, 1 << 20, 100, 0.0, 1.0),
        ("AdamW, 32 tensors of 1M, clipped", 32, 1 << 20, 100, 1.0, 1.25),
    ];
    for (work, count, size, steps, clip, target) in cases {
        let settings = format!(
            "enable_checkpointing = false\ngradient_clip_val = {clip:?}\n[optimizer]\nweight_decay = 0.01"
        );
        let costs = medians(3, || {
            let ours = Fixed::new(count, size).fit(bench, steps, &settings)?.seconds.optimizer;
            let theirs =
                bench.peer(&format!("adamw.py {count} {size} {steps} {clip} cpu"))?.number("/seconds")?;
            Ok([ours, theirs].map(|seconds| seconds * 1e3 / steps as f64))
        })?;
        report(work, costs, "ms", "PyTorch", Target::Faster(target));
    }
    Ok(())
}
