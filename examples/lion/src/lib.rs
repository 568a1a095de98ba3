//! Lion (Chen et al., 2023): steps by the sign of a momentum. A third-party optimizer, with no libtorch.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use sconce_plugin::options::require;
use sconce_plugin::{Ability, Component, Context, Optimizer, Result, State, Tensor, Update};
use serde::Deserialize;

/// Lion: each weight moves by the learning rate, against the sign of its momentum.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
struct Options {
    /// The learning rate, or its peak under a schedule.
    lr: f64,
    /// The momentum's share in the direction, and in the next momentum.
    betas: [f64; 2],
}

impl Default for Options {
    fn default() -> Self {
        Self { lr: 1e-4, betas: [0.9, 0.99] }
    }
}

struct Lion {
    betas: [f32; 2],
    momenta: BTreeMap<String, Tensor>,
}

impl Component for Lion {
    type Options = Options;

    fn new(options: Options, _: &Context) -> Result<Self> {
        require(options.lr > 0.0, "lr", "above 0", options.lr)?;
        Ok(Self { betas: options.betas.map(|beta| beta as f32), momenta: BTreeMap::new() })
    }
}

impl Optimizer for Lion {
    fn abilities(&self) -> Vec<Ability> {
        vec![Ability::ElementWise]
    }

    fn step(&mut self, update: &Update<'_>) -> Result<()> {
        let [beta1, beta2] = self.betas;
        for parameter in update.parameters {
            let (Some(gradient), value) = (parameter.gradient(), parameter.value()) else { continue };
            if !self.momenta.contains_key(parameter.name()) {
                let zeros = Tensor::from_vec(vec![0f32; value.elements()], &value.shape())?;
                self.momenta.insert(parameter.name().to_owned(), zeros);
            }
            let (mut weights, mut momenta) =
                (value.write::<f32>()?, self.momenta[parameter.name()].write::<f32>()?);
            for ((weight, momentum), gradient) in
                weights.iter_mut().zip(&mut *momenta).zip(gradient.to_vec::<f32>()?)
            {
                let direction = beta1 * *momentum + (1.0 - beta1) * gradient;
                if direction != 0.0 {
                    *weight -= update.lr as f32 * direction.signum();
                }
                *momentum = beta2 * *momentum + (1.0 - beta2) * gradient;
            }
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Option<State>> {
        Ok(Some(State::new(1, &())?.with_tensors(self.momenta.clone().into_iter().collect())))
    }

    fn restore(&mut self, state: State) -> Result<()> {
        state.value::<()>(1)?;
        self.momenta = state.tensors.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect();
        Ok(())
    }
}

sconce_plugin::register!(Optimizer, "lion", Lion);
