//! The model's inputs: fitted on the training rows, then applied to any table with the same columns.

use std::collections::HashMap;

use sconce_data::{Array, Table, Values, limits};
use sconce_plugin::{Error, Result, tracing};
use serde::{Deserialize, Serialize};

use crate::doubts;

#[derive(Clone, Deserialize, Serialize)]
pub struct Feature {
    pub name: String,
    pub encoding: Encoding,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encoding {
    /// With `flag_missing`, a second input says whether the value was missing.
    Number { scaler: Scaler, flag_missing: bool },
    /// One input for each label. A missing or unseen one sets none.
    OneHot(Vec<String>),
    /// `shape` is that of one row, with a scaler for each of its values.
    Array { shape: Vec<usize>, scalers: Vec<Scaler> },
}

/// Gives `(value - shift) / scale`, with `fill` in place of a missing value.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Scaler {
    pub shift: f64,
    pub scale: f64,
    fill: f64,
}

impl Scaler {
    #[inline]
    fn apply(&self, value: f32) -> f32 {
        let value = if value.is_nan() { self.fill } else { f64::from(value) };
        ((value - self.shift) / self.scale) as f32
    }
}

/// Sums taken around the first value, which keeps a small spread from drowning in a large mean.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    count: usize,
    origin: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        if value.is_nan() {
            return;
        }
        if self.count == 0 {
            self.origin = value;
        }
        self.count += 1;
        self.sum += value - self.origin;
        self.squares += (value - self.origin).powi(2);
    }

    /// By the population deviation. A constant is divided by 1.
    pub fn scaler(&self, standardize: bool) -> Scaler {
        let count = self.count.max(1) as f64;
        let (mean, deviation) =
            (self.origin + self.sum / count, (self.squares / count - (self.sum / count).powi(2)).sqrt());
        let scale = if standardize && deviation > 0.0 { deviation } else { 1.0 };
        Scaler { shift: if standardize { mean } else { 0.0 }, scale, fill: mean }
    }
}

impl Feature {
    pub fn width(&self) -> usize {
        match &self.encoding {
            Encoding::Number { flag_missing, .. } => 1 + usize::from(*flag_missing),
            Encoding::OneHot(labels) => labels.len(),
            Encoding::Array { scalers, .. } => scalers.len(),
        }
    }

    /// A name for each of its inputs; one for a whole array.
    pub fn fields(&self) -> Vec<String> {
        let name = &self.name;
        match &self.encoding {
            Encoding::Number { flag_missing: true, .. } => vec![name.clone(), format!("{name} is missing")],
            Encoding::OneHot(labels) => labels.iter().map(|label| format!("{name} is {label}")).collect(),
            _ => vec![name.clone()],
        }
    }

    /// How the column was read, for people.
    pub fn reading(&self) -> String {
        match &self.encoding {
            Encoding::Number { flag_missing: false, .. } => "numbers".to_owned(),
            Encoding::Number { .. } => "numbers, some missing".to_owned(),
            Encoding::OneHot(labels) => {
                format!("{} categories ({})", labels.len(), sconce_plugin::options::list(labels))
            }
            Encoding::Array { shape, .. } => format!("arrays of shape {shape:?}"),
        }
    }
}

/// The shape of one example: a lone array's own, or else all inputs in a row.
pub fn shape(features: &[Feature]) -> Vec<usize> {
    match features {
        [Feature { encoding: Encoding::Array { shape, .. }, .. }] => shape.clone(),
        _ => vec![features.iter().map(Feature::width).sum()],
    }
}

/// Fits every input column of `table` on its `rows`.
pub fn fit(table: &Table, rows: &[usize], standardize: bool) -> Result<Vec<Feature>> {
    let mut moments = vec![Moments::default(); table.row(0).len()];
    for &row in rows {
        moments.iter_mut().zip(table.row(row)).for_each(|(moments, &value)| moments.add(value.into()));
    }
    let mut features = Vec::new();
    for column in table.columns() {
        let encoding = match &column.values {
            &Values::Numbers { slot } => {
                let Scaler { shift: mean, scale, .. } = moments[slot].scaler(true);
                doubts::of_numbers(table, &column.name, rows, slot, [mean, scale]);
                Encoding::Number {
                    scaler: moments[slot].scaler(standardize),
                    flag_missing: moments[slot].count < rows.len(),
                }
            }
            Values::Categories { slot, labels } => {
                let mut seen = vec![false; labels.len()];
                let codes = rows.iter().map(|&row| table.row(row)[*slot]).filter(|code| !code.is_nan());
                codes.for_each(|code| seen[code as usize] = true);
                let mut labels: Vec<_> = labels
                    .iter()
                    .zip(seen)
                    .filter(|(_, seen)| *seen)
                    .map(|(label, _)| label.clone())
                    .collect();
                labels.sort();
                doubts::of_labels(table, &column.name, &labels);
                Encoding::OneHot(labels)
            }
            Values::Array(array) => {
                let (mut values, mut moments) =
                    (vec![0.0; array.width()], vec![Moments::default(); array.width()]);
                for &row in rows {
                    read_finite(table, &column.name, array, row, &mut values)?;
                    moments.iter_mut().zip(&values).for_each(|(moments, &value)| moments.add(value.into()));
                }
                let scalers = moments.iter().map(|moments| moments.scaler(standardize)).collect();
                Encoding::Array { shape: array.shape()[1..].to_vec(), scalers }
            }
            _ => continue,
        };
        features.push(Feature { name: column.name.clone(), encoding });
    }
    match features.iter().map(Feature::width).sum() {
        0 => Err(Error::input(format!("{} has no column to learn from", table.source()))),
        width if width > limits::COLUMNS => Err(Error::input(format!(
            "{} makes {width} inputs, and the limit is {}",
            table.source(),
            limits::COLUMNS
        ))),
        _ => Ok(features),
    }
}

fn read_finite(table: &Table, name: &str, array: &Array, row: usize, values: &mut [f32]) -> Result<()> {
    array.read_row(row, values);
    match values.iter().position(|value| value.is_infinite()) {
        Some(index) => {
            Err(Error::input(format!("{}: value {index} is infinite in float32", table.place(row, name))))
        }
        None => Ok(()),
    }
}

/// Fitted features, tied to the columns of one table.
pub struct Encoder {
    parts: Vec<Part>,
    width: usize,
}

enum Part {
    /// Neighbouring columns of numbers with no flag, which is the usual table, and vectorises.
    Run {
        first_slot: usize,
        scalers: Vec<Scaler>,
    },
    Number {
        slot: usize,
        scaler: Scaler,
        flag_missing: bool,
    },
    /// `inputs` maps the table's own codes to the fitted ones.
    OneHot {
        slot: usize,
        inputs: Vec<Option<usize>>,
        width: usize,
    },
    Array {
        name: String,
        array: Array,
        scalers: Vec<Scaler>,
    },
}

impl Encoder {
    /// Warns of values that training never saw.
    pub fn new(features: &[Feature], table: &Table) -> Result<Self> {
        let source = table.source();
        let columns: HashMap<_, _> =
            table.columns().iter().map(|column| (column.name.as_str(), column)).collect();
        let count = |slot: usize, test: &dyn Fn(f32) -> bool| {
            (0..table.rows()).filter(|&row| test(table.row(row)[slot])).count()
        };
        let mut gaps = vec![0usize; table.row(0).len()];
        for row in 0..table.rows() {
            gaps.iter_mut()
                .zip(table.row(row))
                .for_each(|(gaps, value)| *gaps += usize::from(value.is_nan()));
        }

        let part = |feature: &Feature| {
            let name = &feature.name;
            let column = columns.get(name.as_str()).copied().or_else(|| table.column(name));
            match (&feature.encoding, column.map(|column| &column.values)) {
                (&Encoding::Number { scaler, flag_missing }, Some(&Values::Numbers { slot })) => {
                    if gaps[slot] > 0 && !flag_missing {
                        let gaps = gaps[slot];
                        tracing::warn!(
                            "{gaps} rows of {source} have no `{name}`, and get its mean in training"
                        );
                    }
                    Ok(Part::Number { slot, scaler, flag_missing })
                }
                (Encoding::OneHot(known), Some(Values::Categories { slot, labels })) => {
                    let inputs: Vec<_> = labels.iter().map(|label| known.binary_search(label).ok()).collect();
                    if let Some(first) = inputs.iter().position(Option::is_none) {
                        let rows = count(*slot, &|code| !code.is_nan() && inputs[code as usize].is_none());
                        tracing::warn!(
                            "{rows} rows of {source} have a `{name}` that training never saw, such as `{}`; it counts \
                             as none of the known ones",
                            labels[first]
                        );
                    }
                    Ok(Part::OneHot { slot: *slot, inputs, width: known.len() })
                }
                (Encoding::Array { shape, scalers }, Some(Values::Array(array)))
                    if array.shape()[1..] == **shape || array.shape()[1..] == [scalers.len()] =>
                {
                    Ok(Part::Array { name: name.clone(), array: array.clone(), scalers: scalers.clone() })
                }
                _ => Err(Error::input(format!(
                    "`{name}` in {source} is not what it was in training: {}",
                    feature.reading()
                ))),
            }
        };
        let mut parts = Vec::new();
        for part in features.iter().map(part) {
            match (part?, parts.last_mut()) {
                (
                    Part::Number { slot, scaler, flag_missing: false },
                    Some(Part::Run { first_slot, scalers }),
                ) if slot == *first_slot + scalers.len() => {
                    scalers.push(scaler);
                }
                (Part::Number { slot, scaler, flag_missing: false }, _) => {
                    parts.push(Part::Run { first_slot: slot, scalers: vec![scaler] });
                }
                (other, _) => parts.push(other),
            }
        }
        Ok(Self { parts, width: features.iter().map(Feature::width).sum() })
    }

    /// The inputs of `rows`, one after another.
    pub fn encode(&self, table: &Table, rows: &[usize]) -> Result<Vec<f32>> {
        let mut inputs = vec![0.0; rows.len() * self.width];
        for (&row, inputs) in rows.iter().zip(inputs.chunks_exact_mut(self.width)) {
            let (cells, mut at) = (table.row(row), 0);
            for part in &self.parts {
                match part {
                    Part::Run { first_slot, scalers } => {
                        let pairs = inputs[at..].iter_mut().zip(&cells[*first_slot..]);
                        pairs.zip(scalers).for_each(|((input, cell), scaler)| *input = scaler.apply(*cell));
                        at += scalers.len();
                    }
                    Part::Number { slot, scaler, flag_missing } => {
                        inputs[at] = scaler.apply(cells[*slot]);
                        if *flag_missing {
                            inputs[at + 1] = f32::from(cells[*slot].is_nan());
                        }
                        at += 1 + usize::from(*flag_missing);
                    }
                    Part::OneHot { slot, inputs: known, width } => {
                        if let Some(input) = Some(cells[*slot])
                            .filter(|code| !code.is_nan())
                            .and_then(|code| known[code as usize])
                        {
                            inputs[at + input] = 1.0;
                        }
                        at += width;
                    }
                    Part::Array { name, array, scalers } => {
                        let values = &mut inputs[at..at + scalers.len()];
                        read_finite(table, name, array, row, values)?;
                        values
                            .iter_mut()
                            .zip(scalers)
                            .for_each(|(value, scaler)| *value = scaler.apply(*value));
                        at += scalers.len();
                    }
                }
            }
        }
        Ok(inputs)
    }
}
