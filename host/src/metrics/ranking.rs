//! Exact ROC-AUC and average precision, as scikit-learn defines them.

use sconce_plugin::{Error, Result, Tensor};
use serde::{Deserialize, Serialize};

/// Every score so far: for each example, one for label 1, or one for each class.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Ranked {
    scores: Vec<f32>,
    labels: Vec<u32>,
}

impl Ranked {
    pub fn add(&mut self, scores: &Tensor, labels: &Tensor) -> Result<()> {
        if scores.shape().first() != Some(&labels.elements()) {
            return Err(Error::failure(format!("cannot rank {scores:?} against {labels:?}")));
        }
        self.scores.extend(scores.to_f64()?.into_iter().map(|score| score as f32));
        self.labels.extend(labels.to_f64()?.into_iter().map(|label| label as u32));
        Ok(())
    }

    pub fn merge(&mut self, other: &Self) {
        self.scores.extend(&other.scores);
        self.labels.extend(&other.labels);
    }

    /// With several classes, the mean over those that have examples both in and out of them.
    pub fn auc_and_ap(&self) -> Option<(f64, f64)> {
        let width = self.scores.len().checked_div(self.labels.len())?;
        let one_against_rest = |column: usize| {
            let class = if width == 1 { 1 } else { column as u32 };
            let scores = self.scores.iter().skip(column).step_by(width);
            areas(scores.zip(&self.labels).map(|(score, label)| (*score, *label == class)).collect())
        };
        let areas: Vec<_> = (0..width).filter_map(one_against_rest).collect();
        let count = areas.len() as f64;
        areas
            .into_iter()
            .reduce(|sum, one| (sum.0 + one.0, sum.1 + one.1))
            .map(|(auc, ap)| (auc / count, ap / count))
    }
}

/// Lowers a threshold through the scores. Equal scores pass it together.
fn areas(mut examples: Vec<(f32, bool)>) -> Option<(f64, f64)> {
    examples.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    let (mut positives, mut negatives, mut pairs_in_order, mut precisions) = (0.0, 0.0, 0.0, 0.0);
    for tied in examples.chunk_by(|a, b| a.0 == b.0) {
        let hits = tied.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
        let misses = tied.len() as f64 - hits;
        pairs_in_order += misses * (positives + hits / 2.0);
        (positives, negatives) = (positives + hits, negatives + misses);
        precisions += hits * positives / (positives + negatives);
    }
    (positives > 0.0 && negatives > 0.0)
        .then(|| (pairs_in_order / (positives * negatives), precisions / positives))
}
