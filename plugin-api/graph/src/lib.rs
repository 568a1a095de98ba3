//! What graph data modules, samplers and models agree on. Needs no libtorch.
//!
//! A [`Layout`] tells a model what its batches hold. A [`Topology`], [`Seeds`] and a [`Subgraph`] are what a
//! data module and a [`Sampler`](sconce_plugin::Sampler) pass to each other, as named tensors.

mod layout;
mod sampling;

pub use layout::{EdgeType, Features, Layout, Level, NodeType, key};
pub use sampling::{Edges, Incoming, Nodes, Seeds, Subgraph, Topology, integers};
