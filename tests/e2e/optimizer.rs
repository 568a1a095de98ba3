//! The fused optimizers, fed chosen gradients through the trainer.

use schemars::JsonSchema;
use sconce::{Loader, Loaders, Result, Tensor, Tensors};
use sconce_multi_tensor::Simd;
use sconce_plugin::random::Random;
use sconce_plugin::{
    Batch, Component, Context, Declaration, Handle, Init, Loss, Model, Optimizer, Parameter, Update, register,
};
use sconce_torch::tch::Kind;
use sconce_torch::{IntoHandle, ToTorch};
use serde::Deserialize;

use crate::lab::{Lab, Weights, assert_has, assert_near, distance, in_memory, on_device};

type Gradient = dyn Fn(&str, usize) -> Option<Tensor> + Send;

/// Starts from given weights, and has the gradient that a function gives for each name and step.
struct Scripted {
    weights: Tensors,
    gradient: Box<Gradient>,
    step: usize,
}

impl Model for Scripted {
    fn parameters(&self) -> Vec<Declaration> {
        self.weights
            .iter()
            .map(|(name, tensor)| Declaration::new(name, &tensor.shape(), Init::FromModel))
            .collect()
    }

    fn initial_value(&mut self, parameter: usize) -> Result<Tensor> {
        Ok(self.weights.iter().nth(parameter).unwrap().1.clone())
    }

    fn bind(&mut self, _: &[Parameter]) -> Result<()> {
        Ok(())
    }

    fn forward(&mut self, _: usize, _: &Batch, _: &[Tensor], _: bool) -> Result<Vec<Tensor>> {
        Ok(Vec::new())
    }

    fn loss(&mut self, _: &Batch, _: &[Tensor], _: bool) -> Result<Loss> {
        Ok(Loss::new(Tensor::scalar(1.0), Vec::new()))
    }

    fn outputs(&mut self, _: &Batch, _: &[Tensor]) -> Result<Tensors> {
        Ok(Tensors::new())
    }

    fn backward(&mut self, _: &Tensor, _: f64) -> Result<()> {
        Ok(())
    }

    fn take_gradients(&mut self) -> Result<Vec<Option<Tensor>>> {
        self.step += 1;
        Ok(self.weights.iter().map(|(name, _)| (self.gradient)(name, self.step)).collect())
    }
}

/// Hands `fused-adam` the transpose of each matrix, which for an element-wise rule must change nothing.
struct Transposing(Handle<dyn Optimizer>);

#[derive(Deserialize, JsonSchema)]
struct Passed(serde_json::Map<String, serde_json::Value>);

impl Component for Transposing {
    type Options = Passed;

    fn new(options: Passed, context: &Context) -> Result<Self> {
        context.create("fused-adam", &options.0).map(Self)
    }
}

fn transposed(parameters: &[Parameter]) -> Vec<Parameter> {
    let flip = |tensor: &Tensor| tensor.to_torch().unwrap().detach().tr().into_handle();
    let one = |parameter: &Parameter| {
        let mut flipped = Parameter::new(parameter.name(), flip(parameter.value()), true);
        flipped.set_gradient(parameter.gradient().map(flip));
        flipped
    };
    parameters.iter().map(one).collect()
}

impl Optimizer for Transposing {
    fn prepare(&mut self, parameters: &[Parameter]) -> Result<()> {
        self.0.prepare(&transposed(parameters))
    }

    fn step(&mut self, update: &Update<'_>) -> Result<()> {
        self.0.step(&transposed(update.parameters), update.lr, 1.0)
    }
}

register!(Optimizer, "transposing", Transposing);

fn optimise(
    lab: &Lab,
    options: &str,
    steps: usize,
    weights: Tensors,
    gradient: Box<Gradient>,
) -> Result<Weights> {
    let trainer =
        "max_epochs = 1\nlimit_val_batches = 0\nfind_unused_parameters = true\nenable_checkpointing = false";
    let trainer = lab.trainer("run", &format!("optimizer = {{ {options} }}\n[trainer]\n{trainer}"));
    let mut trainer = trainer.overwrite().model(Scripted { weights, gradient, step: 0 });
    trainer.config_mut().set("accelerator.threads", 2)?;
    let rows = Tensors::new().with("x", Tensor::from_vec(vec![0f32; steps], &[steps])?);
    trainer.fit(Loaders::new().train(Loader::from_tensors(rows, 1)?))?;
    trainer.weights().map(in_memory)
}

fn one(value: f32) -> Tensor {
    Tensor::from_vec(vec![value], &[1]).unwrap()
}

#[test]
pub fn decay_joins_the_gradient_in_adam_and_shrinks_the_weight_in_adamw() {
    let lab = Lab::new();
    for (mode, gradient, expected) in [
        (", adam_w_mode = false", 1.0, 0.90),
        ("", 1.0, 0.89),
        (", adam_w_mode = false", 0.0, 0.90),
        ("", 0.0, 0.99),
    ] {
        let options = format!("lr = 0.1, weight_decay = 0.1{mode}");
        let weights = optimise(
            &lab,
            &options,
            1,
            Tensors::new().with("w", one(1.0)),
            Box::new(move |_, _| Some(one(gradient))),
        );
        assert_near(weights.unwrap()["w"][0].into(), expected, 1e-6);
    }
}

#[test]
pub fn a_late_parameter_is_untouched_until_its_first_gradient_and_then_counts_its_own_steps() {
    let lab = Lab::new();
    let late = |steps| {
        let weights = Tensors::new().with("early", one(1.0)).with("late", one(1.0));
        let gradient = |name: &str, step| (name == "early" || step >= 5).then(|| one(1.0));
        optimise(&lab, "lr = 0.1, weight_decay = 0.1", steps, weights, Box::new(gradient)).unwrap()["late"][0]
    };
    assert_eq!(late(4), 1.0);
    assert_near(late(5).into(), 0.89, 1e-6);
}

/// The same gradients of each width, on the lab's accelerator and on `cpu`, over whole, partial and uneven chunks.
pub fn follow_the_cpu(lab: &Lab) {
    let cpu = on_device("cpu", Lab::new);
    let values = |len: usize, seed: usize| {
        let mut random = Random::new(seed as u64);
        Tensor::from_vec(Vec::from_iter((0..len).map(|_| random.below(2001) as f32 / 1e3 - 1.0)), &[len])
            .unwrap()
    };
    for options in [
        "weight_decay = 0.1",
        "weight_decay = 0.1, adam_w_mode = false, amsgrad = true",
        "name = 'fused-sgd', weight_decay = 0.1",
        "name = 'fused-sgd', momentum = 0.8, nesterov = true",
        "name = 'fused-sgd', momentum = 0.9, dampening = 0.3",
        "name = 'fused-adagrad', lr_decay = 0.01, weight_decay = 0.1",
        "name = 'fused-lamb'",
        "name = 'fused-novograd', weight_decay = 0.01",
    ] {
        let [found, expected] = [lab, &cpu].map(|lab| {
            let weights = [1, 3, 1024, 1027, 200_003].map(|len| (len.to_string(), values(len, len)));
            let gradient = move |name: &str, step: usize| {
                let (len, kind) =
                    (name.parse::<usize>().unwrap(), [Kind::Float, Kind::BFloat16, Kind::Half][step % 3]);
                // Every other one starts at an odd address.
                let whole = values(len + 1, len + step).to_torch().unwrap().to_kind(kind);
                Some(whole.narrow(0, step as i64 % 2, len as i64).into_handle())
            };
            optimise(
                lab,
                &format!("lr = 0.01, {options}"),
                6,
                weights.into_iter().collect(),
                Box::new(gradient),
            )
            .unwrap()
        });
        let difference = distance(&found, &expected);
        assert!(difference <= 1e-6, "{options}: {difference}");
    }
}

/// For other accelerators: on `cpu` both sides are the same.
pub fn every_optimizer_follows_the_cpu() {
    follow_the_cpu(&Lab::new());
}

#[test]
fn a_group_pattern_that_matches_nothing_is_an_error() {
    let options = "groups = [{ match = '*.bais', weight_decay = 0.0 }]";
    let error =
        optimise(&Lab::new(), options, 1, Tensors::new().with("a.bias", one(1.0)), Box::new(|_, _| None));
    assert_has(&error.unwrap_err().to_string(), &["`*.bais` matches no parameter", "`a.bias`"]);
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn every_vector_path_agrees_with_pytorch_on_tensors_of_every_form() {
    let lab = Lab::new();
    let shapes: std::collections::BTreeMap<String, Vec<usize>> =
        serde_json::from_value(lab.python("optimizers.py").json()).unwrap();
    let (start, gradients) =
        (lab.tensors("start.safetensors"), std::sync::Arc::new(lab.tensors("gradients.safetensors")));
    let cases = [
        ("adam", "adam_w_mode = false, weight_decay = 0.01"),
        ("sgd", "name = 'fused-sgd', weight_decay = 0.1"),
        ("momentum", "name = 'fused-sgd', momentum = 0.9, dampening = 0.3"),
        ("nesterov", "name = 'fused-sgd', momentum = 0.8, weight_decay = 0.1, nesterov = true"),
        (
            "adagrad",
            "name = 'fused-adagrad', lr_decay = 0.01, weight_decay = 0.1, initial_accumulator_value = 0.5",
        ),
        ("lamb", "name = 'fused-lamb'"),
        ("novograd", "name = 'fused-novograd', weight_decay = 0.01"),
        ("adamw", "weight_decay = 0.1"),
        ("adamw", "weight_decay = 0.1, name = 'transposing'"),
        ("amsgrad", "weight_decay = 0.1, amsgrad = true, betas = [0.8, 0.9], eps = 1e-3"),
        ("groups", "weight_decay = 0.1, groups = [{ match = '*.bias', weight_decay = 0.0, lr = 3e-3 }]"),
    ];
    for simd in Simd::available() {
        for (expected, options) in cases {
            let weights = start.iter().map(|(name, values)| {
                (name.clone(), Tensor::from_vec(values.clone(), &shapes[name]).unwrap())
            });
            let (weights, gradients, shapes) = (weights.collect(), gradients.clone(), shapes.clone());
            let gradient = move |name: &str, step| {
                Tensor::from_vec(gradients[&format!("{name}/{step}")].clone(), &shapes[name]).ok()
            };
            let options = format!("lr = 1e-3, simd = '{}', {options}", simd.name());
            let found = optimise(&lab, &options, 100, weights, Box::new(gradient)).unwrap();
            let difference = distance(&found, &lab.tensors(&format!("{expected}.safetensors")));
            assert!(difference <= 1e-6, "{options}: {difference}");
        }
    }
}
