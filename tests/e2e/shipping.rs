//! Making, building and installing plugins, and the archive that does it with no checkout.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use crate::lab::{Lab, Output, Running, assert_has, built, cargo, metric, root};

/// With what cargo needs to run, and one target folder, so that the SDK compiles once.
pub fn with_cargo(mut command: Command) -> Command {
    let is_needed = |name: &str| ["HOME", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"].contains(&name);
    command.envs(env::vars().filter(|(name, _)| is_needed(name))).env("CARGO_NET_OFFLINE", "true");
    command.env("CARGO_TARGET_DIR", built().with_file_name("outside"));
    command
}

/// Leaves `bin` and `share` in the lab.
pub fn unpack_archive(lab: &Lab) {
    static ARCHIVE: LazyLock<String> = LazyLock::new(|| {
        let mut dist = cargo("run", built());
        dist.current_dir(root()).args(["--package", "xtask", "--", "dist"]);
        Output::of(dist).succeeds().stdout
    });
    let mut unpack = lab.program("tar");
    unpack.args(["--strip-components", "1", "-xzf", ARCHIVE.trim()]);
    Output::of(unpack).succeeds();
}

#[test]
fn from_the_archive_each_kind_is_made_built_checked_installed_and_chosen_by_name() {
    let lab = Lab::new();
    unpack_archive(&lab);
    let host = fs::read(lab.path("bin/sconce")).unwrap();
    let sconce = |arguments: &str| {
        let mut command = with_cargo(lab.program(lab.path("bin/sconce")));
        command.env_remove("SCONCE_PLUGIN_PATH").args(crate::lab::expand(arguments));
        Output::of(command)
    };
    sconce("init demo").succeeds();
    assert!(metric(&sconce("fit demo/digits.toml --json").json(), "test_acc") > 0.95);

    for kind in
        ["accelerator", "strategy", "optimizer", "sampler", "data-module", "model", "schedule", "callback"]
    {
        let name = format!("my-{kind}");
        sconce(&format!("plugin new {kind} {name}")).succeeds();
        assert_has(&lab.read(&format!("{name}/Cargo.toml")), &[lab.path("share/sconce").to_str().unwrap()]);
        sconce(&format!("check {name}/example.toml")).fails(2, &[&format!("unknown {kind} `{name}`")]);
        let mut test = with_cargo(lab.program(env!("CARGO")));
        test.current_dir(lab.path(&name)).args(["test", "--release"]);
        let tested = Output::of(test).succeeds().prints(&["1 passed"]);
        assert!(!tested.stderr.contains("warning"), "{}", tested.stderr);
        let built = sconce(&format!("plugin build {name} --json")).json();
        // With the crate's config, and then with no more than the library holds.
        for path in [&name, built["libraries"][0].as_str().unwrap()] {
            sconce(&format!("plugin check {path} --timeout 600")).succeeds().prints(&[&name, " 0 failed"]);
        }
        sconce(&format!("plugin install --path {name}")).succeeds().prints(&[&name]);

        let summary = sconce(&format!("fit {name}/example.toml --json accelerator.threads=1")).json();
        assert!(
            metric(&summary, "test_acc") > 0.7 && summary["plugins"].get(format!("{kind} {name}")).is_some(),
            "{summary}"
        );
    }
    assert!(host == fs::read(lab.path("bin/sconce")).unwrap());
    assert!(lab.read("my-schedule/src/lib.rs").lines().count() < 40);
    sconce("plugin new model my-model").fails(2, &["not an empty folder"]);
    sconce("plugin new model 3d").fails(2, &["cannot be a name"]);
    sconce("plugin new modle other").fails(2, &["model"]);

    let git = "cd my-model && git init -q && git add . && git -c user.name=a -c user.email=a@localhost commit -qm first";
    let mut commit = lab.program("sh");
    commit.args(["-c", git]);
    Output::of(commit).succeeds();
    sconce("plugin remove my-model").succeeds();
    lab.write("home/plugins/.build/left-by-an-interrupted-install", "");
    sconce(&format!("plugin install --git file://{}", lab.path("my-model").display())).succeeds();
    sconce("check my-model/example.toml").succeeds();
    assert_eq!(lab.list("home/plugins").len(), 8);

    // An older crate of the same name must not pass for the one that was last built in the shared target folder.
    sconce("plugin new schedule elsewhere/my-callback").succeeds();
    sconce("plugin install --path elsewhere/my-callback").fails(2, &["callback `my-callback` would be lost"]);
    sconce("plugin install --path my-callback").succeeds().prints(&["the callback `my-callback`"]);
    sconce("plugin install my-callback").fails(2, &["`--path`"]);
    sconce("plugin new model it's/mlp").succeeds().says(&["already"]).prints(&[r"check 'it'\''s/mlp'"]);

    lab.write("my-model/src/lib.rs", "fn broken(");
    sconce("plugin build my-model").exits(1).says(&["unclosed delimiter", "cannot build my-model"]);
    lab.write("my-model/src/lib.rs", "");
    sconce("plugin build my-model").fails(2, &["registers no component"]);
    sconce("plugin build demo").fails(2, &["Cargo.toml"]);
}

#[test]
fn a_crate_that_needs_libtorch_is_built_on_the_hosts() {
    let lab = Lab::new();
    let package = |name: &str| format!("[package]\nname = '{name}'\nversion = '0.0.0'\nedition = '2024'\n");
    lab.write(
        "own/Cargo.toml",
        package("own") + "[lib]\ncrate-type = ['cdylib']\n[dependencies]\ntorch-sys.path = 'sys'",
    );
    lab.write("own/.cargo/config.toml", "env.LIBTORCH = { value = 'other', relative = true, force = true }");
    lab.write("own/sys/Cargo.toml", package("torch-sys"));
    lab.write(
        "own/sys/build.rs",
        r#"fn main() { std::fs::write("../seen", std::env::var("LIBTORCH").unwrap()).unwrap() }"#,
    );
    ["own/src/lib.rs", "own/sys/src/lib.rs"].into_iter().for_each(|file| lab.write(file, ""));
    Output::of(with_cargo(lab.command("plugin build own"))).fails(2, &["registers no component"]);
    let library = |folder: &std::path::Path| folder.join("lib/libtorch_cpu.so").canonicalize().unwrap();
    assert_eq!(library(lab.read("own/seen").as_ref()), library(&crate::lab::libtorch()));
}

#[test]
fn an_install_replaces_the_file_whole_and_a_resume_names_the_plugin_that_changed() {
    let lab = Lab::new();
    let mut library = fs::read(built().join("libsconce_cosine_schedule.so")).unwrap();
    lab.write("libmine.so", &library);
    assert_eq!(lab.run("plugin install libmine.so").succeeds().says(&["libmine.so now hides"]).warnings(), 1);
    let inode = || fs::metadata(lab.path("home/plugins/libmine.so")).unwrap().ino();
    let (first, _held) = (inode(), fs::File::open(lab.path("home/plugins/libmine.so")));
    lab.fit("run", "").succeeds();
    assert_eq!(lab.run("fit run --resume").succeeds().warnings(), 0);

    library.push(0);
    lab.write("libmine.so", &library);
    lab.run("plugin install libmine.so").succeeds();
    assert_ne!(inode(), first);
    lab.run("fit run --resume").succeeds().says(&["the schedule cosine-schedule: 0.1.0, crc32 "]);

    lab.write("libother.so", &library);
    lab.write("libmine.dll", &library);
    lab.write("libcut.so", &library[..1000]);
    lab.run("plugin install libother.so").fails(2, &["libmine.so already has", "plugin remove"]);
    lab.write("other/libmine.so", fs::read(built().join("libsconce_single.so")).unwrap());
    lab.run("plugin install other/libmine.so")
        .fails(2, &["`cosine-schedule` would be lost", "plugin remove"]);
    lab.run("plugin install libmine.dll").fails(2, &["`.so`"]);
    for file in ["libcut.so", "digits.toml", "nothing.so", "run"] {
        lab.run(&format!("plugin install {file}")).fails(2, &[file]);
    }
    lab.run("plugin remove cosine-schedul").fails(2, &["`cosine-schedule`"]);
    assert_eq!(lab.list("home/plugins"), ["libmine.so"]);
    lab.run("plugin remove cosine-schedule").succeeds();
    assert!(lab.list("home/plugins").is_empty());
    lab.run("plugin remove mlp").fails(2, &["no `mlp` is installed", "libsconce_mlp.so"]);
}

#[test]
fn installs_that_race_in_one_home_leave_one_whole_library() {
    let lab = Lab::new();
    let library = fs::read(built().join("libsconce_cosine_schedule.so")).unwrap();
    (0..6).for_each(|index| lab.write(&format!("lib{index}.so"), &library));
    let racers = Vec::from_iter(
        (0..6).map(|index| Running::start(lab.command(&format!("plugin install lib{index}.so")))),
    );
    let mut codes = Vec::from_iter(racers.into_iter().map(|racer| racer.finish().code.unwrap()));
    codes.sort();
    assert_eq!(codes, [0, 2, 2, 2, 2, 2]);
    let [installed] = &lab.list("home/plugins")[..] else { panic!("{:?}", lab.list("home/plugins")) };
    assert!(fs::read(lab.path("home/plugins").join(installed)).unwrap() == library);
}

#[test]
fn editors_and_shells_are_told_of_every_option() {
    let lab = Lab::new();
    let schema = lab.run("plugin schema").json();
    let case = |section: &str, name: &str| {
        let mut cases = schema["properties"][section]["allOf"].as_array().unwrap().iter();
        cases.find(|case| case["if"]["properties"]["name"]["enum"][0] == name).unwrap()["then"].clone()
    };
    assert!(case("optimizer", "sgd")["properties"]["spoil_at"].is_object());
    assert!(case("data", "table")["required"].as_array().unwrap().contains(&"target".into()));
    assert!(schema["properties"]["trainer"]["properties"]["max_epochs"].is_object());
    assert!(!schema.to_string().contains("$ref"));

    lab.write("completions", lab.run("completions bash").succeeds().stdout);
    let mut bash = lab.program("bash");
    bash.args(["-c", ". ./completions; COMP_WORDS=(sconce fit --res); COMP_CWORD=2; _sconce sconce --res fit; echo $COMPREPLY"]);
    Output::of(bash).succeeds().prints(&["--resume"]);
}
