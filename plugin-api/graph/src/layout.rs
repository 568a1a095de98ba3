//! The types of node and of edge in a graph's batches.

use sconce_plugin::{Error, Result, Schema, serde_json};
use serde::{Deserialize, Serialize};

const IN_SCHEMA: &str = "graph";

/// The name in a batch of one tensor of a type: `x` if the type has no name, and otherwise `paper.x`.
pub fn key(owner: &str, tensor: &str) -> String {
    if owner.is_empty() { tensor.to_owned() } else { format!("{owner}.{tensor}") }
}

/// What nodes or edges of one type carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Features {
    /// The numbers of each, in `x` or `edge_attr`.
    pub width: usize,
    /// The rows of the embedding table that `codes` or `edge_codes` index. A code of -1 stands for none.
    pub vocabulary: usize,
}

/// A type of node.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct NodeType {
    /// Empty in a graph with only one.
    pub name: String,
    /// What they carry.
    pub features: Features,
}

/// A type of edge. Messages flow from source to target.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct EdgeType {
    /// `source__name__target`; empty in a graph with one type of node and one of edge.
    pub name: String,
    /// The positions of the types of its ends.
    pub source: usize,
    /// See `source`.
    pub target: usize,
    /// The type that holds the same edges turned round, if one was declared.
    pub reverse: Option<usize>,
    /// What they carry.
    pub features: Features,
}

/// What an example is.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// A node of this type. `index` says which of the batch's.
    Node(usize),
    /// A pair of nodes, in `edge_label_index` of this type of edge.
    Link(usize),
    /// A whole graph. `batch` says which one each node is in.
    Graph,
}

/// The form of a graph's batches.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Layout {
    /// Its types of node.
    pub nodes: Vec<NodeType>,
    /// Its types of edge.
    pub edges: Vec<EdgeType>,
    /// What is trained on.
    pub level: Level,
}

impl Layout {
    /// The layout of graph data.
    pub fn of(schema: &Schema) -> Result<Self> {
        let not_a_graph = || {
            Error::input("the model needs graph data")
                .with_help("choose `node-data`, `link-data` or `graph-dataset` in `[data]`")
        };
        Ok(serde_json::from_value(schema.details.get(IN_SCHEMA).ok_or_else(not_a_graph)?.clone())?)
    }

    /// Adds it to a schema.
    pub fn describe(&self, mut schema: Schema) -> Result<Schema> {
        schema.details.insert(IN_SCHEMA.to_owned(), serde_json::to_value(self)?);
        Ok(schema)
    }
}
