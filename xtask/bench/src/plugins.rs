//! What many plugins and many steps cost the host.

use std::fs;

use sconce::Result;

use crate::measure::Target::AtMost;
use crate::measure::{Bench, medians, report};

const PLUGINS: usize = 200;
const LIMIT_MS: f64 = 100.0;

pub fn listing(bench: &Bench) -> Result<()> {
    const NAME: &[u8] = b"\tcosine-schedule\t";
    let mut library = fs::read(bench.built.join("libsconce_cosine_schedule.so"))?;
    let record =
        library.windows(NAME.len()).position(|bytes| bytes == NAME).expect("the library has a record");
    fs::create_dir(bench.path("many"))?;
    // Whole copies, each with a name of its own in its record.
    for index in 0..PLUGINS {
        library[record..][..NAME.len()].copy_from_slice(format!("\tschedule-{index:06}\t").as_bytes());
        fs::write(bench.path(&format!("many/lib{index}.so")), &library)?;
    }
    let [ms] = medians(11, || {
        let listed = bench.sconce("plugin list --plugin-path many")?;
        listed.text(&format!("/{PLUGINS}/name"))?;
        Ok([1e3 * listed.seconds])
    })?;
    report("`plugin list`, with 200 more plugins", [ms, LIMIT_MS], "ms", "the limit", AtMost(1.0));
    Ok(())
}

pub fn memory(bench: &Bench) -> Result<()> {
    let peak = |steps: u64| {
        let fit = "fit digits.toml --set output=run --overwrite --set accelerator.threads=1 --set trainer.max_epochs=-1";
        Result::<f64>::Ok(bench.sconce(&format!("{fit} --set trainer.max_steps={steps}"))?.peak_bytes / 1e6)
    };
    report(
        "digits: peak memory of 200,000 steps",
        [peak(200_000)?, peak(20_000)?],
        "MB",
        "20,000 steps",
        AtMost(1.02),
    );
    Ok(())
}
