//! Batches that a program makes itself.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError};

use sconce_plugin::batching::Batching;
use sconce_plugin::random::derive;
use sconce_plugin::{
    Batch, BatchAddress, DataModule, Dataset, Error, Result, Schema, Split, Task, Tensor, Tensors,
};

use serde::{Deserialize, Serialize};

use crate::ranks::{file_under, filed_under};

type Load = dyn Fn(&[usize], u64) -> Result<Tensors> + Send;

/// A length, and a function from the indices of examples and a seed to their batch.
///
/// Sconce chooses the indices, so a run resumes and splits among ranks exactly. The function must depend on
/// nothing but its arguments, and give tensors with one row for each index, or none to skip them.
#[derive(Clone)]
pub struct Loader {
    len: usize,
    batch_size: usize,
    shuffle: Option<bool>,
    /// Behind a lock so that the function may hold tch's tensors, which are not `Sync`.
    load: Arc<Mutex<Load>>,
    /// What it takes its rows from, if it was made of tensors. Those can travel to another process.
    tensors: Option<Tensors>,
}

impl Loader {
    /// `len` examples, in batches of `batch_size` over all ranks.
    pub fn new(
        len: usize,
        batch_size: usize,
        load: impl Fn(&[usize], u64) -> Result<Tensors> + Send + 'static,
    ) -> Self {
        Self { len, batch_size, shuffle: None, load: Arc::new(Mutex::new(load)), tensors: None }
    }

    /// The rows of contiguous CPU tensors, which must all have as many.
    pub fn from_tensors(tensors: Tensors, batch_size: usize) -> Result<Self> {
        let len = rows_of(&tensors)?;
        tensors.iter().try_for_each(|(_, tensor)| tensor.bytes().map(drop))?;
        let whole = Some(tensors.clone());
        let load = move |indices: &[usize], _| {
            let mut batch = tensors.clone();
            batch.try_map(|tensor| select(tensor, indices)).map(|()| batch)
        };
        Ok(Self { tensors: whole, ..Self::new(len, batch_size, load) })
    }

    /// Whether each epoch has another order. By default, only for training.
    #[must_use]
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle: Some(shuffle), ..self }
    }

    fn load(&self, indices: &[usize], seed: u64) -> Result<Tensors> {
        let tensors = self.load.lock().unwrap_or_else(PoisonError::into_inner)(indices, seed)?;
        if tensors.is_empty() {
            return Ok(tensors);
        }
        match rows_of(&tensors)? {
            rows if rows == indices.len() => Ok(tensors),
            rows => Err(Error::input(format!("a loader gave {rows} rows for {} indices", indices.len()))),
        }
    }
}

/// The length that the first dimensions of all the tensors share.
pub(super) fn rows_of(tensors: &Tensors) -> Result<usize> {
    let mut lengths = tensors.iter().map(|(_, tensor)| tensor.shape().first().copied());
    let first = lengths.next().flatten().filter(|first| lengths.all(|other| other == Some(*first)));
    first.ok_or_else(|| {
        Error::input(format!("a batch needs tensors with one row for each example, not {tensors:?}"))
    })
}

fn select(tensor: &Tensor, rows: &[usize]) -> Result<Tensor> {
    let (mut shape, bytes) = (tensor.shape(), tensor.bytes()?);
    let width = bytes.len() / shape[0].max(1);
    shape[0] = rows.len();
    let chosen: Vec<_> = rows.iter().map(|row| &bytes[row * width..][..width]).collect();
    Tensor::from_memory(chosen.concat(), tensor.dtype()?, &shape)
}

/// A loader for each split that there is.
#[derive(Clone, Default)]
pub struct Loaders {
    by_split: BTreeMap<Split, Loader>,
    task: Task,
}

impl Loaders {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// What `fit` trains on.
    #[must_use]
    pub fn train(self, loader: Loader) -> Self {
        self.with(Split::Train, loader)
    }

    /// What `fit` and `validate` score.
    #[must_use]
    pub fn val(self, loader: Loader) -> Self {
        self.with(Split::Val, loader)
    }

    /// What `test` scores.
    #[must_use]
    pub fn test(self, loader: Loader) -> Self {
        self.with(Split::Test, loader)
    }

    /// What `predict` predicts.
    #[must_use]
    pub fn predict(self, loader: Loader) -> Self {
        self.with(Split::Predict, loader)
    }

    /// Says what `y` is, which a model that is chosen by name needs to know.
    #[must_use]
    pub fn task(self, task: Task) -> Self {
        Self { task, ..self }
    }

    fn with(mut self, split: Split, loader: Loader) -> Self {
        self.by_split.insert(split, loader);
        self
    }
}

/// Loaders of tensors, without those: each one's split, batch size and choice of shuffling.
#[derive(Deserialize, Serialize)]
pub struct PackedLoaders(Vec<(Split, usize, Option<bool>)>, Task);

impl Loaders {
    /// Nothing if one of them is a function.
    pub(super) fn pack(&self, tensors: &mut Tensors) -> Option<PackedLoaders> {
        let pack = |(split, loader): (&Split, &Loader)| {
            file_under(tensors, &split.to_string(), loader.tensors.as_ref()?);
            Some((*split, loader.batch_size, loader.shuffle))
        };
        Some(PackedLoaders(self.by_split.iter().map(pack).collect::<Option<_>>()?, self.task.clone()))
    }

    pub(super) fn unpack(PackedLoaders(loaders, task): PackedLoaders, tensors: &Tensors) -> Result<Self> {
        let unpack = |(split, batch_size, shuffle): (Split, usize, Option<bool>)| {
            Ok((
                split,
                Loader {
                    shuffle,
                    ..Loader::from_tensors(filed_under(tensors, &split.to_string()), batch_size)?
                },
            ))
        };
        Ok(Self { by_split: loaders.into_iter().map(unpack).collect::<Result<_>>()?, task })
    }
}

/// Loaders as a data module.
pub(super) struct Module {
    loaders: Loaders,
    seed: u64,
    batching: BTreeMap<Split, Batching>,
}

impl Module {
    pub fn new(loaders: Loaders, seed: u64) -> Self {
        Self { loaders, seed, batching: BTreeMap::new() }
    }
}

impl DataModule for Module {
    fn setup(&mut self, splits: &[Split]) -> Result<Dataset> {
        let wanted = || self.loaders.by_split.iter().filter(|(split, _)| splits.contains(split));
        let mut schema = Schema::new(self.loaders.task.clone());
        if let Some((_, loader)) = wanted().find(|(_, loader)| loader.len > 0) {
            for (name, tensor) in loader.load(&[0], self.seed)?.iter().filter(|(name, _)| *name != "y") {
                schema = schema.with_input(name, &tensor.shape()[1..], tensor.dtype()?);
            }
        }
        let mut dataset = Dataset::new(schema);
        for (&split, loader) in wanted() {
            let batch_size = NonZeroUsize::new(loader.batch_size)
                .ok_or_else(|| Error::input(format!("the batch size of the {split} loader is 0")))?;
            let batching = Batching::new(loader.len, batch_size);
            let shuffles = loader.shuffle.unwrap_or(split == Split::Train) && split != Split::Predict;
            dataset.splits.insert(split, batching.size());
            dataset.fingerprint += &format!("{split}: {} by {batch_size}; ", loader.len);
            self.batching.insert(split, if shuffles { batching.shuffled(self.seed) } else { batching });
        }
        Ok(dataset)
    }

    fn batch(&self, address: &BatchAddress) -> Result<Batch> {
        let found = self.loaders.by_split.get(&address.split).zip(self.batching.get(&address.split));
        let (loader, batching) =
            found.ok_or_else(|| Error::input(format!("there is no {} loader", address.split)))?;
        let whole = batching.examples(address)?;
        let part = &whole[address.share(whole.len())];
        let seed = derive(self.seed, "loader", &[address.split as u64, address.epoch, address.index as u64]);
        let tensors = if part.is_empty() { Tensors::new() } else { loader.load(part, seed)? };
        let len = if tensors.is_empty() { 0 } else { part.len() };
        Ok(Batch::new(tensors, len).weighted(len as f64, whole.len() as f64))
    }
}
