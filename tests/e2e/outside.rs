//! The crates in `examples/`, built outside the workspace as a third party would build them.

use std::fs;
use std::process::Command;

use crate::lab::{Lab, Output, built, cargo, metric, root};

/// Copies an example out of the repository, and returns a cargo command in the copy.
///
/// It shares the workspace's lock file and target folder, so that torch-sys is not compiled again.
fn outside(lab: &Lab, example: &str, task: &str) -> Command {
    let source = root().join("examples").join(example);
    for file in ["Cargo.toml", ".cargo/config.toml", "build.rs", "src/lib.rs", "src/main.rs"] {
        if let Ok(text) = fs::read_to_string(source.join(file)) {
            lab.write(&format!("{example}/{file}"), text.replace("../..", root().to_str().unwrap()));
        }
    }
    fs::copy(root().join("Cargo.lock"), lab.path(example).join("Cargo.lock")).unwrap();
    let mut command = cargo(task, built());
    command.current_dir(lab.path(example));
    command
}

#[test]
fn an_optimizer_built_outside_the_workspace_trains_on_the_unchanged_host() {
    let lab = Lab::new();
    lab.fit("run", "optimizer.name=lion").fails(2, &["unknown optimizer `lion`"]);
    let host = fs::read(built().join("sconce")).unwrap();
    // Into a folder of its own, since the host would find a library that lay beside it.
    let target = built().with_file_name("outside");
    let mut build = outside(&lab, "lion", "build");
    build.env("CARGO_TARGET_DIR", &target);
    Output::of(build).succeeds();
    lab.write(
        "dropped/liblion.so",
        fs::read(target.join(built().file_name().unwrap()).join("liblion.so")).unwrap(),
    );

    let lion = "--plugin-path dropped optimizer.name=lion schedule= trainer.max_epochs=6";
    assert!(metric(&lab.fit("run", lion).json(), "test_acc") > 0.9);
    lab.fit("resumed", &format!("{lion} trainer.max_steps=50")).succeeds();
    lab.fit("resumed", &format!("{lion} --resume")).succeeds();
    assert_eq!(lab.weights("resumed"), lab.weights("run"));
    assert!(host == fs::read(built().join("sconce")).unwrap());
}

#[test]
fn a_short_program_trains_its_own_convolutional_network_and_predicts() {
    let lab = Lab::new();
    let lines =
        |file| fs::read_to_string(root().join("examples/convnet").join(file)).unwrap().lines().count();
    assert!(
        ["Cargo.toml", ".cargo/config.toml", "build.rs", "src/main.rs"].map(lines).iter().sum::<usize>() < 80
    );
    let mut run = outside(&lab, "convnet", "run");
    run.env("SCONCE_PLUGIN_PATH", built());
    let printed = Output::of(run).succeeds().prints(&["first ten: [0, 1, 2, 3, 4, "]).stdout;
    let accuracy = printed.lines().find_map(|line| line.strip_prefix("test_acc ")).unwrap();
    assert!(accuracy.parse::<f64>().unwrap() > 0.95, "{printed}");
}

#[test]
fn a_model_built_outside_the_workspace_follows_single_on_every_mesh() {
    let lab = Lab::new();
    Output::of(outside(&lab, "parallel-block", "build")).succeeds();
    // It must not stay beside the host, which would find it there.
    let library = built().join("libparallel_block.so");
    lab.write("dropped/libparallel_block.so", fs::read(&library).unwrap());
    fs::remove_file(library).unwrap();
    lab.write_gpt_config();
    let model = "--plugin-path dropped model={name='parallel-block',layers=2,heads=3} optimizer={name='fused-sgd',lr=0.1}";
    lab.assert_follow_single(&lab.path("gpt.toml"), model, crate::meshes::every_mesh());
}
