//! The options of `gpt`, and the sizes that they, the data and a pretrained model's config come to.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use sconce_layers::{Activation, NormKind};
use sconce_plugin::options::{PathOrName, require};
use sconce_plugin::{Error, Result, Schema, Task};
use serde::{Deserialize, Serialize};

use crate::pretrained::Pretrained;

/// Models round their vocabulary up, but by less than this.
const MOST_PADDING: usize = 1024;
const MOST_LAYERS: usize = 1024;
const MOST_WIDTH: usize = 1 << 20;

/// A language model with GPT-2's architecture. Sizes default to the pretrained model's, or else to GPT-2 small's.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Options {
    /// Start from a GPT-2 of `transformers`: a name on the Hugging Face Hub, or a folder.
    pub pretrained: Option<PathOrName>,
    /// The transformer layers.
    layers: Option<NonZeroUsize>,
    /// The heads of attention.
    heads: Option<NonZeroUsize>,
    /// The numbers at each position.
    width: Option<NonZeroUsize>,
    /// The longest window that it can ever take; by default `data.context`.
    positions: Option<NonZeroUsize>,
    /// Whether projections and LayerNorms have a bias; by default they do.
    bias: Option<bool>,
    /// On embeddings, attention and each residual branch; by default the pretrained model's, or else 0.
    dropout: Option<f64>,
    /// LayerNorm or RMSNorm.
    norm: RowNorm,
    /// Keep only each layer's input, and run it again in the backward pass: a third more time, and far less memory.
    pub activation_checkpointing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum RowNorm {
    #[default]
    Layer,
    Rms,
}

#[derive(Clone, Copy)]
pub struct Dropouts {
    pub embedding: f64,
    pub attention: f64,
    pub residual: f64,
}

#[derive(Clone, Copy)]
pub struct Architecture {
    pub vocabulary: usize,
    pub positions: usize,
    /// The positions that the data fills.
    pub context: usize,
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub hidden: usize,
    pub bias: bool,
    pub norm: NormKind,
    pub eps: f64,
    pub activation: Activation,
    pub dropouts: Dropouts,
}

impl Architecture {
    pub fn new(options: &Options, pretrained: Option<&Pretrained>, schema: &Schema) -> Result<Self> {
        let (Task::NextToken { vocabulary }, Some(&context)) =
            (&schema.task, schema.inputs.get("x").and_then(|x| x.shape.first()))
        else {
            return Err(Error::option("name", "`gpt` needs text").with_help("choose `text` in `[data]`"));
        };
        let size = |given: Option<NonZeroUsize>, default| given.map_or(default, NonZeroUsize::get);
        let mut this = match pretrained {
            Some(pretrained) => {
                pretrained.architecture(context).map_err(|error| error.at_option("pretrained"))?
            }
            None => Self {
                vocabulary: *vocabulary,
                positions: size(options.positions, context),
                context,
                layers: size(options.layers, 12),
                heads: size(options.heads, 12),
                width: size(options.width, 768),
                hidden: size(options.width, 768).saturating_mul(4),
                bias: options.bias.unwrap_or(true),
                norm: if options.norm == RowNorm::Rms { NormKind::Rms } else { NormKind::Layer },
                eps: 1e-5,
                activation: Activation::GeluTanh,
                dropouts: Dropouts { embedding: 0.0, attention: 0.0, residual: 0.0 },
            },
        };
        if let Some(rate) = options.dropout {
            this.dropouts = Dropouts { embedding: rate, attention: rate, residual: rate };
        }
        let sizes = [
            ("layers", options.layers, this.layers),
            ("heads", options.heads, this.heads),
            ("width", options.width, this.width),
            ("positions", options.positions, this.positions),
        ];
        for (key, given, used) in sizes {
            require(
                size(given, used) == used,
                key,
                &format!("the pretrained model's {used}"),
                size(given, used),
            )?;
        }
        require(
            options.bias.is_none_or(|bias| bias == this.bias),
            "bias",
            "true for a pretrained model",
            false,
        )?;
        require(
            options.norm == RowNorm::Layer || this.norm == NormKind::Rms,
            "norm",
            "`layer` for a pretrained model",
            "rms",
        )?;
        this.check(*vocabulary, context).map(|()| this)
    }

    fn check(&self, vocabulary: usize, context: usize) -> Result<()> {
        for rate in [self.dropouts.embedding, self.dropouts.attention, self.dropouts.residual] {
            require((0.0..1.0).contains(&rate), "dropout", "at least 0 and below 1", rate)?;
        }
        require(self.layers <= MOST_LAYERS, "layers", &format!("at most {MOST_LAYERS}"), self.layers)?;
        require(self.width <= MOST_WIDTH, "width", &format!("at most {MOST_WIDTH}"), self.width)?;
        require(
            self.width.is_multiple_of(self.heads),
            "heads",
            &format!("a divisor of the width, {}", self.width),
            self.heads,
        )?;
        if context > self.positions {
            return Err(Error::option(
                "positions",
                format!("the model has {} positions, and `data.context` is {context}", self.positions),
            ));
        } else if !(vocabulary..vocabulary + MOST_PADDING).contains(&self.vocabulary) {
            let fault = format!(
                "the pretrained model knows {} tokens, and the data's tokenizer has {vocabulary}",
                self.vocabulary
            );
            return Err(
                Error::option("pretrained", fault).with_help("set `data.tokenizer` to the model's own")
            );
        }
        Ok(())
    }
}
