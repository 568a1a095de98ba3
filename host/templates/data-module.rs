use std::num::NonZeroUsize;

use sconce_plugin::batching::Batching;
use sconce_plugin::random::{self, Random};
use sconce_plugin::{
    Batch, BatchAddress, Component, Context, DType, DataModule, Dataset, Result, Schema, Split, Task, Tensor,
    Tensors,
};

/// Points in a square, and whether each lies within a circle.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The points of each split.
    points: NonZeroUsize,
    /// The points of one batch, over all ranks.
    batch_size: NonZeroUsize,
}

struct Circle {
    options: Options,
    seed: u64,
}

impl Component for Circle {
    type Options = Options;
    const EXAMPLE: &str = "data = { points = 100, batch_size = 32 }";

    fn new(options: Options, context: &Context) -> Result<Self> {
        Ok(Self { options, seed: context.seed() })
    }
}

/// A pure function of its arguments, so every rank and every resumed run sees the same point.
fn point(seed: u64, split: Split, index: usize) -> [f32; 2] {
    let mut random = Random::new(random::derive(seed, "points", &[split as u64, index as u64]));
    [(); 2].map(|()| 2.0 * random.uniform() as f32 - 1.0)
}

impl Circle {
    fn batching(&self, split: Split) -> Batching {
        let batching = Batching::new(self.options.points.get(), self.options.batch_size);
        if split == Split::Train { batching.shuffled(self.seed) } else { batching }
    }
}

impl DataModule for Circle {
    fn setup(&mut self, splits: &[Split]) -> Result<Dataset> {
        let task = Task::Classification { classes: vec!["outside".to_owned(), "inside".to_owned()] };
        let dataset = Dataset::new(Schema::new(task).with_input("x", &[2], DType::F32));
        Ok(splits
            .iter()
            .fold(dataset, |dataset, &split| dataset.with_split(split, self.batching(split).size())))
    }

    fn batch(&self, address: &BatchAddress) -> Result<Batch> {
        let whole = self.batching(address.split).examples(address)?;
        let own = &whole[address.share(whole.len())];
        let points = Vec::from_iter(own.iter().map(|&index| point(self.seed, address.split, index)));
        let classes = Vec::from_iter(points.iter().map(|[x, y]| i64::from(x.hypot(*y) < 0.8)));
        let tensors = Tensors::new()
            .with("x", Tensor::from_vec(points.into_flattened(), &[own.len(), 2])?)
            .with("y", Tensor::from_vec(classes, &[own.len()])?);
        Ok(Batch::new(tensors, own.len()).weighted(own.len() as f64, whole.len() as f64))
    }
}

sconce_plugin::register!(DataModule, "NAME", Circle);

#[test]
fn a_point_repeats_and_splits_differ() {
    assert_eq!(point(0, Split::Train, 3), point(0, Split::Train, 3));
    assert_ne!(point(0, Split::Train, 3), point(0, Split::Val, 3));
}
