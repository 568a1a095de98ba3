//! Stores: where a graph's features and its edges are kept.

use sconce_abi::{self as abi, Outcome, ROption, RSlice, RStr, RString};

use crate::boundary::{Exported, receive};
use crate::{Handle, Result, Tensor};

/// Tensors with one row for each node or edge, under PyG's names: `x`, `y`, or `paper.x` for a type of node.
pub trait FeatureStore: Send + Sync + 'static {
    /// The name and the whole shape of each tensor.
    fn attributes(&self) -> Result<Vec<(String, Vec<usize>)>>;

    /// Some rows of a tensor, or all of it, on the CPU. Features are `float32`. Threads may call it at once.
    fn get(&self, name: &str, rows: Option<&[i64]>) -> Result<Tensor>;

    lifecycle_methods!();
}

kind!(FeatureStore, "feature-store", FeatureStore_TO, RwLock);

impl abi::FeatureStore for Exported<dyn FeatureStore> {
    fn attributes(&self) -> Outcome<RString> {
        self.read("attributes", |this| Ok(serde_json::to_string(&this.attributes()?)?.into()))
    }

    fn get(&self, name: RStr<'_>, rows: ROption<RSlice<'_, i64>>) -> Outcome<abi::Tensor> {
        self.read("get", |this| Ok(this.get(&name, rows.into_option().map(|rows| rows.as_slice()))?.0))
    }
}

/// The methods of [`FeatureStore`].
#[allow(missing_docs)]
impl Handle<dyn FeatureStore> {
    pub fn attributes(&self) -> Result<Vec<(String, Vec<usize>)>> {
        Ok(serde_json::from_str(&receive(self.interface.attributes())?)?)
    }

    pub fn get(&self, name: &str, rows: Option<&[i64]>) -> Result<Tensor> {
        receive(self.interface.get(name.into(), rows.map(RSlice::from).into())).map(Tensor)
    }
}

/// The edges of a graph.
pub trait GraphStore: Send + Sync + 'static {
    /// Each type of edge: its source's type, its name and its target's type. A graph with one type of node
    /// has the one type `["", "", ""]`.
    fn edge_types(&self) -> Result<Vec<[String; 3]>>;

    /// The `int64` sources and targets of one of those types, as `[2, edges]`.
    fn edge_index(&self, edge_type: usize) -> Result<Tensor>;

    lifecycle_methods!();
}

kind!(GraphStore, "graph-store", GraphStore_TO, RwLock);

impl abi::GraphStore for Exported<dyn GraphStore> {
    fn edge_types(&self) -> Outcome<RString> {
        self.read("edge_types", |this| Ok(serde_json::to_string(&this.edge_types()?)?.into()))
    }

    fn edge_index(&self, edge_type: usize) -> Outcome<abi::Tensor> {
        self.read("edge_index", |this| Ok(this.edge_index(edge_type)?.0))
    }
}

/// The methods of [`GraphStore`].
#[allow(missing_docs)]
impl Handle<dyn GraphStore> {
    pub fn edge_types(&self) -> Result<Vec<[String; 3]>> {
        Ok(serde_json::from_str(&receive(self.interface.edge_types())?)?)
    }

    pub fn edge_index(&self, edge_type: usize) -> Result<Tensor> {
        receive(self.interface.edge_index(edge_type)).map(Tensor)
    }
}
