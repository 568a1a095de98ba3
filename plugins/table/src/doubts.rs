//! Warnings of columns that can be read, but probably not as their user means them.

use std::collections::{HashMap, HashSet};

use sconce_data::Table;
use sconce_plugin::tracing::warn;

/// From here on, float32 cannot hold every whole number.
const EXACT: f64 = (1 << 24) as f64;

/// `mean` and `deviation` are those of the training `rows`.
pub fn of_numbers(table: &Table, name: &str, rows: &[usize], slot: usize, [mean, deviation]: [f64; 2]) {
    let (source, values) = (table.source(), || rows.iter().map(|&row| table.row(row)[slot]));
    let is_named_as_id = name.ends_with("Id") || name.ends_with("ID") || name.to_lowercase().ends_with("_id");
    let mut seen = HashSet::new();
    if values().all(f32::is_nan) {
        warn!("column `{name}` of {source} has no value in any training row");
    } else if is_named_as_id && values().all(|value| value.fract() == 0.0 && seen.insert(value.to_bits())) {
        warn!(
            "column `{name}` of {source} looks like an id, but is an input; name it as `id`, or list it in `exclude`"
        );
    } else if mean.abs() > EXACT && mean.abs() / EXACT > deviation / 100.0 {
        warn!(
            "column `{name}` of {source} varies too little for its size to survive in float32; subtract about {mean:.3e} from it"
        );
    }
}

/// Categories or classes that differ only in letter case, or in what ends them.
pub fn of_labels(table: &Table, name: &str, labels: &[String]) {
    let mut seen = HashMap::new();
    let twins = labels.iter().find_map(|label| {
        Some((seen.insert(label.trim_end_matches(['.', ',']).to_lowercase(), label)?, label))
    });
    if let Some((one, other)) = twins {
        warn!("column `{name}` of {} has both `{one}` and `{other}`, which count as two", table.source());
    }
}
