//! Strategies: where parameters live, and how a step runs.

use std::ffi::OsString;
use std::time::Duration;

use sconce_abi::{self as abi, Outcome, ROption, RSlice, RStr, RString, RVec};
use serde::{Deserialize, Serialize};

use crate::boundary::{
    Exported, raw_gradients, raw_slice, raw_vec, receive, wrap, wrap_gradients, wrap_slice, wrap_vec,
};
use crate::{
    Ability, Batch, Collectives, Declaration, Error, Handle, Metric, Model, Parameter, Result, Seat, Tensor,
    Tensors, Workload,
};

/// What a training step's forward and backward passes gave.
#[derive(Default)]
#[non_exhaustive]
pub struct StepOutput {
    /// This rank's metrics, `loss` among them.
    pub metrics: Vec<Metric>,
    /// The final gradient of each parameter; none where no rank's loss used it.
    pub gradients: Vec<Option<Tensor>>,
    /// The time spent in backward passes.
    pub backward: Duration,
    /// The time spent waiting on other ranks.
    pub communication: Duration,
}

/// The processes that a strategy will start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Starts {
    /// None: this process is alone, or a launcher has started the others.
    Nothing,
    /// The other ranks; this process is rank 0.
    Peers,
    /// Every rank; this process only supervises.
    AllRanks,
}

/// What the host tells a strategy of this process.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Launch {
    /// The program and the arguments that do the same work in another process, if the strategy starts any.
    pub command: Vec<OsString>,
    /// Whether this process was itself started by that command.
    pub is_spawned: bool,
    /// Whether the process does nothing but this job, so that ending it loses nothing else.
    pub owns_process: bool,
}

/// What this process is in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Role {
    /// A rank, and which of those on its machine.
    Rank { local_rank: usize, local_size: usize },
    /// It has started the ranks, and is none of them.
    Supervisor,
}

/// Runs the model. [`Replica`](crate::Replica) does most of the work for one that keeps it whole.
///
/// The first five methods are for a strategy with several processes, and `sconce-distributed` has them ready
/// made. One that is never launched, as for `sconce check` or a predictor, must work alone.
pub trait Strategy: Send + 'static {
    /// The processes that [`launch`](Self::launch) will start.
    fn starts(&self) -> Starts {
        Starts::Nothing
    }

    /// Starts or joins the job's processes, before any later component is made.
    fn launch(&mut self, launch: &Launch) -> Result<Role> {
        let _ = launch;
        Ok(Role::Rank { local_rank: 0, local_size: 1 })
    }

    /// The group of all the job's ranks, if there are several.
    fn collectives(&self) -> Option<Collectives> {
        None
    }

    /// In a supervisor, waits a moment, and says whether the job is over. It passes on a request to stop.
    fn supervise(&mut self, should_stop: bool) -> Result<bool> {
        let _ = should_stop;
        Ok(true)
    }

    /// Ends this process's part in the job, with its `failure` if it had one, and leaves nothing running.
    ///
    /// It fails with the job's first cause if this process is the one to report it, and returns that cause if
    /// another process is.
    fn finish(&mut self, failure: Option<Error>) -> Result<Option<Error>> {
        failure.map_or(Ok(None), Err)
    }

    /// What it can do beyond the least.
    fn abilities(&self) -> Vec<Ability> {
        Vec::new()
    }

    /// Decides where the model goes, before [`prepare`](Self::prepare). By default each rank has its own part of a batch.
    fn plan(
        &mut self,
        model: &Handle<dyn Model>,
        declarations: &[Declaration],
        workload: &Workload,
    ) -> Result<Seat> {
        let _ = (model, declarations, workload);
        Ok(self.collectives().map_or(Seat::new(0, 1), |group| Seat::new(group.rank(), group.size())))
    }

    /// Hears, on every rank, that the optimizer or a checkpoint has changed what `prepare` returned.
    fn weights_changed(&mut self) -> Result<()> {
        Ok(())
    }

    /// Allocates and initialises what `declarations` lists, binds it to the model, and returns it.
    fn prepare(&mut self, model: Handle<dyn Model>, declarations: &[Declaration]) -> Result<Vec<Parameter>>;

    /// Computes the gradient of `scale` times the summed loss of all ranks' `batches`.
    fn train_step(&mut self, step: u64, batches: &[Batch], scale: f64) -> Result<StepOutput>;

    /// The 2-norm of the whole model's gradient, given this rank's share of it.
    fn gradient_norm(&mut self, gradients: &[Tensor]) -> Result<f64>;

    /// Scores this rank's part of a batch.
    fn evaluate(&mut self, batch: &Batch) -> Result<Vec<Metric>>;

    /// The model's outputs for this rank's part of a batch.
    fn predict(&mut self, batch: &Batch) -> Result<Tensors>;

    lifecycle_methods!();
}

kind!(Strategy, "strategy", Strategy_TO, Mutex);

impl abi::Strategy for Exported<dyn Strategy> {
    fn abilities(&self) -> Outcome<RString> {
        self.read("abilities", |this| Ok(serde_json::to_string(&this.abilities())?.into()))
    }

    fn starts(&self) -> Outcome<u32> {
        self.read("starts", |this| Ok(this.starts() as u32))
    }

    fn launch(&self, launch: RStr<'_>) -> Outcome<RString> {
        self.write("launch", |this| {
            Ok(serde_json::to_string(&this.launch(&serde_json::from_str(&launch)?)?)?.into())
        })
    }

    fn collectives(&self) -> Outcome<ROption<abi::CollectivesRef>> {
        self.read("collectives", |this| Ok(this.collectives().map(|group| group.0).into()))
    }

    fn supervise(&self, should_stop: bool) -> Outcome<bool> {
        self.write("supervise", |this| this.supervise(should_stop))
    }

    fn finish(&self, failure: ROption<abi::Error>) -> Outcome<ROption<abi::Error>> {
        self.write("finish", |this| {
            Ok(this.finish(failure.into_option().map(Error::from_abi))?.map(Error::into_abi).into())
        })
    }

    fn plan(&self, model: abi::ComponentRef, declarations: RStr<'_>, workload: RStr<'_>) -> Outcome<RString> {
        self.write("plan", |this| {
            let declarations: Vec<Declaration> = serde_json::from_str(&declarations)?;
            let seat =
                this.plan(&Handle::from_abi(model)?, &declarations, &serde_json::from_str(&workload)?)?;
            Ok(serde_json::to_string(&seat)?.into())
        })
    }

    fn weights_changed(&self) -> Outcome<()> {
        self.write("weights_changed", |this| this.weights_changed())
    }

    fn prepare(&self, model: abi::ComponentRef, declarations: RStr<'_>) -> Outcome<RVec<abi::Parameter>> {
        self.write("prepare", |this| {
            let declarations: Vec<Declaration> = serde_json::from_str(&declarations)?;
            this.prepare(Handle::from_abi(model)?, &declarations).map(raw_vec)
        })
    }

    fn train_step(&self, step: u64, batches: RSlice<'_, abi::Batch>, scale: f64) -> Outcome<abi::StepOutput> {
        self.write("train_step", |this| {
            let output = this.train_step(step, wrap_slice(batches), scale)?;
            Ok(abi::StepOutput {
                metrics: raw_vec(output.metrics),
                gradients: raw_gradients(output.gradients),
                backward_seconds: output.backward.as_secs_f64(),
                communication_seconds: output.communication.as_secs_f64(),
            })
        })
    }

    fn gradient_norm(&self, gradients: RSlice<'_, abi::Tensor>) -> Outcome<f64> {
        self.write("gradient_norm", |this| this.gradient_norm(wrap_slice(gradients)))
    }

    fn evaluate(&self, batch: &abi::Batch) -> Outcome<RVec<abi::Metric>> {
        self.write("evaluate", |this| this.evaluate(wrap(batch)).map(raw_vec))
    }

    fn predict(&self, batch: &abi::Batch) -> Outcome<RVec<abi::NamedTensor>> {
        self.write("predict", |this| Ok(this.predict(wrap(batch))?.0))
    }
}

/// The methods of [`Strategy`].
#[allow(missing_docs)]
impl Handle<dyn Strategy> {
    pub fn abilities(&self) -> Result<Vec<Ability>> {
        Ok(serde_json::from_str(&receive(self.interface.abilities())?)?)
    }

    pub fn starts(&self) -> Result<Starts> {
        let starts = [Starts::Nothing, Starts::Peers, Starts::AllRanks]
            .get(receive(self.interface.starts())? as usize);
        starts.copied().ok_or_else(|| {
            Error::failure(format!("strategy `{}` needs a later version of Sconce", self.name()))
        })
    }

    pub fn launch(&self, launch: &Launch) -> Result<Role> {
        Ok(serde_json::from_str(&receive(
            self.interface.launch(serde_json::to_string(launch)?.as_str().into()),
        )?)?)
    }

    pub fn collectives(&self) -> Result<Option<Collectives>> {
        Ok(receive(self.interface.collectives())?.into_option().map(Collectives))
    }

    pub fn supervise(&self, should_stop: bool) -> Result<bool> {
        receive(self.interface.supervise(should_stop))
    }

    pub fn finish(&self, failure: Option<Error>) -> Result<Option<Error>> {
        Ok(receive(self.interface.finish(failure.map(Error::into_abi).into()))?
            .into_option()
            .map(Error::from_abi))
    }

    pub fn plan(
        &self,
        model: &Handle<dyn Model>,
        declarations: &[Declaration],
        workload: &Workload,
    ) -> Result<Seat> {
        let (declarations, workload) =
            (serde_json::to_string(declarations)?, serde_json::to_string(workload)?);
        Ok(serde_json::from_str(&receive(self.interface.plan(
            model.to_abi(),
            declarations.as_str().into(),
            workload.as_str().into(),
        ))?)?)
    }

    pub fn weights_changed(&self) -> Result<()> {
        receive(self.interface.weights_changed())
    }

    pub fn prepare(&self, model: &Handle<dyn Model>, declarations: &[Declaration]) -> Result<Vec<Parameter>> {
        let declarations = serde_json::to_string(declarations)?;
        receive(self.interface.prepare(model.to_abi(), declarations.as_str().into())).map(wrap_vec)
    }

    pub fn train_step(&self, step: u64, batches: &[Batch], scale: f64) -> Result<StepOutput> {
        let output = receive(self.interface.train_step(step, raw_slice(batches), scale))?;
        Ok(StepOutput {
            metrics: wrap_vec(output.metrics),
            gradients: wrap_gradients(output.gradients),
            backward: Duration::try_from_secs_f64(output.backward_seconds)?,
            communication: Duration::try_from_secs_f64(output.communication_seconds)?,
        })
    }

    pub fn gradient_norm(&self, gradients: &[Tensor]) -> Result<f64> {
        receive(self.interface.gradient_norm(raw_slice(gradients)))
    }

    pub fn evaluate(&self, batch: &Batch) -> Result<Vec<Metric>> {
        receive(self.interface.evaluate(&batch.0)).map(wrap_vec)
    }

    pub fn predict(&self, batch: &Batch) -> Result<Tensors> {
        receive(self.interface.predict(&batch.0)).map(Tensors)
    }
}
