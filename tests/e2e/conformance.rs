//! `sconce plugin check`: the standard plugins pass, and each check finds the fault that it is for.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::lab::{Lab, Output, assert_has, built};

/// Each check of a report that has that status: the component's kind and name, the check, and the reason.
pub fn findings<'a>(report: &'a Value, status: &str) -> Vec<[&'a str; 4]> {
    let text = |value: &'a Value| value.as_str().unwrap_or_default();
    let components = report["components"].as_array().unwrap().iter();
    let checks = components.flat_map(|component| {
        component["checks"].as_array().unwrap().iter().map(move |check| (component, check))
    });
    let chosen = checks.filter(|(_, check)| check["status"] == status);
    chosen
        .map(|(component, check)| {
            [&component["kind"], &component["name"], &check["name"], &check["reason"]].map(text)
        })
        .collect()
}

/// A kind, a check, and words of what it finds.
const FAULTS: [[&str; 3]; 25] = [
    ["callback", "starts", "SIGKILL)\nabout to die"],
    ["callback", "trains", "it hung"],
    ["optimizer", "repeats", "`Context::seed`"],
    ["optimizer", "resumes", "`layers.0.bias` differs"],
    ["optimizer", "descends", "against its gradient"],
    ["optimizer", "rate", "`Update::lr`"],
    ["optimizer", "unused", "had no gradient"],
    ["optimizer", "folds", "factor"],
    ["optimizer", "element-wise", "neighbours"],
    ["accelerator", "transfers", "`zeros`"],
    ["accelerator", "arithmetic", "14, not 30.25"],
    ["accelerator", "threads", "1000 had 0 calls"],
    ["strategy", "matches", "1 rank with clipping"],
    ["strategy", "ranks", "on 2 ranks"],
    ["model", "gradient", "`layers.0.weight`"],
    ["model", "sums", "not a mean"],
    ["model", "outputs", "`total`"],
    ["data-module", "schema", "float64"],
    ["data-module", "covers", "comes again in batch 1"],
    ["data-module", "slices", "in 2 slices"],
    ["data-module", "addressed", "another order"],
    ["sampler", "edges", "the graph does not"],
    ["sampler", "seeded", "same arguments"],
    ["schedule", "finite", "at step 100"],
    ["schedule", "pure", "out of order"],
];

#[test]
fn every_standard_plugin_passes() {
    let lab = Lab::new();
    let report = lab.run(&format!("plugin check {} --json --timeout 600", built().display())).json();
    let passed = findings(&report, "passed");
    assert_eq!(report["components"].as_array().unwrap().len(), 29);
    for [_, name, check, _] in findings(&report, "skipped") {
        // The loggers' files are their state.
        let expected = [("single", "ranks"), ("csv-logger", "resumes"), ("tensorboard", "resumes")];
        assert!(
            name == "cuda-gpu" || check == "element-wise" || expected.contains(&(name, check)),
            "{name}: {check}"
        );
    }
    let faulted = BTreeSet::from_iter(FAULTS.map(|[_, check, _]| check));
    assert!(passed.iter().all(|[_, _, check, _]| faulted.contains(check)), "a check has no broken plugin");
}

fn check_broken(lab: &Lab, kind: &str, fault: &str, arguments: &str) -> Output {
    let table = "data = { name = 'table', path = 'digits.csv', target = 'label' }";
    let (section, options) = match kind {
        "accelerator" => (kind, ", wraps = 'cpu', threads = 1"),
        "strategy" => (kind, ", wraps = 'ddp'"),
        "optimizer" => (kind, ", lr = 0.01"),
        "model" => (kind, ", wraps = 'mlp'"),
        "sampler" => (kind, ", wraps = 'neighbor-sampler', num_neighbors = [3, 2]"),
        "data-module" => ("data", ", wraps = 'table', path = 'digits.csv', target = 'label'"),
        "callback" => ("callbacks", ""),
        _ => (kind, ""),
    };
    let karate = crate::lab::root().join("examples/karate");
    let graph =
        format!("data = {{ name = 'node-data', path = {karate:?}, undirected = true }}\nmodel.name = 'gcn'");
    let others = match kind {
        "sampler" => graph,
        "model" => table.to_owned(),
        "data-module" => "model.name = 'mlp'".to_owned(),
        _ => format!("{table}\nmodel.name = 'mlp'"),
    };
    let own = format!("{{ name = 'broken', fault = '{fault}'{options} }}");
    lab.write(
        "broken.toml",
        format!("{others}\n{section} = {}", if kind == "callback" { format!("[{own}]") } else { own }),
    );
    let library = built().join("examples/libfixtures.so");
    lab.run(&format!("plugin check {} --config broken.toml {arguments}", library.display()))
}

#[test]
fn each_check_fails_the_plugin_that_breaks_its_promise() {
    let lab = Lab::new();
    for [kind, fault, words] in FAULTS {
        let patience = if fault == "trains" { 10 } else { 600 };
        let report = check_broken(&lab, kind, fault, &format!("--json --timeout {patience}")).exits(1).json();
        let failed = findings(&report, "failed");
        let found = failed
            .iter()
            .find(|[_, _, check, _]| *check == fault)
            .unwrap_or_else(|| panic!("{fault}: {report:#}"));
        assert_has(found[3], &[words]);
        assert!(fault != "trains" || findings(&report, "skipped").len() == 2, "a hang is waited for once");
    }
    check_broken(&lab, "callback", "none", "--timeout 600")
        .succeeds()
        .prints(&["saves no state", "1 skipped"]);
    let report = check_broken(&lab, "optimizer", "none", "--json --timeout 600").json();
    assert_eq!(findings(&report, "passed").len(), 9);
    check_broken(&lab, "schedule", "pure", "")
        .exits(1)
        .prints(&["FAILED  pure", "3 passed, 0 skipped, 1 failed"]);
}

#[test]
fn what_cannot_be_checked_is_refused_by_name() {
    let lab = Lab::new();
    let library = built().join("libsconce_single.so");
    lab.write("empty/notes.txt", "");
    lab.run("plugin check empty").fails(2, &["empty", "neither"]);
    lab.run("plugin check nothing.so").fails(2, &["nothing.so"]);
    lab.run("plugin check digits.csv").fails(2, &["not a shared library"]);
    lab.run(&format!("plugin check {} --config digits.toml", library.display()))
        .fails(2, &["digits.toml names none"]);
    assert_eq!(lab.list(""), ["digits.csv", "digits.toml", "empty"]);
}
