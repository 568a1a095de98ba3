//! One optimizer step: batches, gradients, clipping and the update.

use std::ops::Range;
use std::time::Instant;

use sconce_plugin::options::list;
use sconce_plugin::{Ability, Error, Handle, Metric, Optimizer, Parameter, Result, Schedule, Tensor};

use super::changes::Stamp;
use super::progress::Progress;
use crate::config::precision::Scaling;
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
        let peak = assembly.resolved.peak_lr();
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
    abilities: Vec<Ability>,
    trainable: Vec<Parameter>,
    /// The steps that this process has taken, and the bytes that it sent in them.
    traffic: (u64, u64),
    /// Each step whose metrics are still on the device, with its examples. None if they are read at once.
    unread: Option<Vec<(u64, Vec<Metric>, usize)>>,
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
        let optimizer =
            session.optimizer.clone().ok_or_else(|| Error::failure("the session is not for training"))?;
        optimizer.prepare(&trainable).map_err(|error| assembly.blame("optimizer", error))?;
        // A scaled loss decides whether its step is taken, so it cannot wait.
        let defers = session.accelerator.abilities()?.contains(&Ability::RunsAhead)
            && assembly.resolved.precision.scaling == Scaling::None;
        Ok(Self {
            rate: Rate::new(assembly, total_steps)?,
            abilities: optimizer.abilities()?,
            optimizer,
            trainable,
            traffic: (0, 0),
            unread: defers.then(Vec::new),
        })
    }

    pub fn bytes_sent_per_step(&self) -> u64 {
        self.traffic.1 / self.traffic.0.max(1)
    }

    /// Trains on a window of this epoch's batches, and returns their metrics, unless that would wait for a device. Of `progress` it moves all
    /// but the position in the data.
    pub fn step(
        &mut self,
        session: &Session,
        window: Range<usize>,
        progress: &mut Progress,
    ) -> Result<Totals> {
        let mut clock = Clock::start();
        let (seconds, number) = (&mut progress.seconds, progress.step + 1);
        let addresses = window.flat_map(|index| session.micro_addresses(progress.epoch, index));
        let batches = addresses.map(|address| session.batch(&address)).collect::<Result<Vec<_>>>()?;
        seconds.data += clock.lap();

        let mut share = Share::default();
        batches.chunks(session.seat.micro_batches).for_each(|parts| share.weigh(parts));
        let scaling = session.assembly.resolved.precision.scaling;
        let loss_scale = progress.loss_scale.value(scaling);
        let scale =
            if share.global_weight > 0.0 { loss_scale.unwrap_or(1.0) / share.global_weight } else { 0.0 };
        let sent = session.world.bytes_sent();
        let output = session.strategy.train_step(progress.step, &batches, scale)?;
        self.traffic = (self.traffic.0 + 1, self.traffic.1 + session.world.bytes_sent() - sent);
        let examples = batches.iter().map(|batch| batch.len()).sum();
        share.totals.add(
            if self.unread.is_some() { &[] } else { &output.metrics },
            examples,
            &session.accelerator,
        )?;
        self.unread.iter_mut().for_each(|unread| unread.push((number, output.metrics.clone(), examples)));
        seconds.backward += output.backward.as_secs_f64();
        seconds.forward += clock.lap() - (output.backward + output.communication).as_secs_f64();
        let Share { totals, weight, global_weight } = session.pool(share)?;
        seconds.communication +=
            output.communication.as_secs_f64() + if session.world.size > 1 { clock.lap() } else { 0.0 };
        let bad_loss = totals.loss().filter(|loss| !loss.is_finite());
        if let (Some(loss), None) = (bad_loss, loss_scale) {
            return Err(diverged(format!("the training loss is {loss} at step {number}")));
        }

        let lr = self.rate.at(progress.step)?;
        self.hand_out(session, output.gradients, totals.examples() > 0, number)?;
        // Where examples were skipped, the gradient is the mean over the rest.
        let has_gaps = weight > 0.0 && weight < global_weight * (1.0 - 1e-6);
        let unscale = if has_gaps { global_weight / weight } else { 1.0 } / loss_scale.unwrap_or(1.0);
        match self.clip(session, unscale, loss_scale.is_some())? {
            Ok(factor) if bad_loss.is_none() => {
                self.update(session, lr, factor)?;
                progress.loss_scale.note_good_step(scaling);
                progress.lr_sum += lr;
            }
            Err(norm) if loss_scale.is_none() => {
                return Err(diverged(format!("the gradient's norm is {norm} at step {number}")));
            }
            _ => {
                progress.loss_scale.note_overflow(scaling, number, bad_loss)?;
                let scale = progress.loss_scale.value(scaling).unwrap_or(1.0);
                if session.world.rank == 0 {
                    tracing::warn!("step {number} overflowed and is skipped; the loss scale is {scale}");
                }
            }
        }
        self.trainable.iter_mut().for_each(|parameter| parameter.set_gradient(None));
        progress.seconds.optimizer += clock.lap();
        (progress.step, progress.lr) = (number, lr);
        Ok(if bad_loss.is_some() || self.unread.is_some() { Totals::default() } else { totals })
    }

    /// The metrics of each step that [`step`](Self::step) did not wait for. Every rank must ask together.
    pub fn catch_up(&mut self, session: &Session) -> Result<Vec<Totals>> {
        let read = |(step, metrics, examples): (u64, Vec<Metric>, usize)| {
            let mut share = Share::default();
            share.totals.add(&metrics, examples, &session.accelerator)?;
            let totals = session.pool(share)?.totals;
            match totals.loss().filter(|loss| !loss.is_finite()) {
                Some(loss) => Err(diverged(format!("the training loss is {loss} at step {step}"))),
                None => Ok(totals),
            }
        };
        self.unread.iter_mut().flat_map(std::mem::take).map(read).collect()
    }

    /// Steps the optimizer, and does for it what it cannot do in its own pass.
    fn update(&mut self, session: &Session, lr: f64, mut factor: f64) -> Result<()> {
        let (accelerator, casts) = (&session.accelerator, self.abilities.contains(&Ability::Casts));
        let folds = self.abilities.contains(&Ability::FoldsGradientFactor);
        for parameter in self.trainable.iter_mut().filter(|_| !casts || !folds) {
            let (dtype, Some(gradient)) = (parameter.value().dtype()?, parameter.gradient()) else {
                continue;
            };
            if gradient.dtype()? != dtype {
                let converted = accelerator.zeros(&gradient.shape(), dtype)?;
                accelerator.copy(gradient, &converted)?;
                parameter.set_gradient(Some(converted));
            }
        }
        if factor != 1.0 && !folds {
            accelerator.scale(&self.gradients(), std::mem::replace(&mut factor, 1.0))?;
        }
        self.optimizer
            .step(&self.trainable, lr, factor)
            .map_err(|error| session.assembly.blame("optimizer", error))?;
        for parameter in self.trainable.iter().filter(|_| !casts) {
            parameter
                .working()
                .iter()
                .try_for_each(|working| accelerator.copy(parameter.value(), working))?;
        }
        session.strategy.weights_changed()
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

    /// The factor that both unscales and clips the gradients, or their norm if that is not finite.
    ///
    /// One pass over them gives the norm and shows an overflow, and none is needed to unscale.
    fn clip(&self, session: &Session, unscale: f64, may_overflow: bool) -> Result<Result<f64, f64>> {
        let options = &session.assembly.resolved.trainer;
        let limit = Some(options.gradient_clip_val).filter(|limit| *limit > 0.0);
        let (of_norm, of_value) =
            if options.gradient_clip_algorithm == Clip::Norm { (limit, None) } else { (None, limit) };
        let norm = if may_overflow || of_norm.is_some() {
            session.strategy.gradient_norm(&self.gradients())? * unscale
        } else {
            0.0
        };
        if !norm.is_finite() {
            return Ok(Err(norm));
        }
        of_value
            .into_iter()
            .try_for_each(|limit| session.accelerator.clamp(&self.gradients(), limit / unscale))?;
        Ok(Ok(unscale * of_norm.map_or(1.0, |limit| (limit / (norm + NORM_EPSILON)).min(1.0))))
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
