//! Early stopping and the loggers.

use serde_json::json;

use crate::lab::{Lab, assert_near, metric};
use crate::resume::cue;

const STOPPING: &str = "--overwrite trainer.max_epochs=50 callbacks.0.name=early-stopping";

#[test]
fn early_stopping_waits_out_its_patience_even_across_a_resume() {
    let lab = Lab::new();
    let run = format!("{STOPPING} schedule= optimizer.lr=0.05");
    let summary = lab.fit("run", &run).json();
    assert_eq!(summary["status"], "stopped-early");
    let losses = lab.logged("run", "val_loss");
    let best = (0..losses.len()).min_by(|&a, &b| losses[a].1.total_cmp(&losses[b].1)).unwrap();
    assert_eq!(losses.len(), best + 4);

    let signal = format!("callbacks.1={{name='cue',step={},signals=[15]}}", losses[best + 2].0 + 5);
    lab.fit("broken", &format!("{run} {signal}")).exits(143);
    assert_eq!(lab.run("fit broken --resume --json").json()["global_step"], summary["global_step"]);
}

#[test]
fn early_stopping_has_lightnings_options() {
    let lab = Lab::new();
    let epochs = |options: &str| {
        lab.fit("run", &format!("{STOPPING} callbacks.0={{name='early-stopping',{options}}}")).json()["epoch"]
            .clone()
    };
    assert_eq!(epochs("min_delta=100,patience=2"), 3);
    assert_eq!(epochs("divergence_threshold=0.01"), 1);
    let reached = epochs("monitor='train_acc',mode='max',stopping_threshold=0.95");
    let accuracies = lab.logged("run", "train_acc_epoch");
    assert_eq!(reached, accuracies.iter().position(|(_, accuracy)| *accuracy > 0.95).unwrap() + 1);
    // The default mode is `min`, and accuracy rises.
    assert_eq!(epochs("monitor='train_acc'"), 4);
    lab.run("check digits.toml callbacks.0={name='checkpoint',monitor='val_auc'}")
        .succeeds()
        .says(&["the lowest `val_auc`"]);
}

#[test]
fn an_unknown_metric_is_an_error_that_lists_the_known_ones() {
    let lab = Lab::new();
    for name in ["early-stopping", "checkpoint"] {
        let options = format!("--overwrite callbacks.0.name={name} callbacks.0.monitor=val_accuracy");
        lab.fit("run", &options)
            .fails(2, &["no metric `val_accuracy`", "`val_acc`", "`train_loss`", "callbacks.0.monitor"]);
    }
    lab.fit("run", &format!("{STOPPING} data.split=[1.0]")).fails(2, &["`val_loss`", "no validation"]);
    let lax = lab
        .fit("run", "--overwrite callbacks.0={name='early-stopping',monitor='nothing',strict=false}")
        .succeeds();
    assert_eq!(lax.warnings(), 1);
}

#[test]
fn without_validation_data_it_warns_once_and_best_is_last() {
    let lab = Lab::new();
    assert_eq!(lab.fit("run", "data.split=[1.0]").succeeds().says(&["no validation data"]).warnings(), 1);
    assert_eq!(lab.link("run", "best"), lab.link("run", "last"));
    assert_eq!(lab.fit("meant", "data.split=[1.0] trainer.limit_val_batches=0").succeeds().warnings(), 0);
    lab.run("validate run").fails(2, &["no val examples"]);
}

#[test]
fn each_row_of_the_log_is_the_mean_since_the_row_before() {
    let lab = Lab::new();
    lab.fit("each", "trainer.log_every_n_steps=1").succeeds();
    let summary = lab.fit("tenth", "trainer.log_every_n_steps=10").json();
    let losses: Vec<_> = lab.logged("each", "train_loss").into_iter().map(|(_, loss)| loss).collect();
    assert_near(lab.logged("tenth", "train_loss")[1].1, losses[10..20].iter().sum::<f64>() / 10.0, 1e-12);
    // An epoch is 39 batches of 32 and one of 9.
    assert_near(
        metric(&summary, "train_loss"),
        (losses[40..79].iter().sum::<f64>() * 32.0 + losses[79] * 9.0) / 1257.0,
        1e-12,
    );
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn tensorboard_and_safetensors_read_a_run_that_was_killed_and_resumed() {
    let lab = Lab::new();
    lab.fit("run", &format!("trainer.max_epochs=3 trainer.log_every_n_steps=5 {}", cue(97, "signals=[2,2]")))
        .exits(130);
    lab.fit("run", "--resume trainer.max_epochs=3 trainer.log_every_n_steps=5").succeeds();
    let read = lab.python("read_run.py run").json();
    for name in ["train_loss", "val_acc", "lr"] {
        let expected: Vec<_> = lab
            .logged("run", name)
            .into_iter()
            .map(|(step, value)| json!([step, f64::from(value as f32)]))
            .collect();
        assert!(expected.len() >= 3);
        assert_eq!(read["scalars"][name], json!(expected));
    }
    assert_eq!(read["shapes"]["layers.0.weight"], json!([128, 64]));
    assert_eq!(read["shapes"]["optimizer/layers.1.bias.exp_avg_sq"], json!([10]));
}
