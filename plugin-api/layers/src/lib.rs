//! What Sconce models are made of.
//!
//! A layer adds its parameters to a list of declarations when it is made, and finds them by position among
//! the weights when it runs. Names, shapes and initialisers are PyTorch's.

mod activation;
mod head;
mod linear;
mod small;

pub use activation::Activation;
pub use head::Head;
pub use linear::Linear;
