//! A model whose gradients cost nothing, so that the trainer's times are those of the optimizer and the disk.

use std::sync::mpsc::{Sender, channel};
use std::time::Instant;

use sconce::plugin::{Batch, Declaration, Init, Loss, Model, Parameter};
use sconce::{Config, Loader, Loaders, Result, Summary, Tensor, Tensors, Trainer};
use sconce_torch::tch::{self, Device, Kind};
use sconce_torch::{IntoHandle, ToTorch};

use crate::measure::Bench;

const WARM_UP: usize = 5;

pub struct Fixed {
    gradients: Vec<Tensor>,
    step: usize,
    /// The steps at whose start it waits for the device, and tells the time.
    marks: Option<([usize; 2], Sender<Instant>)>,
}

impl Fixed {
    pub fn new(count: usize, size: usize) -> Self {
        let gradient = |_| tch::Tensor::randn([size as i64], (Kind::Float, Device::Cpu)).into_handle();
        Self { gradients: (0..count).map(gradient).collect(), step: 0, marks: None }
    }

    /// What a whole step takes, after a warm-up, on a device that runs behind the trainer.
    pub fn step_seconds(self, bench: &Bench, steps: usize, settings: &str) -> Result<f64> {
        let (clock, times) = channel();
        Self { marks: Some(([WARM_UP, WARM_UP + steps], clock)), ..self }.fit(
            bench,
            WARM_UP + steps,
            settings,
        )?;
        let start = times.try_recv()?;
        Ok((times.try_recv()? - start).as_secs_f64() / steps as f64)
    }

    /// Trains for one epoch of `steps`. `settings` are the lines of `[trainer]`, and any later sections.
    pub fn fit(self, bench: &Bench, steps: usize, settings: &str) -> Result<Summary> {
        let fixed = "max_epochs = 1\nlimit_val_batches = 0\nlogger = false\nenable_progress_bar = false";
        let mut config = Config::parse(&format!("[trainer]\n{fixed}\n{settings}"))?;
        config.set("output", bench.path("fixed"))?;
        let rows = Tensors::new().with("x", Tensor::from_vec(vec![0f32; steps], &[steps])?);
        let mut trainer = Trainer::new(config).plugin_path(&bench.built).model(self).overwrite();
        trainer.fit(Loaders::new().train(Loader::from_tensors(rows, 1)?)).cloned()
    }
}

impl Model for Fixed {
    fn parameters(&self) -> Vec<Declaration> {
        let declare = |(index, gradient): (usize, &Tensor)| {
            Declaration::new(format!("p{index}"), &gradient.shape(), Init::Uniform(0.1))
        };
        self.gradients.iter().enumerate().map(declare).collect()
    }

    fn bind(&mut self, parameters: &[Parameter]) -> Result<()> {
        for (gradient, parameter) in self.gradients.iter_mut().zip(parameters) {
            *gradient = gradient.to_torch()?.to_device(parameter.value().to_torch()?.device()).into_handle();
        }
        Ok(())
    }

    fn forward(&mut self, _: usize, _: &Batch, _: &[Tensor], _: bool) -> Result<Vec<Tensor>> {
        Ok(Vec::new())
    }

    fn loss(&mut self, _: &Batch, _: &[Tensor], _: bool) -> Result<Loss> {
        Ok(Loss::new(Tensor::scalar(1.0), Vec::new()))
    }

    fn outputs(&mut self, _: &Batch, _: &[Tensor]) -> Result<Tensors> {
        Ok(Tensors::new())
    }

    fn backward(&mut self, _: &Tensor, _: f64) -> Result<()> {
        Ok(())
    }

    fn take_gradients(&mut self) -> Result<Vec<Option<Tensor>>> {
        self.step += 1;
        if let Some((_, clock)) = self.marks.as_ref().filter(|(steps, _)| steps.contains(&self.step)) {
            self.gradients[0].to_torch()?.double_value(&[0]);
            clock.send(Instant::now())?;
        }
        Ok(self.gradients.iter().cloned().map(Some).collect())
    }
}
