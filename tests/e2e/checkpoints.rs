//! What is saved, and what happens when it is damaged or cannot be written.

use std::fs;

use crate::lab::{Lab, Output, built, expand, metric};
use crate::training::SGD;

#[test]
fn a_truncated_or_flipped_file_is_refused_by_name() {
    let lab = Lab::new();
    lab.fit("run", "").succeeds();
    for name in ["manifest.json", "model.safetensors", "state.safetensors"] {
        let file = format!("run/checkpoints/last/{name}");
        let whole = fs::read(lab.path(&file)).unwrap();
        let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
        let last = whole.len() - 1;
        for damaged in
            [vec![], whole[..last].to_vec(), flipped(0), flipped(20), flipped(last / 2), flipped(last)]
        {
            lab.write(&file, damaged);
            lab.run("test run --ckpt last").fails(2, &[name, "damaged"]);
        }
        lab.fit("run", "--resume").fails(2, &[name, "damaged"]);
        fs::remove_file(lab.path(&file)).unwrap();
        lab.run("export run --to w.safetensors").fails(2, &[name]);
        lab.write(&file, whole);
    }
    lab.run("test run").succeeds();
}

#[test]
fn a_later_format_is_refused_with_the_version_that_reads_it() {
    let lab = Lab::new();
    lab.fit("run", "").succeeds();
    let manifest =
        lab.read("run/checkpoints/last/manifest.json").replacen("\"format\": 1", "\"format\": 99", 1);
    let body = &manifest[..manifest.len() - 12];
    lab.write(
        "run/checkpoints/last/manifest.json",
        format!("{body}{:08x}\"\n}}\n", crc32fast::hash(body.as_bytes())),
    );
    lab.run("test run --ckpt last").fails(2, &["format 99", "later version"]);
}

#[test]
fn another_models_checkpoint_is_refused_with_the_parameters_and_shapes() {
    let lab = Lab::new();
    lab.fit("deep", "model.hidden=[16,8]").succeeds();
    let words = [
        "`layers.0.weight` is [16, 64] there, and [128, 64] in the model",
        "the model has no `layers.2.weight`",
    ];
    lab.run("test digits.toml --ckpt deep/checkpoints/last").fails(2, &words);
}

#[test]
fn a_write_that_fails_ends_the_run_and_leaves_the_old_checkpoint_whole() {
    let lab = Lab::new();
    lab.fit("run", "schedule=").succeeds();
    let weights = lab.weights("run");
    // Room for the weights but not for the moments, as on a disk that fills in the middle of a save.
    let mut limited = lab.program("bash");
    limited.args(["-c", "ulimit -f 60; exec \"$@\"", "-"]).arg(built().join("sconce"));
    limited.args(expand("fit run --resume --json trainer.max_epochs=4"));
    assert_eq!(
        Output::of(limited).fails(1, &["cannot write", "state.safetensors"]).json()["status"],
        "failed"
    );
    assert_eq!(lab.list("run/checkpoints"), ["best", "last", "step-80"]);
    assert_eq!(lab.weights("run"), weights);

    lab.run("fit run --resume").succeeds();
    lab.fit("unbroken", "schedule= trainer.max_epochs=4").succeeds();
    assert_eq!(lab.weights("run"), lab.weights("unbroken"));
    assert_eq!(lab.read("run/metrics.csv"), lab.read("unbroken/metrics.csv"));
}

#[test]
fn a_loss_that_is_not_finite_ends_the_run_and_never_reaches_a_checkpoint() {
    let lab = Lab::new();
    let cases = [
        ("optimizer.spoil_at=50", "the training loss is NaN at step 51"),
        ("optimizer.spoil_at=80", "the validation loss is NaN after step 80"),
        ("optimizer.spoil_at=80 trainer.limit_val_batches=0", "is not finite after step 80"),
    ];
    for (options, words) in cases {
        lab.fit("run", &format!("--overwrite {SGD} {options}")).fails(1, &[words]);
        assert_eq!(lab.link("run", "last"), "step-40");
        assert!(lab.weights("run").values().flatten().all(|weight| weight.is_finite()));
    }
}

#[test]
fn best_is_the_lowest_validation_loss_and_is_what_gets_tested() {
    let lab = Lab::new();
    let summary = lab.fit("run", "schedule.warmup_steps=300 optimizer.lr=0.5 trainer.max_epochs=8").json();
    let (step, loss) = lab.logged("run", "val_loss").into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert!(step < 320, "this run is meant to get worse");
    assert_eq!(lab.link("run", "best"), format!("step-{step}"));
    assert_eq!(metric(&lab.run("validate run --json").json(), "val_loss"), loss);
    assert_eq!(metric(&lab.run("test run --json").json(), "test_loss"), metric(&summary, "test_loss"));
    assert_eq!(
        metric(&lab.run("validate run --json --ckpt last").json(), "val_loss"),
        metric(&summary, "val_loss")
    );
    assert_eq!(lab.run("test run/checkpoints/last --json").json()["global_step"], 320);
}

#[test]
fn the_top_k_by_a_metric_are_kept() {
    let lab = Lab::new();
    let top = "callbacks.0={name='checkpoint',monitor='val_loss',mode='max',save_top_k=2}";
    lab.fit("run", &format!("{top} trainer.max_epochs=4")).succeeds();
    assert_eq!(lab.list("run/checkpoints"), ["best", "last", "step-160", "step-40", "step-80"]);
    assert_eq!(lab.link("run", "best"), "step-40");
}

#[test]
fn saves_come_by_epoch_by_steps_or_by_time() {
    let lab = Lab::new();
    let all = "--overwrite trainer.limit_val_batches=0 trainer.limit_train_batches=2 trainer.max_epochs=4 callbacks.0={name='checkpoint',save_top_k=-1}";
    let cases: [(&str, &[u64]); 4] = [
        ("every_n_epochs=2", &[4, 8]),
        ("every_n_train_steps=3", &[3, 6, 8]),
        ("train_time_interval=0", &[1, 2, 3, 4, 5, 6, 7, 8]),
        ("train_time_interval=3600", &[8]),
    ];
    for (interval, steps) in cases {
        lab.fit("run", &format!("{all} callbacks.0.{interval}")).succeeds();
        assert_eq!(
            lab.list("run/checkpoints")[2..],
            steps.iter().map(|step| format!("step-{step}")).collect::<Vec<_>>()
        );
        assert_eq!(lab.link("run", "best"), "step-8");
    }
}

#[test]
fn checkpoints_and_loggers_can_be_turned_off() {
    let lab = Lab::new();
    let summary = lab.fit("run", "trainer.enable_checkpointing=false trainer.logger=false").json();
    assert!(metric(&summary, "test_acc") > 0.5);
    assert_eq!(lab.list("run"), [".lock", "config.toml", "summary.json"]);
    lab.run("test run").fails(2, &["has no checkpoint"]);
    lab.run("test digits.toml").fails(2, &["no trained weights"]);
}

#[test]
fn a_run_resumes_after_a_copy_that_followed_or_dropped_its_links() {
    let lab = Lab::new();
    lab.fit("run", "schedule=").succeeds();
    let mut copy = lab.program("sh");
    copy.args([
        "-c",
        "cp -rL run followed && cp -r run dropped && rm dropped/checkpoints/last dropped/checkpoints/best",
    ]);
    Output::of(copy).succeeds();
    for run in ["run", "followed", "dropped"] {
        lab.run(&format!("fit {run} --resume trainer.max_epochs=3 -v"))
            .succeeds()
            .says(&["resuming after step 80"]);
        assert_eq!(lab.weights(run), lab.weights("run"));
        assert_eq!(lab.list(&format!("{run}/checkpoints")), ["best", "last", "step-120"]);
    }
}
