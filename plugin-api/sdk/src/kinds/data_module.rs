//! Data modules: from files to batches.

use sconce_abi::{self as abi, Outcome, RSlice, RStr, RString, RVec};
use serde_json::Value;

use crate::boundary::{Exported, receive, wrap};
use crate::{Batch, BatchAddress, Dataset, Error, Handle, Result, Split, Tensors};

/// What comes of a batch that has been predicted.
#[non_exhaustive]
pub enum Sequel {
    /// These are its final outputs.
    Done(Tensors),
    /// The model must see this batch too, as when text is continued a token at a time.
    Again(Batch),
}

/// Reads data, splits it, and hands out batches by their address.
///
/// Keep fitted preprocessing in [`state`](Self::state). It is restored before [`setup`](Self::setup), which
/// must then use it and fit nothing afresh.
pub trait DataModule: Send + Sync + 'static {
    /// Reads what `splits` need. With no split, only the schema is wanted.
    fn setup(&mut self, splits: &[Split]) -> Result<Dataset>;

    /// The batch at `address`: a pure function of that and the seed. See [`crate::batching`].
    fn batch(&self, address: &BatchAddress) -> Result<Batch>;

    /// The user's ids of a batch's examples. With none, predictions are numbered from 0.
    fn ids(&self, address: &BatchAddress) -> Result<Vec<String>> {
        let _ = address;
        Ok(Vec::new())
    }

    /// Sees a batch to predict with the model's `outputs` for it, both on the CPU.
    fn follow(&self, batch: &Batch, outputs: Tensors) -> Result<Sequel> {
        let _ = batch;
        Ok(Sequel::Done(outputs))
    }

    /// Preprocesses records that are held in memory, as it would the rows of a file to predict.
    fn encode(&self, records: &[Value]) -> Result<Batch> {
        let _ = records;
        Err(Error::input("this data module cannot make a batch from records"))
    }

    lifecycle_methods!();
}

kind!(DataModule, "data-module", DataModule_TO, RwLock);

impl abi::DataModule for Exported<dyn DataModule> {
    fn setup(&self, splits: RStr<'_>) -> Outcome<RString> {
        self.write("setup", |this| {
            let dataset = this.setup(&serde_json::from_str::<Vec<Split>>(&splits)?)?;
            Ok(serde_json::to_string(&dataset)?.into())
        })
    }

    fn batch(&self, address: abi::BatchAddress) -> Outcome<abi::Batch> {
        self.read("batch", |this| Ok(this.batch(&BatchAddress::from_abi(address)?)?.0))
    }

    fn ids(&self, address: abi::BatchAddress) -> Outcome<RVec<RString>> {
        self.read("ids", |this| {
            Ok(this.ids(&BatchAddress::from_abi(address)?)?.into_iter().map(Into::into).collect())
        })
    }

    fn follow(&self, batch: &abi::Batch, outputs: RSlice<'_, abi::NamedTensor>) -> Outcome<abi::Sequel> {
        self.read("follow", |this| {
            Ok(match this.follow(wrap(batch), Tensors(outputs.to_rvec()))? {
                Sequel::Done(outputs) => abi::Sequel { batch: None.into(), outputs: outputs.0 },
                Sequel::Again(batch) => abi::Sequel { batch: Some(batch.0).into(), outputs: RVec::new() },
            })
        })
    }

    fn encode(&self, records: RStr<'_>) -> Outcome<abi::Batch> {
        self.read("encode", |this| Ok(this.encode(&serde_json::from_str::<Vec<Value>>(&records)?)?.0))
    }
}

/// The methods of [`DataModule`].
#[allow(missing_docs)]
impl Handle<dyn DataModule> {
    pub fn setup(&self, splits: &[Split]) -> Result<Dataset> {
        let dataset = receive(self.interface.setup(serde_json::to_string(splits)?.as_str().into()))?;
        Ok(serde_json::from_str(&dataset)?)
    }

    pub fn batch(&self, address: &BatchAddress) -> Result<Batch> {
        receive(self.interface.batch(address.to_abi())).map(Batch)
    }

    pub fn ids(&self, address: &BatchAddress) -> Result<Vec<String>> {
        Ok(receive(self.interface.ids(address.to_abi()))?.into_iter().map(Into::into).collect())
    }

    pub fn follow(&self, batch: &Batch, outputs: Tensors) -> Result<Sequel> {
        let abi::Sequel { batch, outputs } = receive(self.interface.follow(&batch.0, outputs.0.as_rslice()))?;
        Ok(batch.into_option().map_or(Sequel::Done(Tensors(outputs)), |batch| Sequel::Again(Batch(batch))))
    }

    pub fn encode(&self, records: &[Value]) -> Result<Batch> {
        receive(self.interface.encode(serde_json::to_string(records)?.as_str().into())).map(Batch)
    }
}
