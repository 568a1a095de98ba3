//! `gpt`: against `transformers`, on several ranks, and on real text.

use sconce::Predictor;
use sconce_plugin::random::Random;
use serde_json::{Value, json};

use crate::graph_lab::data;
use crate::lab::{Lab, Output, assert_near, built, distance, metric};

impl Lab {
    /// Writes `gpt.toml`: a few steps of a tiny model on made-up words.
    pub fn write_gpt_config(&self) {
        let (mut random, words) = (Random::new(0), ["alpha ", "beta ", "gamma\n", "delta, "]);
        self.write("text.txt", String::from_iter((0..1500).map(|_| words[random.below(4)])));
        let data = "{ name = 'text', path = 'text.txt', context = 16, batch_size = 7 }";
        let model = "{ name = 'gpt', layers = 2, heads = 4, width = 24 }";
        let trainer = "{ max_steps = 12, log_every_n_steps = 1, gradient_clip_val = 1.0 }";
        self.write("gpt.toml", format!("data = {data}\nmodel = {model}\ntrainer = {trainer}\naccelerator.threads = 1\noptimizer.lr = 3e-3"));
    }

    pub fn fit_gpt(&self, output: &str, options: &str) -> Output {
        self.run(&format!("fit gpt.toml --json output={output} {options}"))
    }

    pub fn continuations(&self, run: &str, options: &str) -> Vec<String> {
        self.run(&format!("predict {run} --to out.jsonl data.predict_path=prompts.txt {options}")).succeeds();
        let text =
            |line| serde_json::from_str::<Value>(line).unwrap()["prediction"].as_str().unwrap().to_owned();
        self.read("out.jsonl").lines().map(text).collect()
    }
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn a_pretrained_model_has_the_loss_the_gradients_and_the_continuations_of_transformers() {
    let lab = Lab::new();
    let expected = lab.python("gpt2.py make").json();
    lab.write("gpt.toml", "model = { name = 'gpt', pretrained = 'small' }\n[data]\nname = 'text'\npath = 'text.txt'\ntokenizer = 'small'\ncontext = 70\nmax_new_tokens = 12");
    assert_eq!(lab.run("check gpt.toml --json").json()["data"]["tokens"], expected["tokens"]);
    assert_near(
        metric(&lab.run("validate gpt.toml --json").json(), "val_loss"),
        expected["val_loss"].as_f64().unwrap(),
        1e-5,
    );
    for options in ["", "data.batch_size=1", "accelerator.devices=3"] {
        assert_eq!(json!(lab.continuations("gpt.toml", options)), expected["continuations"], "{options}");
    }
    let one_step = "data.path=short.txt data.split=[1.0] trainer.max_steps=1 model.dropout=0.0 optimizer={name='fused-sgd',lr=0.1}";
    lab.fit_gpt("step", one_step).succeeds();
    assert_near(distance(&lab.weights("step"), &lab.tensors("stepped.safetensors")), 0.0, 1e-5);

    let tuned = metric(&lab.fit_gpt("tuned", "trainer.max_steps=10").json(), "val_loss");
    lab.run("export tuned --to tuned.safetensors").succeeds();
    assert_near(
        lab.python("gpt2.py score tuned.safetensors").json()["val_loss"].as_f64().unwrap(),
        tuned,
        1e-5,
    );
    assert!(tuned < expected["val_loss"].as_f64().unwrap());

    lab.run("check gpt.toml model.layers=3").fails(2, &["`layers`", "pretrained model's 2"]);
    lab.run("check gpt.toml data.context=81").fails(2, &["80 positions"]);
    lab.write("small/config.json", lab.read("small/config.json").replace("\"n_layer\": 2", "\"n_layer\": 1"));
    lab.run("check gpt.toml").fails(2, &["do not fit", "h.1.attn.c_attn.weight"]);
    lab.write("small/config.json", r#"{"model_type": "gpt2"}"#);
    lab.run("check gpt.toml").fails(2, &["50257 tokens", "data.tokenizer"]);
    lab.write("small/config.json", r#"{"model_type": "llama"}"#);
    lab.run("check gpt.toml").fails(2, &["llama"]);
}

#[test]
pub fn activation_checkpointing_changes_no_bit_with_dropout_frozen_weights_and_16_bits() {
    let lab = Lab::new();
    lab.write_gpt_config();
    for options in [
        "model.norm=rms",
        "trainer.precision=bf16-mixed trainer.freeze=['*.w?e.*','*.h.0.ln*']",
        "accelerator.devices=2 strategy.bucket_cap_mb=0.002",
    ] {
        for recomputes in [false, true] {
            lab.fit_gpt(
                &format!("run-{recomputes}"),
                &format!(
                    "--overwrite model.dropout=0.2 model.activation_checkpointing={recomputes} {options}"
                ),
            )
            .succeeds();
        }
        assert_eq!(distance(&lab.weights("run-true"), &lab.weights("run-false")), 0.0, "{options}");
    }
}

#[test]
pub fn three_ranks_follow_one() {
    let lab = Lab::new();
    lab.write_gpt_config();
    for ranks in [1, 3] {
        lab.fit_gpt(
            &format!("run-{ranks}"),
            &format!("accelerator.devices={ranks} optimizer={{name='fused-sgd',lr=0.5}}"),
        )
        .succeeds();
    }
    assert_near(distance(&lab.weights("run-1"), &lab.weights("run-3")), 0.0, 1e-5);
}

#[test]
pub fn a_trained_model_continues_prompts_without_its_text_and_draws_the_same_on_any_ranks() {
    let lab = Lab::new();
    lab.write_gpt_config();
    lab.fit_gpt("run", "trainer.max_steps=150").succeeds();
    std::fs::remove_file(lab.path("text.txt")).unwrap();
    lab.write("prompts.txt", "alp\r\nbeta gam\r\n\r\nbeta alpha beta alpha beta del");
    let greedy = lab.continuations("run", "data.max_new_tokens=3");
    assert_eq!([&greedy[0], &greedy[1], &greedy[3]], ["ha ", "ma\n", "ta,"]);
    let drawn = lab.continuations("run", "data.temperature=1.0 data.top_k=5");
    assert!(drawn.iter().all(|text| text.len() == 64) && drawn != lab.continuations("run", ""));
    assert_eq!(
        drawn,
        lab.continuations("run", "data.temperature=1.0 data.top_k=5 accelerator.devices=2 data.batch_size=3")
    );

    let predictor = Predictor::builder(lab.path("run"))
        .plugin_path(built())
        .set("data.max_new_tokens", 3)
        .load()
        .unwrap();
    assert_eq!(
        predictor.predict_records(&[json!("alp"), json!({"prompt": "beta gam"})]).unwrap(),
        [json!({"prediction": "ha "}), json!({"prediction": "ma\n"})]
    );
    lab.write("prompts.txt", "alpha\nzeta");
    lab.run("predict run --to out.csv data.predict_path=prompts.txt")
        .fails(2, &["prompts.txt, line 2", "'z'"]);
    lab.run("predict run --to out.csv data.predict_path=prompts.txt data.tokenizer=me/other")
        .fails(2, &["keeps the tokenizer"]);
    lab.run("predict run --to out.csv").fails(2, &["data.predict_path"]);
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn accuracy_of_the_character_gpt_in_32_and_16_bits() {
    let lab = Lab::new();
    let config = data("../configs/shakespeare.toml");
    let loss = |precision| {
        let fit =
            format!("fit {} --json accelerator.threads=1 trainer.precision={precision}", config.display());
        metric(&lab.run(&fit).json(), "val_loss")
    };
    let (single, brain) = std::thread::scope(|scope| {
        let brain = scope.spawn(|| loss("bf16-mixed"));
        (loss("32"), brain.join().unwrap())
    });
    assert!(single <= 1.95, "{single}");
    assert_near(brain, single, 0.03);
}

#[test]
#[cfg_attr(not(all(has_data, has_hub)), ignore = "SCONCE_DATA or SCONCE_TEST_HUB is not set")]
fn accuracy_of_distilgpt2_before_and_after_fine_tuning() {
    let (lab, config) = (Lab::new(), data("../configs/distilgpt2.toml"));
    let mut fetch = lab.command(&format!("fetch {}", config.display()));
    fetch.env_remove("SCONCE_OFFLINE");
    fetch.envs(std::env::vars().filter(|(name, _)| {
        ["HF_", "SSL_", "HTTPS_"].iter().any(|start| name.to_uppercase().starts_with(start))
    }));
    Output::of(fetch).succeeds();
    let loss = |command: &str| {
        metric(
            &lab.run(&format!("{command} {} --json accelerator.threads=1", config.display())).json(),
            "val_loss",
        )
    };
    // `GPT2LMHeadModel` of transformers 5, on the same 32 windows.
    assert_near(loss("validate"), 4.6098, 1e-3);
    assert!(loss("fit trainer.max_steps=6 trainer.enable_checkpointing=false") < 4.5);
}
