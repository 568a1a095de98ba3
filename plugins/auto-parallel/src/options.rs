//! The options of `auto-parallel`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use schemars::JsonSchema;
use sconce_distributed::Backend;
use sconce_plugin::options::require;
use sconce_plugin::{Error, Result};
use serde::{Deserialize, Serialize};

const MOST_RANKS: usize = 1 << 20;
const UNITS: [(&str, f64); 8] = [
    ("KB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("TB", 1e12),
    ("KIB", 1024.0),
    ("MIB", 1_048_576.0),
    ("GIB", 1_073_741_824.0),
    ("TIB", 1_099_511_627_776.0),
];

/// Sharded, tensor-parallel and pipelined training. Whatever is left out is planned.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Options {
    /// The ranks along each dimension, such as `{ data = 2, tensor = 2 }`. `data` defaults to all that are left.
    pub mesh: Option<MeshOptions>,
    /// What the data ranks divide among them: `none`, `optimizer`, `gradients` or `parameters` (ZeRO 0 to 3).
    /// With no `mesh`, it puts every rank on the data dimension.
    pub shard: Option<Shard>,
    /// Shard only among the data ranks of one `machine`, or among this many, and replicate across those groups.
    pub shard_within: Option<Within>,
    /// The pieces that each rank's part of a batch is cut into, to keep a pipeline's stages busy.
    pub micro_batches: Option<NonZeroUsize>,
    /// Keep only each block's input, and run it again in the backward pass.
    pub activation_checkpointing: Option<bool>,
    /// For the layers whose parameters match a pattern: `replicate`, `shard`, `shard(0)` or `shard(1)` over the tensor ranks.
    pub placements: BTreeMap<String, Choice>,
    /// What one rank may use, such as `"16GB"`. By default, what its device has.
    pub memory_limit: Option<Bytes>,
    /// For `sconce check`: plan for machines that are only described.
    pub cluster: Option<Cluster>,
    /// What carries data between ranks. `auto` is NCCL for GPUs, shared memory within one machine, and otherwise Gloo.
    pub backend: Backend,
    /// The seconds for which a rank may keep the others waiting.
    pub timeout: f64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mesh: None,
            shard: None,
            shard_within: None,
            micro_batches: None,
            activation_checkpointing: None,
            placements: BTreeMap::new(),
            memory_limit: None,
            cluster: None,
            backend: Backend::Auto,
            timeout: 600.0,
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MeshOptions {
    /// Ranks that have different parts of each batch.
    data: Option<NonZeroUsize>,
    /// Ranks that have different slices of each layer.
    tensor: Option<NonZeroUsize>,
    /// Ranks that have different blocks.
    pipeline: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Shard {
    None,
    Optimizer,
    Gradients,
    Parameters,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected \"machine\", or a count of ranks")]
pub enum Within {
    Ranks(NonZeroUsize),
    Machine(Machine),
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Machine {
    Machine,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    Replicate,
    Shard,
    #[serde(rename = "shard(0)")]
    Rows,
    #[serde(rename = "shard(1)")]
    Columns,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a size such as \"16GB\"")]
pub enum Bytes {
    Count(u64),
    Text(String),
}

impl Bytes {
    pub fn get(&self, key: &str) -> Result<f64> {
        let bytes = match self {
            Self::Count(count) => Some(*count as f64),
            Self::Text(text) => {
                let text = text.to_uppercase();
                UNITS.iter().find_map(|(unit, size)| {
                    Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * size)
                })
            }
        };
        bytes.filter(|bytes| bytes.is_normal() && *bytes > 0.0).ok_or_else(|| {
            Error::option(key, format!("`{key}` must be a size such as \"16GB\" or \"512MiB\""))
        })
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// The machines.
    pub machines: NonZeroUsize,
    /// The devices of each.
    pub devices: NonZeroUsize,
    /// The memory of each device.
    pub memory: Bytes,
    /// The arithmetic that each device sustains, in 10^12 operations a second.
    pub tflops: Option<f64>,
    /// What a device can send in a second, within its machine and beyond it, such as `["200GB", "25GB"]`.
    pub bandwidth: Option<[Bytes; 2]>,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        require(
            (1.0..=1e7).contains(&self.timeout),
            "timeout",
            "from 1 to 10,000,000 seconds",
            self.timeout,
        )?;
        self.micro_batches
            .map_or(Ok(()), |count| require(count.get() <= 4096, "micro_batches", "at most 4096", count))?;
        let Some(Cluster { machines, devices, tflops, .. }) = &self.cluster else { return Ok(()) };
        let ranks = machines.saturating_mul(*devices).get();
        require(ranks <= MOST_RANKS, "cluster", &format!("at most {MOST_RANKS} devices"), ranks)?;
        tflops.map_or(Ok(()), |tflops| require(tflops > 0.0, "cluster.tflops", "above 0", tflops))
    }

    /// The ranks along data, tensor and pipeline, unless the planner is to choose them.
    pub fn mesh(&self, ranks: usize) -> Result<Option<[usize; 3]>> {
        let (data, tensor, pipeline) = match self.mesh {
            Some(MeshOptions { data, tensor, pipeline }) => (data, tensor, pipeline),
            None if self.shard.is_some() || self.shard_within.is_some() => (None, None, None),
            None => return Ok(None),
        };
        let [tensor, pipeline] = [tensor, pipeline].map(|side| side.map_or(1, NonZeroUsize::get));
        let data = data.map_or((ranks / tensor / pipeline).max(1), NonZeroUsize::get);
        let needed = data.saturating_mul(tensor).saturating_mul(pipeline);
        if needed != ranks {
            let fault = format!(
                "a mesh of data {data} x tensor {tensor} x pipeline {pipeline} needs {needed} ranks, and there are {ranks}"
            );
            return Err(Error::option("mesh", fault).with_help("change it, or `accelerator.devices`"));
        } else if let Some(Within::Ranks(group)) = self.shard_within {
            require(
                data.is_multiple_of(group.get()),
                "shard_within",
                &format!("a divisor of the {data} data ranks"),
                group,
            )?;
        }
        Ok(Some([data, tensor, pipeline]))
    }
}
