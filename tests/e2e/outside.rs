//! The crates in `examples/`, built outside the workspace as a third party would build them.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::conformance::findings;
use crate::frozen::copy;
use crate::lab::{Lab, Output, built, cargo, distance, metric, root};
use crate::shipping::with_cargo;

/// Copies an example out of the repository, and returns a cargo command in the copy.
///
/// It shares the workspace's target folder, so that torch-sys is not compiled again.
fn outside(lab: &Lab, example: &str, task: &str) -> Command {
    copy(lab, &format!("examples/{example}"), example);
    for file in ["Cargo.toml", ".cargo/config.toml", "src/main.rs"].map(|file| format!("{example}/{file}")) {
        if lab.path(&file).exists() {
            lab.write(&file, lab.read(&file).replace("../..", root().to_str().unwrap()));
        }
    }
    let mut command = cargo(task, built());
    command.current_dir(lab.path(example)).arg("--locked");
    command
}

/// Installs an example that needs no libtorch, where it stands, and has it pass the suite.
fn install(lab: &Lab, example: &str) {
    let source = root().join("examples").join(example);
    let mut install = with_cargo(lab.command(&format!("plugin install --json --path {}", source.display())));
    install.env_remove("SCONCE_OFFLINE").env_remove("CARGO_NET_OFFLINE");
    install.envs(
        std::env::vars().filter(|(name, _)| name.contains("SSL_") || name.to_lowercase().ends_with("_proxy")),
    );
    passes_the_suite(lab, Output::of(install).json()["installed"][0]["path"].as_str().unwrap());
}

fn passes_the_suite(lab: &Lab, library: &str) {
    let report = lab.run(&format!("plugin check {library} --json --timeout 600")).json();
    assert!(findings(&report, "skipped").iter().all(|[kind, ..]| *kind == "optimizer"), "{report:#}");
}

#[test]
fn lion_trains_on_the_unchanged_host() {
    let lab = Lab::new();
    lab.fit("run", "optimizer.name=lion").fails(2, &["unknown optimizer `lion`"]);
    let host = fs::read(built().join("sconce")).unwrap();
    install(&lab, "lion");
    assert!(metric(&lab.fit("run", LION).json(), "test_acc") > 0.9);
    lab.fit("resumed", &format!("{LION} trainer.max_steps=50")).succeeds();
    lab.fit("resumed", &format!("{LION} --resume")).succeeds();
    assert_eq!(lab.weights("resumed"), lab.weights("run"));
    assert!(host == fs::read(built().join("sconce")).unwrap());
}

const LION: &str = "optimizer.name=lion schedule= trainer.max_epochs=6";

#[test]
#[cfg_attr(
    not(has_other_rust),
    ignore = "set SCONCE_OTHER_RUST to a folder with another version's `bin/cargo`"
)]
fn a_plugin_from_another_rustc_and_another_profile_trains() {
    let (lab, other) = (Lab::new(), Path::new(&std::env::var("SCONCE_OTHER_RUST").unwrap()).join("bin"));
    let version = |rustc: &Path| {
        let mut command = Command::new(rustc);
        command.arg("--version");
        Output::of(command).succeeds().stdout.split(' ').nth(1).unwrap().to_owned()
    };
    let theirs = version(&other.join("rustc"));
    assert_ne!(theirs, version(Path::new("rustc")));

    drop(outside(&lab, "lion", "build"));
    let mut build = with_cargo(lab.program(other.join("cargo")));
    build.current_dir(lab.path("lion")).env("RUSTC", other.join("rustc")).env("CARGO_TARGET_DIR", "target");
    build.args([
        "build",
        "--locked",
        "--config",
        &format!("target.{}-unknown-linux-gnu.linker='cc'", std::env::consts::ARCH),
    ]);
    build.envs(std::env::vars().filter(|(name, _)| name.contains("SSL_"))).env_remove("CARGO_NET_OFFLINE");
    Output::of(build).succeeds().says(&["unoptimized"]);
    let library = fs::read(lab.path("lion/target/debug/liblion.so")).unwrap();
    assert!(String::from_utf8_lossy(&library).contains(&format!("rustc version {theirs}")));
    assert!(
        metric(&lab.fit("run", &format!("--plugin-path lion/target/debug {LION}")).json(), "test_acc") > 0.9
    );
}

#[test]
fn random_walks_train_a_graph_model() {
    let lab = Lab::new();
    install(&lab, "random-walk");
    let karate = root().join("examples/karate.toml");
    let sampler = "sampler={name='random-walk',walks=32,length=3} accelerator.threads=1";
    assert!(metric(&lab.run(&format!("fit {} --json {sampler}", karate.display())).json(), "test_acc") > 0.8);
}

#[test]
fn a_sqlite_query_is_trained_on_and_predicted() {
    let lab = Lab::new();
    install(&lab, "sqlite");
    let script = "import csv, sqlite3
head, *rows = csv.reader(open('digits.csv'))
with sqlite3.connect('digits.db') as db:
    db.execute(f'CREATE TABLE digits ({\", \".join(name + \" INT\" for name in head)})')
    db.executemany(f'INSERT INTO digits VALUES ({\", \".join(\"?\" * len(head))})', rows)";
    let mut python = lab.program("python3");
    python.args(["-c", script]).envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
    Output::of(python).succeeds();
    let data = "name = 'sqlite'\npath = 'digits.db'\nid = 'n'\ntarget = 'label'\nbatch_size = 32";
    let query = "query = 'SELECT rowid AS n, * FROM digits ORDER BY n'";
    lab.write("db.toml", format!("output = 'run'\ntrainer.max_epochs = 8\naccelerator.threads = 1\nmodel.name = 'mlp'\n[data]\n{data}\n{query}"));
    assert!(metric(&lab.run("fit db.toml --json").json(), "test_acc") > 0.9);
    lab.run("predict run --to scores.csv").succeeds();
    let rows = lab.rows("scores.csv");
    assert_eq!((rows.len(), &*rows[3]["id"], &*rows[3]["prediction"]), (1797, "4", "3"));
    lab.run("check db.toml data.target=lable").fails(2, &["no column `lable`", "`label`"]);
    lab.run("check db.toml data.path=digits.csv").fails(2, &["digits.csv", "not a database"]);
}

#[test]
fn local_sgd_says_that_it_changes_the_maths_and_is_ddp_at_a_period_of_one() {
    let lab = Lab::new();
    install(&lab, "local-sgd");
    let two = "accelerator.devices=2 optimizer={name='fused-sgd',lr=0.1}";
    let plain = lab.fit("ddp", two).json();
    lab.fit("every", &format!("{two} strategy={{name='local-sgd',period=1}}")).succeeds();
    assert!(distance(&lab.weights("every"), &lab.weights("ddp")) < 1e-5);

    let local = lab.fit("local", &format!("{two} strategy={{name='local-sgd',period=8}}")).succeeds();
    let local = local.says(&["`local-sgd` changes the maths"]).json();
    assert!(distance(&lab.weights("local"), &lab.weights("ddp")) > 1e-4);
    assert!(metric(&local, "test_acc") > metric(&plain, "test_acc") - 0.05);
}

#[test]
fn a_made_up_device_trains_checkpoints_and_predicts_with_no_libtorch() {
    let lab = Lab::new();
    install(&lab, "abacus");
    // Any attempt to load libtorch would fail on this setting.
    let run = |arguments: &str| {
        let mut command = lab.command(arguments);
        command.env("SCONCE_LIBTORCH", "nowhere");
        Output::of(command)
    };
    run("fit digits.toml").fails(2, &["SCONCE_LIBTORCH"]);
    let fit = "fit digits.toml --json accelerator.name=abacus model={name='abacus-linear'} optimizer={name='abacus-sgd',lr=0.05} \
               trainer.max_epochs=4 trainer.gradient_clip_val=1 schedule=";
    assert!(metric(&run(&format!("{fit} output=run")).json(), "test_acc") > 0.9);
    run(&format!("{fit} output=resumed trainer.max_steps=50")).succeeds();
    run(&format!("{fit} output=resumed --resume")).succeeds();
    assert_eq!(lab.weights("resumed"), lab.weights("run"));
    run("predict run --to scores.csv").succeeds();
    assert_eq!(lab.rows("scores.csv")[3]["prediction"], "3");
    lab.run("fit digits.toml accelerator.name=abacus")
        .fails(2, &["`mlp` cannot run on the accelerator `abacus`"]);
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
    passes_the_suite(&lab, "dropped");
    lab.write_gpt_config();
    let model = "--plugin-path dropped model={name='parallel-block',layers=2,heads=3} optimizer={name='fused-sgd',lr=0.1}";
    lab.assert_follow_single(&lab.path("gpt.toml"), model, crate::meshes::every_mesh());
}
