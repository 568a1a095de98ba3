//! Parameters: as a model declares them, and as a strategy supplies them.

use std::ops::Range;

use sconce_abi as abi;
use serde::{Deserialize, Serialize};

use crate::random::{Random, derive};
use crate::{Collectives, Cut, DType, Part, Result, Sharding, Tensor};

/// Where a parameter's first values come from.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Init {
    /// One value throughout.
    Constant(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal around zero, with this deviation.
    Normal(f64),
    /// [`Model::initial_value`](crate::Model::initial_value) gives them.
    FromModel,
}

/// A parameter that has no memory yet.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Declaration {
    /// Its name, as in PyTorch's `state_dict`.
    pub name: String,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// The type of its elements.
    pub dtype: DType,
    /// Its first values.
    pub init: Init,
    /// False for buffers, such as running statistics, and for frozen parameters.
    pub trainable: bool,
    /// Whether the config froze it. Unlike a buffer, it then never changes.
    #[serde(default)]
    pub frozen: bool,
    /// The type of its [working copy](Parameter::working), if `trainer.precision` gives it one.
    #[serde(default)]
    pub working: Option<DType>,
    /// Its other names, where weights are tied. Files hold it under each.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The blocks that use it, in order; none for all of them. It need be in memory for no other.
    #[serde(default)]
    pub blocks: Vec<usize>,
    /// How its layer can work on a slice of it.
    #[serde(default)]
    pub cut: Option<Cut>,
}

impl Declaration {
    /// A trainable `float32` parameter.
    pub fn new(name: impl Into<String>, shape: &[usize], init: Init) -> Self {
        Self {
            name: name.into(),
            shape: shape.to_vec(),
            dtype: DType::F32,
            init,
            trainable: true,
            frozen: false,
            working: None,
            aliases: Vec::new(),
            blocks: Vec::new(),
            cut: None,
        }
    }

    /// Has `declare` add to `declarations`, and notes that only these `blocks` use what it added.
    pub fn for_blocks<T>(
        declarations: &mut Vec<Self>,
        blocks: &[usize],
        declare: impl FnOnce(&mut Vec<Self>) -> T,
    ) -> T {
        let (first, made) = (declarations.len(), declare(declarations));
        declarations[first..].iter_mut().for_each(|declared| declared.blocks = blocks.to_vec());
        made
    }

    /// Whether a block uses it.
    pub fn serves(&self, block: usize) -> bool {
        self.blocks.is_empty() || self.blocks.contains(&block)
    }

    /// The type that the model sees it in, which is also that of its gradient.
    pub fn model_dtype(&self) -> DType {
        self.working.unwrap_or(self.dtype)
    }

    /// The number of its elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &side| count.saturating_mul(side))
    }

    /// The first values of a row-major range of elements, unless the model gives them.
    ///
    /// Each depends only on the seed, the name and its index, so a shard can be made alone.
    pub fn draw(&self, seed: u64, elements: Range<usize>) -> Option<Vec<f32>> {
        let mut random = Random::new(derive(seed, &self.name, &[]));
        Some(match self.init {
            Init::Constant(value) => vec![value as f32; elements.len()],
            Init::Uniform(bound) => {
                random.skip(elements.start as u64);
                elements.map(|_| ((2.0 * random.uniform() - 1.0) * bound) as f32).collect()
            }
            Init::Normal(deviation) => {
                random.skip(2 * elements.start as u64);
                elements.map(|_| (random.normal() * deviation) as f32).collect()
            }
            Init::FromModel => return None,
        })
    }
}

/// A parameter in a device's memory.
#[derive(Clone)]
#[repr(transparent)]
pub struct Parameter(pub(crate) abi::Parameter);

impl Parameter {
    /// A parameter with no gradient yet.
    pub fn new(name: &str, value: Tensor, trainable: bool) -> Self {
        let (name, working, gradient) = (name.into(), None.into(), None.into());
        Self(abi::Parameter {
            name,
            value: value.0,
            working,
            trainable,
            gradient,
            part: "".into(),
            sharding: None.into(),
        })
    }

    /// Gives it a [working copy](Self::working).
    #[must_use]
    pub fn with_working(mut self, working: Option<Tensor>) -> Self {
        self.0.working = working.map(|tensor| tensor.0).into();
        self
    }

    /// Says that its value is only a part of the parameter.
    pub fn with_part(mut self, part: &Part) -> Result<Self> {
        self.0.part = serde_json::to_string(part)?.into();
        Ok(self)
    }

    /// Says to a model that its value is a slice of the parameter.
    #[must_use]
    pub fn with_sharding(mut self, sharding: Option<Sharding>) -> Self {
        let raw = |Sharding { group, dim, sizes }| abi::Sharding { group: group.0, dim, sizes: sizes.into() };
        self.0.sharding = sharding.map(raw).into();
        self
    }

    /// Which of the parameter's elements its value holds, unless it has them all on every rank. It may be none.
    pub fn part(&self) -> Result<Option<Part>> {
        Ok(Some(self.0.part.as_str())
            .filter(|part| !part.is_empty())
            .map(serde_json::from_str)
            .transpose()?)
    }

    /// For a model: who has the other slices, if its value is one.
    pub fn sharding(&self) -> Option<Sharding> {
        let abi::Sharding { group, dim, sizes } = self.0.sharding.clone().into_option()?;
        Some(Sharding::new(Collectives(group), dim, sizes.into()))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its values, which an optimizer changes in place.
    pub fn value(&self) -> &Tensor {
        crate::boundary::wrap(&self.0.value)
    }

    /// Its values rounded to 16 bits, which the model computes with. The value is then the master weight.
    pub fn working(&self) -> Option<&Tensor> {
        self.0.working.as_ref().into_option().map(crate::boundary::wrap)
    }

    /// Whether it is trained.
    pub fn trainable(&self) -> bool {
        self.0.trainable
    }

    /// This step's gradient; none if the loss did not use the parameter.
    pub fn gradient(&self) -> Option<&Tensor> {
        self.0.gradient.as_ref().into_option().map(crate::boundary::wrap)
    }

    /// Sets or clears the gradient.
    pub fn set_gradient(&mut self, gradient: Option<Tensor>) {
        self.0.gradient = gradient.map(|tensor| tensor.0).into();
    }
}
