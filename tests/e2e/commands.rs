//! The commands that describe things.

use serde_json::json;

use crate::lab::Lab;

#[test]
fn check_describes_every_component_and_writes_nothing() {
    let lab = Lab::new();
    let report = lab.run("check digits.toml --json trainer.freeze=['*.bias']").json();
    assert_eq!(report["data"]["train"], json!({"examples": 1257, "batches": 40}));
    assert_eq!([&report["model"]["parameters"], &report["model"]["trainable"]], [9610, 9472]);
    assert_eq!(report["trainer"]["total_steps"], 1200);
    lab.run("check digits.toml").succeeds().prints(&[
        "strategy: single",
        "val: 270 examples, 9 batches",
        "label: the target",
    ]);
    assert_eq!(lab.list(""), ["digits.csv", "digits.toml"]);
}

#[test]
fn init_never_overwrites_a_users_changes() {
    let lab = Lab::new();
    lab.run("init .").succeeds();
    lab.write("digits.toml", "mine");
    lab.run("init .").fails(2, &["digits.toml"]);
    assert_eq!(lab.read("digits.toml"), "mine");
}

#[test]
fn doctor_finds_nothing_wrong_with_a_fresh_build() {
    let report = Lab::new().run("doctor --json").json();
    assert_eq!([&report["problems"], &report["libtorch"]["version"]], [&json!([]), &json!("2.11.0")]);
    assert!(report["plugins"]["loaded"].as_u64().unwrap() >= 10);
}

#[test]
fn plugin_info_explains_the_options() {
    let lab = Lab::new();
    lab.run("plugin info fused-adam")
        .succeeds()
        .prints(&["adam_w_mode (boolean, default true)", "groups[].match (text, required)"]);
    assert_eq!(lab.run("plugin info table --json").json()["options"]["properties"]["path"]["format"], "path");
    lab.run("plugin info fusd-adam").fails(2, &["did you mean `fused-adam`?"]);
}

#[test]
fn an_error_is_one_json_document_too() {
    let report = Lab::new().run("check gone.toml --json").fails(2, &["gone.toml"]).json();
    assert_eq!(report["status"], "failed");
    assert!(report["error"]["message"].as_str().unwrap().contains("gone.toml"));
    assert!(
        Lab::new().run("fit --json").exits(2).json()["error"]["message"]
            .as_str()
            .unwrap()
            .contains("<CONFIG>")
    );
}
