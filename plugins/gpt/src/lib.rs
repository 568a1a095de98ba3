//! GPT-2 (Radford et al., 2019), with the names that `transformers` gives its weights.

mod architecture;
mod pretrained;

use std::sync::Arc;

use architecture::{Architecture, Options};
use pretrained::Pretrained;
use sconce_layers::transformer::{Embedding, FeedForward, SelfAttention, Style};
use sconce_layers::{Norm, draw_seed, dropout, recompute};
use sconce_plugin::{
    Accelerator, Batch, Component, Context, Cost, Declaration, Description, Error, Handle, Init, Loss,
    Metric, Result, Tensors,
};
use sconce_torch::tch::{Kind, Tensor};
use sconce_torch::{ByName, IntoHandle, Network, ToTorch, Torch, Weights};

struct Layer {
    norms: [Norm; 2],
    attention: SelfAttention,
    feed_forward: FeedForward,
    dropout: f64,
}

impl Layer {
    /// `start` is set while text is being continued.
    fn forward(&self, weights: &Weights, x: &Tensor, training: bool, start: Option<i64>) -> Result<Tensor> {
        let normal = self.norms[0].forward(weights, x.shallow_clone(), training)?;
        let attended = match start {
            Some(start) => self.attention.extend(weights, &normal, start)?,
            None => self.attention.forward(weights, &normal, training)?,
        };
        let x = x + dropout(&attended, self.dropout, training)?;
        let normal = self.norms[1].forward(weights, x.shallow_clone(), training)?;
        Ok(x + dropout(&self.feed_forward.forward(weights, &normal)?, self.dropout, training)?)
    }
}

/// Its blocks are the embeddings, each layer, and the head.
struct Gpt {
    architecture: Architecture,
    declarations: Vec<Declaration>,
    pretrained: Option<Pretrained>,
    accelerator: Handle<dyn Accelerator>,
    recomputes: bool,
    tokens: Embedding,
    positions: Embedding,
    layers: Vec<Arc<Layer>>,
    last_norm: Norm,
}

impl Component for Gpt {
    type Options = Options;
    const EXAMPLE: &str = "data = { name = 'text', path = 'digits.csv', context = 16 }
        model = { layers = 2, heads = 2, width = 16 }";

    fn new(options: Options, context: &Context) -> Result<Self> {
        let pretrained = options.pretrained.as_deref().map(Pretrained::new);
        let architecture = Architecture::new(&options, pretrained.as_ref(), context.schema()?)?;
        let Architecture { layers, heads, width, hidden, bias, norm, eps, activation, dropouts, .. } =
            architecture;
        let (style, mut declarations) = (Style::new(width, layers, bias), Vec::new());
        let (ends, vocabulary) = ([0, layers + 1], architecture.vocabulary);
        let tokens = Declaration::for_blocks(&mut declarations, &ends, |list| {
            Embedding::new(list, "transformer.wte", style, vocabulary).cut(list)
        });
        let positions = Declaration::for_blocks(&mut declarations, &ends[..1], |list| {
            Embedding::new(list, "transformer.wpe", style, architecture.positions)
        });
        let layer = |index: usize| {
            Declaration::for_blocks(&mut declarations, &[index + 1], |list| {
                let name = |part: &str| format!("transformer.h.{index}.{part}");
                let first = Norm::with(list, &name("ln_1"), norm, width, bias, eps);
                let attention = SelfAttention::new(list, &name("attn"), style, heads, dropouts.attention);
                let second = Norm::with(list, &name("ln_2"), norm, width, bias, eps);
                let feed_forward = FeedForward::new(list, &name("mlp"), style, hidden, activation);
                Arc::new(Layer {
                    norms: [first, second],
                    attention,
                    feed_forward,
                    dropout: dropouts.residual,
                })
            })
        };
        let layers = (0..layers).map(layer).collect();
        let last_norm = Declaration::for_blocks(&mut declarations, &ends[1..], |list| {
            Norm::with(list, "transformer.ln_f", norm, width, bias, eps)
        });
        declarations
            .iter_mut()
            .filter(|_| pretrained.is_some())
            .for_each(|declared| declared.init = Init::FromModel);
        let (accelerator, recomputes) = (context.accelerator()?, options.activation_checkpointing);
        Ok(Self {
            architecture,
            declarations,
            pretrained,
            accelerator,
            recomputes,
            tokens,
            positions,
            layers,
            last_norm,
        })
    }
}

impl Gpt {
    fn embed(&self, weights: &Weights, tokens: &Tensor, start: i64, training: bool) -> Result<Tensor> {
        let (_, len) = tokens.size2()?;
        if len as usize > self.architecture.positions {
            return Err(Error::input(format!(
                "the model has {} positions, and is given {len}",
                self.architecture.positions
            )));
        }
        let places = Tensor::arange_start(start, len, (Kind::Int64, tokens.device()));
        let x = self.tokens.forward(weights, &tokens.narrow(1, start, len - start))?
            + self.positions.forward(weights, &places)?;
        dropout(&x, self.architecture.dropouts.embedding, training)
    }

    fn train_layer(&self, layer: &Arc<Layer>, weights: &Weights, x: &Tensor) -> Result<Tensor> {
        let (seed, accelerator, layer) = (draw_seed(), self.accelerator.clone(), layer.clone());
        let run = move |weights: &Weights, x: &Tensor| {
            accelerator.seed(seed).and_then(|()| layer.forward(weights, x, true, None))
        };
        if !self.recomputes {
            return run(weights, x);
        }
        let weights = weights.clone();
        recompute(&self.accelerator, x, move |x| run(&weights, x))
    }
}

impl Network for Gpt {
    fn parameters(&self) -> Vec<Declaration> {
        self.declarations.clone()
    }

    fn initial_value(&mut self, parameter: usize) -> Result<sconce_plugin::Tensor> {
        let pretrained =
            self.pretrained.as_mut().ok_or_else(|| Error::failure("the model is not pretrained"))?;
        pretrained.weight(&self.declarations, parameter)
    }

    fn blocks(&self) -> usize {
        self.layers.len() + 2
    }

    fn costs(&self) -> Vec<Cost> {
        let Architecture { width, hidden, vocabulary, context, layers, bias, .. } = self.architecture;
        let (style, stream, logits) =
            (Style::new(width, layers, bias), (context * width) as f64, (context * vocabulary) as f64);
        let [mut first, mut layer, mut last] = [Cost::default(); 3];
        (first.passed, first.exchanged) = (stream, 2.0 * stream);
        // Each norm keeps its input.
        (layer.passed, layer.kept) = (stream, 2.0 * stream);
        SelfAttention::add_cost(&mut layer, style, context);
        FeedForward::add_cost(&mut layer, style, hidden, context);
        if self.recomputes {
            (layer.kept, layer.kept_cut, layer.exchanged) = (stream, 0.0, 1.5 * layer.exchanged);
        }
        (last.flops, last.kept, last.kept_cut, last.exchanged) =
            (2.0 * logits * width as f64, 2.0 * stream, 2.0 * logits, 2.0 * stream);
        [vec![first], vec![layer; layers], vec![last]].concat()
    }

    /// The head gives the loss and the right guesses or, with no targets, the last position's logits and input.
    fn forward(
        &self,
        weights: &Weights,
        block: usize,
        batch: &Batch,
        inputs: &[Tensor],
        training: bool,
    ) -> Result<Vec<Tensor>> {
        let start = batch
            .tensors()
            .find("start")
            .map(ToTorch::to_torch)
            .transpose()?
            .map(|start| start.int64_value(&[]));
        let Some(x) = inputs.first() else {
            return Ok(vec![self.embed(weights, &batch.torch("x")?, start.unwrap_or(0), training)?]);
        };
        Ok(match (self.layers.get(block - 1), batch.tensors().find("y")) {
            (Some(layer), _) if training => vec![self.train_layer(layer, weights, x)?],
            (Some(layer), _) => vec![layer.forward(weights, x, false, start)?],
            (None, Some(labels)) => {
                let (sum, correct) = self.tokens.loss(
                    weights,
                    &self.last_norm.forward(weights, x.shallow_clone(), training)?,
                    labels,
                )?;
                vec![sum, correct.to_torch()?]
            }
            (None, None) => {
                let last = self.last_norm.forward(weights, x.select(1, -1), false)?;
                vec![self.tokens.logits(weights, &last)?.to_kind(Kind::Float), last]
            }
        })
    }

    fn loss(&self, batch: &Batch, inputs: &[Tensor], _: bool) -> Result<Loss> {
        batch.get("y")?;
        let [sum, correct] = [0, 1].map(|index| inputs[index].shallow_clone().into_handle());
        Ok(Loss::new(sum, vec![Metric::mean("acc", correct, batch.weight())]))
    }

    fn outputs(&self, _: &Batch, inputs: &[Tensor]) -> Result<Tensors> {
        let outputs = [
            ("prediction", inputs[0].argmax(-1, false)),
            ("logits", inputs[0].shallow_clone()),
            ("embedding", inputs[1].shallow_clone()),
        ];
        Ok(outputs.into_iter().map(|(name, tensor)| (name, tensor.into_handle())).collect())
    }

    fn describe(&self) -> Description {
        let Architecture { layers, heads, width, positions, vocabulary, .. } = self.architecture;
        let facts = [
            ("layers", layers),
            ("heads", heads),
            ("width", width),
            ("positions", positions),
            ("vocabulary", vocabulary),
        ];
        facts.into_iter().fold(Description::new(), |all, (name, value)| all.with(name, value))
    }
}

sconce_plugin::register!(Model, "gpt", Torch<Gpt>);
