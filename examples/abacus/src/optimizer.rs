//! Gradient descent with momentum, whose state lives on the device too.

use sconce_plugin::{
    Accelerator, Component, Context, Handle, Optimizer, Parameter, Result, State, Tensors, Update,
};

use crate::memory;

/// Gradient descent with a momentum of 0.9, on the abacus.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The learning rate, or its peak under a schedule.
    lr: f64,
}

const MOMENTUM: f64 = 0.9;

pub struct Sgd {
    abacus: Handle<dyn Accelerator>,
    velocities: Tensors,
}

impl Component for Sgd {
    type Options = Options;
    const EXAMPLE: &str = crate::EXAMPLE;

    fn new(Options { lr }: Options, context: &Context) -> Result<Self> {
        sconce_plugin::options::require(lr > 0.0, "lr", "above 0", lr)?;
        memory::require_abacus(context)?;
        Ok(Self { abacus: context.accelerator()?, velocities: Tensors::new() })
    }
}

impl Optimizer for Sgd {
    fn prepare(&mut self, parameters: &[Parameter]) -> Result<()> {
        for parameter in parameters {
            let value = parameter.value();
            self.velocities
                .push(parameter.name().to_owned(), self.abacus.zeros(&value.shape(), value.dtype()?)?);
        }
        Ok(())
    }

    fn step(&mut self, update: &Update<'_>) -> Result<()> {
        for (parameter, (_, velocity)) in update.parameters.iter().zip(self.velocities.iter()) {
            let Some(gradient) = parameter.gradient().map(memory::read).transpose()? else { continue };
            memory::update(velocity, |index, old| MOMENTUM * old + gradient[index])?;
            let velocity = memory::read(velocity)?;
            memory::update(parameter.value(), |index, weight| weight - update.lr * velocity[index])?;
        }
        Ok(())
    }

    /// The host fetches the tensors through the accelerator, and hands them back on the CPU.
    fn state(&mut self) -> Result<Option<State>> {
        Ok(Some(State::new(1, &())?.with_tensors(self.velocities.clone())))
    }

    fn restore(&mut self, state: State) -> Result<()> {
        state.value::<()>(1)?;
        self.velocities
            .iter()
            .try_for_each(|(name, velocity)| self.abacus.copy(state.tensors.get(name)?, velocity))
    }
}
