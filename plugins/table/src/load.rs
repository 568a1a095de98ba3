//! Reads the files that the wanted splits need, and fits the preprocessing if there is none yet.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use sconce_data::{Table, Texts, Values};
use sconce_plugin::{Result, Split, Task, tracing};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::columns::Wanted;
use crate::features::{self, Encoder, Feature, Moments};
use crate::options::Options;
use crate::splits;
use crate::target::{self, Labels};

/// What is learned from the training rows, and kept in checkpoints.
#[derive(Clone, Deserialize, Serialize)]
pub struct Fitted {
    pub features: Vec<Feature>,
    pub task: Task,
    /// The options that it was fitted under.
    pub basis: Map<String, Value>,
}

/// One file, ready to be batched.
pub struct Source {
    pub table: Table,
    pub encoder: Encoder,
    /// Each row's class index or value; NaN for none. Empty if the target was not read.
    pub labels: Vec<f64>,
    id_column: Option<usize>,
}

impl Source {
    fn new(table: Table, labels: Vec<f64>, fitted: &Fitted, options: &Options) -> Result<Arc<Self>> {
        let names: Vec<_> = table.columns().iter().map(|column| &column.name).collect();
        let id_column = options.id_column(&names);
        Ok(Arc::new(Self { encoder: Encoder::new(&fitted.features, &table)?, table, labels, id_column }))
    }

    pub fn ids(&self) -> Option<&Texts> {
        match &self.table.columns()[self.id_column?].values {
            Values::Text(ids) => Some(ids),
            _ => None,
        }
    }
}

/// The file and the rows of each split.
pub type Parts = BTreeMap<Split, (Arc<Source>, Vec<usize>)>;

pub fn load(
    options: &Options,
    fitted: Option<Fitted>,
    wanted: &[Split],
    seed: u64,
) -> Result<(Fitted, Parts)> {
    if let Some(fitted) = fitted.as_ref().filter(|_| wanted.contains(&Split::Train)) {
        options.require_basis(&fitted.basis)?;
    }
    let mut others = separate_files(options);
    others.retain(|(split, ..)| wanted.contains(split));
    let needs_main = wanted
        .iter()
        .any(|split| *split != Split::Predict && others.iter().all(|(other, ..)| other != split));
    let (fitted, mut parts) = match fitted {
        Some(fitted) if !needs_main => {
            let parts = load_separate(&others, &fitted, options)?;
            (fitted, parts)
        }
        fitted => load_labelled(options, fitted, seed)?,
    };
    if wanted.contains(&Split::Predict) {
        let source = match (&options.predict_path, parts.get(&Split::Train)) {
            (None, Some((main, _))) => main.clone(),
            (path, _) => {
                let (key, path) =
                    path.as_ref().map_or(("path", &options.path), |path| ("predict_path", path));
                let plan = Wanted { options, features: Some(&fitted.features), target: false, split: false };
                let source = Source::new(read(key, path, &plan)?, Vec::new(), &fitted, options)?;
                if let (Some(id), None) = (&options.id, source.ids()) {
                    tracing::warn!(
                        "{} has no column `{id}`, so its rows are numbered from 0",
                        path.display()
                    );
                }
                source
            }
        };
        let rows = (0..source.table.rows()).collect();
        parts.insert(Split::Predict, (source, rows));
    }
    Ok((fitted, parts))
}

fn load_labelled(options: &Options, fitted: Option<Fitted>, seed: u64) -> Result<(Fitted, Parts)> {
    let features = fitted.as_ref().map(|fitted| fitted.features.as_slice());
    let main = read("path", &options.path, &Wanted { options, features, target: true, split: true })?;
    let others = separate_files(options);

    let mut task = match &fitted {
        Some(fitted) => fitted.task.clone(),
        None => {
            // A class may appear in a separate file alone, so all targets are read before the inputs are known.
            let targets = Wanted { options, features: Some(&[]), target: true, split: false };
            let tables =
                others.iter().map(|(_, key, path)| read(key, path, &targets)).collect::<Result<Vec<_>>>()?;
            let columns = [&main].into_iter().chain(&tables).map(|table| Labels::of(table, &options.target));
            target::infer(&columns.collect::<Result<Vec<_>>>()?, options)?
        }
    };
    if let (Task::Classification { classes }, None) = (&task, &fitted) {
        crate::doubts::of_labels(&main, &options.target, classes);
    }
    let labels = Labels::of(&main, &options.target)?.values(&task)?;
    let rows = splits::deal(&main, &labels, matches!(task, Task::Classification { .. }), options, seed)?;
    let fitted = match fitted {
        Some(fitted) => fitted,
        None => {
            if let Task::Regression { mean, scale } = &mut task {
                let mut moments = Moments::default();
                rows[0].iter().for_each(|&row| moments.add(labels[row]));
                let scaler = moments.scaler(options.standardize);
                (*mean, *scale) = (scaler.shift, scaler.scale);
            }
            Fitted {
                features: features::fit(&main, &rows[0], options.standardize)?,
                task,
                basis: options.basis(),
            }
        }
    };

    let main = Source::new(main, labels, &fitted, options)?;
    let mut parts: Parts =
        Split::ALL.into_iter().zip(rows).map(|(split, rows)| (split, (main.clone(), rows))).collect();
    parts.extend(load_separate(&others, &fitted, options)?);
    Ok((fitted, parts))
}

/// Each split that has a file of its own, with that file's option.
fn separate_files(options: &Options) -> Vec<(Split, &str, &Path)> {
    let files = [(Split::Val, "val_path", &options.val_path), (Split::Test, "test_path", &options.test_path)];
    files.into_iter().filter_map(|(split, key, path)| Some((split, key, path.as_deref()?))).collect()
}

fn load_separate(files: &[(Split, &str, &Path)], fitted: &Fitted, options: &Options) -> Result<Parts> {
    let mut parts = Parts::new();
    for &(split, key, path) in files {
        let table = read(
            key,
            path,
            &Wanted { options, features: Some(&fitted.features), target: true, split: false },
        )?;
        let labels = Labels::of(&table, &options.target)?.values(&fitted.task)?;
        let rows = (0..labels.len()).filter(|&row| !labels[row].is_nan()).collect();
        parts.insert(split, (Source::new(table, labels, fitted, options)?, rows));
    }
    Ok(parts)
}

/// Reads the file that the option `key` names.
fn read(key: &str, path: &Path, plan: &Wanted<'_>) -> Result<Table> {
    let table = sconce_data::read(path, &plan.options.dialect(), plan).map_err(|error| {
        if path.exists() {
            error
        } else {
            error.at_option(key).with_help(format!("if it has moved, pass `--set data.{key}=FILE`"))
        }
    })?;
    for note in table.notes() {
        tracing::info!("{}: {note}", table.source());
    }
    Ok(table)
}
