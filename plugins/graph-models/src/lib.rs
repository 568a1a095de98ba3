//! `gcn`, `graph-sage`, `gat` and `gin`: one network around four convolutions.

mod inputs;
mod network;

use std::num::NonZeroUsize;

use network::{Gnn, Site};
use schemars::JsonSchema;
use sconce_layers::graph::{Convolution, GatConv, GcnConv, GinConv, SageConv};
use sconce_layers::{Activation, NormKind};
use sconce_plugin::options::require;
use sconce_plugin::{Component, Context, Declaration, Result, register};
use sconce_torch::Torch;
use serde::{Deserialize, Serialize};

/// A graph network, with a head for nodes, links or graphs as the data calls for.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
struct Options {
    /// The rounds of message passing.
    num_layers: NonZeroUsize,
    /// The width of each hidden layer, and of learned embeddings.
    hidden_channels: NonZeroUsize,
    /// After each hidden layer and, in `gat`, on the attention.
    dropout: f64,
    /// On the nodes' inputs.
    input_dropout: f64,
    /// After each hidden layer.
    activation: Activation,
    /// Before each activation.
    norm: NormKind,
    /// How the nodes of a graph are joined, for `graph-dataset`.
    pool: Pool,
    /// The heads of attention; only for `gat`.
    heads: NonZeroUsize,
    /// Use the features of edges; only for `gat` and `gin`.
    edge_features: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            num_layers: const { NonZeroUsize::new(2).unwrap() },
            hidden_channels: const { NonZeroUsize::new(64).unwrap() },
            dropout: 0.0,
            input_dropout: 0.0,
            activation: Activation::Relu,
            norm: NormKind::None,
            pool: Pool::Mean,
            heads: NonZeroUsize::MIN,
            edge_features: false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Pool {
    Mean,
    #[serde(alias = "add")]
    Sum,
    Max,
}

const GCN: u8 = 0;
const GRAPH_SAGE: u8 = 1;
const GAT: u8 = 2;
const GIN: u8 = 3;

impl<const KIND: u8> Component for Gnn<KIND> {
    type Options = Options;
    const EXAMPLE: &str = "data = { name = 'node-data', path = 'karate', undirected = true }";

    fn new(mut options: Options, context: &Context) -> Result<Self> {
        options.norm = options.norm.in_context(context)?;
        for (key, rate) in [("dropout", options.dropout), ("input_dropout", options.input_dropout)] {
            require((0.0..1.0).contains(&rate), key, "at least 0 and below 1", rate)?;
        }
        let heads = options.heads.get();
        require(options.num_layers.get() <= 1024, "num_layers", "at most 1024", options.num_layers)?;
        require(KIND == GAT || heads == 1, "heads", "1 for a model without attention", heads)?;
        require(
            options.hidden_channels.get().is_multiple_of(heads),
            "heads",
            "a divisor of `hidden_channels`",
            heads,
        )?;
        require(
            matches!(KIND, GAT | GIN) || !options.edge_features,
            "edge_features",
            "false for this model",
            true,
        )?;

        let Options { dropout, activation, norm, .. } = options;
        let convolution = move |declarations: &mut Vec<Declaration>,
                                Site { name, widths, is_output }: Site|
              -> Box<dyn Convolution> {
            match KIND {
                GCN => Box::new(GcnConv::new(declarations, &name, widths)),
                GRAPH_SAGE => Box::new(SageConv::new(declarations, &name, widths)),
                GAT => Box::new(GatConv::new(declarations, &name, widths, heads, !is_output, dropout)),
                _ => Box::new(GinConv::new(declarations, &name, widths, norm, activation)),
            }
        };
        // The inner layer of a GIN is as wide as its output, which as few as one class would choke.
        Self::build(options, context.schema()?, KIND == GIN, convolution)
    }
}

register!(Model, "gcn", Torch<Gnn<GCN>>);
register!(Model, "graph-sage", Torch<Gnn<GRAPH_SAGE>>);
register!(Model, "gat", Torch<Gnn<GAT>>);
register!(Model, "gin", Torch<Gnn<GIN>>);
