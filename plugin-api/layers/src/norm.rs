//! Normalisation over a batch, or over each row.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use schemars::JsonSchema;
use sconce_kernels::norm::RowNorm;
use sconce_plugin::{Context, Declaration, Error, Init, Result};
use sconce_torch::tch::Tensor;
use sconce_torch::{Weights, record};
use serde::{Deserialize, Serialize};

use crate::rows::{floats, for_each_stretch, suits_kernels};

/// A kind of normalisation, by its name in a config.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum NormKind {
    #[default]
    None,
    Batch,
    Layer,
    Rms,
    /// A batch norm that the strategy joins with those of other ranks.
    #[serde(skip)]
    SyncBatch,
}

impl NormKind {
    /// The kind that it is under `trainer.sync_batchnorm`, which takes part however few rows a rank has.
    pub fn in_context(self, context: &Context) -> Result<Self> {
        let is_shared = self == Self::Batch && context.syncs_batchnorm() && context.collectives()?.is_some();
        Ok(if is_shared { Self::SyncBatch } else { self })
    }
}

/// `torch.nn.BatchNorm1d` on `[rows, width]`, `LayerNorm` or `RMSNorm` on `[.., width]`, or nothing.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    kind: NormKind,
    first: usize,
    has_bias: bool,
    eps: f64,
}

impl Norm {
    /// Declares `{name}.weight`, `{name}.bias` unless it is an RMSNorm, and for a batch norm its running statistics.
    pub fn new(declarations: &mut Vec<Declaration>, name: &str, kind: NormKind, width: usize) -> Self {
        Self::with(declarations, name, kind, width, true, 1e-5)
    }

    /// The same, with a choice of whether a LayerNorm has a bias, and of what is added to the variance.
    pub fn with(
        declarations: &mut Vec<Declaration>,
        name: &str,
        kind: NormKind,
        width: usize,
        bias: bool,
        eps: f64,
    ) -> Self {
        let first = declarations.len();
        let parts = [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)];
        let count = match kind {
            NormKind::None => 0,
            NormKind::Layer if bias => 2,
            NormKind::Layer | NormKind::Rms => 1,
            NormKind::Batch | NormKind::SyncBatch => 4,
        };
        for (index, (part, value)) in parts.into_iter().take(count).enumerate() {
            let mut declared = Declaration::new(format!("{name}.{part}"), &[width], Init::Constant(value));
            declared.trainable = index < 2;
            declarations.push(declared);
        }
        Self { kind, first, has_bias: count > 1, eps }
    }

    /// Fewer than two rows have no statistics of their own, and take the running ones.
    pub fn forward(&self, weights: &Weights, x: Tensor, training: bool) -> Result<Tensor> {
        let part = |index: usize| Some(&weights[self.first + index]);
        let batch_norm =
            |training| x.batch_norm(part(0), part(1), part(2), part(3), training, 0.1, self.eps, false);
        Ok(match self.kind {
            NormKind::None => x,
            NormKind::Layer | NormKind::Rms => {
                let bias = self.has_bias.then(|| &weights[self.first + 1]);
                over_rows(&x, &weights[self.first], bias, self.kind == NormKind::Layer, self.eps)?
            }
            NormKind::SyncBatch if training => batch_norm(true),
            _ if x.size()[0] == 0 => (&x * &weights[self.first] + &weights[self.first + 1]).to_kind(x.kind()),
            _ => batch_norm(training && x.size()[0] > 1),
        })
    }
}

fn over_rows(x: &Tensor, gain: &Tensor, bias: Option<&Tensor>, centres: bool, eps: f64) -> Result<Tensor> {
    let (width, shape, kind) = (gain.numel(), x.size(), x.kind());
    if shape.last() != Some(&(width as i64)) {
        return Err(Error::failure(format!("a norm of width {width} cannot take {shape:?}")));
    } else if !suits_kernels(x) {
        let (gain, bias) = (gain.to_kind(kind), bias.map(|bias| bias.to_kind(kind)));
        let sides = [width as i64];
        return Ok(if centres {
            x.layer_norm(sides, Some(gain), bias, eps, false)
        } else {
            x.rms_norm(sides, Some(gain), eps)
        });
    }
    let bias = bias.map_or_else(|| gain.zeros_like(), Tensor::shallow_clone);
    let [values, gains, biases] = [x, gain, &bias].map(floats);
    let (values, gains, biases) = (values.read()?, gains.read()?, biases.read()?);
    let (values, biases, norm) = (&*values, &*biases, RowNorm { gain: &gains, centres, eps: eps as f32 });
    let statistics = Mutex::new(BTreeMap::new());
    let output = for_each_stretch(&shape, width, 1, |row, output| {
        let mut own = Vec::with_capacity(output.len() / width);
        norm.forward(&values[row * width..], biases, output, &mut own);
        statistics.lock().unwrap_or_else(PoisonError::into_inner).insert(row, own);
    })?;
    let statistics: Vec<_> =
        statistics.into_inner().unwrap_or_else(PoisonError::into_inner).into_values().flatten().collect();

    let saved = [x.detach(), gain.detach()];
    record([x, gain, &bias], output.to_kind(kind), move |gradient, [_, needs_gain, needs_bias]| {
        let [values, gains, slopes] = [&saved[0], &saved[1], gradient].map(floats);
        let (values, gains, slopes) = (values.read()?, gains.read()?, slopes.read()?);
        let (values, slopes, norm) = (&*values, &*slopes, RowNorm { gain: &gains, centres, eps: eps as f32 });
        // Added up in the order of the rows, whichever thread was first.
        let parts = Mutex::new(BTreeMap::new());
        let of_x = for_each_stretch(&shape, width, 1, |row, output| {
            let part =
                norm.backward(&values[row * width..], &statistics[row..], &slopes[row * width..], output);
            parts.lock().unwrap_or_else(PoisonError::into_inner).insert(row, part);
        })?;
        let parts = parts.into_inner().unwrap_or_else(PoisonError::into_inner);
        let total = |which: usize| {
            let mut sums = vec![0.0f32; width];
            parts
                .values()
                .for_each(|part| sums.iter_mut().zip(&part[which]).for_each(|(sum, term)| *sum += term));
            Tensor::from_slice(&sums)
        };
        Ok([Some(of_x), needs_gain.then(|| total(0)), needs_bias.then(|| total(1))])
    })
}
