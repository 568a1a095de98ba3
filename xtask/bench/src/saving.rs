//! Saving 1 GB of weights and moments, beside a plain write and flush of as many bytes.

use std::fs::{self, File};
use std::io::Write;
use std::time::Instant;

use sconce::Result;

use crate::fixed_model::Fixed;
use crate::measure::Target::AtMost;
use crate::measure::{Bench, medians, report};

const TENSORS: usize = 80;
const SIZE: usize = 1 << 20;
/// Weights and two moments, of four bytes each.
const BYTES: usize = TENSORS * SIZE * 12;

pub fn saving(bench: &Bench) -> Result<()> {
    let fit = |saves: bool| {
        // Resets this process's peak, which the summary reports.
        fs::write("/proc/self/clear_refs", "5")?;
        Fixed::new(TENSORS, SIZE).fit(bench, 1, &format!("enable_checkpointing = {saves}"))
    };
    let [ours, plain, with, without] = medians(5, || {
        let (without, with) = (fit(false)?, fit(true)?);
        fs::remove_dir_all(bench.path("fixed"))?;
        let [peak_with, peak_without] =
            [&with, &without].map(|summary| summary.peak_memory_bytes[0] as f64 / 1e6);
        Ok([with.seconds.checkpoints, write_plainly(bench)?, peak_with, peak_without])
    })?;
    report("saving 1 GB of state, to the disk", [ours, plain], "s", "a plain write and flush", AtMost(1.3));
    report("peak memory of that run", [with, without], "MB", "the run without a save", AtMost(1.05));
    Ok(())
}

fn write_plainly(bench: &Bench) -> Result<f64> {
    let bytes: Vec<_> = (0..BYTES).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 16) as u8).collect();
    let start = Instant::now();
    let mut file = File::create(bench.path("plain"))?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(fs::remove_file(bench.path("plain")).map(|()| seconds)?)
}
