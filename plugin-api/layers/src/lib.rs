//! What Sconce models are made of.
//!
//! A layer adds its parameters to a list of declarations when it is made, and finds them by position among
//! the weights when it runs. Names, shapes and initialisers are PyTorch's.

mod activation;
mod cross_entropy;
mod dropout;
pub mod graph;
mod head;
mod linear;
mod norm;
mod recompute;
mod rows;
mod small;
pub mod transformer;

pub use activation::Activation;
pub use dropout::{draw_seed, dropout};
pub use head::Head;
pub use linear::Linear;
pub use norm::{Norm, NormKind};
pub use recompute::recompute;
