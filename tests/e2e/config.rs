//! The config file, `--set`, and their errors.

use std::fs;

use serde_json::json;

use crate::lab::{Lab, Output};

/// The example with one change, and without its data, so that any error must come before the data is read.
fn changed(from: &str, to: &str) -> (Lab, String) {
    let lab = Lab::new();
    let text = lab.read("digits.toml");
    let line = text[..text.find(from).unwrap()].matches('\n').count() + to.matches('\n').count() + 1;
    lab.write("digits.toml", text.replacen(from, to, 1));
    fs::remove_file(lab.path("digits.csv")).unwrap();
    (lab, format!("--> digits.toml:{line}:"))
}

#[test]
fn a_mistake_gets_its_file_and_line_and_the_nearest_name_before_any_data_is_read() {
    let cases: [(&str, &str, &[&str]); 10] = [
        (
            "name = \"fused-adam\"",
            "name = \"fused-adan\"",
            &["unknown optimizer `fused-adan`", "did you mean `fused-adam`?"],
        ),
        (
            "lr = 1e-3",
            "weight_decy = 0.1",
            &["unknown option `weight_decy` for optimizer `fused-adam`", "`weight_decay`?"],
        ),
        (
            "[model]",
            "[strategy]\nname = \"fused-adam\"",
            &["`fused-adam` is of the kind optimizer, not strategy", "`single`"],
        ),
        ("max_epochs", "max_epoch", &["unknown option `max_epoch`", "`max_epochs`?"]),
        ("[optimizer]", "[optimiser]", &["unknown key `optimiser`", "`optimizer`?"]),
        ("[trainer]", "[Trainer]", &["`trainer`?"]),
        ("hidden = [128]", "hidden = [128, -1]", &["`hidden.1`", "above 0"]),
        ("batch_size = 32", "batch_size = \"32\"", &["`batch_size`", "whole number"]),
        ("lr = 1e-3", "lr = nan", &["`optimizer.lr` must be a finite number"]),
        ("seed = 0", "seed = = 0", &["bad TOML"]),
    ];
    for (from, to, words) in cases {
        let (lab, place) = changed(from, to);
        if from == "[model]" {
            lab.write(
                "digits.toml",
                lab.read("digits.toml").replace("name = \"mlp\"", "[model]\nname = \"mlp\""),
            );
        }
        lab.run("fit digits.toml").fails(2, words).says(&[&place]);
        assert!(!lab.path("runs").exists());
    }
}

#[test]
fn bad_values_are_refused_by_name() {
    let lab = Lab::new();
    let cases = [
        ("seed=-1", "`seed`"),
        ("trainer=3", "`trainer` must be a table"),
        ("model=mlp", "`model` must be a table"),
        ("model=", "no `[model]`"),
        ("model.name=", "`model` has no `name`"),
        ("callbacks.name=x", "[[callbacks]]"),
        ("callbacks=[1]", "`callbacks.0`"),
        ("max_epochs=1", "`trainer.max_epochs`"),
        ("seed.x=1", "`seed` is a value"),
        ("model.hidden.5=1", "from 0 to 1"),
        ("..=1", "is not a key"),
        ("trainer.max_steps=-2", "`max_steps`"),
        ("trainer.limit_val_batches=1.5", "`limit_val_batches`"),
        ("trainer.accumulate_grad_batches=0", "above 0"),
        ("trainer.precision=8", "`precision`"),
        ("trainer.gradient_clip_algorithm=norms", "`norm`?"),
        ("accelerator.devices=0", "`devices`"),
        ("strategy.name=single accelerator.devices=2", "one device"),
        ("optimizer.lr=-1", "`lr`"),
        ("optimizer.betas=[1.0,0.9]", "`betas`"),
        ("optimizer.name=sgd optimizer.momentum=1", "unknown option `momentum`"),
        ("model.dropout=1.0", "`dropout`"),
        ("model.activation=rellu", "`relu`?"),
        ("data.target=lable", "`label`?"),
        ("data.path=gone.csv", "gone.csv"),
        ("data.split=[0.5,0.2]", "add up to 1"),
        ("trainer.max_epochs=-1", "no limit"),
    ];
    for (assignment, words) in cases {
        lab.fit("run", assignment).fails(2, &[words]);
        assert!(!lab.path("run").exists(), "{assignment}");
    }
    lab.run("fit digits.toml --set seed").fails(2, &["key=value"]);
    lab.run("fit gone.toml").fails(2, &["gone.toml"]);
    lab.run("fit").exits(2);
    let too_large =
        lab.fit("run", "model.hidden=[9000000000000]").fails(1, &["cannot allocate `layers.0.weight`"]);
    assert_eq!(too_large.stderr.lines().count(), 1);
}

#[test]
fn a_path_is_relative_to_its_file_or_after_set_to_the_working_folder() {
    let lab = Lab::new();
    lab.run("init sub").succeeds();
    let file = |arguments: &str| {
        lab.run(&format!("check sub/digits.toml --json {arguments}")).json()["data"]["file"].clone()
    };
    assert_eq!(file(""), json!(lab.path("sub/digits.csv")));
    assert_eq!(file("data.path=digits.csv"), json!(lab.path("digits.csv")));
}

#[test]
fn set_takes_toml_or_bare_text_and_can_remove_a_key() {
    let lab = Lab::new();
    lab.write("digits.csv", lab.read("digits.csv").replacen("label", "2024", 1));
    let sets = "data.target=2024 model.activation=tanh model.hidden=[8,4] model.hidden.1=6 schedule= callbacks.0.name=early-stopping";
    let report = lab.run(&format!("check digits.toml --json {sets}")).json();
    assert_eq!(report["model"]["layers"], "64-8-6-10");
    assert_eq!(report["callbacks.0"]["name"], "early-stopping");
    assert!(report.get("schedule").is_none());
}

#[test]
fn a_config_means_the_same_however_it_was_saved() {
    let lab = Lab::new();
    lab.write("digits.csv", lab.read("digits.csv").replacen("label", "étiquette", 1));
    let text = lab.read("digits.toml").replace("\"label\"", "\"étiquette\"");
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect();
    let forms: [Vec<u8>; 7] = [
        text.clone().into(),
        format!("\u{feff}{text}").into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "  \n\n\t").replace(" = ", "   =  ").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        text.chars().map(|letter| letter as u8).collect(),
    ];
    let sums = forms.map(|form| {
        lab.write("form.toml", form);
        lab.run("schedule form.toml --json").json()["sum"].as_f64().unwrap()
    });
    assert_eq!(sums, [sums[0]; 7]);
}

#[test]
fn a_config_past_the_limits_is_refused_at_once() {
    let lab = Lab::new();
    for depth in [40, 100_000] {
        lab.write("deep.toml", format!("seed = {}{}", "[".repeat(depth), "]".repeat(depth)));
        lab.run("check deep.toml").fails(2, &["deep.toml:1:"]);
    }
    lab.write("long.toml", "#".repeat(5 << 20));
    lab.run("check long.toml").fails(2, &["at most 4 MB"]);
    Output::of(lab.command("check /dev/zero")).fails(2, &["at most 4 MB"]);
}

#[test]
fn the_resolved_config_repeats_the_run_from_any_folder() {
    let lab = Lab::new();
    lab.fit("first", "seed=3 model.dropout=0.2").succeeds();
    fs::create_dir(lab.path("elsewhere")).unwrap();
    let mut again = lab.command("fit ../first/config.toml");
    again.current_dir(lab.path("elsewhere"));
    Output::of(again).succeeds();
    assert_eq!(lab.weights("elsewhere/runs/config/1"), lab.weights("first"));
    assert_eq!(lab.read("elsewhere/runs/config/1/config.toml"), lab.read("first/config.toml"));
}
