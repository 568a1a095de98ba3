//! Metrics, in a form that adds up across batches and ranks.

use std::borrow::Cow;

use sconce_abi as abi;

use crate::boundary::wrap;
use crate::{Error, Result, Tensor};

/// How the host combines a metric's batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reduction {
    /// The total of the sums over the total of the weights.
    Mean,
    /// The square root of that.
    RootMean,
    /// All scores are gathered and ranked, which gives `auc` and `ap`.
    Ranking,
}

/// One batch's contribution to a metric. The host puts the split before its name, as in `val_acc`.
#[derive(Clone)]
#[repr(transparent)]
pub struct Metric(pub(crate) abi::Metric);

impl Metric {
    fn new(name: Cow<'static, str>, reduction: Reduction, values: Tensor, weight: f64) -> Self {
        let (name, reduction) = (name.into(), reduction as u32);
        Self(abi::Metric { name, reduction, values: values.0, labels: None.into(), weight })
    }

    /// A mean. `sum` holds one number, on any device, and `weight` counts what it was summed over.
    pub fn mean(name: impl Into<Cow<'static, str>>, sum: Tensor, weight: f64) -> Self {
        Self::new(name.into(), Reduction::Mean, sum, weight)
    }

    /// The root of a mean, such as RMSE from a sum of squares.
    pub fn root_mean(name: impl Into<Cow<'static, str>>, sum: Tensor, weight: f64) -> Self {
        Self::new(name.into(), Reduction::RootMean, sum, weight)
    }

    /// Exact ROC-AUC and average precision.
    ///
    /// `scores` is `[n]`, higher for label 1 than for 0, or `[n, classes]`, for the mean over classes of one
    /// against the rest.
    pub fn ranking(scores: Tensor, labels: Tensor) -> Self {
        let mut metric = Self::new("ranking".into(), Reduction::Ranking, scores, 0.0);
        metric.0.labels = Some(labels.0).into();
        metric
    }

    /// Its name, without the split.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How it combines. Fails for a way that is newer than this SDK.
    pub fn reduction(&self) -> Result<Reduction> {
        let known = [Reduction::Mean, Reduction::RootMean, Reduction::Ranking];
        let unknown =
            || Error::failure(format!("the metric `{}` needs a later version of Sconce", self.name()));
        known.get(self.0.reduction as usize).copied().ok_or_else(unknown)
    }

    /// The sum, or the scores.
    pub fn values(&self) -> &Tensor {
        wrap(&self.0.values)
    }

    /// The labels that go with scores.
    pub fn labels(&self) -> Option<&Tensor> {
        self.0.labels.as_ref().into_option().map(wrap)
    }

    /// The weight that goes with a sum.
    pub fn weight(&self) -> f64 {
        self.0.weight
    }
}
