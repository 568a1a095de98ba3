//! It computes its own gradient, and so needs no libtorch. For autograd, implement `sconce_torch::Network`.

use sconce_plugin::{
    Batch, Component, Context, Declaration, Error, Init, Loss, Metric, Model, Parameter, Result, Task,
    Tensor, Tensors,
};

/// A linear classifier, on the CPU.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The first weights are drawn from within plus and minus this.
    #[serde(default)]
    spread: f64,
}

struct Linear {
    declaration: Declaration,
    classes: usize,
    inputs: usize,
    parameters: Vec<Parameter>,
    /// The gradient of the latest loss, and the sum of those that have gone backward.
    latest: Vec<f32>,
    gradient: Option<Vec<f32>>,
}

impl Component for Linear {
    type Options = Options;

    fn new(options: Options, context: &Context) -> Result<Self> {
        let schema = context.schema()?;
        let Task::Classification { classes } = &schema.task else {
            return Err(Error::input("`NAME` only classifies"));
        };
        let (classes, inputs) = (classes.len(), schema.input("x")?.shape.iter().product());
        let declaration = Declaration::new("weight", &[classes, inputs], Init::Uniform(options.spread));
        Ok(Self { declaration, classes, inputs, parameters: Vec::new(), latest: Vec::new(), gradient: None })
    }
}

fn softmax(scores: Vec<f32>) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| (score - highest).exp()).sum();
    scores.iter().map(|score| (score - highest).exp() / total).collect()
}

fn likeliest(probabilities: &[f32]) -> i64 {
    (0..).zip(probabilities).max_by(|a, b| a.1.total_cmp(b.1)).map_or(0, |(class, _)| class)
}

impl Model for Linear {
    fn parameters(&self) -> Vec<Declaration> {
        vec![self.declaration.clone()]
    }

    fn bind(&mut self, parameters: &[Parameter]) -> Result<()> {
        self.parameters = parameters.to_vec();
        Ok(())
    }

    fn forward(&mut self, _: usize, batch: &Batch, _: &[Tensor], _: bool) -> Result<Vec<Tensor>> {
        let (x, weight) = (batch.get("x")?.to_vec::<f32>()?, self.parameters[0].value().to_vec::<f32>()?);
        let scores = |row: &[f32]| {
            weight.chunks(self.inputs).map(|own| own.iter().zip(row).map(|(w, x)| w * x).sum()).collect()
        };
        let probabilities = x.chunks(self.inputs).flat_map(|row| softmax(scores(row))).collect();
        Ok(vec![Tensor::from_vec(probabilities, &[batch.len(), self.classes])?])
    }

    fn loss(&mut self, batch: &Batch, inputs: &[Tensor], _: bool) -> Result<Loss> {
        if batch.get("weight").is_ok() {
            return Err(Error::input("`NAME` cannot weigh its examples"));
        }
        let (x, y) = (batch.get("x")?.to_vec::<f32>()?, batch.get("y")?.to_vec::<i64>()?);
        let (probabilities, mut sum, mut right) = (inputs[0].to_vec::<f32>()?, 0.0, 0.0);
        self.latest = vec![0.0; self.classes * self.inputs];
        for ((row, probabilities), label) in
            x.chunks(self.inputs).zip(probabilities.chunks(self.classes)).zip(y)
        {
            sum -= f64::from(probabilities[label as usize].max(f32::MIN_POSITIVE).ln());
            right += f64::from(likeliest(probabilities) == label);
            for ((class, own), probability) in
                (0..).zip(self.latest.chunks_mut(self.inputs)).zip(probabilities)
            {
                let error = probability - f32::from(class == label);
                own.iter_mut().zip(row).for_each(|(gradient, x)| *gradient += error * x);
            }
        }
        Ok(Loss::new(
            Tensor::scalar(sum),
            vec![Metric::mean("acc", Tensor::scalar(right), batch.len() as f64)],
        ))
    }

    fn outputs(&mut self, batch: &Batch, inputs: &[Tensor]) -> Result<Tensors> {
        let classes = inputs[0].to_vec::<f32>()?.chunks(self.classes).map(likeliest).collect();
        Ok(Tensors::new()
            .with("prediction", Tensor::from_vec(classes, &[batch.len()])?)
            .with("probabilities", inputs[0].clone()))
    }

    fn backward(&mut self, _: &Tensor, scale: f64) -> Result<()> {
        let gradient = self.gradient.get_or_insert_with(|| vec![0.0; self.latest.len()]);
        gradient.iter_mut().zip(&self.latest).for_each(|(sum, latest)| *sum += latest * scale as f32);
        Ok(())
    }

    fn take_gradients(&mut self) -> Result<Vec<Option<Tensor>>> {
        let shape = [self.classes, self.inputs];
        Ok(vec![self.gradient.take().map(|gradient| Tensor::from_vec(gradient, &shape)).transpose()?])
    }
}

sconce_plugin::register!(Model, "NAME", Linear);

#[test]
fn large_scores_do_not_overflow() {
    assert_eq!(softmax(vec![1e4, 1e4]), [0.5, 0.5]);
}
