//! Starting from other weights, and freezing some.

use crate::lab::Lab;

#[test]
fn init_from_takes_a_run_a_checkpoint_or_a_file() {
    let lab = Lab::new();
    lab.fit("base", "").succeeds();
    lab.run("export base --to base.safetensors").succeeds();
    for source in ["base", "base/checkpoints/best", "base.safetensors"] {
        let summary = lab
            .fit("tuned", &format!("--overwrite seed=1 trainer.max_epochs=0 trainer.init_from={source}"))
            .json();
        assert_eq!(summary["global_step"], 0);
        assert_eq!(lab.weights("tuned"), lab.weights("base"));
    }
    // A resumed run has its own weights, and no longer needs the source.
    std::fs::remove_file(lab.path("base.safetensors")).unwrap();
    lab.run("fit tuned --resume trainer.max_epochs=1").succeeds();
    lab.fit("other", "trainer.init_from=base.safetensors")
        .fails(2, &["base.safetensors", "trainer.init_from"]);
    lab.fit("other", "trainer.init_from=digits.csv")
        .fails(2, &["digits.csv", "not a whole safetensors file"]);
}

#[test]
fn missing_extra_and_misshapen_tensors_are_errors_unless_skipped() {
    let lab = Lab::new();
    lab.fit("base", "").succeeds();
    let deeper = "trainer.init_from=base model.hidden=[128,32] trainer.max_epochs=0";
    lab.fit("deep", deeper)
        .fails(2, &["`layers.1.weight` is [10, 128] there", "lacks `layers.2.weight`", "init_skip"]);
    lab.fit("deep", &format!("{deeper} trainer.init_skip=['layers.1.*','layers.2.*']")).succeeds();
    let (base, deep) = (lab.weights("base"), lab.weights("deep"));
    assert_eq!(deep["layers.0.weight"], base["layers.0.weight"]);
    assert!(deep["layers.1.weight"].iter().any(|weight| *weight != 0.0));

    let back = "trainer.init_from=deep trainer.init_skip=['layers.1.*']";
    lab.fit("back", back).fails(2, &["the model has no `layers.2.weight`"]);
    lab.fit("back", &format!("{back} trainer.init_skip.1=head.*"))
        .fails(2, &["`head.*` matches no parameter"]);
    lab.fit("back", &format!("{back} trainer.init_skip.1=layers.2.*")).succeeds();
}

#[test]
fn a_frozen_parameter_stays_as_it_is_and_has_no_optimizer_state() {
    let lab = Lab::new();
    lab.fit("base", "").succeeds();
    lab.fit("tuned", "trainer.init_from=base trainer.freeze=['layers.0.*'] optimizer.weight_decay=0.1")
        .succeeds();
    let (base, tuned) = (lab.weights("base"), lab.weights("tuned"));
    assert_eq!(tuned["layers.0.weight"], base["layers.0.weight"]);
    assert_ne!(tuned["layers.1.weight"], base["layers.1.weight"]);
    let state = lab.tensors("tuned/checkpoints/last/state.safetensors");
    assert!(state.len() == 4 && state.keys().all(|name| name.starts_with("optimizer/layers.1.")));

    lab.fit("other", "trainer.freeze=['layer.0.*']")
        .fails(2, &["`layer.0.*` matches no parameter", "`layers.0.weight`"]);
    lab.fit("other", "trainer.freeze=['*']").fails(2, &["no parameter left to train"]);
}

#[test]
fn weights_that_were_trained_on_inputs_in_another_order_are_warned_of() {
    let lab = Lab::new();
    lab.fit("base", "").succeeds();
    lab.write("digits.csv", lab.read("digits.csv").replacen("row0_col1,row0_col2", "row0_col2,row0_col1", 1));
    lab.fit("tuned", "trainer.init_from=base")
        .succeeds()
        .says(&["`row0_col1` as input 1, which is now `row0_col2`"]);
}
