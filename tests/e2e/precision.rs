//! Sixteen bits: accuracy, master weights, loss scaling and exact resume.

use serde_json::json;

use crate::lab::{Lab, assert_near, distance, metric, root};
use crate::resume::{assert_same_run, cue};

const NARROW: [&str; 5] =
    ["bf16-mixed", "16-mixed", "bf16-true", "16-true", "bf16-true trainer.master_weights=false"];

#[test]
pub fn every_precision_stays_near_float32_and_resumes_to_the_same_bits() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let exact = metric(&lab.fit_gpt("exact", "model.dropout=0.1").json(), "val_loss");
    let optimizers =
        ["fused-adam", "fused-lamb", "fused-novograd", "fused-adagrad", "fused-sgd optimizer.momentum=0.9"];
    for (precision, optimizer) in NARROW.into_iter().zip(optimizers) {
        let options = format!("model.dropout=0.1 trainer.precision={precision}");
        let loss = metric(&lab.fit_gpt("run", &format!("--overwrite {options}")).json(), "val_loss");
        assert!(loss != exact && (loss - exact).abs() < 0.03, "{precision}: {loss} for {exact}");

        let options = format!("{options} optimizer.name={optimizer}");
        lab.fit_gpt("unbroken", &format!("--overwrite {options}")).succeeds();
        lab.fit_gpt("broken", &format!("--overwrite {options} {}", cue(5, "signals=[15]"))).exits(143);
        lab.run("fit broken --resume").succeeds();
        assert_same_run(&lab, "broken", "unbroken");
    }
}

#[test]
pub fn the_mlp_learns_in_16_bits_on_two_ranks() {
    let lab = Lab::new();
    for precision in NARROW {
        let summary = lab
            .fit("run", &format!("--overwrite trainer.precision={precision} accelerator.devices=2"))
            .json();
        assert!(metric(&summary, "test_acc") > 0.8, "{precision}: {summary}");
        lab.run("predict run --to out.csv --output embedding").succeeds();
    }
}

#[test]
pub fn every_graph_model_learns_in_32_and_16_bits() {
    let (lab, karate) = (Lab::new(), root().join("examples/karate.toml"));
    for (precision, norm) in
        NARROW.into_iter().chain(["32"]).zip(["batch", "layer", "batch", "rms", "none", "layer"])
    {
        for model in ["gcn", "graph-sage", "gat", "gin"] {
            let options = format!(
                "trainer.precision={precision} model.name={model} model.norm={norm} trainer.max_epochs=40 trainer.enable_checkpointing=false"
            );
            let summary =
                lab.run(&format!("fit {} --json accelerator.threads=1 {options}", karate.display())).json();
            assert!(metric(&summary, "train_loss") < 0.2, "{options}: {summary}");
        }
    }
}

#[test]
pub fn master_weights_keep_steps_that_16_bits_would_lose_with_any_optimizer() {
    let lab = Lab::new();
    let fit = |run: &str, options: &str| {
        lab.fit(
            run,
            &format!(
                "schedule= optimizer={{name='fused-sgd',lr=1e-5}} trainer.gradient_clip_val=0.5 {options}"
            ),
        )
        .succeeds();
        lab.weights(run)
    };
    let (start, exact) = (fit("start", "optimizer.lr=0.0"), fit("exact", ""));
    let moved = distance(&start, &exact);
    for (run, options) in [
        ("fused", "trainer.precision=bf16-true"),
        ("plain", "trainer.precision=16-true trainer.loss_scale=512 optimizer.name=sgd"),
    ] {
        assert_near(distance(&fit(run, options), &exact) / moved, 0.0, 0.1);
    }
    assert!(fit("bare", "trainer.precision=bf16-true trainer.master_weights=false").is_empty());
    lab.run("test bare trainer.precision=32 trainer.master_weights=true").succeeds();
    lab.fit("run", "trainer.master_weights=false").fails(2, &["bf16-true"]);
    lab.fit("run", "trainer.loss_scale=0").fails(2, &["`loss_scale`"]);
}

#[test]
fn a_dynamic_scale_doubles_after_2000_good_steps_across_a_resume() {
    let lab = Lab::new();
    let fit = |steps| {
        let options = format!(
            "--resume trainer.max_epochs=-1 trainer.max_steps={steps} trainer.loss_scale=dynamic model.hidden=[] schedule= trainer.limit_val_batches=0 callbacks=[{{name='checkpoint',every_n_epochs=0}}]"
        );
        lab.fit("run", &options).json()["loss_scale"].clone()
    };
    assert_eq!([fit(1999), fit(2000)], [json!(65536.0), json!(131072.0)]);
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn all_ranks_skip_a_step_that_overflows_on_one_and_a_loss_that_stays_nan_ends_the_run() {
    let lab = Lab::new();
    lab.python("scripts.py make").succeeds();
    // The sixth row is the second rank's part of the third step.
    let rows = |odd: &str, from: usize, to: usize| {
        String::from_iter(
            (0..20)
                .map(|row| format!("{},{}\n", if (from..to).contains(&row) { odd } else { "0.25" }, row % 2)),
        )
    };
    lab.write("rows.csv", format!("a,y\n{}", rows("900", 5, 6)));
    let data = "{ name = 'table', path = 'rows.csv', target = 'y', split = [1.0], batch_size = 2, shuffle = false, standardize = false }";
    lab.write("half.toml", format!("output = 'run'\ndata = {data}\nmodel = {{ name = 'torchscript', path = 'overflow.pt' }}\naccelerator.devices = 2"));
    for precision in ["16-mixed", "16-true"] {
        let fit = |steps, manner| {
            let summary = lab
                .run(&format!(
                    "fit half.toml --json {manner} trainer.precision={precision} trainer.max_steps={steps}"
                ))
                .json();
            (
                [summary["loss_scale"].clone(), summary["skipped_steps"].clone()],
                lab.weights("run"),
                lab.tensors("run/checkpoints/last/state.safetensors"),
            )
        };
        let [before, skipped, after] = [fit(2, "--overwrite"), fit(3, "--resume"), fit(4, "--resume")];
        assert_eq!(
            [before.0, skipped.0, after.0],
            [[json!(65536.0), json!(0)], [json!(32768.0), json!(1)], [json!(32768.0), json!(1)]]
        );
        assert_eq!((&before.1, &before.2, before.2.len()), (&skipped.1, &skipped.2, 2));
        assert!(after.1 != before.1);
    }
    lab.run("fit half.toml --overwrite trainer.precision=16 trainer.loss_scale=1e9")
        .fails(1, &["gradients overflow at step 5"]);
    lab.write("rows.csv", format!("a,y\n{}", rows("1e9", 5, 20)));
    lab.run("fit half.toml --overwrite trainer.precision=16")
        .fails(1, &["loss is inf at step 7", "since step 3"]);
}
