//! Samples the neighbourhoods of nodes and of links, hop by hop (Hamilton, Ying and Leskovec, 2017).

mod draw;
mod walk;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use schemars::JsonSchema;
use sconce_graph::{Seeds, Topology};
use sconce_plugin::options::{require, suggest};
use sconce_plugin::{Component, Context, Description, Error, Result, Sampler, Tensors};
use serde::{Deserialize, Serialize};

/// Draws a number of neighbours of each node, hop by hop, from nodes or from links.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The neighbours to draw at each hop, -1 for all: one list, or a table of them by type of edge.
    num_neighbors: FanOut,
    /// Draw with replacement.
    #[serde(default)]
    replace: bool,
    /// Give each example a subgraph of its own. Sampling in time always does.
    #[serde(default)]
    disjoint: bool,
    /// Which edges the subgraph has.
    #[serde(default)]
    subgraph_type: SubgraphType,
    /// Which of the neighbours that exist by an example's time are taken.
    #[serde(default)]
    temporal_strategy: TemporalStrategy,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected a list such as [10, 5], or a table of such lists by type of edge")]
enum FanOut {
    Everywhere(Vec<i64>),
    ByType(BTreeMap<String, Vec<i64>>),
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SubgraphType {
    /// Those that were drawn.
    #[default]
    Directional,
    /// Those, and each turned round.
    Bidirectional,
    /// All among the nodes that were drawn.
    Induced,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum TemporalStrategy {
    /// Any.
    #[default]
    Uniform,
    /// The latest.
    Last,
}

struct NeighborSampler {
    options: Options,
    /// The graph, and the fan-out of each of its types of edge.
    bound: Option<(Topology, Vec<Vec<i64>>)>,
    /// Tables from nodes to their numbers in a subgraph, clean and ready for another call.
    spare_numbers: Mutex<Vec<Vec<Vec<u32>>>>,
}

impl Component for NeighborSampler {
    type Options = Options;
    const EXAMPLE: &str = "sampler.num_neighbors = [3, 2]";

    fn new(options: Options, _: &Context) -> Result<Self> {
        let lists: Vec<_> = match &options.num_neighbors {
            FanOut::Everywhere(list) => vec![list],
            FanOut::ByType(lists) => lists.values().collect(),
        };
        let is_sound = |list: &&Vec<i64>| {
            list.len() == lists[0].len() && list.iter().all(|count| (-1..=1 << 20).contains(count))
        };
        require(
            !lists.is_empty() && lists.iter().all(is_sound),
            "num_neighbors",
            "counts from -1 up, as many for each type of edge",
            &lists,
        )?;
        Ok(Self { options, bound: None, spare_numbers: Mutex::default() })
    }
}

impl Sampler for NeighborSampler {
    fn bind(&mut self, graph: Tensors) -> Result<()> {
        let topology = Topology::unpack(&graph)?;
        let names: Vec<_> = topology.layout.edges.iter().map(|edges| edges.name.as_str()).collect();
        let fan_outs = match &self.options.num_neighbors {
            FanOut::Everywhere(list) => vec![list.clone(); names.len()],
            FanOut::ByType(lists) => {
                let is_named = |name: &str, key: &str| name == key || name.split("__").nth(1) == Some(key);
                if let Some(key) = lists
                    .keys()
                    .find(|key| *key != "default" && !names.iter().any(|name| is_named(name, key)))
                {
                    return Err(Error::input(format!(
                        "`num_neighbors` names `{key}`, which is no type of edge"
                    ))
                    .with_help(suggest(key, &names)));
                }
                let of_type = |name: &&str| {
                    let own = lists
                        .iter()
                        .find(|(key, _)| is_named(name, key))
                        .map(|(_, list)| list)
                        .or(lists.get("default"));
                    own.cloned().ok_or_else(|| {
                        Error::input(format!("`num_neighbors` has no list for `{name}`, and no `default`"))
                    })
                };
                names.iter().map(of_type).collect::<Result<_>>()?
            }
        };
        (self.bound, self.spare_numbers) = (Some((topology, fan_outs)), Mutex::default());
        Ok(())
    }

    fn sample(&self, seeds: Tensors, seed: u64) -> Result<Tensors> {
        let (topology, fan_outs) =
            self.bound.as_ref().ok_or_else(|| Error::failure("the sampler has no graph yet"))?;
        let spare = || self.spare_numbers.lock().unwrap_or_else(PoisonError::into_inner);
        let reused = spare().pop();
        let mut numbers =
            reused.unwrap_or_else(|| topology.counts.iter().map(|&count| vec![0; count]).collect());
        let subgraph =
            walk::walk(topology, fan_outs, &self.options, &Seeds::unpack(&seeds)?, seed, &mut numbers)?;
        spare().push(numbers);
        subgraph.pack()
    }

    fn describe(&self) -> Description {
        Description::new().with(
            "num_neighbors",
            sconce_plugin::serde_json::to_string(&self.options.num_neighbors).unwrap_or_default(),
        )
    }
}

sconce_plugin::register!(Sampler, "neighbor-sampler", NeighborSampler);
