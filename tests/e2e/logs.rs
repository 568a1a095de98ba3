//! What a run says while it goes on, and at its end.

use serde_json::{Value, json};

use crate::lab::{Lab, Output, Running, assert_has, built};
use crate::resume::cue;

fn talking(lab: &Lab, flags: &str, rust_log: &str) -> (i32, String) {
    let mut command = lab.fit_command(
        "run",
        &format!("--overwrite trainer.enable_progress_bar=false {} {flags}", cue(1, "talk=true")),
    );
    command.env("RUST_LOG", rust_log);
    let running = Running::start(command);
    (running.id(), running.finish().succeeds().stderr)
}

#[test]
fn a_plugins_log_line_has_time_process_rank_place_and_level() {
    let lab = Lab::new();
    let (process, text) = talking(&lab, "", "");
    let fields: Vec<_> = text.trim_end().split(" - ").collect();
    assert!(fields[0].starts_with("20") && fields[0].ends_with('Z'), "{text}");
    assert_eq!(fields[1..3], [&format!("PID:{process}"), "rank:0"]);
    assert!(fields[3].strip_prefix("lib.rs:").unwrap().parse::<u32>().unwrap() > 1);
    assert_eq!(fields[4..], ["WARN", "a warning on cue answer=42"]);

    let (process, text) = talking(&lab, "--log-format json", "");
    let line: Value = serde_json::from_str(&text).unwrap();
    let expected =
        [json!(process), json!(0), json!("tests/fixtures/lib.rs"), json!("WARN"), json!(fields[5])];
    assert_eq!(["pid", "rank", "file", "level", "message"].map(|key| line[key].clone()), expected);
    assert!(line["time"].is_string() && line["line"].is_u64());
    let failed = lab
        .fit("other", "--log-format json optimizer.name=sgd optimizer.fail_at=50")
        .exits(1)
        .says(&["epoch 1/2", "as ordered"]);
    assert!(
        failed.stderr.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()),
        "{}",
        failed.stderr
    );
}

#[test]
fn verbosity_and_rust_log_let_more_through() {
    let lab = Lab::new();
    let heard = |flags, rust_log| {
        let (_, text) = talking(&lab, flags, rust_log);
        ["a warning on cue", "a note on cue", "a detail on cue", "saved step"]
            .map(|words| text.contains(words))
    };
    assert_eq!(heard("-v", ""), [true, true, false, true]);
    assert_eq!(heard("-vv", ""), [true, true, true, true]);
    assert_eq!(heard("", "fixtures=debug"), [true, true, true, false]);
    assert_eq!(heard("", "error"), [false; 4]);
}

#[test]
fn a_finished_run_shows_plain_lines_its_curve_and_where_the_time_went() {
    let shown = Lab::new().run("fit digits.toml trainer.max_epochs=3").succeeds();
    assert!(!shown.stderr.contains(['\r', '\x1b']));
    let words = [
        "train_loss",
        "│",
        "test_acc",
        "data ",
        "forward ",
        "backward ",
        "optimizer ",
        "communication ",
        "rate spent",
    ];
    shown.says(&["epoch 1/3  step 40/120", "epoch 3/3  step 120/120"]).prints(&words);
}

#[test]
fn a_terminal_gets_a_bar() {
    let lab = Lab::new();
    let mut python = lab.program("python3");
    python
        .env("TERM", "xterm")
        .env("HOME", std::env::home_dir().unwrap())
        .args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]);
    python.arg(built().join("sconce")).args(["fit", "digits.toml", "--set", "trainer.max_epochs=200"]);
    // Threads that wait for each other crawl while other tests hold the cores.
    python.args(["--set", "accelerator.threads=1"]);
    assert_has(&Output::of(python).succeeds().stdout, &["█", "/8000", "\x1b["]);
}
