//! Tensor and pipeline parallelism, and the planner.

use serde_json::Value;

use crate::graph_lab::data;
use crate::lab::{Lab, Running, assert_has, assert_near, distance, kill, metric, root};
use crate::resume::cue;

pub fn mesh(data: usize, tensor: usize, pipeline: usize) -> String {
    let ranks = data * tensor * pipeline;
    format!(
        "strategy.name=auto-parallel accelerator.devices={ranks} strategy.mesh={{data={data},tensor={tensor},pipeline={pipeline}}}"
    )
}

/// Each dimension alone, each pair on four ranks, and all three on eight.
pub fn every_mesh() -> Vec<String> {
    let sides = [[1, 2, 1], [1, 1, 2], [2, 2, 1], [2, 1, 2], [1, 2, 2], [2, 2, 2]];
    let levels = ["none", "none", "gradients", "optimizer", "none", "parameters"];
    sides
        .into_iter()
        .zip(levels)
        .map(|([data, tensor, pipeline], level)| {
            format!("{} strategy.shard={level}", mesh(data, tensor, pipeline))
        })
        .collect()
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn the_character_gpt_follows_single_on_every_mesh() {
    Lab::new().assert_follow_single(&data("../configs/shakespeare.toml"), "", every_mesh());
}

#[test]
pub fn sizes_that_do_not_divide_placements_and_the_mlp_follow_single_too() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let layouts = [
        mesh(1, 3, 1),
        mesh(1, 1, 4)
            + " strategy.micro_batches=9 strategy.activation_checkpointing=true strategy.backend=gloo",
        mesh(1, 2, 1) + " strategy.placements={'*.attn.*'='replicate','*.wte.weight'='shard(0)'}",
    ];
    lab.assert_follow_single(
        &lab.path("gpt.toml"),
        "optimizer.name=fused-lamb trainer.accumulate_grad_batches=2 model.bias=false",
        layouts,
    );
    lab.assert_follow_single(&lab.path("gpt.toml"), "optimizer={name='sgd',lr=0.1}", [mesh(1, 3, 1)]);
    let layouts = [
        mesh(1, 3, 1),
        mesh(1, 2, 2) + " strategy.placements={'layers.1.weight'='shard(1)'}",
        mesh(2, 1, 3) + " strategy.shard=parameters",
    ];
    lab.assert_follow_single(&root().join("examples/digits.toml"), "model.hidden=[50,31]", layouts);
}

#[test]
fn a_checkpoint_of_any_layout_goes_on_scores_and_predicts_under_any_other() {
    let lab = Lab::new();
    lab.write_gpt_config();
    lab.write("prompts.txt", "alp\nbeta gam\n\nbeta alpha beta alpha beta del");
    let common = "model.bias=false trainer.max_steps=16 data.temperature=0.5 data.max_new_tokens=9";
    let single = lab.fit_gpt("single", common).json();
    for (step, layout) in (2..).step_by(2).zip([String::new()].into_iter().chain(every_mesh())) {
        lab.fit_gpt("relay", &format!("--resume {common} {layout} {}", cue(step, "signals=[15]"))).exits(143);
    }
    lab.fit_gpt("relay", &format!("--resume {common}")).succeeds();
    assert_near(distance(&lab.weights("relay"), &lab.weights("single")), 0.0, 1e-4);

    let expected = lab.continuations("single", "");
    for layout in [mesh(1, 2, 2), mesh(3, 1, 2) + " strategy.shard=parameters"] {
        assert_eq!(lab.continuations("single", &layout), expected, "{layout}");
        let scored = lab.run(&format!("validate single --json {layout}")).json();
        ["val_loss", "val_count", "val_acc"]
            .iter()
            .for_each(|name| assert_near(metric(&scored, name), metric(&single, name), 1e-5));
    }
}

#[test]
fn dropout_is_the_same_on_ranks_that_share_activations() {
    let lab = Lab::new();
    lab.write_gpt_config();
    // Attention's own masks are each rank's, so it stays whole here.
    let options = "model.dropout=0.3 optimizer={name='sgd',lr=0.1}";
    lab.fit_gpt("one", &format!("{options} {}", mesh(1, 1, 1))).succeeds();
    lab.fit_gpt(
        "three",
        &format!("{options} {} strategy.placements={{'*.attn.*'='replicate'}}", mesh(1, 3, 1)),
    )
    .succeeds();
    assert_near(distance(&lab.joined("one"), &lab.joined("three")), 0.0, 1e-5);

    // Copies that drifted apart would be mended by a resume, and so give other bits.
    let options = format!("{options} {}", mesh(1, 2, 2));
    lab.fit_gpt("unbroken", &options).succeeds();
    lab.fit_gpt("broken", &format!("{options} {}", cue(5, "signals=[15]"))).exits(143);
    lab.run("fit broken --resume -v").succeeds().says(&["rank:(0, 0, 0)", "rank:(0, 1, 1)"]);
    assert!(lab.joined("broken") == lab.joined("unbroken"));
}

#[test]
fn a_layer_costs_four_all_reduces_and_traffic_is_as_predicted() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let sent = |options: &str| {
        let summary =
            lab.fit_gpt("run", &format!("--overwrite trainer.max_steps=3 model.width=64 {options}")).json();
        summary["bytes_sent_per_step"]
            .as_array()
            .unwrap()
            .iter()
            .map(|bytes| bytes.as_f64().unwrap())
            .fold(0.0, f64::max)
    };
    let [two, three] = [2, 3].map(|layers| sent(&format!("{} model.layers={layers}", mesh(1, 2, 1))));
    // Between two ranks an all-reduce sends its tensor once. Each of the 12 new parameters adds a flag.
    assert_eq!(three - two, f64::from(4 * (7 * 16 * 64) * 4 + 12 * 8));
    for layout in [
        mesh(1, 2, 1),
        mesh(3, 1, 1) + " strategy.shard=parameters",
        mesh(2, 2, 2) + " strategy.shard=gradients strategy.micro_batches=2",
    ] {
        let predicted = plan(&lab, &format!("model.width=64 {layout}"))["predicted_bytes_sent_per_step"]
            .as_f64()
            .unwrap();
        assert_near(sent(&layout) / predicted, 1.0, 0.05);
    }
}

fn plan(lab: &Lab, options: &str) -> Value {
    lab.run(&format!("check gpt.toml --json strategy.name=auto-parallel {options}")).json()["strategy"]
        .clone()
}

#[test]
fn the_planner_pays_only_for_the_memory_that_it_must_save() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let large = "model.layers=12 model.width=1024 model.heads=16 data.context=256 data.batch_size=28 accelerator.devices=4";
    let within = |limit: &str| plan(&lab, &format!("{large} strategy.memory_limit={limit}"));
    let [roomy, tight] = [within("64GB"), within("1.5GB")];
    assert_eq!(roomy["plan"], "data 4 x tensor 1 x pipeline 1, shard none");
    assert!(tight["predicted_memory_bytes"].as_f64().unwrap() <= 1.5e9 && tight == within("1.5GB"));
    assert_has(&tight["runners_up"].to_string(), &["over the limit", "% more, mostly in"]);
    lab.run(&format!("check gpt.toml strategy.name=auto-parallel {large} strategy.memory_limit=500MB"))
        .fails(2, &["no plan fits", "over the limit of 500.0 MB"]);

    let cluster = "model.layers=96 model.width=12288 model.heads=96 data.context=16 data.batch_size=512 strategy.cluster={machines=64,devices=8,memory='80GB'}";
    let described = plan(&lab, cluster);
    assert!(described["predicted_memory_bytes"].as_f64().unwrap() <= 8e10);
    assert_has(&described.to_string(), &["only described"]);
    lab.fit_gpt("run", &format!("strategy.name=auto-parallel {cluster}")).fails(2, &["sconce check"]);
}

#[test]
fn a_resumed_run_keeps_its_plan_unless_the_devices_change() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let fit = |options: &str| {
        lab.fit_gpt("run", &format!("--resume -v strategy.name=auto-parallel {options}")).succeeds()
    };
    fit(&format!("{} trainer.max_steps=2", mesh(1, 2, 1)));
    fit("accelerator.devices=2 trainer.max_steps=4").says(&["the plan is data 1 x tensor 2"]);
    assert!(
        !fit("accelerator.devices=3 trainer.max_steps=6").says(&["the plan is"]).stderr.contains("tensor 2")
    );
}

#[test]
fn an_impossible_mesh_is_refused_before_any_process_starts() {
    let lab = Lab::new();
    lab.write_gpt_config();
    let cases = [
        (mesh(2, 2, 1) + " accelerator.devices=3", "needs 4 ranks, and there are 3"),
        (mesh(1, 1, 5), "the model has 4"),
        (
            "accelerator.devices=4 strategy={name='auto-parallel',shard_within=3}".to_owned(),
            "divisor of the 4",
        ),
        (mesh(1, 5, 1) + " strategy.placements={'*.attn.*'='shard'}", "too few for 5"),
        (mesh(1, 2, 1) + " strategy.placements={'*c_fc.weight'='shard(0)'}", "only along dimension 1"),
        (mesh(1, 2, 1) + " strategy.placements={'*ln_f*'='shard'}", "no parameter that its layer can cut"),
        (mesh(1, 2, 1) + " strategy.placements={'*'='replicate'}", "no layer that can be cut"),
        (mesh(1, 1, 2) + " strategy.micro_batches=2 trainer.sync_batchnorm=true", "sync_batchnorm"),
    ];
    for (options, words) in cases {
        // A rank that started would leave its number behind.
        lab.fit_gpt("run", &format!("optimizer={{name='sgd'}} {options}")).fails(2, &[words]);
        assert!(!lab.path("pid-1").exists() && !lab.path("run").exists());
    }
}

#[test]
fn a_rank_that_is_killed_in_the_middle_of_a_pipeline_ends_the_job() {
    for backend in ["auto", "gloo"] {
        let lab = Lab::new();
        lab.write_gpt_config();
        let fit = format!(
            "fit gpt.toml output=run optimizer={{name='sgd'}} trainer.max_steps=100000 strategy.backend={backend} {}",
            mesh(1, 1, 3)
        );
        let mut running = Running::start(lab.command(&fit));
        running.until(|| lab.path("run/metrics.csv").metadata().is_ok_and(|file| file.len() > 200));
        kill(lab.read("pid-1").parse().unwrap(), libc::SIGKILL);
        let output = running.finish();
        output.fails(1, &["rank 1 was killed by signal 9"]);
        crate::rank_faults::assert_no_rank_is_left(&lab);
    }
}
