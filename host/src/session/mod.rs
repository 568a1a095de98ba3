//! A model on its device, with its data: what training, scoring and predicting all start from.

pub mod assembly;
mod job;
mod weights;

use assembly::Assembly;
pub use job::Job;
use sconce_plugin::{
    Accelerator, Batch, BatchAddress, DataModule, Dataset, Declaration, Error, Handle, Init, Model,
    Parameter, Result, Sampler, Split, Strategy, Tensor, Tensors,
};

use crate::checkpoint::Snapshot;
use crate::metrics::{Metrics, Totals};

pub struct Session {
    pub assembly: Assembly,
    pub accelerator: Handle<dyn Accelerator>,
    pub strategy: Handle<dyn Strategy>,
    pub data: Handle<dyn DataModule>,
    pub dataset: Dataset,
    pub declarations: Vec<Declaration>,
    pub parameters: Vec<Parameter>,
    has_given_weights: bool,
}

impl Session {
    pub fn open(mut assembly: Assembly, splits: &[Split], start: Option<&Snapshot>) -> Result<Self> {
        let accelerator = assembly.make::<dyn Accelerator>("accelerator")?;
        let strategy = assembly.make::<dyn Strategy>("strategy")?;
        accelerator.activate(0, 1).map_err(|error| assembly.blame("accelerator", error))?;
        let (data, dataset) = open_data(&mut assembly, splits, start)?;
        let model = assembly.make::<dyn Model>("model")?;

        let trainer = &assembly.resolved.trainer;
        let blame = |error| assembly.blame("trainer", error);
        let mut declarations = model.parameters()?;
        weights::freeze(&mut declarations, &trainer.freeze).map_err(blame)?;
        let given = match (start, &trainer.init_from) {
            (Some(start), _) => weights::fit(start, &declarations, &[])?,
            (None, Some(path)) => {
                let source = Snapshot::open(path).map_err(|error| blame(error.at_option("init_from")))?;
                weights::fit(&source, &declarations, &trainer.init_skip).map_err(|error| {
                    match error.option_key() {
                        Some(_) => blame(error),
                        None => error.with_help("`trainer.init_skip` takes patterns of tensors to pass over"),
                    }
                })?
            }
            (None, None) if trainer.init_skip.is_empty() => Vec::new(),
            (None, None) => return Err(blame(Error::option("init_skip", "`init_skip` needs `init_from`"))),
        };
        let has_given_weights =
            !given.is_empty() || declarations.iter().all(|declared| declared.init == Init::FromModel);
        let replaced = declarations.iter_mut().zip(&given).filter(|(_, given)| given.is_some());
        replaced.for_each(|(declared, _)| declared.init = Init::Constant(0.0));

        let parameters =
            strategy.prepare(&model, &declarations).map_err(|error| assembly.blame("strategy", error))?;
        ["accelerator", "strategy", "model"]
            .into_iter()
            .try_for_each(|section| assembly.restore(section, start))?;
        let session = Self {
            assembly,
            accelerator,
            strategy,
            data,
            dataset,
            declarations,
            parameters,
            has_given_weights,
        };
        session.overwrite(&given).map(|()| session)
    }

    /// Replaces all the weights with those of `snapshot`.
    pub fn load(&self, snapshot: &Snapshot) -> Result<()> {
        self.overwrite(&weights::fit(snapshot, &self.declarations, &[])?)?;
        self.assembly.restore("model", Some(snapshot))
    }

    fn overwrite(&self, given: &[Option<Tensor>]) -> Result<()> {
        for (given, parameter) in given.iter().zip(&self.parameters) {
            given.iter().try_for_each(|given| self.accelerator.copy(given, parameter.value()))?;
        }
        Ok(())
    }

    /// The weights and every component's state, on the CPU. What is there already is shared, not copied.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let to_host = |tensor: &Tensor| self.accelerator.to_host(tensor);
        let mut weights: Tensors = self
            .parameters
            .iter()
            .map(|parameter| (parameter.name().to_owned(), parameter.value().clone()))
            .collect();
        weights.try_map(to_host)?;
        let mut snapshot =
            Snapshot { source: "the trainer's state".to_owned(), weights, states: [].into(), record: None };
        for part in &self.assembly.parts {
            if let Some(mut state) = part.component.state()? {
                state.tensors.try_map(to_host)?;
                snapshot.states.insert(part.key.clone(), (part.component.name().to_owned(), state));
            }
        }
        Ok(snapshot)
    }

    /// The batches of a split that the trainer's limits allow.
    pub fn batches(&self, split: Split) -> Result<usize> {
        let limited = self.assembly.resolved.trainer.batches(split, self.dataset.size(split).batches);
        limited.map_err(|error| self.assembly.blame("trainer", error))
    }

    /// As [`batches`](Self::batches), for work that makes no sense on none.
    pub fn some_batches(&self, split: Split) -> Result<usize> {
        match self.batches(split)? {
            0 if self.dataset.size(split).batches == 0 => {
                Err(Error::input(format!("the data has no {split} examples")))
            }
            0 => {
                let key = format!("trainer.limit_{split}_batches");
                Err(self.assembly.resolved.config.fault(&key, format!("`{key}` leaves no batch")))
            }
            batches => Ok(batches),
        }
    }

    /// A batch, on the device.
    pub fn batch(&self, address: &BatchAddress) -> Result<Batch> {
        self.to_device(self.data.batch(address).map_err(|error| self.assembly.blame("data", error))?)
    }

    pub fn to_device(&self, batch: Batch) -> Result<Batch> {
        batch.try_map(|tensor| self.accelerator.to_device(tensor))
    }

    /// Scores a split, unless `gives_up`, which is asked between batches, says to stop.
    pub fn score(&self, split: Split, gives_up: impl Fn() -> bool) -> Result<Option<Metrics>> {
        let mut totals = Totals::default();
        for index in 0..self.some_batches(split)? {
            if gives_up() {
                return Ok(None);
            }
            let batch = self.batch(&BatchAddress::new(split, 0, index))?;
            self.accelerator.seed(sconce_plugin::random::derive(
                self.assembly.facts.seed,
                "score",
                &[index as u64],
            ))?;
            totals.add(&self.strategy.evaluate(&batch)?, batch.len(), &self.accelerator)?;
        }
        let mut metrics = totals.metrics(split);
        metrics.insert(format!("{split}_count"), totals.examples() as f64);
        Ok(Some(metrics))
    }

    /// The model's outputs for a batch, on the CPU.
    pub fn outputs(&self, batch: &Batch) -> Result<Tensors> {
        let mut outputs = self.strategy.predict(batch)?;
        outputs.try_map(|tensor| self.accelerator.to_host(tensor))?;
        if let Some((name, tensor)) =
            outputs.iter().find(|(_, tensor)| tensor.shape().first() != Some(&batch.len()))
        {
            return Err(Error::failure(format!(
                "the model's output `{name}` is {tensor:?}, for {} examples",
                batch.len()
            )));
        }
        Ok(outputs)
    }
}

/// Makes the samplers and the data module, and reads what `splits` need.
pub fn open_data(
    assembly: &mut Assembly,
    splits: &[Split],
    start: Option<&Snapshot>,
) -> Result<(Handle<dyn DataModule>, Dataset)> {
    for section in ["sampler", "eval_sampler"] {
        assembly.make_optional::<dyn Sampler>(section)?;
        assembly.restore(section, start)?;
    }
    let data = assembly.make::<dyn DataModule>("data")?;
    assembly.restore("data", start)?;
    let mut dataset = data.setup(splits).map_err(|error| assembly.blame("data", error))?;
    // Outside training, data that says nothing of its task is taken to have the one that was trained for.
    if let Some(record) = start.and_then(|start| start.record.as_ref())
        && dataset.schema.task == Default::default()
        && !splits.contains(&Split::Train)
    {
        dataset.schema = record.schema.clone();
    }
    assembly.facts.schema = Some(dataset.schema.clone());
    Ok((data, dataset))
}
