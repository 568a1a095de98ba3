use std::collections::HashMap;

use sconce_graph::{Edges, Nodes, Seeds, Subgraph, Topology};
use sconce_plugin::random::{self, Random};
use sconce_plugin::{Component, Context, Error, Result, Sampler, Tensors};

/// Draws a few of the edges that lead into each seed.
#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The most edges for a seed.
    edges: usize,
}

struct OneHop {
    most: usize,
    topology: Option<Topology>,
}

impl Component for OneHop {
    type Options = Options;
    const EXAMPLE: &str = "sampler.edges = 3";

    fn new(options: Options, _: &Context) -> Result<Self> {
        Ok(Self { most: options.edges, topology: None })
    }
}

/// The subgraph's nodes, in the order in which they are met.
#[derive(Default)]
struct Numbering {
    ids: Vec<i64>,
    numbers: HashMap<i64, i64>,
}

impl Numbering {
    fn of(&mut self, node: i64) -> i64 {
        *self.numbers.entry(node).or_insert_with(|| {
            self.ids.push(node);
            self.ids.len() as i64 - 1
        })
    }
}

impl Sampler for OneHop {
    fn bind(&mut self, graph: Tensors) -> Result<()> {
        let topology = Topology::unpack(&graph)?;
        if topology.counts.len() != 1 || topology.edges.len() != 1 {
            return Err(Error::input("`NAME` takes one type of node and one of edge"));
        }
        self.topology = Some(topology);
        Ok(())
    }

    fn sample(&self, seeds: Tensors, seed: u64) -> Result<Tensors> {
        let graph =
            &self.topology.as_ref().ok_or_else(|| Error::failure("the sampler has no graph yet"))?.edges[0];
        let (offsets, sources, ids) =
            (graph.offsets.read::<i64>()?, graph.sources.read::<u32>()?, graph.ids.read::<u32>()?);
        let (given, mut nodes, mut edges) = (Seeds::unpack(&seeds)?, Numbering::default(), Edges::default());
        if given.times.is_some() {
            return Err(Error::input("`NAME` cannot sample by time"));
        }
        let seeds = given.nodes.iter().map(|&node| nodes.of(node)).collect();
        for (target, node) in (0..).zip(nodes.ids.clone()) {
            // By the node, so that its neighbours do not depend on which rank it falls to.
            let mut incoming =
                Vec::from_iter(offsets[node as usize] as usize..offsets[node as usize + 1] as usize);
            Random::new(random::derive(seed, "edges", &[node as u64])).shuffle(&mut incoming);
            for edge in incoming.into_iter().take(self.most) {
                edges.sources.push(nodes.of(sources[edge].into()));
                edges.targets.push(target);
                edges.ids.push(ids[edge].into());
            }
        }
        Subgraph { seeds, nodes: vec![Nodes { ids: nodes.ids, hops: Vec::new() }], edges: vec![edges] }.pack()
    }
}

sconce_plugin::register!(Sampler, "NAME", OneHop);

#[test]
fn a_node_keeps_its_number() {
    let mut nodes = Numbering::default();
    assert_eq!([7, 3, 7].map(|node| nodes.of(node)), [0, 1, 0]);
}
