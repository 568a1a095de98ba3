//! The fused layers and the routed matrix products, against libtorch's own operators in double precision.

use proptest::prelude::*;
use sconce_layers::transformer::causal_attention;
use sconce_layers::{Activation, Head, Norm, NormKind};
use sconce_plugin::random::Random;
use sconce_plugin::{Batch, Task, Tensors};
use sconce_torch::tch::{Kind, Reduction, Tensor};
use sconce_torch::{IntoHandle, ToTorch};

use crate::lab::{Lab, assert_near, distance, metric, properties};

fn draw(random: &mut Random, shape: &[i64], spread: f64) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|_| (random.normal() * spread) as f32).collect();
    Tensor::from_slice(&values).view(shape)
}

/// Runs `layer` in `kind` and in double precision, which no fused kernel takes, and compares outputs and gradients.
#[track_caller]
fn compare(inputs: &[Tensor], kind: Kind, layer: impl Fn(&[Tensor]) -> Tensor) {
    let [fused, plain] = [kind, Kind::Double].map(|wide| {
        let leaves: Vec<_> = inputs
            .iter()
            .map(|input| input.to_kind(kind).to_kind(wide).detach().set_requires_grad(true))
            .collect();
        let output = layer(&leaves);
        let slopes = draw(&mut Random::new(1), &output.size(), 1.0).to_kind(kind).to_kind(output.kind());
        let mut results =
            Tensor::run_backward(&[(&output * slopes).sum(Kind::Double)], &leaves, false, false);
        results.push(output.detach());
        results
    });
    for (fused, plain) in fused.iter().zip(&plain) {
        let (error, size) =
            ((fused.to_kind(Kind::Double) - plain).abs().max(), plain.abs().max().double_value(&[]));
        assert_near(
            error.double_value(&[]),
            0.0,
            (1.0 + size) * if kind == Kind::Float { 2e-5 } else { 1e-2 },
        );
    }
}

fn kinds() -> impl Strategy<Value = Kind> {
    prop::sample::select(vec![Kind::Float, Kind::Float, Kind::BFloat16, Kind::Half])
}

proptest! {
    #![proptest_config(properties(32))]

    #[test]
    fn row_norms(rows in 1..400i64, width in 3..200i64, form in 0..3usize, kind in kinds(), seed: u64) {
        let (mut random, mut declarations) = (Random::new(seed), Vec::new());
        let (norm_kind, bias) = [(NormKind::Layer, true), (NormKind::Layer, false), (NormKind::Rms, false)][form];
        let norm = Norm::with(&mut declarations, "n", norm_kind, width as usize, bias, 1e-5);
        let mut inputs: Vec<_> = declarations.iter().map(|_| draw(&mut random, &[width], 1.0)).collect();
        inputs.push(draw(&mut random, &[2, rows, width], 2.0) + 3.0);
        compare(&inputs, kind, |leaves| norm.forward(&leaves.into(), leaves[leaves.len() - 1].shallow_clone(), true).unwrap());
    }

    #[test]
    fn gelu(len in 1..50_000i64, spread in prop_oneof![Just(1.0), Just(30.0)], kind in kinds(), seed: u64) {
        compare(&[draw(&mut Random::new(seed), &[len], spread)], kind, |x| Activation::GeluTanh.forward(&x[0]).unwrap());
    }

    #[test]
    fn attention([sequences, heads, width] in [1..4i64, 1..4i64, 1..20i64], positions in 1..150i64, kind in kinds(), seed: u64) {
        let x = draw(&mut Random::new(seed), &[sequences, positions, 3 * heads * width], 1.5);
        compare(&[x], kind, |x| causal_attention(&x[0], width as usize, None).unwrap());
    }

    #[test]
    fn cross_entropy(rows in 50..200i64, classes in 90..300i64, kind in kinds(), seed: u64) {
        let mut random = Random::new(seed);
        let y = Tensor::from_slice(&Vec::from_iter((0..rows).map(|_| random.below(classes as usize) as i64)));
        let batch = Batch::new(Tensors::new().with("y", y.shallow_clone().into_handle()), rows as usize);
        let head = Head::new(&Task::NextToken { vocabulary: classes as usize }).unwrap();
        compare(&[draw(&mut random, &[rows, classes], 20.0)], kind, |x| match x[0].kind() {
            Kind::Double => x[0].cross_entropy_loss::<Tensor>(&y, None, Reduction::Sum, -100, 0.0),
            _ => head.loss(&x[0], &batch, true).unwrap().sum.to_torch().unwrap(),
        });
    }
}

#[test]
fn attention_drops_the_same_weights_forward_and_backward() {
    // With queries and keys of zero the output is linear in the values, so it is their product with the gradient.
    let values = draw(&mut Random::new(0), &[2, 100, 8], 1.0).abs().set_requires_grad(true);
    let x = Tensor::cat(&[values.zeros_like(), values.zeros_like(), values.shallow_clone()], 2);
    let [dropped, whole] =
        [Some((0.5, 7)), None].map(|rate| causal_attention(&x, 4, rate).unwrap().sum(None));
    dropped.backward();
    let [dropped, whole, again] =
        [dropped, whole, (values.grad() * &values).sum(None)].map(|sum| sum.double_value(&[]));
    assert_near(again / dropped, 1.0, 1e-5);
    assert!(dropped != whole && (dropped / whole - 1.0).abs() < 0.1, "{dropped} {whole}");
}

#[test]
fn a_nan_comes_through_every_kernel() {
    let x = Tensor::from_slice(&[[0.5f32; 23].as_slice(), &[f32::NAN]].concat()).view([1, 2, 12]);
    let norm = Norm::with(&mut Vec::new(), "n", NormKind::Rms, 12, false, 1e-5);
    let normal = norm.forward(&[x.get(0).get(0)][..].into(), x.shallow_clone(), true);
    for output in [Activation::GeluTanh.forward(&x), causal_attention(&x.flip(2), 2, None), normal] {
        assert!(output.unwrap().sum(None).double_value(&[]).is_nan());
    }
}

#[test]
fn whatever_multiplies_matrices_the_result_is_the_same() {
    let lab = Lab::new();
    let wide =
        "model.hidden=[300,70] data.batch_size=200 accelerator.threads=2 optimizer={name='fused-sgd',lr=0.1}";
    for matmul in ["libtorch", "gemm"] {
        lab.fit(matmul, &format!("{wide} accelerator.matmul={matmul}")).succeeds();
        let brain = lab
            .fit(
                &format!("{matmul}-16"),
                &format!("{wide} accelerator.matmul={matmul} trainer.precision=bf16-mixed"),
            )
            .json();
        assert!(metric(&brain, "val_acc") > 0.2);
        let attention = "model={name='gat',heads=2} data.undirected=true optimizer={name='fused-sgd',lr=0.1}";
        let karate = crate::lab::root().join("examples/karate.toml");
        lab.run(&format!(
            "fit {} output={matmul}-gat {attention} accelerator.matmul={matmul}",
            karate.display()
        ))
        .succeeds();
    }
    for (suffix, tolerance) in [("", 1e-5), ("-16", 2e-3), ("-gat", 1e-4)] {
        assert_near(
            distance(&lab.weights(&format!("gemm{suffix}")), &lab.weights(&format!("libtorch{suffix}"))),
            0.0,
            tolerance,
        );
    }
    lab.run("doctor").succeeds().prints(&["matmul", "float32 by"]);
}
