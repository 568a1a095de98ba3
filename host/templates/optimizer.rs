use std::collections::BTreeMap;

use sconce_plugin::options::require;
use sconce_plugin::{Ability, Component, Context, Optimizer, Result, State, Tensor, Update};

/// Gradient descent with momentum, on the CPU.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The learning rate, or its peak under a schedule.
    lr: f64,
    /// The share of the velocity that the next step keeps.
    #[serde(default)]
    momentum: f32,
}

struct Descent {
    momentum: f32,
    /// Named after their parameters, so that they can be sharded as those are.
    velocities: BTreeMap<String, Tensor>,
}

impl Component for Descent {
    type Options = Options;
    const EXAMPLE: &str = "optimizer = { lr = 0.05, momentum = 0.9 }";

    fn new(options: Options, _: &Context) -> Result<Self> {
        require(options.lr > 0.0, "lr", "above 0", options.lr)?;
        require((0.0..1.0).contains(&options.momentum), "momentum", "from 0 to below 1", options.momentum)?;
        Ok(Self { momentum: options.momentum, velocities: BTreeMap::new() })
    }
}

fn descend(weights: &mut [f32], velocities: &mut [f32], gradients: &[f32], lr: f32, momentum: f32) {
    for ((weight, velocity), gradient) in weights.iter_mut().zip(velocities).zip(gradients) {
        *velocity = momentum * *velocity + gradient;
        *weight -= lr * *velocity;
    }
}

impl Optimizer for Descent {
    fn abilities(&self) -> Vec<Ability> {
        vec![Ability::ElementWise]
    }

    fn step(&mut self, update: &Update<'_>) -> Result<()> {
        for parameter in update.parameters {
            let (Some(gradient), value) = (parameter.gradient(), parameter.value()) else { continue };
            let name = format!("{}.velocity", parameter.name());
            if !self.velocities.contains_key(&name) {
                self.velocities
                    .insert(name.clone(), Tensor::from_vec(vec![0f32; value.elements()], &value.shape())?);
            }
            let (mut weights, mut velocities) = (value.write()?, self.velocities[&name].write()?);
            descend(&mut weights, &mut velocities, &gradient.to_vec()?, update.lr as f32, self.momentum);
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Option<State>> {
        Ok(Some(State::new(1, &())?.with_tensors(self.velocities.clone().into_iter().collect())))
    }

    fn restore(&mut self, state: State) -> Result<()> {
        state.value::<()>(1)?;
        self.velocities =
            state.tensors.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect();
        Ok(())
    }
}

sconce_plugin::register!(Optimizer, "NAME", Descent);

#[test]
fn a_step_keeps_part_of_the_one_before() {
    let (mut weights, mut velocities) = ([1.0], [2.0]);
    descend(&mut weights, &mut velocities, &[1.0], 0.25, 0.5);
    assert_eq!((weights, velocities), ([0.5], [2.0]));
}
