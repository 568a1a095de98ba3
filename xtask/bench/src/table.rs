//! Loading a CSV file of 50 columns, beside `pandas.read_csv`.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use sconce::Result;
use sconce::plugin::random::Random;

use crate::measure::Target::{AtMost, Faster};
use crate::measure::{Bench, medians, report};

const ROWS: usize = 1_000_000;
const COLUMNS: usize = 50;

pub fn table(bench: &Bench) -> Result<()> {
    write(bench, "large.csv", ROWS)?;
    write(bench, "small.csv", ROWS / 10)?;
    // This command reads, splits and standardises the table, and loads no libtorch.
    let load = |name| {
        bench
            .sconce(&format!("schedule digits.toml --at 0 --set trainer.max_epochs=1 --set data.path={name}"))
    };
    let [large, pandas, small, peak] = medians(5, || {
        let large = load("large.csv")?;
        let pandas = bench.peer("read_csv.py large.csv")?.number("/seconds")?;
        Ok([large.seconds, pandas, load("small.csv")?.seconds, large.peak_bytes / 1e6])
    })?;
    report("loading 1M rows by 50 columns", [large, pandas], "s", "`pandas.read_csv`", Faster(1.0));
    report(
        "its peak memory",
        [peak, (ROWS * COLUMNS * 4) as f64 / 1e6],
        "MB",
        "the table as float32",
        AtMost(2.0),
    );
    report("ten times the rows", [large, small], "s", "100,000 rows", AtMost(11.0));
    Ok(fs::remove_file(bench.path("large.csv"))?)
}

fn write(bench: &Bench, name: &str, rows: usize) -> Result<()> {
    let (mut file, mut random) = (BufWriter::new(File::create(bench.path(name))?), Random::new(0));
    (1..COLUMNS).try_for_each(|column| write!(file, "x{column},"))?;
    writeln!(file, "label")?;
    for _ in 0..rows {
        (1..COLUMNS).try_for_each(|_| write!(file, "{:.5},", random.normal()))?;
        writeln!(file, "{}", random.below(10))?;
    }
    Ok(file.into_inner()?.sync_all()?)
}
