//! `auto-parallel` on the data dimension, distributed tensors, and checkpoints in shards.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::graph_lab::data;
use crate::lab::{Lab, Output, Running, Weights, assert_near, built, distance, expand, metric, root};
use crate::resume::cue;
use crate::training::SGD;

pub const LEVELS: [&str; 4] = ["none", "optimizer", "gradients", "parameters"];

pub fn sharded(ranks: usize, level: &str) -> String {
    format!("strategy.name=auto-parallel accelerator.devices={ranks} strategy.shard={level}")
}

impl Lab {
    /// A run's last weights, whether they are in shards or not.
    pub fn joined(&self, run: &str) -> Weights {
        self.run(&format!("export {run} --ckpt last --to joined.safetensors")).succeeds();
        self.tensors("joined.safetensors")
    }

    /// Each of `layouts` has `single`'s first gradient, and its loss at each of 20 steps.
    #[track_caller]
    pub fn assert_follow_single(
        &self,
        config: &Path,
        common: &str,
        layouts: impl IntoIterator<Item = String>,
    ) {
        let results = |layout: &str| {
            let fit = format!(
                "fit {} --json --overwrite output=run accelerator.threads=1 trainer.limit_val_batches=2 {common} {layout}",
                config.display()
            );
            self.run(&format!("{fit} trainer.max_steps=1 optimizer={{name='fused-sgd',lr=1.0}} schedule= trainer.gradient_clip_val=0.0")).succeeds();
            let stepped = self.joined("run");
            let summary = self.run(&format!("{fit} trainer.max_steps=20 trainer.log_every_n_steps=1")).json();
            (stepped, self.logged("run", "train_loss"), summary)
        };
        let (gradient, losses, summary) = results("");
        for layout in layouts {
            let found = results(&layout);
            assert!(
                distance(&found.0, &gradient) < 2e-6 && found.1.len() == 20,
                "{layout}: {}",
                distance(&found.0, &gradient)
            );
            assert!(
                found.1.iter().zip(&losses).all(|(a, b)| (a.1 - b.1).abs() <= 1e-4),
                "{layout}: {:?} for {losses:?}",
                found.1
            );
            for (name, tolerance) in [("val_loss", 1e-4), ("val_count", 0.0), ("val_acc", 5e-3)] {
                assert_near(metric(&found.2, name), metric(&summary, name), tolerance);
            }
        }
    }
}

#[test]
fn distributed_tensors_pass_their_suite() {
    let lab = Lab::new();
    for options in
        ["accelerator.devices=2 strategy.backend=gloo", "accelerator.devices=3", "accelerator.devices=4"]
    {
        lab.fit(
            "run",
            &format!(
                "--overwrite optimizer={{name='dist-tensor-suite'}} schedule= trainer.max_steps=1 {options}"
            ),
        )
        .succeeds();
    }
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn the_digits_and_the_character_gpt_follow_single_at_every_level() {
    for config in ["digits", "shakespeare"] {
        let layouts = [2, 3].into_iter().flat_map(|ranks| LEVELS.map(|level| sharded(ranks, level)));
        Lab::new().assert_follow_single(&data(&format!("../configs/{config}.toml")), "", layouts);
    }
}

#[test]
fn every_optimizer_precision_and_trainer_option_gives_what_one_rank_does() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let hybrid = format!("{} strategy.shard_within=2", sharded(4, "parameters"));
    let cases = [
        ("optimizer.name=fused-lamb trainer.accumulate_grad_batches=2", sharded(3, "optimizer"), 1e-4),
        ("optimizer.name=fused-lamb", hybrid.clone(), 1e-4),
        ("optimizer.name=fused-novograd trainer.accumulate_grad_batches=3", hybrid, 1e-4),
        (
            "optimizer={name='sgd',lr=0.5} trainer.gradient_clip_algorithm=value trainer.gradient_clip_val=0.01",
            sharded(2, "gradients"),
            1e-5,
        ),
        (
            "optimizer.name=fused-adagrad optimizer.eps=1e-4 data.batch_size=2",
            sharded(3, "parameters") + " strategy.backend=gloo",
            1e-4,
        ),
        (
            "optimizer={name='sgd',lr=0.5} trainer.freeze=['*ln_1*','*wte*'] model.activation_checkpointing=true",
            sharded(2, "parameters"),
            1e-5,
        ),
        (
            "optimizer={name='sgd',lr=0.5}",
            sharded(2, "parameters") + " strategy.activation_checkpointing=true",
            1e-5,
        ),
        ("optimizer={name='sgd',lr=0.1} trainer.precision=bf16-true", sharded(2, "parameters"), 2e-3),
        ("optimizer={name='fused-sgd',lr=0.1} trainer.precision=16-true", sharded(2, "optimizer"), 1e-3),
        ("optimizer={name='fused-sgd',lr=0.1} trainer.precision=16-mixed", sharded(2, "none"), 1e-3),
        ("optimizer={name='fused-sgd',lr=0.1} trainer.precision=bf16-mixed", sharded(2, "gradients"), 2e-3),
    ];
    for (options, layout, tolerance) in cases {
        // The bias of the keys has no gradient but rounding, which a normalising optimizer would blow up.
        let fit = |layout: &str| {
            lab.fit_gpt("run", &format!("--overwrite model.bias=false {options} {layout}")).succeeds()
        };
        let [single, parts] = ["", &layout].map(|layout| (fit(layout), lab.joined("run")).1);
        assert!(distance(&single, &parts) < tolerance, "{options}: {}", distance(&single, &parts));
    }
    let refused = format!("optimizer={{name='dist-tensor-suite'}} {}", sharded(2, "optimizer"));
    lab.run(&format!("check gpt.toml {refused}")).fails(2, &["`dist-tensor-suite`", "ElementWise"]);
}

#[test]
fn the_norm_spans_the_shards_counts_copies_once_and_a_rank_may_skip_its_part() {
    let lab = Lab::new();
    let slope =
        "--overwrite model={name='slope'} optimizer={name='sgd',lr=1.0} schedule= trainer.max_epochs=1";
    let values =
        "data={name='values',values=[9,9,9,9,-16.5,-16.5],batch_size=6} trainer.gradient_clip_val=0.5";
    for layout in
        [sharded(2, "parameters"), sharded(2, "none"), sharded(4, "gradients") + " strategy.shard_within=2"]
    {
        lab.fit("run", &format!("{slope} {values} {layout}")).succeeds();
        // The gradient is (3, 4) over 6, and is clipped to half of (0.6, 0.8).
        let weights = lab.joined("run");
        assert_near(weights["slope"][0].into(), 0.7, 1e-5);
        assert_near(weights["nine"][0].into(), -0.4, 1e-5);
    }
    let skipping = format!(
        "{slope} data={{name='values',values=[2,4,9,9],batch_size=4,skipped_by=1}} {}",
        sharded(2, "parameters")
    );
    lab.fit("run", &skipping).fails(1, &["`nine`", "find_unused_parameters"]);
    lab.fit("run", &format!("{skipping} trainer.find_unused_parameters=true")).succeeds();
    assert_eq!([lab.joined("run")["slope"][0], lab.joined("run")["nine"][0]], [-2.0, 0.0]);
    let summary =
        lab.fit("run", &format!("--overwrite {} {}", sharded(3, "parameters"), cue(7, "stop=true"))).json();
    assert_eq!([&summary["status"], &summary["global_step"]], [&json!("stopped-early"), &json!(7)]);
}

#[test]
fn a_checkpoint_of_two_ranks_goes_on_under_any_strategy_and_under_its_own_to_the_same_bits() {
    let (lab, two) = (Lab::new(), sharded(2, "parameters"));
    let common = "trainer.log_every_n_steps=7";
    lab.fit("unbroken", &format!("{common} {two}")).succeeds();
    lab.fit("stopped", &format!("{common} {two} {}", cue(13, "signals=[15]"))).exits(143);
    assert_eq!(
        lab.list("stopped/checkpoints/last"),
        [
            "manifest.json",
            "model.safetensors",
            "shard-0.safetensors",
            "shard-1.safetensors",
            "state.safetensors"
        ]
    );
    for (run, layout) in [
        ("one", String::new()),
        ("three", sharded(3, "optimizer")),
        ("four", sharded(4, "parameters")),
        ("ddp", "accelerator.devices=3".to_owned()),
        ("spawn", "strategy.name=ddp-spawn".to_owned()),
    ] {
        let mut copy = lab.program("cp");
        copy.args(["-a", "stopped", run]);
        Output::of(copy).succeeds();
        lab.fit(run, &format!("--resume {common} {layout}")).succeeds();
        assert_near(distance(&lab.joined(run), &lab.joined("unbroken")), 0.0, 1e-4);
    }
    let moments = |run| lab.tensors(&format!("{run}/checkpoints/last/state.safetensors"));
    assert_near(distance(&moments("one"), &moments("ddp")), 0.0, 1e-5);
    lab.fit("one", &format!("--resume {two} trainer.max_epochs=3")).succeeds();

    let dropping = format!("{common} {two} model.dropout=0.3");
    lab.fit("unbroken", &format!("--overwrite {dropping}")).succeeds();
    lab.fit("stopped", &format!("--overwrite {dropping} {}", cue(53, "signals=[15]"))).exits(143);
    lab.run("fit stopped --resume").succeeds();
    assert!(lab.joined("stopped") == lab.joined("unbroken"));
    assert_eq!(lab.read("stopped/metrics.csv"), lab.read("unbroken/metrics.csv"));
    lab.fit("tuned", &format!("trainer.init_from=stopped trainer.max_steps=1 {}", sharded(3, "gradients")))
        .succeeds();
    let predictor = sconce::Predictor::builder(lab.path("stopped")).plugin_path(built()).load().unwrap();
    assert_eq!(predictor.schema().inputs["x"].shape, [64]);
}

#[test]
fn a_damaged_shard_is_refused_by_name_and_a_save_that_fails_or_is_killed_leaves_the_last_one_whole() {
    let (lab, two) = (Lab::new(), sharded(2, "parameters"));
    lab.fit("run", &format!("schedule= {two}")).succeeds();
    let (file, weights) = ("run/checkpoints/last/shard-1.safetensors", lab.joined("run"));
    let whole = fs::read(lab.path(file)).unwrap();
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    for damaged in
        [vec![], whole[1..].to_vec(), flipped(200), flipped(whole.len() / 2), flipped(whole.len() - 1)]
    {
        lab.write(file, damaged);
        lab.run("fit run --resume trainer.max_epochs=3").fails(2, &["shard-1.safetensors"]);
    }
    lab.write(file, whole);

    let mut limited = lab.program("bash");
    limited
        .args(["-c", "ulimit -f 40; exec \"$@\"", "-"])
        .arg(built().join("sconce"))
        .args(expand("fit run --resume trainer.max_epochs=4"));
    Output::of(limited).fails(1, &["cannot write", "shard-"]);
    assert_eq!(lab.joined("run"), weights);

    let busy =
        "fit run --resume trainer.max_epochs=100000 callbacks=[{name='checkpoint',every_n_train_steps=1}]";
    for wait in [0, 3, 7, 11] {
        let (before, mut running) = (lab.link("run", "last"), Running::start(lab.command(busy)));
        running.until(|| lab.link("run", "last") != before);
        std::thread::sleep(std::time::Duration::from_millis(wait));
        drop(running);
        lab.run("validate run --ckpt last").succeeds();
    }
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn models_that_bring_their_own_weights_are_sharded_too() {
    let lab = Lab::new();
    lab.python("scripts.py make").succeeds();
    let config = root().join("examples/torchscript/convnet.toml");
    for module in ["convnet", "tied"] {
        lab.assert_follow_single(
            &config,
            &format!("model.path={module}.pt {SGD} optimizer.lr=0.01"),
            [sharded(3, "parameters")],
        );
    }
}
