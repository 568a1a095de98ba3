//! Scores batches in memory, for use inside a service.

use std::path::{Path, PathBuf};

use sconce_plugin::internal::abi;
use sconce_plugin::{Batch, Error, Model, Result, Schema, Tensors};
use serde::Serialize;
use serde_json::Value;

use super::loader::rows_of;
use super::{Data, Loaders, own};
use crate::config::defaults;
use crate::logs;
use crate::predict::rows::Layout;
use crate::session::{Job, Session};

/// A trained model with its preprocessing. It reads no data file, and threads may share it.
pub struct Predictor(Session);

/// The choices to make before a [`Predictor`] is loaded.
pub struct PredictorBuilder {
    run: PathBuf,
    checkpoint: Option<PathBuf>,
    plugin_path: Vec<PathBuf>,
    settings: Vec<(String, serde_json::Result<Value>)>,
    model: Option<abi::ComponentRef>,
    data: Option<Data>,
}

impl Predictor {
    /// Loads a run folder's best checkpoint, or one checkpoint folder.
    pub fn load(run: impl AsRef<Path>) -> Result<Self> {
        Self::builder(run).load()
    }

    /// As [`load`](Self::load), with choices.
    pub fn builder(run: impl AsRef<Path>) -> PredictorBuilder {
        let (run, plugin_path, settings) = (run.as_ref().to_owned(), Vec::new(), Vec::new());
        PredictorBuilder { run, checkpoint: None, plugin_path, settings, model: None, data: None }
    }

    /// The inputs that the model takes, and what it predicts.
    pub fn schema(&self) -> &Schema {
        &self.0.dataset.schema
    }

    /// The model's named outputs for inputs that are already preprocessed, with one row for each example.
    pub fn predict(&self, inputs: Tensors) -> Result<Tensors> {
        let len = rows_of(&inputs)?;
        for (name, expected) in &self.schema().inputs {
            let given =
                inputs.get(name).map_err(|_| Error::input(format!("the model needs an input `{name}`")))?;
            if given.dtype()? != expected.dtype || given.shape().len() != expected.shape.len() + 1 {
                let (dtype, shape) = (expected.dtype, &expected.shape);
                return Err(Error::input(format!(
                    "`{name}` is {given:?}, but each example must be {dtype} of shape {shape:?}"
                )));
            }
        }
        self.0.outputs(Batch::new(inputs, len))
    }

    /// Preprocesses records, each an object from column names to cells, and predicts them.
    ///
    /// Each result has the fields of a row of `sconce predict`, without the `id`.
    pub fn predict_records(&self, records: &[Value]) -> Result<Vec<Value>> {
        if records.is_empty() {
            return Ok(Vec::new());
        }
        let _logger = logs::fallback();
        let outputs = self.0.outputs(self.0.data.encode(records)?)?;
        let rows = Layout::new(&self.0.dataset, None).rows(None, &outputs)?;
        Ok((0..rows.len()).map(|row| rows.json(row)).collect())
    }
}

impl PredictorBuilder {
    /// `best`, `last`, or the path of a checkpoint or a safetensors file.
    #[must_use]
    pub fn checkpoint(self, checkpoint: impl Into<PathBuf>) -> Self {
        Self { checkpoint: Some(checkpoint.into()), ..self }
    }

    /// The model, for a run that trained one of the program's own. It is given the run's weights.
    #[must_use]
    pub fn model(self, model: impl Model) -> Self {
        Self { model: Some(own::<dyn Model>(Box::new(model))), ..self }
    }

    /// The data module, for a run that had one of the program's own, if records are to be predicted.
    #[must_use]
    pub fn data(self, data: impl Into<Data>) -> Self {
        Self { data: Some(data.into()), ..self }
    }

    /// Searches a folder for plugins, before the usual places.
    #[must_use]
    pub fn plugin_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.plugin_path.push(folder.into());
        self
    }

    /// Overrides a key of the run's config, such as `accelerator.threads`.
    #[must_use]
    pub fn set(mut self, key: &str, value: impl Serialize) -> Self {
        self.settings.push((key.to_owned(), serde_json::to_value(value)));
        self
    }

    /// Loads the plugins and the weights.
    pub fn load(self) -> Result<Predictor> {
        let _logger = logs::fallback();
        let mut job =
            Job { plugin_path: self.plugin_path, ..Job::from_run(&self.run, self.checkpoint.as_deref())? };
        for (key, value) in self.settings {
            job.config.set(&key, value?)?;
        }
        self.model.into_iter().try_for_each(|model| job.adopt("model", model))?;
        let had_own_data = job.config.name_of("data")? == defaults::OWN;
        let data = self
            .data
            .unwrap_or_else(|| if had_own_data { Loaders::new().into() } else { Data::from_config() });
        data.hand_to(&mut job)?;
        job.open_alone().map(Predictor)
    }
}
