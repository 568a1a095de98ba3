//! One optimizer step: batches, gradients, clipping and the update.

use std::ops::Range;
use std::time::Instant;

use sconce_plugin::options::list;
use sconce_plugin::{Error, Handle, Optimizer, Parameter, Result, Schedule, Split, Tensor};
use serde_json::Value;

use super::changes::Stamp;
use super::progress::Progress;
use crate::config::settings::Clip;
use crate::metrics::Totals;
use crate::session::assembly::Assembly;
use crate::session::{Session, Share};

/// What PyTorch adds to the norm that it clips by.
const NORM_EPSILON: f64 = 1e-6;

/// The learning rate at each step.
pub struct Rate {
    peak: f64,
    schedule: Option<Handle<dyn Schedule>>,
}

impl Rate {
    pub fn new(assembly: &mut Assembly, total_steps: Option<u64>) -> Result<Self> {
        let peak = assembly.resolved.config.get("optimizer.lr").and_then(Value::as_f64).unwrap_or(1.0);
        (assembly.facts.peak_lr, assembly.facts.total_steps) = (Some(peak), total_steps);
        Ok(Self { peak, schedule: assembly.make_optional("schedule")? })
    }

    pub fn at(&self, step: u64) -> Result<f64> {
        let Some(schedule) = &self.schedule else { return Ok(self.peak) };
        match schedule.lr_at(step)? {
            lr if lr.is_finite() && lr >= 0.0 => Ok(lr),
            lr => Err(Error::failure(format!(
                "schedule `{}` gives the rate {lr} at step {step}",
                schedule.name()
            ))),
        }
    }

    pub fn stamp(&self, step: u64) -> Result<Stamp> {
        let said = self.schedule.as_ref().map(Handle::describe).transpose()?.unwrap_or_default();
        let facts = said.iter().map(|(name, value)| (name.clone(), value.clone()));
        Ok(Stamp {
            facts: facts.chain([("lr".to_owned(), self.peak.into())]).collect(),
            next_lr: self.at(step)?,
        })
    }
}

pub struct Stepper {
    pub rate: Rate,
    optimizer: Handle<dyn Optimizer>,
    folds_factor: bool,
    trainable: Vec<Parameter>,
}

impl Stepper {
    pub fn new(session: &mut Session, total_steps: Option<u64>) -> Result<Self> {
        let trainable: Vec<_> =
            session.parameters.iter().filter(|parameter| parameter.trainable()).cloned().collect();
        let assembly = &mut session.assembly;
        if trainable.is_empty() {
            return Err(assembly
                .resolved
                .config
                .fault("trainer.freeze", "the model has no parameter left to train"));
        }
        let optimizer = assembly.make::<dyn Optimizer>("optimizer")?;
        optimizer.prepare(&trainable).map_err(|error| assembly.blame("optimizer", error))?;
        Ok(Self {
            rate: Rate::new(assembly, total_steps)?,
            folds_factor: optimizer.folds_gradient_factor()?,
            optimizer,
            trainable,
        })
    }

    /// Trains on a window of this epoch's batches, and returns their metrics. Of `progress` it moves all
    /// but the position in the data.
    pub fn step(
        &mut self,
        session: &Session,
        window: Range<usize>,
        progress: &mut Progress,
    ) -> Result<Totals> {
        let mut clock = Clock::start();
        let (seconds, number) = (&mut progress.seconds, progress.step + 1);
        let batches =
            window.map(|index| session.batch(&session.address(Split::Train, progress.epoch, index)));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        seconds.data += clock.lap();

        let mut share = Share::default();
        batches.iter().for_each(|batch| share.weigh(batch));
        let scale = if share.global_weight > 0.0 { share.global_weight.recip() } else { 0.0 };
        let output = session.strategy.train_step(progress.step, &batches, scale)?;
        share.totals.add(
            &output.metrics,
            batches.iter().map(|batch| batch.len()).sum(),
            &session.accelerator,
        )?;
        seconds.backward += output.backward.as_secs_f64();
        seconds.forward += clock.lap() - (output.backward + output.communication).as_secs_f64();
        let Share { totals, weight, global_weight } = session.pool(share)?;
        seconds.communication +=
            output.communication.as_secs_f64() + if session.world.size > 1 { clock.lap() } else { 0.0 };
        if let Some(loss) = totals.loss().filter(|loss| !loss.is_finite()) {
            return Err(diverged(format!("the training loss is {loss} at step {number}")));
        }

        let lr = self.rate.at(progress.step)?;
        self.hand_out(session, output.gradients, totals.examples() > 0, number)?;
        // Where examples were skipped, the gradient is the mean over the rest.
        if weight > 0.0 && weight < global_weight * (1.0 - 1e-6) {
            session.accelerator.scale(&self.gradients(), global_weight / weight)?;
        }
        let factor = self.clip(session, number)?;
        self.optimizer
            .step(&self.trainable, lr, factor)
            .map_err(|error| session.assembly.blame("optimizer", error))?;
        self.trainable.iter_mut().for_each(|parameter| parameter.set_gradient(None));
        seconds.optimizer += clock.lap();
        (progress.step, progress.lr, progress.lr_sum) = (number, lr, progress.lr_sum + lr);
        Ok(totals)
    }

    fn hand_out(
        &mut self,
        session: &Session,
        gradients: Vec<Option<Tensor>>,
        had_examples: bool,
        step: u64,
    ) -> Result<()> {
        if gradients.len() != session.parameters.len() {
            let (got, wanted) = (gradients.len(), session.parameters.len());
            return Err(Error::failure(format!("the model gave {got} gradients for {wanted} parameters")));
        }
        let gradients =
            gradients.into_iter().zip(&session.parameters).filter(|(_, parameter)| parameter.trainable());
        self.trainable
            .iter_mut()
            .zip(gradients)
            .for_each(|(parameter, (gradient, _))| parameter.set_gradient(gradient));

        let unused: Vec<_> = self
            .trainable
            .iter()
            .filter(|parameter| parameter.gradient().is_none())
            .map(Parameter::name)
            .collect();
        if unused.is_empty() || !had_examples || session.assembly.resolved.trainer.find_unused_parameters {
            return Ok(());
        }
        Err(Error::failure(format!("the loss of step {step} did not use the parameters {}", list(&unused))).with_help(
            "if that is meant, set `trainer.find_unused_parameters = true`, or list them in `trainer.freeze`",
        ))
    }

    fn gradients(&self) -> Vec<Tensor> {
        self.trainable.iter().filter_map(Parameter::gradient).cloned().collect()
    }

    /// Returns the factor that is left for the optimizer to apply.
    fn clip(&self, session: &Session, step: u64) -> Result<f64> {
        let options = &session.assembly.resolved.trainer;
        let limit = options.gradient_clip_val;
        if limit == 0.0 {
            return Ok(1.0);
        }
        let gradients = self.gradients();
        if options.gradient_clip_algorithm == Clip::Value {
            return session.accelerator.clamp(&gradients, limit).map(|()| 1.0);
        }
        let norm = session.strategy.gradient_norm(&gradients)?;
        match limit / (norm + NORM_EPSILON) {
            _ if !norm.is_finite() => Err(diverged(format!("the gradient's norm is {norm} at step {step}"))),
            1.0.. => Ok(1.0),
            factor if self.folds_factor => Ok(factor),
            factor => session.accelerator.scale(&gradients, factor).map(|()| 1.0),
        }
    }

    /// Fails unless every trained weight is finite, so that no checkpoint is spoilt.
    pub fn require_finite(&self, session: &Session, step: u64) -> Result<()> {
        for parameter in &self.trainable {
            if !session.accelerator.sum_of_squares(std::slice::from_ref(parameter.value()))?.is_finite() {
                return Err(diverged(format!("`{}` is not finite after step {step}", parameter.name())));
            }
        }
        Ok(())
    }
}

pub fn diverged(what: String) -> Error {
    Error::failure(what).with_help(
        "nothing was saved from this step; try a lower `optimizer.lr`, or `trainer.gradient_clip_val`",
    )
}

/// Measures one stretch of time after another.
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn lap(&mut self) -> f64 {
        let start = std::mem::replace(&mut self.0, Instant::now());
        (self.0 - start).as_secs_f64()
    }
}
