//! The number of ranks changes the speed, and nothing else.

use std::path::Path;

use serde_json::json;

use crate::lab::{Lab, Output, Running, assert_near, built, distance, expand, metric};
use crate::resume::cue;
use crate::tables::{PETS, pets_lab};
use crate::training::SGD;

const VALUES: &str =
    "--overwrite model={name='slope'} optimizer={name='sgd',lr=1.0} schedule= trainer.max_epochs=1";

fn same_as_single_everywhere(config: &Path) {
    let lab = Lab::new();
    let fit = |run: &str, options: &str| {
        lab.run(&format!(
            "fit {} --json --overwrite output={run} accelerator.threads=1 {options}",
            config.display()
        ))
        .json()
    };
    // One step of plain descent at a rate of 1 moves each weight by its gradient.
    let first_step = format!("{SGD} optimizer.lr=1.0 trainer.max_steps=1 trainer.limit_test_batches=0");
    fit("gradient", &first_step);
    let single = fit("single", "trainer.max_epochs=2");
    for (strategy, backend) in
        [("ddp", "auto"), ("ddp", "gloo"), ("ddp-spawn", "auto"), ("ddp-spawn", "gloo")]
    {
        for devices in 1..=3 {
            let ranks =
                format!("strategy.name={strategy} strategy.backend={backend} accelerator.devices={devices}");
            fit("run", &format!("{ranks} {first_step}"));
            assert_near(distance(&lab.weights("run"), &lab.weights("gradient")), 0.0, 2e-7);
            let summary = fit("run", &format!("{ranks} trainer.max_epochs=2"));
            assert_near(distance(&lab.weights("run"), &lab.weights("single")), 0.0, 1e-4);
            assert_eq!(
                [&summary["world_size"], &json!(summary["peak_memory_bytes"].as_array().unwrap().len())],
                [devices; 2]
            );
            for name in ["train_loss", "val_loss", "val_count", "test_loss", "test_auc"] {
                assert_near(metric(&summary, name), metric(&single, name), 1e-4);
            }
        }
    }
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn the_digits_have_singles_gradient_and_weights_under_every_strategy_and_transport() {
    same_as_single_everywhere(
        &Path::new(&std::env::var_os("SCONCE_DATA").unwrap()).join("../configs/digits.toml"),
    );
}

#[test]
fn both_transports_pass_one_suite_with_more_ranks_than_cores_too() {
    let lab = Lab::new();
    for (backend, found) in [("auto", "shared-memory"), ("gloo", "gloo")] {
        for devices in [2, 5] {
            let suite = format!(
                "optimizer={{name='collective-suite',backend='{found}'}} schedule= trainer.max_steps=1"
            );
            lab.fit(
                "run",
                &format!("--overwrite {suite} strategy.backend={backend} accelerator.devices={devices}"),
            )
            .succeeds();
        }
    }
}

#[test]
fn where_shared_memory_is_short_it_falls_back_to_gloo_with_one_note() {
    let lab = Lab::new();
    let mut limited = lab.program("bash");
    limited.args(["-c", "ulimit -f 500; exec \"$@\"", "-"]).arg(built().join("sconce"));
    limited.args(expand("fit digits.toml accelerator.devices=3 trainer.max_steps=1 schedule= optimizer={name='collective-suite',backend='gloo'}"));
    assert_eq!(Output::of(limited).succeeds().says(&["cannot use shared memory", "Gloo"]).warnings(), 1);
}

#[test]
fn runs_on_several_ranks_repeat_bit_for_bit() {
    let lab = Lab::new();
    for backend in ["auto", "gloo"] {
        for run in ["a", "b"] {
            lab.fit(
                run,
                &format!("--overwrite accelerator.devices=3 strategy.backend={backend} model.dropout=0.2"),
            )
            .succeeds();
        }
        assert_eq!(lab.weights("a"), lab.weights("b"));
    }
}

#[test]
fn buckets_accumulation_clipping_and_a_last_batch_smaller_than_the_world_change_nothing() {
    let lab = Lab::new();
    // 1257 rows in batches of 8 end with one example.
    let common = format!(
        "--overwrite {SGD} trainer.max_epochs=1 model.hidden=[32,16] data.batch_size=8 data.class_weight.3=4.0"
    );
    for options in [
        "",
        "trainer.accumulate_grad_batches=3 trainer.gradient_clip_val=0.5 trainer.freeze=['layers.1.bias']",
    ] {
        lab.fit("single", &format!("{common} {options}")).succeeds();
        let ranks = "-v accelerator.devices=3 strategy.bucket_cap_mb=0.0007";
        lab.fit("run", &format!("{common} {options} {ranks}")).succeeds().says(&["3 ranks sum 4 buckets"]);
        assert_near(distance(&lab.weights("run"), &lab.weights("single")), 0.0, 1e-5);
    }
}

#[test]
fn each_value_is_scored_once_and_metrics_are_reduced_by_name() {
    let lab = Lab::new();
    for devices in 1..=4 {
        let data = "data={name='values',values=[0,1,2,3,4,5,6,7,8,9],batch_size=4} trainer.find_unused_parameters=true";
        let summary = lab.fit("run", &format!("{VALUES} {data} accelerator.devices={devices}")).json();
        for split in ["train", "val", "test"] {
            assert_eq!(
                ["value", "double", "nines"].map(|name| metric(&summary, &format!("{split}_{name}"))),
                [4.5, 9.0, 9.0]
            );
        }
        assert_eq!([metric(&summary, "val_count"), metric(&summary, "test_count")], [10.0; 2]);
        // One rank alone has a gradient for `nine`, in one step, and all must take it.
        assert_eq!(lab.weights("run")["nine"], [-0.5]);
    }
}

#[test]
fn the_loss_and_the_gradient_are_means_over_examples_and_not_over_ranks() {
    let lab = Lab::new();
    let common = format!(
        "{VALUES} accelerator.devices=2 trainer.freeze=['nine'] data={{name='values',values=[0,0,0,4],batch_size=4}}"
    );
    assert_eq!(metric(&lab.fit("run", &format!("{common} data.cuts=[0,3,4]")).json(), "train_loss"), 1.0);
    assert_eq!(lab.weights("run")["slope"], [0.0]);

    for (skipper, mean) in [(0, 2.0), (1, 0.0)] {
        assert_eq!(
            metric(&lab.fit("run", &format!("{common} data.skipped_by={skipper}")).json(), "train_loss"),
            mean
        );
        assert_eq!(lab.weights("run")["slope"], [1.0 - mean as f32]);
    }
    lab.fit("run", &format!("{common} data.ignores_parts=true"))
        .fails(1, &["`values`", "BatchAddress::share"]);
}

#[test]
fn a_stop_that_one_rank_wants_ends_all() {
    let summary = Lab::new().fit("run", &format!("accelerator.devices=3 {}", cue(7, "stop=true"))).json();
    assert_eq!([&summary["status"], &summary["global_step"]], [&json!("stopped-early"), &json!(7)]);
}

#[test]
fn a_parameter_that_no_rank_uses_is_named_and_with_leave_changes_nothing() {
    let lab = Lab::new();
    let cut = "--overwrite model={name='cut'} optimizer.weight_decay=0.5";
    lab.fit("single", &format!("{cut} trainer.find_unused_parameters=true")).succeeds();
    for (strategy, devices) in [("ddp", 1), ("ddp", 2), ("ddp-spawn", 1), ("ddp-spawn", 2)] {
        let ranks = format!(
            "{cut} strategy={{name='{strategy}',bucket_cap_mb=0.0005}} accelerator.devices={devices}"
        );
        lab.fit("run", &ranks).fails(1, &["`first.weight`, `first.bias`", "find_unused_parameters"]);
        lab.fit("run", &format!("{ranks} trainer.find_unused_parameters=true")).succeeds();
        assert_eq!(lab.weights("run")["first.weight"], lab.weights("single")["first.weight"]);
        assert_near(distance(&lab.weights("run"), &lab.weights("single")), 0.0, 1e-5);
    }
}

#[test]
fn a_job_has_one_voice_and_predicts_each_row_once_in_order() {
    let lab = pets_lab();
    lab.fit("single", PETS).succeeds();
    lab.run("predict single --to one.csv").succeeds();
    for strategy in ["ddp", "ddp-spawn"] {
        let ranks = format!("strategy.name={strategy} accelerator.devices=3");
        let shown = lab
            .run(&format!("fit digits.toml --overwrite output=run {PETS} {ranks} data.split=[1.0]"))
            .succeeds();
        let counts = [
            shown.warnings(),
            shown.stderr.matches("epoch 2/5").count(),
            shown.stdout.matches("rate spent").count(),
        ];
        assert_eq!(counts, [1; 3], "{}{}", shown.stdout, shown.stderr);

        assert_eq!(
            lab.run(&format!("predict single --to all.csv --json {ranks} data.eval_batch_size=2")).json()["rows"],
            200
        );
        for (all, one) in lab.rows("all.csv").iter().zip(lab.rows("one.csv")) {
            assert_eq!([&all["id"], &all["prediction"]], [&one["id"], &one["prediction"]]);
            assert_near(
                all["probability_dog"].parse().unwrap(),
                one["probability_dog"].parse().unwrap(),
                1e-5,
            );
        }
    }
    assert_eq!(metric(&lab.run("test single --json accelerator.devices=3").json(), "test_count"), 40.0);
}

#[test]
fn a_job_resumes_on_another_number_of_ranks() {
    let lab = Lab::new();
    lab.fit("unbroken", "").succeeds();
    for (step, ranks) in
        [(13, "accelerator.devices=2"), (55, "accelerator.devices=3 strategy.name=ddp-spawn")]
    {
        lab.fit("run", &format!("--resume {ranks} {}", cue(step, "signals=[15]"))).exits(143);
    }
    lab.fit("run", "--resume").succeeds();
    assert_near(distance(&lab.weights("run"), &lab.weights("unbroken")), 0.0, 1e-5);
    for (found, expected) in lab.logged("run", "train_loss").iter().zip(lab.logged("unbroken", "train_loss"))
    {
        assert_eq!(found.0, expected.0);
        assert_near(found.1, expected.1, 1e-5);
    }
}

#[test]
fn four_jobs_at_once_need_no_port_chosen_and_listen_on_loopback_alone() {
    let lab = Lab::new();
    let start = |job: usize| {
        let ranks = format!(
            "accelerator.devices=2 strategy={{name='{}',backend='{}'}}",
            ["ddp", "ddp-spawn"][job % 2],
            ["auto", "gloo"][job / 2]
        );
        Running::start(lab.fit_command(&format!("run{job}"), &format!("{ranks} {}", cue(5, "wait=true"))))
    };
    let mut jobs: Vec<_> = (0..4).map(start).collect();
    for (index, job) in jobs.iter_mut().enumerate() {
        job.until(|| lab.path(&format!("run{index}/waiting")).exists());
        let addresses = listening(job.id());
        assert!(
            !addresses.is_empty() && addresses.iter().all(|address| address.starts_with("0100007F:")),
            "{addresses:?}"
        );
    }
    for (index, job) in jobs.into_iter().enumerate() {
        lab.write(&format!("run{index}/go"), "");
        assert_eq!(job.finish().json()["global_step"], 80);
        assert_eq!(lab.weights(&format!("run{index}")), lab.weights("run0"));
    }
}

/// The addresses, in the kernel's hexadecimal, on which a process accepts connections.
fn listening(process: i32) -> Vec<String> {
    let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let sockets: Vec<_> = descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[1].to_owned())
        .collect()
}

#[test]
fn a_third_partys_strategy_trains_on_the_same_process_groups() {
    let lab = Lab::new();
    lab.fit("single", SGD).succeeds();
    assert_eq!(
        lab.fit("run", &format!("{SGD} strategy.name=naive accelerator.devices=2")).json()["world_size"],
        2
    );
    assert_near(distance(&lab.weights("run"), &lab.weights("single")), 0.0, 1e-5);
}
