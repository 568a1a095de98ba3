//! A rank that fails, dies or stalls ends its job with that cause, and leaves nothing behind.

use std::path::Path;
use std::time::{Duration, SystemTime};

use libc::{SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1};
use serde_json::json;

use crate::lab::{Lab, Output, Running, kill, wait_until};
use crate::resume::cue;
use crate::training::SGD;

const JOBS: [&str; 4] = [
    "strategy={name='ddp',backend='auto'}",
    "strategy={name='ddp',backend='gloo'}",
    "strategy={name='ddp-spawn',backend='auto'}",
    "strategy={name='ddp-spawn',backend='gloo'}",
];

const SHARDED: &str = "strategy={name='auto-parallel',shard='parameters'}";

/// Three ranks, with a folder of their own for temporary files.
fn start(lab: &Lab, options: &str) -> Running {
    std::fs::create_dir_all(lab.path("tmp")).unwrap();
    let mut command = lab.fit_command("run", &format!("--overwrite {SGD} accelerator.devices=3 {options}"));
    command.env("TMPDIR", lab.path("tmp"));
    Running::start(command)
}

fn ranks(lab: &Lab) -> [i32; 3] {
    [0, 1, 2].map(|rank| lab.read(&format!("pid-{rank}")).parse().unwrap())
}

#[track_caller]
pub fn assert_no_rank_is_left(lab: &Lab) {
    // A zombie has no `exe`, and holds nothing.
    wait_until(Duration::from_secs(5), || {
        ranks(lab).iter().all(|rank| Path::new(&format!("/proc/{rank}/exe")).read_link().is_err())
    });
}

#[track_caller]
fn assert_nothing_is_left(lab: &Lab) {
    assert_no_rank_is_left(lab);
    assert_eq!(lab.list("tmp"), [""; 0]);
    assert!(
        !std::fs::read_dir("/dev/shm")
            .into_iter()
            .flatten()
            .flatten()
            .any(|file| file.file_name().to_string_lossy().contains("sconce"))
    );
}

/// Runs a job whose fault comes soon after its last row of metrics, and must end it within `most` of that.
#[track_caller]
fn ends_within(lab: &Lab, most: u64, options: &str) -> Output {
    let output = start(lab, options).finish();
    let last_row = lab.path("run/metrics.csv").metadata().unwrap().modified().unwrap();
    assert!(
        SystemTime::now().duration_since(last_row).unwrap() < Duration::from_secs(most),
        "{}",
        output.stderr
    );
    assert_nothing_is_left(lab);
    output
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_own_error() {
    let lab = Lab::new();
    for (job, rank) in JOBS.into_iter().zip([2, 1, 1, 2]).chain([(JOBS[1], 0), (JOBS[2], 0), (SHARDED, 1)]) {
        let failed = ends_within(&lab, 10, &format!("{job} optimizer.on_rank={rank} optimizer.fail_at=45"));
        let summary = failed.fails(1, &[&format!("error: rank {rank}: failing as ordered")]).json();
        assert_eq!(
            [&summary["status"], &summary["reason"]],
            [&json!("failed"), &json!(format!("rank {rank}: failing as ordered"))]
        );
        assert_eq!(lab.link("run", "last"), "step-40");
    }
}

#[test]
fn a_rank_that_is_killed_is_named() {
    let lab = Lab::new();
    for (job, rank) in JOBS.into_iter().zip([1, 2, 0, 1]).chain([(SHARDED, 2)]) {
        let killed = ends_within(
            &lab,
            10,
            &format!("{job} optimizer.on_rank={rank} optimizer.signal_at=[45,{SIGKILL}]"),
        );
        killed.fails(1, &[&format!("error: rank {rank} was killed by signal 9")]);
    }
}

#[test]
fn a_rank_that_stalls_or_freezes_is_named_at_the_time_out() {
    let lab = Lab::new();
    let freeze = format!("signal_at=[45,{SIGSTOP}]");
    let cases = [
        (JOBS[0], 2, "stall_at=45"),
        (JOBS[0], 0, "stall_at=45"),
        (JOBS[1], 1, &freeze),
        (JOBS[2], 1, &freeze),
        (JOBS[3], 0, "stall_at=45"),
        (SHARDED, 1, "stall_at=45"),
    ];
    for (job, rank, fault) in cases {
        let stalled = ends_within(
            &lab,
            8 + 10,
            &format!("{job} strategy.timeout=8 optimizer.on_rank={rank} optimizer.{fault}"),
        );
        stalled.fails(1, &[&format!("error: rank {rank} stalled"), "8s"]);
    }
}

#[test]
fn the_ranks_die_with_their_parent() {
    for job in JOBS.into_iter().chain([SHARDED]) {
        let lab = Lab::new();
        let mut parent = start(&lab, &format!("{job} {}", cue(45, "wait=true")));
        parent.until(|| lab.path("run/waiting").exists());
        parent.signal(SIGKILL);
        assert_nothing_is_left(&lab);
        assert_eq!(
            lab.fit("run", &format!("--resume {SGD} accelerator.devices=2")).json()["global_step"],
            80
        );
    }
}

#[test]
fn a_failure_while_rank_0_is_busy_does_not_wait_for_it() {
    let lab = Lab::new();
    let mut job = start(&lab, &format!("{} {}", JOBS[0], cue(45, "wait=true")));
    job.until(|| lab.path("run/waiting").exists());
    kill(ranks(&lab)[1], SIGKILL);
    job.finish().fails(1, &["rank 1 was killed"]);
    assert_nothing_is_left(&lab);
}

#[test]
fn bad_input_that_every_rank_meets_is_one_error() {
    let lab = Lab::new();
    for job in [JOBS[0], JOBS[3]] {
        lab.fit("run", &format!("{job} accelerator.devices=3 data.target=lable"))
            .fails(2, &["no column `lable`", "`label`?"]);
        lab.fit("digits.csv", &format!("{job} accelerator.devices=3")).fails(2, &["cannot write"]);
        assert!(!lab.path("run").exists());
    }
}

#[test]
fn a_signal_to_one_rank_stops_all_at_that_step() {
    let lab = Lab::new();
    for (job, (rank, signal)) in JOBS.into_iter().zip([(1, SIGTERM), (2, SIGINT), (2, SIGUSR1), (0, SIGTERM)])
    {
        let stopped =
            start(&lab, &format!("{job} optimizer.on_rank={rank} optimizer.signal_at=[45,{signal}]"))
                .finish();
        assert_eq!(stopped.exits(128 + signal).json()["status"], "interrupted");
        assert_eq!(lab.link("run", "last"), "step-45");
        assert_nothing_is_left(&lab);
    }
}

#[test]
fn a_signal_to_the_parent_or_to_every_process_saves_and_stops() {
    for (job, signal, to_all) in [(JOBS[0], SIGINT, true), (JOBS[2], SIGINT, true), (JOBS[3], SIGUSR1, false)]
    {
        let lab = Lab::new();
        let mut parent = start(&lab, &format!("{job} trainer.max_epochs=1000000"));
        parent.until(|| lab.path("run/checkpoints/last").exists());
        ranks(&lab)
            .into_iter()
            .filter(|rank| to_all && *rank != parent.id())
            .for_each(|rank| kill(rank, signal));
        parent.signal(signal);
        let step = parent.finish().exits(128 + signal).json()["global_step"].clone();
        assert!(lab.link("run", "last").starts_with(&format!("step-{step}")));
        assert_nothing_is_left(&lab);
    }
}
