//! Trains a plain tch convolutional network on the digits, and then predicts with it.

use sconce::{Config, Data, Result, Trainer, json};
use sconce_torch::tch::nn::{self, Module};
use sconce_torch::{ByName, Step, VarModel, tch};

fn main() -> Result<()> {
    tch::manual_seed(0);
    let store = nn::VarStore::new(tch::Device::Cpu);
    let padded = nn::ConvConfig { padding: 1, ..Default::default() };
    let network = nn::seq()
        .add_fn(|x| x.view([-1, 1, 8, 8]))
        .add(nn::conv2d(store.root() / "conv1", 1, 16, 3, padded))
        .add_fn(|x| x.relu())
        .add(nn::conv2d(store.root() / "conv2", 16, 32, 3, padded))
        .add_fn(|x| x.relu().max_pool2d_default(2).flat_view())
        .add(nn::linear(store.root() / "head", 32 * 4 * 4, 10, Default::default()));

    let model = VarModel::new(&store, move |batch, _training| {
        let logits = network.forward(&batch.torch("x")?);
        let step = Step::new().output("prediction", logits.argmax(-1, false));
        // A batch to predict has no labels.
        let Ok(y) = batch.torch("y") else { return Ok(step) };
        Ok(step.loss(logits.cross_entropy_for_logits(&y)).metric("acc", logits.accuracy_for_logits(&y)))
    });

    let mut config = Config::new();
    config
        .set("data", json!({"name": "table", "path": "../../examples/digits.csv.gz", "target": "label"}))?
        .set("optimizer", json!({"name": "fused-adam", "lr": 2e-3}))?
        .set("trainer.max_epochs", 10)?;

    let mut trainer = Trainer::new(config).model(model);
    println!("saved in {}", trainer.fit(Data::from_config())?.output.display());
    println!("test_acc {:.4}", trainer.test(Data::from_config())?["test_acc"]);
    let predictions = trainer.predict(Data::from_config())?.get("prediction")?.to_vec::<i64>()?;
    println!("first ten: {:?}", &predictions[..10]);
    Ok(())
}
