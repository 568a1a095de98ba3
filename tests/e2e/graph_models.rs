//! The graph models: against PyG, against their plain twins, and on real data.

use proptest::prelude::*;
use sconce_layers::graph::{
    Adjacency, Convolution, GatConv, GcnConv, GinConv, Messages, SageConv, Widths, aggregate,
    aggregate_with_libtorch,
};
use sconce_layers::{Activation, NormKind, dropout};
use sconce_plugin::random::Random;
use sconce_torch::tch::{Device, Kind, Tensor};
use sconce_torch::{ByName, ToTorch};

use crate::graph_lab::{data, one_type, random_pairs};
use crate::lab::{Lab, assert_near, distance, metric, properties, root};

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn each_layer_has_pygs_output_and_gradients_on_the_same_weights() -> sconce::Result<()> {
    let lab = Lab::new();
    let cases: Vec<String> = serde_json::from_value(lab.python("pyg_layers.py").json())?;
    assert_eq!(cases.len(), 10);
    for case in cases {
        let file = sconce_data::tensors(&lab.path(&format!("{case}.safetensors")))?;
        let width = |name: &str| file.find(name).map(|tensor| tensor.shape()[1]);
        let (widths, mut declarations) =
            (Widths { source: 6, target: width("targets"), edge: width("edge_attr"), output: 4 }, Vec::new());
        let layer: Box<dyn Convolution> = match &case[..3] {
            "gcn" => Box::new(GcnConv::new(&mut declarations, "conv", widths)),
            "sag" => Box::new(SageConv::new(&mut declarations, "conv", widths)),
            "gat" => {
                Box::new(GatConv::new(&mut declarations, "conv", widths, 2, !case.contains("mean"), 0.0))
            }
            _ => Box::new(GinConv::new(&mut declarations, "conv", widths, NormKind::None, Activation::Relu)),
        };
        let inputs = ["sources", "targets", "edge_attr"].into_iter().filter(|name| file.find(name).is_some());
        let names: Vec<_> =
            declarations.iter().map(|declared| declared.name.as_str()).chain(inputs).collect();
        assert_eq!(
            names.len(),
            file.iter().filter(|(name, _)| name.starts_with("gradient.")).count(),
            "{case}"
        );
        let leaves = names
            .iter()
            .map(|name| Ok(file.torch(name)?.set_requires_grad(true)))
            .collect::<sconce::Result<Vec<_>>>()?;
        let leaf = |name: &str| names.iter().position(|other| *other == name).map(|at| &leaves[at]);
        let (sources, targets) = (leaf("sources").unwrap(), leaf("targets").or(leaf("sources")).unwrap());
        let edges =
            Adjacency::new(file.get("edge_index")?, sources.size()[0] as usize, targets.size()[0] as usize)?;

        let output = layer.forward(
            &(&*leaves).into(),
            Messages { edges: &edges, sources, targets, edge_features: leaf("edge_attr"), training: true },
        )?;
        assert!(output.allclose(&file.torch("output")?, 1e-4, 1e-5, false), "{case}");
        let gradients =
            Tensor::run_backward(&[(output * file.torch("slopes")?).sum(None)], &leaves, false, false);
        for (name, gradient) in names.iter().zip(gradients) {
            assert!(
                gradient.allclose(&file.torch(&format!("gradient.{name}"))?, 1e-4, 1e-5, false),
                "{case}: {name}"
            );
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(properties(96))]

    #[test]
    fn the_fused_aggregation_is_libtorchs_forward_and_backward(
        [sources, targets, heads, share] in [1..400usize, 1..400usize, 1..4usize, 1..40usize],
        count in prop_oneof![0..3usize, 0..3000usize],
        (is_weighted, mean, seed) in any::<(bool, bool, u64)>(),
    ) {
        let mut random = Random::new(seed);
        let [from, to] = [sources, targets].map(|nodes| (0..count).map(|_| random.below(nodes) as i64).collect::<Vec<_>>());
        let (edges, kept) = (Adjacency::from_ends(&from, &to, sources, targets).unwrap(), random.below(targets + 1));
        let mut leaf = |shape: [usize; 2]| {
            let values = (0..shape[0] * shape[1]).map(|_| random.normal() as f32).collect();
            sconce::Tensor::from_vec(values, &shape).unwrap().to_torch().unwrap().set_requires_grad(true)
        };
        let (x, slopes, weights) = (leaf([sources, heads * share]), leaf([kept, heads * share]), is_weighted.then(|| leaf([edges.edges(kept), heads])));
        let outputs = [aggregate(&edges, kept, &x, weights.as_ref(), mean).unwrap(), aggregate_with_libtorch(&edges, kept, &x, weights.as_ref(), mean)];
        let [fused, plain] = outputs.map(|output| {
            let mut results = Tensor::run_backward(&[(&output * &slopes).sum(None)], &Vec::from_iter([&x].into_iter().chain(&weights)), false, false);
            results.push(output);
            results
        });
        prop_assert!(fused.iter().zip(&plain).all(|(fused, plain)| fused.allclose(plain, 1e-3, 1e-3, false)));
    }
}

#[test]
fn dropout_drops_its_share_independently_and_goes_backward_through_the_same_mask() {
    let x = Tensor::ones([1000, 1000], (Kind::Float, Device::Cpu)).set_requires_grad(true);
    let [first, second] = [(); 2].map(|()| dropout(&x, 0.25, true).unwrap());
    let mean = |tensor: Tensor| tensor.mean(Kind::Double).double_value(&[]);
    assert_near(mean(first.eq(0.0)), 0.25, 0.005);
    [mean(first.shallow_clone()), mean(&first * &second), mean(&first * first.roll(1, 1))]
        .into_iter()
        .for_each(|mean| assert_near(mean, 1.0, 0.01));
    assert!(Tensor::run_backward(&[first.sum(None)], &[&x], false, false)[0].equal(&first));
}

#[test]
fn relu_in_place_is_libtorchs_forward_and_backward() {
    for shape in [[0, 4], [3, 7], [4099, 33]] {
        let [x, slopes] =
            [(); 2].map(|()| Tensor::randn(shape, (Kind::Float, Device::Cpu)).round_decimals(1));
        let x = x.set_requires_grad(true);
        let (ours, theirs) = (Activation::Relu.forward_owned(&x * 1.0).unwrap(), x.relu());
        let gradient =
            |output: &Tensor| Tensor::run_backward(&[(output * &slopes).sum(None)], &[&x], false, false);
        assert!(ours.equal(&theirs) && gradient(&ours)[0].equal(&gradient(&theirs)[0]), "{shape:?}");
    }
}

#[test]
fn skipping_nodes_that_a_layer_no_longer_needs_changes_nothing() {
    let lab = Lab::new();
    lab.write_nodes("n.csv", 200);
    lab.write_edges("e.csv", random_pairs(0, 500, 200, 200));
    lab.write_graph_config(&one_type(
        "node-data",
        ", target = 'label', features = ['time'], categorical = ['f']",
        ", features = ['time'], categorical = ['w']",
    ));
    // The degrees that GCN divides by need one more hop than its layers.
    for model in [
        "gcn sampler.num_neighbors=[-1,-1,-1]",
        "graph-sage",
        "gat model.heads=2 model.edge_features=true",
        "gin model.edge_features=true",
    ] {
        let common = format!("model.name={model} optimizer={{name='sgd',lr=0.1}}");
        lab.fit_graph(&common).succeeds();
        let trimmed = lab.weights("run");
        lab.fit_graph(&format!("{common} sampler={{name='everything'}}")).succeeds();
        assert_near(distance(&trimmed, &lab.weights("run")), 0.0, 1e-5);
    }
}

#[test]
fn a_type_that_batches_never_reach_trains_and_one_that_cannot_reach_the_head_has_no_parameter() {
    let lab = Lab::new();
    lab.write_nodes("n.csv", 40);
    lab.write_edges("e.csv", [(0, 39)]);
    let edges = "{ type = ['rare', 'to', 'n'], table = 'e.csv' }, { type = ['n', 'to', 'sink'], table = 'e.csv' }, { type = ['far', 'to', 'rare'], table = 'e.csv' }";
    lab.write_graph_config(&format!("name = 'node-data'\nbatch_size = 3\nnodes.n = {{ table = 'n.csv', target = 'label' }}\nedges = [{edges}]"));
    for (model, ranks) in [("gcn", 1), ("graph-sage", 2), ("gat", 2), ("gin", 2)] {
        let sampler = "sampler={name='neighbor-sampler',num_neighbors=[2,2]}";
        lab.fit_graph(&format!("model.name={model} model.norm=batch accelerator.devices={ranks} {sampler}"))
            .succeeds();
        let names: Vec<_> = lab.weights("run").into_keys().collect();
        assert!(
            names.iter().any(|name| name.starts_with("convs.0.far__"))
                && !names.iter().any(|name| name.contains("sink") || name.starts_with("convs.1.far__"))
        );
    }
}

#[test]
pub fn the_karate_club_needs_no_download() {
    let summary =
        Lab::new().run(&format!("fit {} --json", root().join("examples/karate.toml").display())).json();
    assert!(metric(&summary, "test_acc") > 0.85, "{summary}");
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn the_examples_on_published_data_run() {
    for (example, folder) in [("cora", "planetoid"), ("mutag", "tu/MUTAG"), ("movielens", "ml-latest-small")]
    {
        let config = root().join(format!("examples/{example}.toml"));
        Lab::new()
            .run(&format!(
                "fit {} trainer.max_steps=2 data.path={}",
                config.display(),
                data(folder).display()
            ))
            .succeeds();
    }
}

macro_rules! accuracy {
    ($($test:ident: $config:literal, $metric:literal, $seeds:literal, $least:literal;)*) => {$(
        #[test]
        #[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
        fn $test() {
            let (lab, config) = (Lab::new(), data(concat!("../configs/", $config)));
            let fit = |seed| lab.run(&format!("fit {} --json seed={seed} accelerator.threads=1", config.display())).json();
            let mean = (0..$seeds).map(|seed| metric(&fit(seed), $metric)).sum::<f64>() / f64::from($seeds);
            assert!(mean >= $least, "{mean}");
        }
    )*};
}

accuracy! {
    accuracy_of_gcn_on_cora: "cora-gcn.toml", "test_acc", 10, 0.81;
    accuracy_of_graph_sage_on_cora: "cora-sage.toml", "test_acc", 10, 0.79;
    accuracy_of_gin_on_mutag: "mutag-gin.toml", "test_acc", 30, 0.77;
    accuracy_of_gin_on_molbace: "molbace-gin.toml", "test_auc", 10, 0.69;
    accuracy_of_graph_sage_on_imdb: "imdb.toml", "test_acc", 10, 0.49;
    accuracy_of_graph_sage_on_movielens: "movielens.toml", "test_auc", 3, 0.85;
}
