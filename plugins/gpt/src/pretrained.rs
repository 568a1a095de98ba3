//! Reads what `transformers` saves of a GPT-2. Weights are mapped, and fetched only once one is asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;

use sconce_layers::{Activation, NormKind};
use sconce_plugin::options::list;
use sconce_plugin::{Declaration, Error, Result, Tensor};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::architecture::{Architecture, Dropouts};

/// The keys that would change the maths, with the only value of each that is built.
const FIXED: [(&str, bool); 4] = [
    ("tie_word_embeddings", true),
    ("scale_attn_weights", true),
    ("scale_attn_by_inverse_layer_idx", false),
    ("add_cross_attention", false),
];

/// What is left out takes `GPT2Config`'s default.
#[derive(Deserialize)]
struct Config {
    vocab_size: Option<NonZeroUsize>,
    n_positions: Option<NonZeroUsize>,
    n_layer: Option<NonZeroUsize>,
    n_head: Option<NonZeroUsize>,
    n_embd: Option<NonZeroUsize>,
    n_inner: Option<NonZeroUsize>,
    activation_function: Option<String>,
    layer_norm_epsilon: Option<f64>,
    embd_pdrop: Option<f64>,
    attn_pdrop: Option<f64>,
    resid_pdrop: Option<f64>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub struct Pretrained {
    source: String,
    /// By their names without `transformer.`, which some files have and others lack.
    weights: HashMap<String, Tensor>,
}

fn short(name: &str) -> &str {
    name.strip_prefix("transformer.").unwrap_or(name)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    serde_json::from_slice(&bytes).map_err(|cause| Error::reading(path, cause))
}

impl Pretrained {
    pub fn new(source: &str) -> Self {
        Self { source: source.to_owned(), weights: HashMap::new() }
    }

    pub fn architecture(&self, context: usize) -> Result<Architecture> {
        let path = sconce_hub::find(&self.source, &["config.json"])?;
        let all: Value = read_json(&path)?;
        let unsupported = |key: &str| {
            Error::input(format!("{} has `{key}` = {}, which `gpt` does not build", path.display(), all[key]))
        };
        if all["model_type"] != "gpt2" {
            return Err(unsupported("model_type")
                .with_help("it builds `gpt2`; `torchscript` takes other architectures"));
        } else if let Some((key, _)) =
            FIXED.into_iter().find(|(key, built)| all[key].as_bool() == Some(!built))
        {
            return Err(unsupported(key));
        }
        let config: Config = read_json(&path)?;
        let size = |given: Option<NonZeroUsize>, default| given.map_or(default, NonZeroUsize::get);
        let [embedding, attention, residual] =
            [config.embd_pdrop, config.attn_pdrop, config.resid_pdrop].map(|rate| rate.unwrap_or(0.1));
        Ok(Architecture {
            vocabulary: size(config.vocab_size, 50_257),
            positions: size(config.n_positions, 1024),
            context,
            layers: size(config.n_layer, 12),
            heads: size(config.n_head, 12),
            width: size(config.n_embd, 768),
            hidden: size(config.n_inner, size(config.n_embd, 768).saturating_mul(4)),
            bias: true,
            norm: NormKind::Layer,
            eps: config.layer_norm_epsilon.unwrap_or(1e-5),
            activation: match config.activation_function.as_deref() {
                None | Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Activation::GeluTanh,
                Some("gelu") => Activation::Gelu,
                Some("relu") => Activation::Relu,
                Some("silu" | "swish") => Activation::Silu,
                Some(_) => return Err(unsupported("activation_function")),
            },
            dropouts: Dropouts { embedding, attention, residual },
        })
    }

    /// Gives it up, so that its pages are let go once the last has been copied.
    pub fn weight(&mut self, declarations: &[Declaration], index: usize) -> Result<Tensor> {
        let name = short(&declarations[index].name);
        if !self.weights.contains_key(name) {
            self.weights = self.read(declarations)?;
        }
        self.weights.remove(name).ok_or_else(|| Error::failure(format!("there is no weight `{name}`")))
    }

    fn read(&self, declarations: &[Declaration]) -> Result<HashMap<String, Tensor>> {
        let first = sconce_hub::find(&self.source, &["model.safetensors", "model.safetensors.index.json"])?;
        let mut files = vec![first.clone()];
        if first.extension().is_some_and(|extension| extension == "json") {
            let names: BTreeSet<_> = read_json::<Index>(&first)?.weight_map.into_values().collect();
            files =
                names.iter().map(|name| sconce_hub::find(&self.source, &[name])).collect::<Result<_>>()?;
        }
        let mut weights = HashMap::new();
        for file in files {
            let tensors = sconce_tensor_file::read(&file, None)?.0;
            // Masks, and the head, which is the table of tokens again.
            let is_weight = |name: &str| {
                !name.ends_with(".attn.bias")
                    && !name.ends_with(".attn.masked_bias")
                    && name != "lm_head.weight"
            };
            weights.extend(
                tensors
                    .iter()
                    .filter(|(name, _)| is_weight(name))
                    .map(|(name, tensor)| (short(name).to_owned(), tensor.clone())),
            );
        }
        let misfit = |what: String| {
            Err(Error::input(format!("the weights of {} do not fit its config: {what}", self.source)))
        };
        for Declaration { name, shape, .. } in declarations {
            match weights.get(short(name)).map(Tensor::shape) {
                Some(found) if found == *shape => {}
                Some(found) => return misfit(format!("`{name}` is {found:?}, not {shape:?}")),
                None => return misfit(format!("`{name}` is missing")),
            }
        }
        let extra: BTreeSet<_> = weights
            .keys()
            .filter(|name| declarations.iter().all(|declared| short(&declared.name) != *name))
            .collect();
        if extra.is_empty() {
            Ok(weights)
        } else {
            misfit(format!("it has no place for {}", list(&Vec::from_iter(extra))))
        }
    }
}
