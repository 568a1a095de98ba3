//! Metrics as sums, which add up over batches and ranks in any grouping.

mod ranking;

use std::collections::BTreeMap;

use ranking::Ranked;
use sconce_plugin::{Accelerator, Error, Handle, Metric, Reduction, Result, Split};
use serde::{Deserialize, Serialize};

/// Metrics by name, such as `val_acc`.
pub type Metrics = BTreeMap<String, f64>;

/// Part of the checkpoint format: its fields are stored by position.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Totals {
    examples: u64,
    sums: Vec<Sum>,
    ranked: Ranked,
}

#[derive(Clone, Deserialize, Serialize)]
struct Sum {
    name: String,
    takes_root: bool,
    total: f64,
    weight: f64,
}

impl Totals {
    /// Adds what a model said of `examples` examples.
    pub fn add(
        &mut self,
        metrics: &[Metric],
        examples: usize,
        accelerator: &Handle<dyn Accelerator>,
    ) -> Result<()> {
        self.examples += examples as u64;
        for metric in metrics {
            let values = accelerator.to_host(metric.values())?;
            match (metric.reduction()?, metric.labels()) {
                (Reduction::Ranking, Some(labels)) => {
                    self.ranked.add(&values, &accelerator.to_host(labels)?)?
                }
                (reduction, _) => {
                    let [total] = values.to_f64()?[..] else {
                        return Err(Error::failure(format!(
                            "the metric `{}` is {values:?}, not one number",
                            metric.name()
                        )));
                    };
                    self.add_sum(metric.name(), reduction == Reduction::RootMean, total, metric.weight());
                }
            }
        }
        Ok(())
    }

    fn add_sum(&mut self, name: &str, takes_root: bool, total: f64, weight: f64) {
        match self.sums.iter_mut().find(|sum| sum.name == name) {
            Some(sum) => (sum.total, sum.weight) = (sum.total + total, sum.weight + weight),
            None => self.sums.push(Sum { name: name.to_owned(), takes_root, total, weight }),
        }
    }

    /// Adds other totals, by name.
    pub fn merge(&mut self, other: &Self) {
        self.examples += other.examples;
        other.sums.iter().for_each(|sum| self.add_sum(&sum.name, sum.takes_root, sum.total, sum.weight));
        self.ranked.merge(&other.ranked);
    }

    pub fn examples(&self) -> u64 {
        self.examples
    }

    /// The mean loss, if any example had a weight.
    pub fn loss(&self) -> Option<f64> {
        self.sums.iter().find(|sum| sum.name == "loss" && sum.weight != 0.0).map(|sum| sum.total / sum.weight)
    }

    /// Each metric that is defined, with the split before its name.
    pub fn metrics(&self, split: Split) -> Metrics {
        let means = self.sums.iter().filter(|sum| sum.weight != 0.0).map(|sum| {
            let mean = sum.total / sum.weight;
            (sum.name.as_str(), if sum.takes_root { mean.sqrt() } else { mean })
        });
        let ranks = self.ranked.auc_and_ap().into_iter().flat_map(|(auc, ap)| [("auc", auc), ("ap", ap)]);
        means.chain(ranks).map(|(name, value)| (format!("{split}_{name}"), value)).collect()
    }
}
