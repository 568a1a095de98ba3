//! Grows a subgraph outwards from its seeds.
//!
//! Each hop first draws for the whole frontier, then reads the sources, and then numbers them. Each of those
//! loops misses the cache at places that do not depend on each other, so the processor waits for many at once.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use sconce_graph::{Edges, Incoming, Nodes, Seeds, Subgraph, Topology};
use sconce_plugin::random::Random;
use sconce_plugin::{Reader, Result, Tensor};

use crate::draw::Draw;
use crate::{Options, SubgraphType, TemporalStrategy};

type NumbersApart = FxHashMap<(u32, u32), u32>;

/// The nodes of one type so far.
struct Reached<'a> {
    nodes: Nodes,
    /// By node, its number plus 1; or 0.
    numbers: &'a mut [u32],
    /// Where each example has its own subgraph: each node's example, and the numbers by example and node.
    apart: Option<(Vec<u32>, NumbersApart)>,
}

impl Reached<'_> {
    #[inline]
    fn number(&mut self, node: u32, example: u32) -> i64 {
        let next = self.nodes.ids.len() as u32 + 1;
        let number = match &mut self.apart {
            None => &mut self.numbers[node as usize],
            Some((_, numbers)) => numbers.entry((example, node)).or_default(),
        };
        if *number != 0 {
            return i64::from(*number - 1);
        }
        *number = next;
        self.nodes.ids.push(node.into());
        self.apart.iter_mut().for_each(|(examples, _)| examples.push(example));
        i64::from(next - 1)
    }

    fn find(&self, node: u32, example: u32) -> Option<i64> {
        let number = match &self.apart {
            None => self.numbers[node as usize],
            Some((_, numbers)) => *numbers.get(&(example, node))?,
        };
        number.checked_sub(1).map(i64::from)
    }

    #[inline]
    fn example(&self, number: usize) -> u32 {
        self.apart.as_ref().map_or(0, |(examples, _)| examples[number])
    }
}

struct Relation<'a> {
    offsets: Reader<'a, i64>,
    sources: Reader<'a, u32>,
    ids: Reader<'a, u32>,
    times: Option<Reader<'a, i64>>,
    weights: Option<Reader<'a, f32>>,
}

impl<'a> Relation<'a> {
    fn new(edges: &'a Incoming) -> Result<Self> {
        let (times, weights) = (
            edges.times.as_ref().map(Tensor::read).transpose()?,
            edges.weights.as_ref().map(Tensor::read).transpose()?,
        );
        Ok(Self {
            offsets: edges.offsets.read()?,
            sources: edges.sources.read()?,
            ids: edges.ids.read()?,
            times,
            weights,
        })
    }

    /// The edges into a node that exist by `time`.
    #[inline]
    fn edges_into(&self, node: i64, time: Option<i64>) -> Range<usize> {
        let all = self.offsets[node as usize] as usize..self.offsets[node as usize + 1] as usize;
        match self.times.as_ref().zip(time) {
            Some((times, time)) => all.start..all.start + times[all].partition_point(|edge| *edge <= time),
            None => all,
        }
    }
}

/// `numbers` holds a table of zeros for each type of node, and is left so.
pub fn walk(
    topology: &Topology,
    fan_outs: &[Vec<i64>],
    options: &Options,
    seeds: &Seeds,
    seed: u64,
    numbers: &mut [Vec<u32>],
) -> Result<Subgraph> {
    let relations = topology.edges.iter().map(Relation::new).collect::<Result<Vec<_>>>()?;
    let (types, is_apart) = (&topology.layout.edges, options.disjoint || seeds.times.is_some());
    let start =
        |numbers| Reached { nodes: Nodes::default(), numbers, apart: is_apart.then(Default::default) };
    let mut reached: Vec<_> = numbers.iter_mut().map(Vec::as_mut_slice).map(start).collect();
    let number_seed = |seed: usize| {
        reached[seeds.types[seed] as usize].number(seeds.nodes[seed] as u32, seeds.examples[seed] as u32)
    };
    let seed_numbers = (0..seeds.nodes.len()).map(number_seed).collect();
    let time_of = |example: u32| seeds.times.as_ref().map(|times| times[example as usize]);

    let (mut edges, mut random) = (vec![Edges::default(); types.len()], Random::new(seed));
    let (mut frontiers, mut chosen) = (vec![0..0; reached.len()], Vec::new());
    for hop in 0.. {
        for (frontier, reached) in frontiers.iter_mut().zip(&mut reached) {
            *frontier = frontier.end..reached.nodes.ids.len();
            reached.nodes.hops.push(frontier.len() as i64);
        }
        if fan_outs.iter().all(|fan_out| hop >= fan_out.len()) {
            break;
        }
        for (((edge_type, relation), fan_out), edges) in
            types.iter().zip(&relations).zip(fan_outs).zip(&mut edges)
        {
            let latest = options.temporal_strategy == TemporalStrategy::Last && relation.times.is_some();
            let draw = Draw {
                count: fan_out[hop],
                replace: options.replace,
                latest,
                weights: relation.weights.as_deref(),
            };
            let (targets, frontier, first) =
                (&reached[edge_type.target], frontiers[edge_type.target].clone(), edges.ids.len());
            let ranges: Vec<_> = frontier
                .clone()
                .map(|target| {
                    relation.edges_into(targets.nodes.ids[target], time_of(targets.example(target)))
                })
                .collect();
            chosen.clear();
            for (target, range) in frontier.zip(ranges) {
                draw.among(range, &mut random, &mut chosen);
                edges.targets.resize(first + chosen.len(), target as i64);
            }
            let examples: Vec<_> = edges.targets[first..]
                .iter()
                .filter(|_| is_apart)
                .map(|&target| targets.example(target as usize))
                .collect();
            edges.sources.extend(chosen.iter().map(|&edge| i64::from(relation.sources[edge])));
            edges.ids.extend(chosen.iter().map(|&edge| i64::from(relation.ids[edge])));
            edges.hops.push(chosen.len() as i64);
            let sources = &mut reached[edge_type.source];
            for (index, source) in edges.sources[first..].iter_mut().enumerate() {
                *source = sources.number(*source as u32, examples.get(index).copied().unwrap_or(0));
            }
        }
    }

    match options.subgraph_type {
        SubgraphType::Directional => {}
        SubgraphType::Bidirectional => add_reverses(topology, &mut edges),
        SubgraphType::Induced => {
            let induce = |(edge_type, relation): (&sconce_graph::EdgeType, &Relation<'_>)| {
                let (sources, targets, mut edges) =
                    (&reached[edge_type.source], &reached[edge_type.target], Edges::default());
                for (target, &node) in targets.nodes.ids.iter().enumerate() {
                    let example = targets.example(target);
                    for edge in relation.edges_into(node, time_of(example)) {
                        let source = sources.find(relation.sources[edge], example);
                        source.into_iter().for_each(|source| {
                            push(&mut edges, [source, target as i64, relation.ids[edge].into()])
                        });
                    }
                }
                edges
            };
            edges = types.iter().zip(&relations).map(induce).collect();
        }
    }
    let finish = |Reached { mut nodes, numbers, apart }: Reached<'_>| {
        nodes.ids.iter().filter(|_| apart.is_none()).for_each(|&node| numbers[node as usize] = 0);
        nodes.hops.retain(|_| options.subgraph_type == SubgraphType::Directional);
        nodes
    };
    Ok(Subgraph { seeds: seed_numbers, nodes: reached.into_iter().map(finish).collect(), edges })
}

fn push(edges: &mut Edges, [source, target, id]: [i64; 3]) {
    edges.sources.push(source);
    edges.targets.push(target);
    edges.ids.push(id);
}

/// An edge turns round into its declared reverse, or within one type of node into its own type.
fn add_reverses(topology: &Topology, edges: &mut [Edges]) {
    let drawn = edges.to_vec();
    for (index, (edge_type, edges)) in topology.layout.edges.iter().zip(edges).enumerate() {
        edges.hops.clear();
        let Some(reverse) = edge_type.reverse.or((edge_type.source == edge_type.target).then_some(index))
        else {
            continue;
        };
        let mut present: FxHashSet<_> =
            edges.sources.iter().copied().zip(edges.targets.iter().copied()).collect();
        let Edges { sources, targets, ids, .. } = &drawn[reverse];
        for edge in (0..ids.len()).filter(|&edge| present.insert((targets[edge], sources[edge]))) {
            push(edges, [targets[edge], sources[edge], ids[edge]]);
        }
    }
}
