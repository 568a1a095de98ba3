//! A model on its device, with its data: what training, scoring and predicting all start from.

pub mod assembly;
mod job;
mod rig;
mod scoring;
mod weights;

use std::sync::Mutex;

use assembly::Assembly;
pub use job::{FOR_SCORING, Job};
pub use rig::Rig;
use sconce_plugin::{
    Accelerator, DataModule, Dataset, Declaration, Error, Handle, Init, Model, Parameter, Result, Sampler,
    Split, Strategy, Tensor, Tensors,
};
pub use scoring::Share;

use crate::checkpoint::Snapshot;
use crate::ranks::{World, agreement};
use crate::training::changes;

pub struct Session {
    pub assembly: Assembly,
    pub accelerator: Handle<dyn Accelerator>,
    pub strategy: Handle<dyn Strategy>,
    pub world: World,
    pub data: Handle<dyn DataModule>,
    pub dataset: Dataset,
    pub declarations: Vec<Declaration>,
    pub parameters: Vec<Parameter>,
    has_given_weights: bool,
    /// A model may remember one pass of a prediction for the next, so threads take turns.
    predicting: Mutex<()>,
}

impl Session {
    pub fn open(rig: Rig, splits: &[Split], start: Option<&Snapshot>) -> Result<Self> {
        let Rig { mut assembly, accelerator, strategy, world } = rig;
        let (data, dataset) = open_data(&mut assembly, splits, start)?;
        let model = assembly.make::<dyn Model>("model")?;

        let trainer = &assembly.resolved.trainer;
        let blame = |error| assembly.blame("trainer", error);
        let mut declarations = model.parameters()?;
        weights::freeze(&mut declarations, &trainer.freeze).map_err(blame)?;
        assembly.resolved.precision.narrow(&mut declarations);
        let given = match (start, &trainer.init_from) {
            (Some(start), _) => weights::fit(start, &declarations, &[])?,
            (None, Some(path)) => {
                let source = Snapshot::open(path).map_err(|error| blame(error.at_option("init_from")))?;
                source.record.iter().for_each(|record| changes::warn_of_inputs(record, &dataset));
                weights::fit(&source, &declarations, &trainer.init_skip).map_err(|error| {
                    match error.option_key() {
                        Some(_) => blame(error),
                        None => error.with_help("`trainer.init_skip` takes patterns of tensors to pass over"),
                    }
                })?
            }
            (None, None) if trainer.init_skip.is_empty() => Vec::new(),
            (None, None) => return Err(blame(Error::option("init_skip", "`init_skip` needs `init_from`"))),
        };
        let has_given_weights =
            !given.is_empty() || declarations.iter().all(|declared| declared.init == Init::FromModel);
        let replaced = declarations.iter_mut().zip(&given).filter(|(_, given)| given.is_some());
        replaced.for_each(|(declared, _)| declared.init = Init::Constant(0.0));

        let mut session = Self {
            assembly,
            accelerator,
            strategy,
            world,
            data,
            dataset,
            declarations,
            parameters: Vec::new(),
            has_given_weights,
            predicting: Mutex::default(),
        };
        agreement::on_data(&session)?;
        let Self { assembly, strategy, declarations, parameters, .. } = &mut session;
        *parameters =
            strategy.prepare(&model, declarations).map_err(|error| assembly.blame("strategy", error))?;
        ["accelerator", "strategy", "model"]
            .into_iter()
            .try_for_each(|section| assembly.restore(section, start))?;
        session.overwrite(&given).map(|()| session)
    }

    /// A session for scoring or predicting, which never runs on weights that were only just drawn.
    pub fn open_trained(rig: Rig, splits: &[Split], start: Option<&Snapshot>) -> Result<Self> {
        let session = Self::open(rig, splits, start)?;
        if !session.has_given_weights {
            return Err(Error::input("the model has no trained weights")
                .with_help("name a run folder, or give `--ckpt` or `trainer.init_from` a checkpoint"));
        }
        if let Some(record) = start.and_then(|start| start.record.as_ref()) {
            changes::warn_before_scoring(record, &session.assembly.resolved.config, &session.dataset);
        }
        Ok(session)
    }

    /// Replaces all the weights with those of `snapshot`.
    pub fn load(&self, snapshot: &Snapshot) -> Result<()> {
        self.overwrite(&weights::fit(snapshot, &self.declarations, &[])?)?;
        self.assembly.restore("model", Some(snapshot))
    }

    fn overwrite(&self, given: &[Option<Tensor>]) -> Result<()> {
        for (given, parameter) in given.iter().zip(&self.parameters) {
            let Some(given) = given else { continue };
            self.accelerator.copy(given, parameter.value())?;
            parameter
                .working()
                .iter()
                .try_for_each(|working| self.accelerator.copy(parameter.value(), working))?;
        }
        Ok(())
    }

    /// The weights and every component's state, on the CPU. What is there already is shared, not copied.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let to_host = |tensor: &Tensor| self.accelerator.to_host(tensor);
        let mut weights = Tensors::new();
        for (parameter, declared) in self.parameters.iter().zip(&self.declarations) {
            for name in [&declared.name].into_iter().chain(&declared.aliases) {
                weights.push(name.clone(), parameter.value().clone());
            }
        }
        weights.try_map(to_host)?;
        let mut snapshot =
            Snapshot { source: "the trainer's state".to_owned(), weights, states: [].into(), record: None };
        for part in &self.assembly.parts {
            if let Some(mut state) = part.component.state()? {
                state.tensors.try_map(to_host)?;
                snapshot.states.insert(part.key.clone(), (part.component.name().to_owned(), state));
            }
        }
        Ok(snapshot)
    }
}

/// Makes the samplers and the data module, and reads what `splits` need.
pub fn open_data(
    assembly: &mut Assembly,
    splits: &[Split],
    start: Option<&Snapshot>,
) -> Result<(Handle<dyn DataModule>, Dataset)> {
    for section in ["sampler", "eval_sampler"] {
        assembly.make_optional::<dyn Sampler>(section)?;
        assembly.restore(section, start)?;
    }
    let data = assembly.make::<dyn DataModule>("data")?;
    assembly.restore("data", start)?;
    let mut dataset = data.setup(splits).map_err(|error| assembly.blame("data", error))?;
    // Outside training, data that says nothing of its task is taken to have the one that was trained for.
    if let Some(record) = start.and_then(|start| start.record.as_ref())
        && dataset.schema.task == Default::default()
        && !splits.contains(&Split::Train)
    {
        dataset.schema = record.schema.clone();
    }
    assembly.facts.schema = Some(dataset.schema.clone());
    Ok((data, dataset))
}
