//! Deals the labelled rows of the main file into training, validation and test.

use sconce_data::{Table, Values};
use sconce_plugin::options::require;
use sconce_plugin::random::{Random, derive};
use sconce_plugin::{Error, Result};

use crate::options::{Options, SplitBy};

const NAMES: [&str; 3] = ["training", "validation", "test"];

/// The fractions of the main file for each split.
pub fn fractions(options: &Options) -> Result<[f64; 3]> {
    let separate = [false, options.val_path.is_some(), options.test_path.is_some()];
    let Some(SplitBy::Fractions(given)) = &options.split else {
        return Ok(match separate {
            [_, false, false] => [0.8, 0.1, 0.1],
            [_, false, true] => [0.9, 0.1, 0.0],
            _ => [1.0, 0.0, 0.0],
        });
    };
    let valid = (1..=3).contains(&given.len())
        && given[0] > 0.0
        && given.iter().all(|&fraction| fraction >= 0.0)
        && (given.iter().sum::<f64>() - 1.0).abs() < 1e-6;
    require(valid, "split", "up to three fractions that add up to 1, the first above 0", given)?;
    Ok(std::array::from_fn(|split| given.get(split).copied().unwrap_or(0.0)))
}

/// The rows of each split, in file order. `labels` is NaN for a row that is in none.
pub fn deal(
    table: &Table,
    labels: &[f64],
    classes: bool,
    options: &Options,
    seed: u64,
) -> Result<[Vec<usize>; 3]> {
    let labelled: Vec<_> = (0..labels.len()).filter(|&row| !labels[row].is_nan()).collect();
    let names: Vec<_> = table.columns().iter().map(|column| &column.name).collect();
    let splits = match options.split_column(&names) {
        Some(column) => by_column(table, column, labelled)?,
        None => {
            by_chance(labelled, (classes && options.stratify).then_some(labels), fractions(options)?, seed)?
        }
    };
    for (split, key, path) in [(1, "val_path", &options.val_path), (2, "test_path", &options.test_path)] {
        if path.is_some() && !splits[split].is_empty() {
            return Err(Error::option(
                key,
                format!("both `split` and `{key}` give rows for {}", NAMES[split]),
            ));
        }
    }
    if splits[0].is_empty() {
        return Err(Error::option("split", format!("{} has no labelled row for training", table.source())));
    }
    Ok(splits)
}

fn by_column(table: &Table, column: usize, rows: Vec<usize>) -> Result<[Vec<usize>; 3]> {
    let (column, mut splits) = (&table.columns()[column], [const { Vec::new() }; 3]);
    let Values::Text(texts) = &column.values else { return Ok(splits) };
    for row in rows {
        let split = match texts.get(row).to_lowercase().as_str() {
            "train" | "training" => 0,
            "val" | "valid" | "validation" | "dev" => 1,
            "test" | "testing" => 2,
            "predict" => continue,
            _ => {
                let (place, text) = (table.place(row, &column.name), texts.get(row));
                return Err(Error::input(format!("{place}: `{text}` is not a split"))
                    .with_help("write `train`, `val` or `test`; or `predict` for a row that is in none"));
            }
        };
        splits[split].push(row);
    }
    Ok(splits)
}

fn by_chance(
    mut rows: Vec<usize>,
    classes: Option<&[f64]>,
    fractions: [f64; 3],
    seed: u64,
) -> Result<[Vec<usize>; 3]> {
    Random::new(derive(seed, "split", &[])).shuffle(&mut rows);
    if let Some(classes) = classes {
        // Each class is spread evenly along the order, so that any cut takes its share of each.
        let mut counts = vec![(0u32, 0u32); classes.iter().copied().fold(0.0, f64::max) as usize + 1];
        rows.iter().for_each(|&row| counts[classes[row] as usize].1 += 1);
        rows.sort_by_cached_key(|&row| {
            let (placed, count) = &mut counts[classes[row] as usize];
            *placed += 1;
            // The bits of positive doubles sort as the numbers do.
            ((f64::from(*placed) - 0.5) / f64::from(*count)).to_bits()
        });
    }
    let total = rows.len();
    let mut splits = [const { Vec::new() }; 3];
    for split in [2, 1] {
        let count = (fractions[split] * total as f64).round() as usize;
        if fractions[split] > 0.0 && count == 0 {
            let (fraction, name) = (fractions[split], NAMES[split]);
            return Err(Error::option(
                "split",
                format!("{fraction} of {total} labelled rows leaves none for {name}"),
            )
            .with_help("raise the fraction, or make it 0"));
        }
        splits[split] = rows.split_off(rows.len().saturating_sub(count));
    }
    splits[0] = rows;
    splits.iter_mut().for_each(|rows| rows.sort_unstable());
    Ok(splits)
}
