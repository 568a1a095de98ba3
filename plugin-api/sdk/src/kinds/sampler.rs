//! Samplers: from seed nodes or edges to a subgraph.

use sconce_abi::{self as abi, NamedTensor, Outcome, RSlice, RVec};

use crate::boundary::{Exported, receive};
use crate::{Handle, Result, Tensors};

/// Draws subgraphs for a data module, which gets it from its [`Context`](crate::Context).
///
/// `sconce-graph` has the types that the standard data modules pack into these tensors.
pub trait Sampler: Send + Sync + 'static {
    /// Takes the graph to sample from. The tensors are shared, not copied.
    fn bind(&mut self, graph: Tensors) -> Result<()>;

    /// The subgraph around `seeds`: a pure function of those and `seed`. Threads may call it at once.
    fn sample(&self, seeds: Tensors, seed: u64) -> Result<Tensors>;

    lifecycle_methods!();
}

kind!(Sampler, "sampler", Sampler_TO, RwLock);

impl abi::Sampler for Exported<dyn Sampler> {
    fn bind(&self, graph: RSlice<'_, NamedTensor>) -> Outcome<()> {
        self.write("bind", |this| this.bind(Tensors(graph.to_rvec())))
    }

    fn sample(&self, seeds: RSlice<'_, NamedTensor>, seed: u64) -> Outcome<RVec<NamedTensor>> {
        self.read("sample", |this| Ok(this.sample(Tensors(seeds.to_rvec()), seed)?.0))
    }
}

/// The methods of [`Sampler`].
#[allow(missing_docs)]
impl Handle<dyn Sampler> {
    pub fn bind(&self, graph: &Tensors) -> Result<()> {
        receive(self.interface.bind(graph.0.as_rslice()))
    }

    pub fn sample(&self, seeds: &Tensors, seed: u64) -> Result<Tensors> {
        receive(self.interface.sample(seeds.0.as_rslice(), seed)).map(Tensors)
    }
}
