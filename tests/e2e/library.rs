//! The trainer and the predictor, as a program uses them.

use std::sync::{Arc, Mutex};

use sconce::{Data, Loader, Loaders, Predictor, Result, Status, Task, Tensor, Tensors, json};
use sconce_plugin::random::Random;
use sconce_plugin::{Callback, Event, Hook, Optimizer, Request, Schedule, Update};
use sconce_torch::tch::nn::{self, ModuleT, VarStore};
use sconce_torch::tch::{self, Device};
use sconce_torch::{ByName, Step, VarModel};

use crate::lab::{Lab, assert_has, assert_near, built, distance, in_memory};
use crate::tables::{PETS, pets_lab};

/// Points on a line, with noise from the seed, and labelled by their side.
fn points(len: usize) -> Loader {
    Loader::new(len, 8, |indices, seed| {
        let x = |&index: &usize| {
            (index % 2) as f32 * 2.0 - 1.0 + 0.2 * Random::new(seed ^ index as u64).normal() as f32
        };
        let y = indices.iter().map(|index| (index % 2) as i64).collect();
        let x = Tensor::from_vec(indices.iter().map(x).collect(), &[indices.len(), 1])?;
        Ok(Tensors::new().with("x", x).with("y", Tensor::from_vec(y, &[indices.len()])?))
    })
}

fn loaders() -> Loaders {
    let task = Task::Classification { classes: vec!["left".into(), "right".into()] };
    Loaders::new().train(points(50)).val(points(40)).test(points(10)).predict(points(21)).task(task)
}

/// A plain tch model with a buffer that training changes.
fn own_model() -> (VarStore, VarModel) {
    let store = VarStore::new(Device::Cpu);
    let zeros =
        nn::LinearConfig { ws_init: nn::Init::Const(0.0), bs_init: Some(nn::Init::Const(0.0)), bias: true };
    let ones = nn::BatchNormConfig { ws_init: nn::Init::Const(1.0), ..Default::default() };
    let network = nn::seq_t().add(nn::batch_norm1d(store.root() / "norm", 1, ones)).add(nn::linear(
        store.root() / "out",
        1,
        2,
        zeros,
    ));
    let model = VarModel::new(&store, move |batch, training| {
        let logits = network.forward_t(&batch.torch("x")?, training);
        let step = Step::new().output("prediction", logits.argmax(-1, false));
        let Ok(y) = batch.torch("y") else { return Ok(step) };
        Ok(step.loss(logits.cross_entropy_for_logits(&y)).metric("acc", logits.accuracy_for_logits(&y)))
    });
    (store, model)
}

const CONFIG: &str = "optimizer.lr = 0.05\ntrainer.max_epochs = 3";

#[test]
fn a_var_store_model_trains_on_loaders_and_comes_back_in_a_predictor() -> Result<()> {
    let (lab, (store, model)) = (Lab::new(), own_model());
    let mut trainer = lab.trainer("run", CONFIG).model(model);
    assert!(!trainer.finished() && trainer.weights().is_err());
    let summary = trainer.fit(loaders())?;
    assert_eq!(
        (summary.status, summary.global_step, summary.metrics["val_acc"]),
        (Status::Finished, 21, 1.0)
    );
    assert!(trainer.finished());

    let weights = in_memory(trainer.weights()?);
    assert!(weights["norm.running_var"] != [1.0] && weights["out.weight"][1] > 0.0);
    assert_eq!(Vec::<f32>::try_from(store.variables()["out.weight"].view(-1))?, weights["out.weight"]);
    assert_eq!(trainer.test(loaders())?["test_count"], 10.0);
    assert!(
        trainer
            .predict(loaders())?
            .get("prediction")?
            .to_vec::<i64>()?
            .into_iter()
            .eq((0..21).map(|index| index % 2))
    );

    let predictor = Predictor::builder(lab.path("run")).plugin_path(built()).model(own_model().1).load()?;
    let inputs = |x: Tensor| Tensors::new().with("x", x);
    assert_eq!(
        predictor
            .predict(inputs(Tensor::from_vec(vec![2f32, -2.0], &[2, 1])?))?
            .get("prediction")?
            .to_vec::<i64>()?,
        [1, 0]
    );
    assert_has(
        predictor.predict(inputs(Tensor::from_vec(vec![2f64], &[1, 1])?)).unwrap_err().message(),
        &["`x`", "float32"],
    );
    assert_has(
        predictor.predict(inputs(Tensor::from_vec(vec![2f32; 3], &[1, 3])?)).unwrap_err().message(),
        &["running_mean"],
    );
    lab.run("test run").fails(2, &["part of the program"]);
    Ok(())
}

#[test]
fn a_second_fit_and_a_resumed_one_go_on_exactly() -> Result<()> {
    let lab = Lab::new();
    let trainer =
        |run, steps: u64| lab.trainer(run, &format!("trainer.max_steps = {steps}")).model(own_model().1);
    let mut unbroken = trainer("unbroken", 10);
    unbroken.fit(loaders())?;

    let mut twice = trainer("twice", 5);
    twice.fit(loaders())?;
    twice.config_mut().set("trainer.max_steps", 10)?;
    assert_eq!(twice.fit(loaders())?.global_step, 10);
    trainer("resumed", 5).fit(loaders())?;
    let mut resumed = trainer("resumed", 10).resume();
    resumed.fit(loaders())?;
    for other in [&twice, &resumed] {
        assert_eq!(in_memory(other.weights()?), in_memory(unbroken.weights()?));
        assert_eq!(in_memory(&other.optimizer_state()?), in_memory(&unbroken.optimizer_state()?));
    }
    Ok(())
}

struct Descent;

impl Optimizer for Descent {
    fn step(&mut self, update: &Update<'_>) -> Result<()> {
        for parameter in update.parameters {
            let gradient = parameter.gradient().unwrap().to_vec::<f32>()?;
            parameter
                .value()
                .write::<f32>()?
                .iter_mut()
                .zip(gradient)
                .for_each(|(weight, slope)| *weight -= update.lr as f32 * slope);
        }
        Ok(())
    }
}

struct Constant;

impl Schedule for Constant {
    fn lr_at(&self, _: u64) -> f64 {
        0.25
    }
}

struct Recorder(Arc<Mutex<Vec<(Hook, u64)>>>);

impl Callback for Recorder {
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>> {
        self.0.lock().unwrap().push((event.hook, event.step));
        Ok((event.hook == Hook::EpochEnd).then(|| Request::Stop("enough".into())).into_iter().collect())
    }
}

#[test]
fn a_programs_own_optimizer_schedule_and_callback_mix_with_plugins() -> Result<()> {
    let lab = Lab::new();
    let config = "model.name = 'mlp'\ntrainer = { max_epochs = 9, limit_train_batches = 2 }";
    let events = Arc::default();
    let mut own = lab
        .trainer("own", config)
        .optimizer(Descent)
        .schedule(Constant)
        .callback(Recorder(Arc::clone(&events)));
    assert_eq!(own.fit(loaders())?.reason.as_deref(), Some("enough"));
    assert!(own.finished());
    use Hook::*;
    assert_eq!(
        *events.lock().unwrap(),
        [(FitStart, 0), (StepEnd, 1), (StepEnd, 2), (Log, 2), (ValidationEnd, 2), (EpochEnd, 2), (FitEnd, 2)]
    );

    let mut named = lab.trainer("named", &format!("{config}\noptimizer = {{ name = 'sgd', lr = 0.25 }}"));
    named.config_mut().set("trainer.max_epochs", 1)?;
    named.fit(loaders())?;
    assert_eq!(distance(&in_memory(own.weights()?), &in_memory(named.weights()?)), 0.0);
    Ok(())
}

#[test]
fn a_predictor_needs_no_data_file_and_serves_threads() -> Result<()> {
    let lab = pets_lab();
    lab.fit("run", PETS).succeeds();
    lab.write("new.csv", "weight,colour,age\n27.5,red,\n");
    lab.run("predict run --to p.csv data.predict_path=new.csv").succeeds();
    std::fs::remove_file(lab.path("pets.csv"))?;

    let predictor = Predictor::builder(lab.path("run")).plugin_path(built()).load()?;
    let records = [
        json!({"colour": "red", "weight": 27.5, "age": null}),
        json!({"colour": "red", "weight": 4, "age": 2}),
    ];
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let rows = predictor.predict_records(&records).unwrap();
                assert_eq!([&rows[0]["prediction"], &rows[1]["prediction"]], ["dog", "cat"]);
                assert_near(
                    rows[0]["probability_dog"].as_f64().unwrap(),
                    lab.rows("p.csv")[0]["probability_dog"].parse()?,
                    1e-6,
                );
                Result::<()>::Ok(())
            });
        }
    });
    assert_has(
        predictor.predict_records(&[json!({"colour": "red", "age": 1})]).unwrap_err().message(),
        &["`weight`"],
    );
    Ok(())
}

#[test]
fn a_fault_in_a_programs_own_code_comes_back_as_an_error() {
    let lab = Lab::new();
    let error = |trainer: sconce::Trainer, data: Data| trainer.overwrite().fit(data).unwrap_err().to_string();
    let short =
        Loader::new(9, 4, |_, _| Ok(Tensors::new().with("x", Tensor::from_vec(vec![0f32], &[1, 1])?)));
    let trainer = || lab.trainer("run", CONFIG).model(own_model().1);
    assert_has(&error(trainer(), Loaders::new().train(short).into()), &["1 rows for 4 indices"]);
    assert_has(&error(trainer(), Loaders::new().into()), &["no training examples"]);
    assert_has(&error(trainer(), Data::from_config()), &["no `[data]`"]);

    let (store, _) = own_model();
    let misshapen = VarModel::new(&store, |batch, _| {
        Ok(Step::new().loss(batch.torch("x")?.matmul(&tch::Tensor::from_slice(&[1f32; 5]))))
    });
    assert_has(
        &error(trainer().model(misshapen), loaders().into()),
        &["model `own` panicked in `loss`", "size mismatch"],
    );
}

#[test]
fn the_library_installs_no_signal_handler_and_no_global_logger() -> Result<()> {
    Lab::new().trainer("run", CONFIG).model(own_model().1).fit(loaders())?;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let caught = u64::from_str_radix(
        status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap().trim(),
        16,
    )?;
    assert_eq!([libc::SIGINT, libc::SIGTERM, libc::SIGUSR1].map(|signal| caught >> (signal - 1) & 1), [0; 3]);
    assert!(sconce_plugin::tracing::dispatcher::get_default(|now| {
        now.is::<sconce_plugin::tracing::subscriber::NoSubscriber>()
    }));
    Ok(())
}
