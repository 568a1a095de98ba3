//! Samples a graph by random walks from each seed, as GraphSAINT does (Zeng et al., 2020). A third party's sampler.
//!
//! Its subgraphs grow with the depth only in proportion, where a fan-out's grow as its power.

use std::collections::{HashMap, HashSet};

use sconce_graph::{Edges, Nodes, Seeds, Subgraph, Topology};
use sconce_plugin::random::{Random, derive};
use sconce_plugin::{Component, Context, Error, Result, Sampler, Tensors};

/// Walks from each seed against the direction of messages, and keeps the edges that it crosses.
#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
struct Options {
    /// The walks from each seed.
    walks: u16,
    /// The edges of each walk; the model can see no further than its layers.
    length: u16,
}

impl Default for Options {
    fn default() -> Self {
        Self { walks: 16, length: 2 }
    }
}

struct RandomWalk {
    options: Options,
    graph: Option<Topology>,
}

impl Component for RandomWalk {
    type Options = Options;

    fn new(options: Options, _: &Context) -> Result<Self> {
        Ok(Self { options, graph: None })
    }
}

impl Sampler for RandomWalk {
    fn bind(&mut self, graph: Tensors) -> Result<()> {
        let graph = Topology::unpack(&graph)?;
        if graph.edges.iter().any(|edges| edges.weights.is_some()) {
            return Err(Error::input("`random-walk` cannot follow the weights of edges"));
        }
        self.graph = Some(graph);
        Ok(())
    }

    fn sample(&self, seeds: Tensors, seed: u64) -> Result<Tensors> {
        let graph = self.graph.as_ref().ok_or_else(|| Error::failure("the sampler has no graph yet"))?;
        let seeds = Seeds::unpack(&seeds)?;
        if seeds.times.is_some() {
            return Err(
                Error::input("`random-walk` cannot sample by time").with_help("set `data.temporal = false`")
            );
        }
        let incoming = graph.edges.iter().map(|edges| {
            Ok((edges.offsets.read::<i64>()?, edges.sources.read::<u32>()?, edges.ids.read::<u32>()?))
        });
        let incoming = incoming.collect::<Result<Vec<_>>>()?;

        let mut nodes = vec![Nodes::default(); graph.counts.len()];
        let mut numbers = HashMap::new();
        let mut number_of = |node @ (node_type, id): (usize, i64)| {
            *numbers.entry(node).or_insert_with(|| {
                nodes[node_type].ids.push(id);
                nodes[node_type].ids.len() as i64 - 1
            })
        };
        let starts = Vec::from_iter(
            seeds.types.iter().zip(&seeds.nodes).map(|(&node_type, &id)| (node_type as usize, id)),
        );
        let seeds = starts.iter().map(|&start| number_of(start)).collect();

        let (mut edges, mut crossed) = (vec![Edges::default(); graph.edges.len()], HashSet::new());
        for (start, walk) in
            starts.into_iter().flat_map(|start| (0..self.options.walks).map(move |walk| (start, walk)))
        {
            // By the node, so that its walks do not depend on which rank it falls to.
            let mut random =
                Random::new(derive(seed, "walk", &[start.0 as u64, start.1 as u64, walk.into()]));
            let mut here = start;
            for _ in 0..self.options.length {
                let ways =
                    graph.layout.edges.iter().enumerate().filter(|(_, edge_type)| edge_type.target == here.0);
                let ways = ways.flat_map(|(kind, _)| {
                    let offsets = &incoming[kind].0[here.1 as usize..];
                    (offsets[0] as usize..offsets[1] as usize).map(move |place| (kind, place))
                });
                let Some((kind, place)) = ways.clone().nth(random.below(ways.count())) else { break };
                let (_, sources, ids) = &incoming[kind];
                let there = (graph.layout.edges[kind].source, sources[place].into());
                if crossed.insert((kind, place)) {
                    edges[kind].targets.push(number_of(here));
                    edges[kind].sources.push(number_of(there));
                    edges[kind].ids.push(ids[place].into());
                }
                here = there;
            }
        }
        Subgraph { seeds, nodes, edges }.pack()
    }
}

sconce_plugin::register!(Sampler, "random-walk", RandomWalk);
