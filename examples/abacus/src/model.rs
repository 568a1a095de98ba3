//! A linear classifier, each of whose tensors is on the device.

use sconce_plugin::options::NoOptions;
use sconce_plugin::{
    Batch, Component, Context, DType, Declaration, Error, Init, Loss, Metric, Model, Parameter, Result, Task,
    Tensor, Tensors,
};

use crate::memory::{self, allocate, read};

pub struct Linear {
    classes: usize,
    inputs: usize,
    parameters: Vec<Parameter>,
    /// The gradient of the latest loss, and the sum of those that have gone backward.
    latest: Vec<f64>,
    gradient: Option<Tensor>,
}

impl Component for Linear {
    type Options = NoOptions;
    const EXAMPLE: &str = crate::EXAMPLE;

    fn new(_: NoOptions, context: &Context) -> Result<Self> {
        memory::require_abacus(context)?;
        let schema = context.schema()?;
        let Task::Classification { classes } = &schema.task else {
            return Err(Error::input("`abacus-linear` only classifies"));
        };
        let inputs = schema.input("x")?.shape.iter().product();
        Ok(Self {
            classes: classes.len(),
            inputs,
            parameters: Vec::new(),
            latest: Vec::new(),
            gradient: None,
        })
    }
}

impl Linear {
    fn predictions(&self, probabilities: &[f64]) -> Vec<f64> {
        let likeliest =
            |row: &[f64]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0) as f64;
        probabilities.chunks(self.classes).map(likeliest).collect()
    }
}

impl Model for Linear {
    fn parameters(&self) -> Vec<Declaration> {
        vec![Declaration::new("weight", &[self.classes, self.inputs], Init::Normal(0.01))]
    }

    fn bind(&mut self, parameters: &[Parameter]) -> Result<()> {
        self.parameters = parameters.to_vec();
        Ok(())
    }

    fn forward(&mut self, _: usize, batch: &Batch, _: &[Tensor], _: bool) -> Result<Vec<Tensor>> {
        let (weight, mut probabilities) = (read(self.parameters[0].value())?, Vec::new());
        for x in read(batch.get("x")?)?.chunks(self.inputs) {
            let logits = Vec::from_iter(
                weight.chunks(self.inputs).map(|own| own.iter().zip(x).map(|(w, x)| w * x).sum::<f64>()),
            );
            probabilities.extend(
                logits.iter().map(|own| 1.0 / logits.iter().map(|other| (other - own).exp()).sum::<f64>()),
            );
        }
        Ok(vec![allocate(probabilities, DType::F32, &[batch.len(), self.classes])?])
    }

    fn loss(&mut self, batch: &Batch, inputs: &[Tensor], _: bool) -> Result<Loss> {
        let (x, y, probabilities) = (read(batch.get("x")?)?, read(batch.get("y")?)?, read(&inputs[0])?);
        let weights = batch.tensors().find("weight").map_or(Ok(vec![1.0; y.len()]), read)?;
        let mut sum = 0.0;
        self.latest = vec![0.0; self.classes * self.inputs];
        for (example, probabilities) in probabilities.chunks(self.classes).enumerate() {
            let (label, x) = (y[example] as usize, &x[example * self.inputs..]);
            sum -= weights[example] * probabilities[label].ln();
            for (index, slope) in self.latest.iter_mut().enumerate() {
                let class = index / self.inputs;
                *slope += weights[example]
                    * (probabilities[class] - f64::from(class == label))
                    * x[index % self.inputs];
            }
        }
        let right = self
            .predictions(&probabilities)
            .iter()
            .zip(&y)
            .filter(|(predicted, label)| predicted == label)
            .count();
        let scalar = |value| allocate(vec![value], DType::F64, &[]);
        Ok(Loss::new(scalar(sum)?, vec![Metric::mean("acc", scalar(right as f64)?, y.len() as f64)]))
    }

    fn outputs(&mut self, batch: &Batch, inputs: &[Tensor]) -> Result<Tensors> {
        let predictions = allocate(self.predictions(&read(&inputs[0])?), DType::I64, &[batch.len()])?;
        Ok(Tensors::new().with("prediction", predictions).with("probabilities", inputs[0].clone()))
    }

    fn backward(&mut self, _: &Tensor, scale: f64) -> Result<()> {
        let zeros = || allocate(vec![0.0; self.latest.len()], DType::F32, &[self.classes, self.inputs]);
        let gradient = self.gradient.take().map_or_else(zeros, Ok)?;
        memory::update(self.gradient.insert(gradient), |index, sum| sum + scale * self.latest[index])
    }

    fn take_gradients(&mut self) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![self.gradient.take()])
    }
}
