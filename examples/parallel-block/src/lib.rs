//! A language model whose attention and feed-forward layers run side by side, as in GPT-J. A third party's model.
//!
//! It only says which block uses each parameter. That, and the shared layers, let `auto-parallel` shard it, cut
//! its layers and pipeline it.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use sconce_layers::transformer::{Embedding, FeedForward, SelfAttention, Style};
use sconce_layers::{Activation, Head, Linear, Norm, NormKind};
use sconce_plugin::{Batch, Component, Context, Declaration, Loss, Result, Tensors};
use sconce_torch::tch::Tensor;
use sconce_torch::{ByName, Network, Torch, Weights};
use serde::Deserialize;

const HEAD_WIDTH: usize = 16;

/// A transformer with parallel blocks and no position embeddings.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The transformer layers.
    layers: usize,
    /// The heads of attention, each 16 wide.
    heads: NonZeroUsize,
}

struct ParallelBlock {
    declarations: Vec<Declaration>,
    tokens: Embedding,
    layers: Vec<(Norm, SelfAttention, FeedForward)>,
    output: Linear,
    head: Head,
}

impl Component for ParallelBlock {
    type Options = Options;
    const EXAMPLE: &str = "data = { name = 'text', path = 'digits.csv', context = 16 }
        model = { layers = 2, heads = 2 }";

    fn new(Options { layers: depth, heads }: Options, context: &Context) -> Result<Self> {
        let (head, width, mut declarations) =
            (Head::new(&context.schema()?.task)?, heads.get() * HEAD_WIDTH, Vec::new());
        let style = Style::new(width, depth, true);
        let tokens = Declaration::for_blocks(&mut declarations, &[0], |list| {
            Embedding::new(list, "tokens", style, head.width()).cut(list)
        });
        let layer = |block: usize| {
            Declaration::for_blocks(&mut declarations, &[block], |list| {
                let norm = Norm::new(list, &format!("{block}.norm"), NormKind::Rms, width);
                let attention =
                    SelfAttention::new(list, &format!("{block}.attention"), style, heads.get(), 0.0);
                (
                    norm,
                    attention,
                    FeedForward::new(
                        list,
                        &format!("{block}.feed_forward"),
                        style,
                        4 * width,
                        Activation::Silu,
                    ),
                )
            })
        };
        let layers = (1..=depth).map(layer).collect();
        let output = Declaration::for_blocks(&mut declarations, &[depth + 1], |list| {
            Linear::new(list, "output", width, head.width())
        });
        Ok(Self { declarations, tokens, layers, output, head })
    }
}

impl Network for ParallelBlock {
    fn parameters(&self) -> Vec<Declaration> {
        self.declarations.clone()
    }

    fn blocks(&self) -> usize {
        self.layers.len() + 2
    }

    fn forward(
        &self,
        weights: &Weights,
        block: usize,
        batch: &Batch,
        inputs: &[Tensor],
        training: bool,
    ) -> Result<Vec<Tensor>> {
        let Some(x) = inputs.first() else {
            return Ok(vec![self.tokens.forward(weights, &batch.torch("x")?)?]);
        };
        let Some((norm, attention, feed_forward)) = self.layers.get(block - 1) else {
            return Ok(vec![self.output.forward(weights, x)?]);
        };
        let normal = norm.forward(weights, x.shallow_clone(), training)?;
        Ok(vec![x + attention.forward(weights, &normal, training)? + feed_forward.forward(weights, &normal)?])
    }

    fn loss(&self, batch: &Batch, inputs: &[Tensor], training: bool) -> Result<Loss> {
        self.head.loss(&inputs[0], batch, training)
    }

    fn outputs(&self, _: &Batch, inputs: &[Tensor]) -> Result<Tensors> {
        Ok(self.head.outputs(&inputs[0]))
    }
}

sconce_plugin::register!(Model, "parallel-block", Torch<ParallelBlock>);
