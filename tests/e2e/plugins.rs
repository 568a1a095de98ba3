//! Finding, refusing and loading shared libraries.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::lab::{Lab, Output, assert_has, built, metric};

/// Compiles a C library that holds `records`, and that leaves the file `ran` if it is ever loaded.
fn compile(lab: &Lab, library: &str, records: &str) {
    let section =
        format!("__attribute__((used, section(\"sconce_records\"))) const char RECORDS[] = {records:?};");
    let start =
        format!("__attribute__((constructor)) void start(void) {{ fopen({:?}, \"w\"); }}", lab.path("ran"));
    lab.write(
        "library.c",
        format!("#include <stdio.h>\n{start}\n{}\n", if records.is_empty() { "" } else { &section }),
    );
    fs::create_dir_all(lab.path(library).parent().unwrap()).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(lab.path("")).args(["-shared", "-fPIC", "library.c", "-o", library]);
    Output::of(cc).succeeds();
}

fn listed<'a>(list: &'a Value, file: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["path"].as_str().unwrap().ends_with(file)).unwrap()
}

#[test]
fn each_unusable_library_gets_its_own_reason_and_none_of_its_code_runs() {
    let lab = Lab::new();
    let whole = fs::read(built().join("libsconce_single.so")).unwrap();
    lab.write("junk/text.so", "These are notes, and no library at all.");
    lab.write("junk/empty.so", "");
    lab.write("junk/cut.so", &whole[..whole.len() / 2]);
    let mut foreign = whole.clone();
    foreign[18] = 243;
    lab.write("junk/foreign.so", foreign);
    compile(&lab, "junk/ordinary.so", "");
    compile(&lab, "junk/abi.so", "component\t2.0.0\toptimizer\tfuture\t1.0.0\t\n");
    compile(&lab, "junk/torch.so", "component\t1.0.0\tmodel\tpast\t1.0.0\t\nlibtorch\t2.4.0\n");

    let list = lab.run("plugin list --json --plugin-path junk").json();
    let reasons = [
        ("text.so", "not a shared library"),
        ("empty.so", "not a shared library"),
        ("cut.so", "truncated"),
        ("foreign.so", "built for Riscv64"),
        ("ordinary.so", "not a Sconce plugin"),
        ("abi.so", "ABI 2.0.0"),
        ("torch.so", "libtorch 2.4.0"),
    ];
    let text = lab.run("plugin list --plugin-path junk").succeeds().stdout;
    for (file, reason) in reasons {
        assert_eq!(listed(&list, &format!("junk/{file}"))["state"], "unusable");
        assert_has(text.lines().find(|line| line.contains(&format!("junk/{file}"))).unwrap(), &[reason]);
    }
    lab.fit("run", "--plugin-path junk").succeeds();
    lab.fit("other", "--plugin-path junk optimizer.name=future").fails(2, &["abi.so", "ABI 2.0.0"]);
    lab.run("doctor --plugin-path junk").exits(1).prints(&["cut.so", "fix:"]);
    assert!(!lab.path("ran").exists());
}

#[test]
fn only_the_libraries_that_the_config_names_are_loaded() {
    let lab = Lab::new();
    compile(&lab, "more/liar.so", "component\t1.0.0\toptimizer\tliar\t1.0.0\t\n");
    lab.fit("run", "--plugin-path more").succeeds();
    assert!(!lab.path("ran").exists());
    lab.fit("other", "--plugin-path more optimizer.name=liar")
        .fails(2, &["liar.so", "no plugin entry point"]);
}

#[test]
fn the_first_match_wins_and_the_list_shows_what_it_hides() {
    let lab = Lab::new();
    let library = fs::read(built().join("libsconce_fused_adam.so")).unwrap();
    for place in ["flag", "variable", "home/plugins", "."] {
        lab.write(&format!("{place}/adam.so"), &library);
    }
    let mut command = lab.command("plugin list --json --plugin-path flag");
    command.env("SCONCE_PLUGIN_PATH", ":variable:");
    let list = Output::of(command).json();
    let found = list.as_array().unwrap().iter().filter(|entry| entry["name"] == "fused-adam");
    let found: Vec<_> = found
        .map(|entry| (entry["path"].as_str().unwrap().into(), entry["state"].as_str().unwrap()))
        .collect();
    let expected = [
        (lab.path("flag/adam.so"), "ok"),
        (lab.path("variable/adam.so"), "hidden"),
        (lab.path("home/plugins/adam.so"), "hidden"),
        (built().join("libsconce_fused_adam.so"), "hidden"),
    ];
    assert_eq!(found, expected);
    lab.run("plugin list --plugin-path nowhere").fails(2, &["nowhere"]);
}

#[test]
fn a_panic_in_a_constructor_is_an_error_that_names_plugin_and_method() {
    let lab = Lab::new();
    lab.fit("run", "optimizer.name=sgd optimizer.panic_at=0")
        .fails(1, &["optimizer `sgd` panicked in `new`", "as ordered"]);
    assert!(!lab.path("run").exists());
}

#[test]
fn a_panic_in_a_step_leaves_the_last_checkpoint_whole() {
    let lab = Lab::new();
    let summary = lab
        .fit("run", "optimizer.name=sgd optimizer.panic_at=55")
        .fails(1, &["`sgd` panicked in `step`"])
        .json();
    assert_eq!(summary["status"], "failed");
    assert_eq!(lab.run("test run --ckpt last --json").json()["global_step"], 40);
}

#[test]
fn a_component_that_wraps_itself_is_an_error() {
    Lab::new().fit("run", "callbacks.0.name=endless").fails(2, &["`endless` is wrapped more than"]);
}

#[test]
fn it_runs_on_its_own_libtorch_whatever_the_environment_says() {
    let lab = Lab::new();
    for name in ["libtorch_cpu.so", "libc10.so", "libgomp.so.1", "libcudart.so.13", "libcupti.so.13"] {
        compile(&lab, &format!("other/{name}"), "");
    }
    for (run, variable) in [("bare", None), ("misled", Some(("LD_LIBRARY_PATH", lab.path("other"))))] {
        let mut command = lab.fit_command(run, "");
        command.env_clear().envs(variable);
        assert!(metric(&Output::of(command).json(), "test_acc") > 0.5);
    }
    assert!(!lab.path("ran").exists());
}

#[test]
fn a_wrong_libtorch_setting_is_never_passed_over() {
    let lab = Lab::new();
    lab.write("old/lib/libtorch_cpu.so", "");
    lab.write("old/build-version", "2.4.0+cpu");
    let mut command = lab.fit_command("run", "");
    command.env("SCONCE_LIBTORCH", "old");
    Output::of(command).fails(2, &["SCONCE_LIBTORCH", "2.4.0"]);
}

#[test]
fn offline_and_without_libtorch_it_fails_at_once_and_names_fetch() {
    let lab = Lab::new();
    fs::copy(built().join("sconce"), lab.path("sconce")).unwrap();
    // Through a shell's `exec`, which cannot meet the open file of another test's fork.
    let mut command = lab.program("/bin/sh");
    command.args(["-c", "until ./sconce -V; do :; done; exec ./sconce fit digits.toml"]);
    command.env_remove("SCONCE_LIBTORCH").env("PATH", "/nowhere").env("SCONCE_PLUGIN_PATH", built());
    Output::of(command).fails(2, &["SCONCE_OFFLINE", "sconce fetch"]);
}

#[test]
fn memory_stays_flat_over_two_hundred_thousand_steps() {
    let lab = Lab::new();
    let peak = |steps: u64| {
        let settings =
            "model.hidden=[8] data.batch_size=4 trainer.max_epochs=-1 trainer.check_val_every_n_epoch=10";
        let summary = lab.fit(&steps.to_string(), &format!("{settings} trainer.max_steps={steps}")).json();
        assert_eq!(summary["global_step"], steps);
        summary["peak_memory_bytes"][0].as_f64().unwrap()
    };
    // The smallest allocation, lost once a step, would add 5.8 MB.
    assert!(peak(200_000) - peak(20_000) < 3e6);
}

#[test]
fn the_host_and_the_light_plugins_link_no_libtorch() {
    let light = ["single", "table", "fused_adam", "cosine_schedule", "callbacks"]
        .map(|name| format!("libsconce_{name}.so"));
    for file in light.iter().map(String::as_str).chain(["sconce"]) {
        let mut ldd = Command::new("ldd");
        ldd.arg(built().join(file));
        let needed = Output::of(ldd).succeeds().prints(&["libc.so"]).stdout;
        assert!(
            !["libtorch", "libc10", "libsconce"].iter().any(|name| needed.contains(name)),
            "{file}:\n{needed}"
        );
    }
}

#[test]
fn what_a_plugin_prints_stays_out_of_the_json() {
    let lab = Lab::new();
    for ranks in [1, 2] {
        let chatty = format!("optimizer={{name='sgd',lr=0.1,chats=true,on_rank={}}}", ranks - 1);
        let fit = lab.fit(&format!("run-{ranks}"), &format!("{chatty} accelerator.devices={ranks}"));
        assert_eq!(fit.succeeds().says(&["stepping"]).json()["status"], "finished");
    }
}
