//! The options of `cuda-gpu`.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use sconce_plugin::{Error, Result};
use serde::{Deserialize, Serialize};

/// NVIDIA GPUs, through libtorch and NCCL.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Options {
    /// The GPUs of this machine, one for each rank: a count, a list such as `[0, 2]`, or `auto` for all. They are
    /// numbered among those that CUDA_VISIBLE_DEVICES leaves.
    pub devices: Devices,
    /// The CPU threads of each rank. By default the cores are shared evenly.
    pub threads: Option<NonZeroUsize>,
    /// Let float32 matrix products and convolutions round their inputs to 10 bits, which is several times as fast.
    pub tf32: bool,
    /// Use only kernels that give the same bits every time, and fail on an operator that has none.
    pub deterministic: bool,
    /// Have cuDNN time its convolutions for each shape, and take the fastest.
    pub cudnn_benchmark: bool,
    /// Let attention use cuDNN's kernels.
    pub cudnn_attention: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            devices: Devices::Count(1),
            threads: None,
            tf32: false,
            deterministic: false,
            cudnn_benchmark: false,
            cudnn_attention: true,
        }
    }
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a count, a list such as [0, 1], or \"auto\"")]
pub enum Devices {
    Count(usize),
    List(Vec<usize>),
    All(Auto),
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Auto {
    Auto,
}

impl Devices {
    /// The number of each rank's GPU, given how many are `visible`.
    pub fn choose(&self, visible: usize) -> Result<Vec<usize>> {
        let chosen = match self {
            Self::Count(count) => Vec::from_iter(0..*count.min(&(visible + 1))),
            Self::List(list) => list.clone(),
            Self::All(_) => Vec::from_iter(0..visible.max(1)),
        };
        match chosen.iter().find(|index| **index >= visible) {
            Some(index) => Err(missing(*index, visible)),
            None if chosen.is_empty() => Err(Error::option("devices", "`devices` names no GPU")),
            None => Ok(chosen),
        }
    }
}

pub fn missing(index: usize, visible: usize) -> Error {
    let filter = std::env::var("CUDA_VISIBLE_DEVICES")
        .map_or(String::new(), |list| format!(", with CUDA_VISIBLE_DEVICES=`{list}`"));
    Error::option("devices", format!("there is no GPU {index}: the driver shows {visible}{filter}"))
        .with_help("`nvidia-smi` lists them")
}
