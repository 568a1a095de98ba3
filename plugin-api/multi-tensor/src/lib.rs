//! The engine under fused optimizers: one threaded, vectorised pass over many `float32` CPU tensors.
//!
//! An optimizer states its maths for one element as a [`Rule`], and [`Engine::update`] does the rest. No
//! result depends on the number of threads or on the vector instructions.

mod engine;
pub mod plan;
mod simd;

pub use engine::{Engine, Job, Rule};
pub use simd::{Simd, vectorised};
