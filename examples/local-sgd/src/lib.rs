//! Local SGD (Stich, 2019): ranks step by themselves, and average their weights now and then. A third party's strategy.
//!
//! It sends far less than `ddp`, and pays with a result that depends on the number of ranks. A checkpoint holds only
//! rank 0's optimizer, so a resume on several ranks is exact only for one with no state, at a multiple of `period`.

use std::num::NonZeroU64;

use sconce_plugin::{
    Ability, Accelerator, Batch, Collectives, Component, Context, Declaration, Description, Error, Handle,
    Init, Launch, Metric, Model, Operation, Parameter, Reduce, Replica, Result, Role, Starts, StepOutput,
    Strategy, Tensor, Tensors, serde_json,
};

/// Each rank trains its own copy, and the copies are averaged.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The steps between averages. Validation takes one too.
    period: NonZeroU64,
}

struct LocalSgd {
    period: u64,
    /// Only for its processes and their group, which spares this crate libtorch.
    ddp: Handle<dyn Strategy>,
    ranks: Option<Collectives>,
    accelerator: Handle<dyn Accelerator>,
    context: Context,
    replica: Option<Replica>,
    /// The latest step, counted from 1, if the copies have parted since they were last averaged.
    parted_at: Option<u64>,
    starts: Starts,
}

impl Component for LocalSgd {
    type Options = Options;
    const EXAMPLE: &str = "strategy.period = 3";

    fn new(options: Options, context: &Context) -> Result<Self> {
        let ddp: Handle<dyn Strategy> = context.create("ddp", &serde_json::json!({}))?;
        Ok(Self {
            period: options.period.get(),
            starts: ddp.starts()?,
            ddp,
            ranks: None,
            accelerator: context.accelerator()?,
            context: context.clone(),
            replica: None,
            parted_at: None,
        })
    }
}

impl LocalSgd {
    fn replica(&self) -> Result<&Replica> {
        self.replica.as_ref().ok_or_else(|| Error::failure("the strategy has no model yet"))
    }

    fn average(&mut self) -> Result<()> {
        let (Some(_), Some(ranks)) = (self.parted_at.take(), &self.ranks) else { return Ok(()) };
        for parameter in self.replica()?.parameters() {
            let value = parameter.value();
            if value.dtype()?.is_float() {
                ranks.run(Operation::AllReduce { tensor: value.clone(), reduce: Reduce::Sum })?;
                self.accelerator.scale(std::slice::from_ref(value), 1.0 / ranks.size() as f64)?;
                parameter.working().iter().try_for_each(|working| self.accelerator.copy(value, working))?;
            }
        }
        Ok(())
    }
}

impl Strategy for LocalSgd {
    fn abilities(&self) -> Vec<Ability> {
        vec![Ability::ChangesMaths]
    }

    fn starts(&self) -> Starts {
        self.starts
    }

    fn launch(&mut self, launch: &Launch) -> Result<Role> {
        let role = self.ddp.launch(launch)?;
        self.ranks = self.ddp.collectives()?;
        Ok(role)
    }

    fn collectives(&self) -> Option<Collectives> {
        self.ranks.clone()
    }

    fn finish(&mut self, failure: Option<Error>) -> Result<Option<Error>> {
        self.ranks = None;
        self.ddp.finish(failure)
    }

    fn prepare(&mut self, model: Handle<dyn Model>, declarations: &[Declaration]) -> Result<Vec<Parameter>> {
        let parameters =
            self.replica.insert(Replica::new(model, declarations, &self.context)?).parameters().to_vec();
        // Drawn weights are the same on every rank already, but a model's own may not be.
        for (parameter, _) in
            parameters.iter().zip(declarations).filter(|(_, declared)| declared.init == Init::FromModel)
        {
            for (ranks, tensor) in
                self.ranks.iter().cycle().zip(parameter.working().into_iter().chain([parameter.value()]))
            {
                ranks.run(Operation::Broadcast { tensor: tensor.clone(), root: 0 })?;
            }
        }
        Ok(parameters)
    }

    fn train_step(&mut self, step: u64, batches: &[Batch], scale: f64) -> Result<StepOutput> {
        let (rank, size) = self.ranks.as_ref().map_or((0, 1), |ranks| (ranks.rank(), ranks.size()));
        // So that the mean of the ranks' gradients is that of the whole batch.
        let mut output = self.replica()?.train_step(step, batches, scale * size as f64, rank, None)?;
        if batches.iter().all(Batch::is_empty) {
            for (gradient, parameter) in output.gradients.iter_mut().zip(self.replica()?.parameters()) {
                *gradient =
                    Some(self.accelerator.zeros(&parameter.value().shape(), parameter.value().dtype()?)?);
            }
        }
        self.parted_at = Some(step + 1);
        Ok(output)
    }

    fn weights_changed(&mut self) -> Result<()> {
        if self.parted_at.is_some_and(|step| step % self.period == 0) { self.average() } else { Ok(()) }
    }

    /// The root of the ranks' mean square, since all must agree on whether a step has overflowed.
    fn gradient_norm(&mut self, gradients: &[Tensor]) -> Result<f64> {
        let squares = Tensor::scalar(self.accelerator.sum_of_squares(gradients)?);
        self.ranks.iter().try_for_each(|ranks| {
            ranks.run(Operation::AllReduce { tensor: squares.clone(), reduce: Reduce::Sum })
        })?;
        Ok((squares.to_f64()?[0] / self.ranks.as_ref().map_or(1, Collectives::size) as f64).sqrt())
    }

    fn evaluate(&mut self, batch: &Batch) -> Result<Vec<Metric>> {
        self.average()?;
        self.replica()?.evaluate(batch)
    }

    fn predict(&mut self, batch: &Batch) -> Result<Tensors> {
        self.average()?;
        self.replica()?.predict(batch)
    }

    fn describe(&self) -> Description {
        Description::new().with("plan", format!("a copy on each rank, averaged every {} steps", self.period))
    }
}

sconce_plugin::register!(Strategy, "local-sgd", LocalSgd);
