//! Each method is passed on to `cpu`. Replace them, one by one, with your device's.

use std::sync::atomic::{AtomicU64, Ordering};

use sconce_plugin::{Accelerator, Component, Context, DType, Device, Handle, Result, Tensor, tracing};

/// The CPU, which logs how many elements it is sent.
#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The threads of each rank.
    threads: usize,
}

struct Counting {
    cpu: Handle<dyn Accelerator>,
    devices: usize,
    sent: AtomicU64,
}

impl Component for Counting {
    type Options = Options;
    const EXAMPLE: &str = "accelerator.threads = 1";

    fn new(options: Options, context: &Context) -> Result<Self> {
        let cpu: Handle<dyn Accelerator> = context.create("cpu", &options)?;
        Ok(Self { devices: cpu.device_count()?, cpu, sent: AtomicU64::new(0) })
    }
}

/// Whether adding `more` passes a power of ten.
fn is_news(before: u64, more: u64) -> bool {
    before.checked_ilog10() != (before + more).checked_ilog10()
}

impl Accelerator for Counting {
    fn device_count(&self) -> usize {
        self.devices
    }

    fn activate(&mut self, local_rank: usize, local_ranks: usize) -> Result<()> {
        self.cpu.activate(local_rank, local_ranks)
    }

    fn device(&self) -> Device {
        Device::CPU
    }

    fn seed(&self, seed: u64) -> Result<()> {
        self.cpu.seed(seed)
    }

    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.cpu.zeros(shape, dtype)
    }

    fn to_device(&self, tensor: &Tensor) -> Result<Tensor> {
        let more = tensor.elements() as u64;
        let before = self.sent.fetch_add(more, Ordering::Relaxed);
        if is_news(before, more) {
            tracing::info!("{} elements have been sent to the device", before + more);
        }
        self.cpu.to_device(tensor)
    }

    fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        self.cpu.to_host(tensor)
    }

    fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        self.cpu.copy(from, to)
    }

    fn sum_of_squares(&self, tensors: &[Tensor]) -> Result<f64> {
        self.cpu.sum_of_squares(tensors)
    }

    fn scale(&self, tensors: &[Tensor], factor: f64) -> Result<()> {
        self.cpu.scale(tensors, factor)
    }

    fn clamp(&self, tensors: &[Tensor], limit: f64) -> Result<()> {
        self.cpu.clamp(tensors, limit)
    }
}

sconce_plugin::register!(Accelerator, "NAME", Counting);

#[test]
fn only_a_power_of_ten_is_news() {
    assert!(is_news(95, 10) && !is_news(100, 10));
}
