//! Cuts the tokens into splits, and each split into windows that do not overlap.

use std::collections::BTreeMap;
use std::ops::Range;

use sconce_plugin::batching::Batching;
use sconce_plugin::random::{Random, derive};
use sconce_plugin::{Batch, BatchAddress, DType, Error, Result, Split, SplitSize, Tensor, Tensors};

use crate::options::Options;

pub struct Windows {
    tokens: Tensor,
    range: Range<usize>,
    context: usize,
    batching: Batching,
    /// Moves all the windows by another amount in each epoch. Only training has one.
    seed: Option<u64>,
}

impl Windows {
    pub fn cut(tokens: &Tensor, options: &Options, seed: u64) -> Result<BTreeMap<Split, Self>> {
        let (mut splits, mut start, mut covered) = (BTreeMap::new(), 0, 0.0);
        let (total, context) = (tokens.elements(), options.context.get());
        for (split, share) in Split::ALL.into_iter().zip(&options.split).filter(|(_, share)| **share > 0.0) {
            covered += share;
            let end = if covered > 1.0 - 1e-6 { total } else { (total as f64 * covered) as usize };
            let range = std::mem::replace(&mut start, end)..end;
            if range.len() <= context {
                let fault = format!(
                    "the {split} split has {} tokens, and one window needs {}",
                    range.len(),
                    context + 1
                );
                return Err(Error::option("context", fault)
                    .with_help("lower `data.context`, change `data.split`, or bring more text"));
            }
            let (batching, seed) = match split {
                Split::Train => (
                    Batching::new(((range.len() - context) / context).max(1), options.batch_size)
                        .shuffled(seed),
                    Some(seed),
                ),
                _ => (Batching::new((range.len() - 1) / context, options.eval_batch_size()), None),
            };
            splits.insert(split, Self { tokens: tokens.clone(), range, context, batching, seed });
        }
        Ok(splits)
    }

    pub fn size(&self) -> SplitSize {
        self.batching.size()
    }

    pub fn tokens(&self) -> usize {
        self.range.len()
    }

    /// Each token weighs 1, so the loss is the mean over tokens.
    pub fn batch(&self, address: &BatchAddress) -> Result<Batch> {
        let (windows, context) = (self.batching.examples(address)?, self.context);
        let shifts = self.range.len() - self.size().examples * context;
        let shift =
            self.seed.map_or(0, |seed| Random::new(derive(seed, "shift", &[address.epoch])).below(shifts));
        let own = &windows[address.share(windows.len())];
        let gather = |ahead: usize| {
            let places = own
                .iter()
                .flat_map(|window| (self.range.start + shift + ahead + window * context..).take(context));
            let tokens: Vec<i64> = if self.tokens.dtype()? == DType::U16 {
                let tokens = self.tokens.read::<u16>()?;
                places.map(|at| tokens[at].into()).collect()
            } else {
                let tokens = self.tokens.read::<u32>()?;
                places.map(|at| tokens[at].into()).collect()
            };
            Tensor::from_vec(tokens, &[own.len(), context])
        };
        let batch = Batch::new(Tensors::new().with("x", gather(0)?).with("y", gather(1)?), own.len());
        Ok(batch.weighted((own.len() * context) as f64, (windows.len() * context) as f64))
    }
}
