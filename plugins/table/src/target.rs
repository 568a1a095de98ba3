//! The target column: its task, its classes and their weights.

use std::collections::{HashMap, HashSet};

use sconce_data::{Table, Texts, Values, limits};
use sconce_plugin::options::{require, suggest};
use sconce_plugin::{Error, Result, Task};

use crate::options::{ClassWeight, Options, TaskName};

/// Whole numbers with no more values than this are taken for classes, whatever they are.
const FEW_CLASSES: usize = 20;

/// The target column of one table.
pub struct Labels<'a> {
    table: &'a Table,
    name: &'a str,
    texts: &'a Texts,
}

/// What makes two labels one class: `1` and `1.0` are, and so are `true` and `TRUE`.
#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Number(u64),
    Text(&'a str),
}

impl<'a> Labels<'a> {
    pub fn of(table: &'a Table, name: &'a str) -> Result<Self> {
        match table.column(name).map(|column| &column.values) {
            Some(Values::Text(texts)) => Ok(Self { table, name, texts }),
            _ => Err(Error::option("target", format!("{} has no column `{name}`", table.source()))),
        }
    }

    /// Each labelled row, with its label.
    fn iter(&self) -> impl Iterator<Item = (usize, &'a str)> {
        self.texts.iter().enumerate().filter(|(_, text)| !self.table.is_missing(text))
    }

    fn key<'t>(&self, text: &'t str) -> Key<'t> {
        // Zeros in front, or more digits than a double holds, make a code and not a number.
        let is_code = text.len() > 15 || matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]);
        match self.table.number(text) {
            Some(number) if !is_code => Key::Number((number + 0.0).to_bits()),
            _ => Key::Text(
                ["true", "false"].into_iter().find(|word| text.eq_ignore_ascii_case(word)).unwrap_or(text),
            ),
        }
    }

    fn not_a_number(&self, row: usize) -> Error {
        Error::input(format!(
            "{}: `{}` is not a number",
            self.table.place(row, self.name),
            self.texts.get(row)
        ))
        .with_help(
            "correct the cell, or set `decimal`; if the labels are names, set `task = \"classification\"`",
        )
    }

    /// Each row's class index or value; NaN where it has no label.
    pub fn values(&self, task: &Task) -> Result<Vec<f64>> {
        let mut values = vec![f64::NAN; self.table.rows()];
        let Task::Classification { classes } = task else {
            for (row, text) in self.iter() {
                let number = self.table.number(text).filter(|&number| (number as f32).is_finite());
                values[row] = number.ok_or_else(|| self.not_a_number(row))?;
            }
            return Ok(values);
        };
        let indices: HashMap<_, _> =
            classes.iter().enumerate().map(|(index, class)| (self.key(class), index)).collect();
        for (row, text) in self.iter() {
            values[row] = *indices.get(&self.key(text)).ok_or_else(|| {
                Error::input(format!("{}: the model has no class `{text}`", self.table.place(row, self.name)))
                    .with_help(suggest(text, classes))
            })? as f64;
        }
        Ok(values)
    }
}

/// The task that the labels of all files show. A regression's scale is left to be fitted.
pub fn infer(columns: &[Labels<'_>], options: &Options) -> Result<Task> {
    let regression = Task::Regression { mean: 0.0, scale: 1.0 };
    if options.task == Some(TaskName::Regression) {
        return Ok(regression);
    }
    let (mut seen, mut classes) = (HashSet::new(), Vec::new());
    let (mut labelled, mut numbers, mut first_word) = (0, 0, None);
    for labels in columns {
        for (row, text) in labels.iter() {
            let number = labels.table.number(text);
            (labelled, numbers) = (labelled + 1, numbers + usize::from(number.is_some()));
            first_word = first_word.or(number.is_none().then_some((labels, row)));
            if classes.len() <= limits::CATEGORIES && seen.insert(labels.key(text)) {
                classes.push((number, text));
            }
        }
    }
    if options.task.is_none() && labelled > 0 {
        let marked = |text: &str| text.chars().all(|c| c.is_ascii_digit() || ".,-%$ ".contains(c));
        match first_word {
            Some((labels, row))
                if 2 * numbers > labelled
                    || (classes.len() > FEW_CLASSES && marked(labels.texts.get(row))) =>
            {
                return Err(labels.not_a_number(row));
            }
            None if !look_like_classes(&classes, labelled) => return Ok(regression),
            _ => {}
        }
    }

    let name = &options.target;
    if classes.len() < 2 {
        let found =
            classes.first().map_or("no label".to_owned(), |(_, text)| format!("only the label `{text}`"));
        return Err(Error::option(
            "target",
            format!("the target `{name}` has {found}, so there is nothing to learn"),
        ));
    }
    if classes.len() > limits::CATEGORIES {
        let limit = limits::CATEGORIES;
        return Err(Error::option(
            "target",
            format!("the target `{name}` has over {limit} classes, which is the limit"),
        ));
    }
    let value = |number: Option<f64>| number.unwrap_or(f64::INFINITY);
    classes.sort_by(|one, other| value(one.0).total_cmp(&value(other.0)).then(one.1.cmp(other.1)));
    Ok(Task::Classification { classes: classes.into_iter().map(|(_, text)| text.to_owned()).collect() })
}

/// Whole numbers that repeat, and are few or count up from 0 or 1 without a gap.
fn look_like_classes(classes: &[(Option<f64>, &str)], labelled: usize) -> bool {
    let numbers = || classes.iter().filter_map(|(number, _)| *number);
    let (low, high) = (numbers().fold(f64::INFINITY, f64::min), numbers().fold(f64::NEG_INFINITY, f64::max));
    let counted = (low == 0.0 || low == 1.0) && high - low + 1.0 == classes.len() as f64;
    numbers().all(|number| number.fract() == 0.0)
        && (classes.len() <= 2
            || (2 * classes.len() <= labelled && (classes.len() <= FEW_CLASSES || counted)))
}

/// The weight of each class, given the class of each training row.
pub fn class_weights(
    choice: &ClassWeight,
    task: &Task,
    training: impl Iterator<Item = f64>,
) -> Result<Vec<f32>> {
    let Task::Classification { classes } = task else {
        return Err(Error::option(
            "class_weight",
            "`class_weight` needs classes, but the task is regression",
        ));
    };
    let ClassWeight::ByLabel(by_label) = choice else {
        let mut counts = vec![0usize; classes.len()];
        training.for_each(|class| counts[class as usize] += 1);
        let even =
            counts.iter().sum::<usize>() as f32 / counts.iter().filter(|&&count| count > 0).count() as f32;
        return Ok(counts
            .into_iter()
            .map(|count| if count == 0 { 1.0 } else { even / count as f32 })
            .collect());
    };
    let mut weights = vec![1.0; classes.len()];
    for (label, &weight) in by_label {
        let key = format!("class_weight.{label}");
        let class = classes.iter().position(|class| class == label).ok_or_else(|| {
            Error::option(&key, format!("there is no class `{label}`")).with_help(suggest(label, classes))
        })?;
        require((weight as f32).is_normal() && weight > 0.0, &key, "above 0", weight)?;
        weights[class] = weight as f32;
    }
    Ok(weights)
}
