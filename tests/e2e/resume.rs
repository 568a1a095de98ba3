//! Stopping a run, in every way, and going on with it.

use std::fs;
use std::time::Duration;

use libc::{SIGINT, SIGKILL, SIGTERM, SIGUSR1};
use sconce_plugin::random::Random;
use serde_json::json;

use crate::lab::{Lab, Output, Running};

const RUN: &str = "model.dropout=0.3 trainer.log_every_n_steps=7 trainer.max_epochs=3";

pub fn cue(step: u64, action: &str) -> String {
    format!("callbacks.0.name=cue callbacks.0.step={step} callbacks.0.{action}")
}

#[track_caller]
pub fn assert_same_run(lab: &Lab, one: &str, other: &str) {
    let bytes = |run| fs::read(lab.path(&format!("{run}/checkpoints/last/model.safetensors"))).unwrap();
    assert!(bytes(one) == bytes(other), "the weights differ");
    assert_eq!(lab.read(&format!("{one}/metrics.csv")), lab.read(&format!("{other}/metrics.csv")));
    assert_eq!(lab.list(&format!("{one}/checkpoints")), lab.list(&format!("{other}/checkpoints")));
    let summary =
        |run| serde_json::from_str::<serde_json::Value>(&lab.read(&format!("{run}/summary.json"))).unwrap();
    for key in ["status", "global_step", "epoch", "metrics", "lr_sum", "loss_scale"] {
        assert_eq!(summary(one)[key], summary(other)[key]);
    }
}

#[test]
pub fn a_run_that_signals_stop_in_mid_epoch_ends_as_the_unbroken_one() {
    let lab = Lab::new();
    lab.fit("unbroken", RUN).succeeds();
    for (step, signal) in [(13, SIGTERM), (40, SIGINT), (77, libc::SIGHUP), (101, SIGUSR1)] {
        let stop = cue(step, &format!("signals=[{signal}]"));
        let summary = lab.fit("broken", &format!("--resume {RUN} {stop}")).exits(128 + signal).json();
        assert_eq!([&summary["status"], &summary["global_step"]], [&json!("interrupted"), &json!(step)]);
        assert_eq!(lab.link("broken", "last"), format!("step-{step}"));
    }
    lab.run("fit broken --resume").succeeds();
    assert_same_run(&lab, "broken", "unbroken");
}

#[test]
fn a_signal_from_outside_saves_and_stops() {
    let lab = Lab::new();
    let mut running = Running::start(lab.fit_command("run", "trainer.max_epochs=1000000"));
    running.until(|| lab.path("run/checkpoints/last").exists());
    running.signal(SIGTERM);
    let step = running.finish().exits(128 + SIGTERM).json()["global_step"].clone();
    assert_eq!(lab.run("test run --ckpt last --json").json()["global_step"], step);
}

#[test]
fn a_signal_during_validation_is_heard_at_once_and_that_validation_is_not_lost() {
    let lab = Lab::new();
    let table = format!("{{path='{}',target='label'}}", lab.path("digits.csv").display());
    let run = format!("{RUN} data={{name='wrapped',table={table}}}");
    lab.fit("unbroken", &run).succeeds();
    let mut command = lab.fit_command("broken", &run);
    command.env("TERMINATE_AT_VAL_BATCH", "8");
    Output::of(command).exits(128 + SIGTERM);
    assert_eq!(lab.link("broken", "last"), "step-90-unvalidated");
    assert_eq!(lab.fit("broken", &format!("--resume {run}")).succeeds().warnings(), 0);
    assert_same_run(&lab, "broken", "unbroken");
}

#[test]
fn a_second_interrupt_stops_at_once() {
    let lab = Lab::new();
    let ended = lab.fit("run", &cue(45, &format!("signals=[{SIGINT},{SIGINT}]"))).exits(128 + SIGINT);
    assert!(ended.stdout.is_empty() && !lab.path("run/checkpoints/step-45").exists());
}

#[test]
fn sixty_kills_at_random_moments_leave_last_whole_and_change_nothing() {
    let lab = Lab::new();
    // Saving after every step keeps a save in flight for most of the time.
    let run = format!(
        "--resume {RUN} trainer.max_epochs=12 callbacks.0.name=checkpoint callbacks.0.every_n_train_steps=1"
    );
    let (mut random, mut reached) = (Random::new(0), 0);
    for _ in 0..60 {
        let last = || fs::read_link(lab.path("killed/checkpoints/last")).ok();
        let before = last();
        let mut running = Running::start(lab.fit_command("killed", &run));
        running.until(|| last() != before);
        std::thread::sleep(Duration::from_micros(random.below(6000) as u64));
        running.signal(SIGKILL);
        assert_eq!(running.finish().code, None, "the run must outlast the kills");

        for link in ["last", "best"] {
            lab.run(&format!("export killed --ckpt {link} --to whole.safetensors")).succeeds();
        }
        let step = lab.link("killed", "last").strip_prefix("step-").unwrap().parse().unwrap();
        assert!(step > std::mem::replace(&mut reached, step));
    }
    lab.fit("killed", &run).succeeds();
    lab.fit("unbroken", &run).succeeds();
    assert_same_run(&lab, "killed", "unbroken");
}

#[test]
fn a_run_that_has_ended_takes_no_step_unless_its_limit_is_raised() {
    let lab = Lab::new();
    for (run, options, status, step) in
        [("done", String::new(), "finished", 80), ("early", cue(30, "stop=true"), "stopped-early", 30)]
    {
        let first = lab.fit(run, &options).json();
        let log = lab.read(&format!("{run}/metrics.csv"));
        let again = lab.fit(run, &format!("--resume {options}")).json();
        assert_eq!(
            [&again["status"], &again["global_step"], &again["metrics"]],
            [&json!(status), &json!(step), &first["metrics"]]
        );
        assert_eq!(lab.read(&format!("{run}/metrics.csv")), log);
        assert_eq!(
            lab.fit(run, &format!("--resume {options} trainer.max_epochs=3")).json()["global_step"],
            120
        );
    }
}

#[test]
fn raising_a_limit_that_fell_in_mid_epoch_gives_the_longer_runs_weights() {
    let lab = Lab::new();
    let run = format!("--resume {RUN} schedule.max_steps=120");
    lab.fit("unbroken", &run).succeeds();
    lab.fit("raised", &format!("{run} trainer.max_steps=53")).succeeds();
    lab.fit("raised", &run).succeeds();
    assert_eq!(lab.weights("raised"), lab.weights("unbroken"));
    let mut rows = lab.rows("raised/metrics.csv");
    rows.retain(|row| row["step"] != "53");
    assert_eq!(rows, lab.rows("unbroken/metrics.csv"));
}

#[test]
fn a_changed_schedule_gets_one_loud_warning_and_the_run_goes_on() {
    let lab = Lab::new();
    let run =
        format!("trainer.max_epochs= schedule.warmup_steps=10 {}", cue(60, &format!("signals=[{SIGTERM}]")));
    lab.fit("run", &format!("{run} trainer.max_steps=110")).exits(128 + SIGTERM);
    let resumed = lab.fit("run", &format!("--resume {run} trainer.max_steps=210")).succeeds();
    assert_eq!((resumed.warnings(), resumed.stderr.matches("110 -> 210").count()), (1, 1));
    assert_eq!(resumed.says(&["rank:0", "5.500e-04 -> 8.682e-04 (1.58x)"]).json()["global_step"], 210);
}

#[test]
fn other_changes_to_the_config_or_the_data_are_listed() {
    let lab = Lab::new();
    lab.fit("run", "schedule=").succeeds();
    lab.write("digits.csv", lab.read("digits.csv").replacen("\n0,0,5,", "\n0,0,6,", 1));
    let resumed = lab
        .fit("run", "--resume schedule= model.dropout=0.1 data.batch_size=16 optimizer.lr=0.002")
        .succeeds();
    resumed.says(&[
        "model.dropout: 0.0 -> 0.1",
        "data.batch_size: 32 -> 16",
        "the content of the data",
        "lr: 0.001 -> 0.002",
        "(2.00x)",
    ]);
}

#[test]
fn a_change_that_makes_the_state_meaningless_is_refused_and_costs_nothing() {
    let lab = Lab::new();
    lab.fit("run", "trainer.max_steps=50").succeeds();
    let files = || {
        ["config.toml", "metrics.csv", "summary.json", "checkpoints/last/manifest.json"]
            .map(|name| lab.read(&format!("run/{name}")))
    };
    let before = files();
    let cases = [
        ("seed=1", "seed: 0 -> 1"),
        ("optimizer.name=sgd", "optimizer.name"),
        ("model.hidden=[64]", "[128, 64] there, and [64, 64] in the model"),
        ("data.batch_size=16", "within an epoch"),
        ("data.split=[0.7,0.2,0.1]", "data.split"),
        ("data.standardize=false", "data.standardize"),
        ("data.exclude=['row0_col1']", "data.exclude"),
    ];
    for (change, words) in cases {
        lab.fit("run", &format!("--resume {change}")).fails(2, &[words]);
        assert_eq!(files(), before);
    }
}

#[test]
fn a_folder_that_holds_a_run_is_refused_unless_told_what_to_do() {
    let lab = Lab::new();
    lab.fit("run", "").succeeds();
    lab.write("run/notes.txt", "mine");
    lab.fit("run", "").fails(2, &["already holds a run", "--resume", "--overwrite"]);
    lab.fit("run", "--overwrite data.path=gone.csv").exits(2);
    let log = lab.read("run/metrics.csv");
    lab.fit("run", "--overwrite seed=1 callbacks.0={name='checkpoint',monitor='val_accuracy'}")
        .fails(2, &["val_accuracy"]);
    assert_eq!((lab.link("run", "last"), lab.read("run/metrics.csv")), ("step-80".to_owned(), log));
    lab.fit("run", "--overwrite trainer.max_epochs=1").succeeds();
    assert_eq!(lab.list("run/checkpoints"), ["best", "last", "step-40"]);
    assert_eq!(lab.read("run/notes.txt"), "mine");

    lab.write("mine/config.toml", "mine");
    lab.fit("mine", "--overwrite").fails(2, &["not a run's"]);
    assert_eq!(lab.read("mine/config.toml"), "mine");
    lab.run("fit digits.toml --resume").fails(2, &["`output`"]);
}

#[test]
fn a_lock_keeps_a_second_run_out_and_dies_with_its_holder() {
    let lab = Lab::new();
    let mut holder = Running::start(lab.fit_command("run", &cue(45, "wait=true")));
    holder.until(|| lab.path("run/waiting").exists());
    lab.fit("run", "--overwrite").fails(2, &["in use", &holder.id().to_string()]);
    holder.signal(SIGKILL);
    assert_eq!(lab.fit("run", "--resume").json()["global_step"], 80);
}

#[test]
fn an_output_that_cannot_be_written_is_an_error_before_training() {
    let lab = Lab::new();
    for output in ["digits.csv", "digits.csv/run", "/proc/run", "/proc/self"] {
        assert!(!lab.fit(output, "").fails(2, &["cannot write"]).stderr.contains("epoch"));
    }
}
