//! Modules from PyTorch, and batch norm over several ranks.

use serde_json::json;

use crate::graph_lab::{one_type, random_pairs};
use crate::lab::{Lab, Output, assert_near, distance, metric, root};

/// Batches of 7, 7, 7 and 2, so that three ranks have uneven parts and then an empty one.
fn with_scripts() -> Lab {
    let lab = Lab::new();
    lab.python("scripts.py make").succeeds();
    let data = "{ name = 'table', path = 'images.npz', target = 'y', split = [1.0], batch_size = 7, shuffle = false, standardize = false }";
    lab.write("script.toml", format!("data = {data}\nmodel.name = 'torchscript'\noptimizer = {{ name = 'fused-sgd', lr = 0.05 }}\ntrainer.max_epochs = 2\naccelerator.threads = 1"));
    lab
}

fn fit(lab: &Lab, module: &str, options: &str) -> Output {
    lab.run(&format!("fit script.toml --json --overwrite output=run model.path={module}.pt {options}"))
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn a_module_trains_as_in_pytorch_on_any_ranks_and_its_weights_go_back() {
    let lab = with_scripts();
    let synchronised = "trainer.sync_batchnorm=true strategy.bucket_cap_mb=0.001 accelerator.devices";
    for module in ["convnet", "norms", "tied"] {
        for options in [
            String::new(),
            format!("{synchronised}=3"),
            format!("{synchronised}=2 strategy.name=ddp-spawn strategy.backend=gloo"),
        ] {
            fit(&lab, module, &options).succeeds();
            // The running statistics are among the weights.
            let difference = distance(&lab.weights("run"), &lab.tensors(&format!("{module}.safetensors")));
            assert!(
                difference < if module == "norms" { 1e-3 } else { 2e-5 },
                "{module} {options}: {difference}"
            );
        }
    }
    lab.run("predict run --to hidden.csv --output hidden").succeeds();
    assert!(lab.rows("hidden.csv")[22].contains_key("hidden_63"));
    for module in ["tied", "convnet"] {
        fit(&lab, module, "").succeeds();
        lab.run("export run --to out.safetensors").succeeds();
        lab.run("predict run --to out.csv").succeeds();
        let classes: Vec<u64> =
            lab.rows("out.csv").iter().map(|row| row["prediction"].parse().unwrap()).collect();
        assert_eq!(json!(classes), lab.python(&format!("scripts.py load {module} out.safetensors")).json());
    }
    fit(&lab, "convnet", "accelerator.devices=2").succeeds();
    assert!(distance(&lab.weights("run"), &lab.tensors("convnet.safetensors")) > 1e-2);
    fit(&lab, "convnet", "accelerator.devices=2 trainer.sync_batchnorm=true strategy.name=naive")
        .fails(2, &["`naive` cannot synchronise"]);
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn the_example_learns_in_every_precision_and_other_files_and_batches_are_understood_or_refused() {
    let lab = with_scripts();
    let example = format!(
        "fit {} --json model.path=convnet.pt accelerator.threads=1",
        root().join("examples/torchscript/convnet.toml").display()
    );
    assert!(metric(&lab.run(&example).json(), "test_acc") > 0.96);
    for precision in ["bf16-mixed", "16-mixed", "bf16-true accelerator.devices=2", "16-true"] {
        let summary =
            lab.run(&format!("{example} trainer.max_epochs=1 trainer.precision={precision}")).json();
        assert!(metric(&summary, "test_acc") > 0.8, "{precision}: {summary}");
    }

    assert_eq!(fit(&lab, "convnet", "trainer.limit_val_batches=0").succeeds().warnings(), 0);
    fit(&lab, "traced", "").succeeds().says(&["traced", "training and evaluation"]);
    let script = |file: &str, options: &str| {
        lab.fit("other", &format!("--overwrite model={{name='torchscript',path='{file}'}} {options}"))
    };
    script("traced-linear.pt", "").succeeds().says(&["traced"]);
    script("state.pt", "").fails(2, &["state.pt", "torch.jit.script"]);
    script("digits.toml", "").fails(2, &["digits.toml", "torch.jit.script"]);
    script("narrow.pt", "").fails(2, &["[32, 1]", "[32, 10]"]);
    script("narrow.pt", "model.loss=mse").fails(2, &["does not suit"]);
    script("narrow.pt", "model.loss=own").fails(2, &["no method `loss`"]);
    script("penalised.pt", "").fails(2, &["not given `y`", "model.loss"]);
    assert!(metric(&script("penalised.pt", "model.loss=cross_entropy").json(), "train_loss") < 2.3);
    script("tied.pt", "data.class_weight=balanced").fails(2, &["weights"]);
    script("graph.pt", "").fails(2, &["`edge_index`", "model.inputs"]);
    let losses = ["mse", "huber", "l1"].map(|loss| {
        script("narrow.pt", &format!("data.task=regression model.loss={loss} optimizer.lr=0.0 schedule="))
            .json()
    });
    assert!(metric(&losses[1], "val_loss") < metric(&losses[0], "val_loss") / 2.0);
    assert!(
        metric(&losses[1], "val_loss") < metric(&losses[2], "val_loss")
            && metric(&losses[2], "val_mae") == metric(&losses[0], "val_mae")
    );

    lab.write_nodes("n.csv", 60);
    lab.write_edges("e.csv", random_pairs(0, 200, 60, 60));
    lab.write_graph_config(&one_type("node-data", ", target = 'label', features = ['time']", ""));
    let graph = "model={name='torchscript',path='graph.pt',inputs=['n.x','n__to__n.edge_index']}";
    let [whole, sampled] = ["sampler=", "accelerator.devices=2 data.batch_size=60"]
        .map(|options| lab.fit_graph(&format!("{graph} {options}")).json());
    assert_near(metric(&whole, "test_loss"), metric(&sampled, "test_loss"), 1e-5);
}

#[test]
fn a_graph_model_with_synchronised_batch_norm_is_the_same_on_three_ranks() {
    let lab = Lab::new();
    lab.write_nodes("n.csv", 20);
    lab.write_graph_config(&one_type("node-data", ", target = 'label', features = ['time']", ""));
    let common = "model={name='gin',norm='batch'} data.batch_size=5 optimizer={name='fused-sgd',lr=0.01} trainer.sync_batchnorm=true";
    lab.write_edges("e.csv", [(0, 0)]);
    let [one, three] = [1, 3].map(|ranks| {
        lab.fit_graph(&format!("{common} accelerator.devices={ranks}")).succeeds();
        lab.weights("run")
    });
    assert_near(distance(&one, &three), 0.0, 1e-4);
}
