//! The composite layers of a transformer, with the names and shapes that `transformers` gives GPT-2's.

mod attention;
mod embedding;
mod feed_forward;
mod projection;

pub use attention::{SelfAttention, causal_attention};
pub use embedding::Embedding;
pub use feed_forward::FeedForward;

/// What all the layers of one transformer have in common.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Style {
    /// The numbers at each position.
    pub width: usize,
    /// Whether projections have a bias.
    pub bias: bool,
    /// The deviation of first weights.
    pub deviation: f64,
    /// The same for those that add to the residual stream.
    pub residual_deviation: f64,
}

impl Style {
    /// GPT-2's (Radford et al., 2019), for a stack of `layers`.
    pub fn new(width: usize, layers: usize, bias: bool) -> Self {
        Self { width, bias, deviation: 0.02, residual_deviation: 0.02 / (2.0 * layers as f64).sqrt() }
    }
}
