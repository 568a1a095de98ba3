//! The loop: what it learns, and what its options mean.

use std::path::Path;

use serde_json::json;

use crate::lab::{Lab, assert_near, distance, metric};

pub const SGD: &str = "optimizer.name=sgd optimizer.lr=0.1 schedule=";

fn mean_accuracy_over_ten_seeds(lab: &Lab, config: &Path) -> f64 {
    let fit =
        |seed| lab.run(&format!("fit {} --json seed={seed} accelerator.threads=1", config.display())).json();
    (0..10).map(|seed| metric(&fit(seed), "test_acc")).sum::<f64>() / 10.0
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn the_digits_reach_pytorchs_accuracy() {
    let config = Path::new(&std::env::var_os("SCONCE_DATA").unwrap()).join("../configs/digits.toml");
    let accuracy = mean_accuracy_over_ten_seeds(&Lab::new(), &config);
    assert!(accuracy >= 0.96, "{accuracy}");
}

#[test]
pub fn the_example_in_the_repository_learns_and_fills_a_numbered_run_folder() {
    let lab = Lab::new();
    let summary =
        lab.run(&format!("fit {} --json", crate::lab::root().join("examples/digits.toml").display())).json();
    assert!(metric(&summary, "test_acc") > 0.95);
    assert_eq!(
        summary,
        serde_json::from_str::<serde_json::Value>(&lab.read("runs/digits/1/summary.json")).unwrap()
    );
    for (key, value) in [
        ("status", json!("finished")),
        ("global_step", json!(1200)),
        ("epoch", json!(30)),
        ("world_size", json!(1)),
    ] {
        assert_eq!(summary[key], value);
    }
    assert_eq!(summary["metrics"]["test_count"], 270);
    assert!(
        summary["steps_per_second"].as_f64().unwrap() > 0.0
            && summary["peak_memory_bytes"][0].as_u64().unwrap() > 1 << 20
    );
    assert_eq!(
        lab.list("runs/digits/1"),
        [".lock", "checkpoints", "config.toml", "metrics.csv", "summary.json", "tensorboard"]
    );
    lab.run("fit digits.toml trainer.max_epochs=0").succeeds();
    assert_eq!(lab.list("runs/digits"), ["1", "2"]);
}

#[test]
pub fn the_same_seed_gives_the_same_bits_and_another_seed_does_not() {
    let lab = Lab::new();
    for (run, seed) in [("a", 1), ("b", 1), ("c", 2)] {
        lab.fit(run, &format!("seed={seed} model.dropout=0.3 accelerator.threads=2")).succeeds();
    }
    assert_eq!(lab.weights("a"), lab.weights("b"));
    assert_ne!(lab.weights("a"), lab.weights("c"));
}

#[test]
pub fn two_batches_of_four_make_one_of_eight_even_when_the_last_is_short() {
    let lab = Lab::new();
    // 1257 training rows leave one example for the last step, and 1347 leave a batch of 3.
    for split in ["[0.7,0.15,0.15]", "[0.75,0.25]", "[0.8,0.2]"] {
        let common =
            format!("--overwrite {SGD} trainer.max_epochs=1 data.split={split} data.class_weight.3=4.0");
        let whole = lab.fit("whole", &format!("{common} data.batch_size=8")).json();
        let halves = lab
            .fit("halves", &format!("{common} data.batch_size=4 trainer.accumulate_grad_batches=2"))
            .json();
        assert_eq!(whole["global_step"], halves["global_step"]);
        assert_near(distance(&lab.weights("whole"), &lab.weights("halves")), 0.0, 1e-5);
    }
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn training_with_accumulation_and_clipping_follows_pytorch() {
    let lab = Lab::new();
    let common = "data.split=[1.0] data.shuffle=false trainer.max_epochs=1 schedule= trainer.accumulate_grad_batches=2";
    lab.fit("start", &format!("{common} trainer.max_epochs=0")).succeeds();
    let expected = lab.python("train_mlp.py start/checkpoints/last/model.safetensors").json();
    let by_value = "trainer.gradient_clip_algorithm=value trainer.gradient_clip_val=0.01";
    let cases = [
        ("sgd", SGD.to_owned()),
        ("sgd-norm", format!("{SGD} trainer.gradient_clip_val=0.5")),
        ("sgd-value", format!("{SGD} {by_value}")),
        ("sgd-balanced", format!("{SGD} data.class_weight=balanced")),
        // A large eps makes Adam feel the scale of the gradient.
        ("adam-norm", "optimizer.eps=0.01 trainer.gradient_clip_val=0.5".to_owned()),
    ];
    for (run, options) in cases {
        let summary = lab.fit(run, &format!("{common} {options}")).json();
        assert_near(distance(&lab.weights(run), &lab.tensors(&format!("{run}.safetensors"))), 0.0, 1e-5);
        assert_near(metric(&summary, "train_loss"), expected[run].as_f64().unwrap(), 1e-5);
    }
}

#[test]
fn an_integer_limit_is_a_count_and_a_float_is_a_fraction() {
    let lab = Lab::new();
    let summary = lab
        .fit(
            "counts",
            "trainer.limit_train_batches=1 trainer.limit_val_batches=2 trainer.limit_test_batches=99",
        )
        .json();
    assert_eq!(
        [
            summary["global_step"].as_f64().unwrap(),
            metric(&summary, "val_count"),
            metric(&summary, "test_count")
        ],
        [2.0, 64.0, 270.0]
    );
    let summary = lab
        .fit(
            "fractions",
            "trainer.limit_train_batches=1.0 trainer.limit_val_batches=0.5 trainer.limit_test_batches=0",
        )
        .json();
    assert_eq!([summary["global_step"].as_f64().unwrap(), metric(&summary, "val_count")], [80.0, 128.0]);
    assert!(summary["metrics"].get("test_acc").is_none());
    assert_eq!(
        lab.run("predict counts --to p.csv --json trainer.limit_predict_batches=3").json()["rows"],
        96
    );
    for split in ["train", "val", "test"] {
        lab.fit("none", &format!("trainer.limit_{split}_batches=0.01"))
            .fails(2, &[&format!("limit_{split}_batches"), "is no batch"]);
    }
}

#[test]
fn validation_comes_at_its_intervals_and_at_the_end() {
    let lab = Lab::new();
    let cases: [(&str, &[u64]); 6] = [
        ("", &[40, 80]),
        ("trainer.max_steps=50", &[40, 50]),
        ("trainer.val_check_interval=0.5", &[20, 40, 60, 80]),
        ("trainer.val_check_interval=15 trainer.accumulate_grad_batches=2", &[8, 15, 28, 35, 40]),
        ("trainer.val_check_interval=50 trainer.max_epochs=3", &[50, 100, 120]),
        ("trainer.check_val_every_n_epoch=2 trainer.max_epochs=5", &[80, 160, 200]),
    ];
    for (options, expected) in cases {
        lab.fit("run", &format!("--overwrite {options}")).succeeds();
        assert_eq!(
            lab.logged("run", "val_loss").iter().map(|(step, _)| *step).collect::<Vec<_>>(),
            expected,
            "{options}"
        );
    }
}

#[test]
fn a_parameter_that_no_gradient_reaches_is_named_unless_that_is_meant() {
    let lab = Lab::new();
    let cut = "--overwrite model.name=cut model.hidden=";
    lab.fit("run", cut).fails(1, &["`first.weight`, `first.bias`", "find_unused_parameters"]);
    lab.fit("frozen", &format!("{cut} trainer.freeze=['first.*']")).succeeds();
    lab.fit("found", &format!("{cut} trainer.find_unused_parameters=true")).succeeds();
    assert_eq!(lab.weights("frozen"), lab.weights("found"));
}

#[test]
pub fn regression_reports_and_predicts_in_the_targets_own_units() {
    let lab = Lab::new();
    let row = |index: usize| {
        let (a, b) = ((index % 17) as f64, (index % 29) as f64 * 100.0);
        format!("{a},{b},7,{}\n", 5000.5 + 30.0 * a - 0.2 * b)
    };
    lab.write("digits.csv", format!("a,b,constant,label\n{}", (0..600).map(row).collect::<String>()));
    let summary = lab.fit("run", "model.hidden=[] optimizer.lr=0.05 trainer.max_epochs=30").json();
    assert!(
        metric(&summary, "test_mae") <= metric(&summary, "test_rmse") && metric(&summary, "test_rmse") < 1.0,
        "{summary}"
    );
    lab.run("predict run --to p.csv").succeeds();
    assert_near(lab.rows("p.csv")[1]["prediction"].parse().unwrap(), 5010.5, 1.0);
}
