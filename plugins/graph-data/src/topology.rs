//! Sorts the edges that messages may cross by their targets.

use rustc_hash::FxHashSet;
use sconce_graph::{Edges, Incoming, Nodes, Subgraph, Topology, integers};
use sconce_plugin::{Element, Error, Result, Tensor};

use crate::graph::Graph;

fn flat<T: Element>(values: Vec<T>) -> Result<Tensor> {
    let len = values.len();
    Tensor::from_vec(values, &[len])
}

/// The edges of one type whose rows are `is_visible`.
pub fn incoming(graph: &Graph, edge_type: usize, is_visible: impl Fn(usize) -> bool) -> Result<Incoming> {
    let (relation, items) = (&graph.edges[edge_type], graph.edge_items(edge_type));
    let count = graph.nodes[relation.target].count;
    let (offsets, mut edges) = graph.with_ends(edge_type, |sources, targets| {
        let rows = || (0..sources.len()).filter(|&row| is_visible(row));
        let goes_both_ways = graph.is_undirected && relation.source == relation.target;
        let listed: FxHashSet<_> = rows()
            .take_while(|_| goes_both_ways)
            .map(|row| (sources[row] as u32, targets[row] as u32))
            .collect();
        let turned = || {
            rows()
                .take_while(|_| goes_both_ways)
                .filter(|&row| !listed.contains(&(targets[row] as u32, sources[row] as u32)))
        };
        let all = || {
            rows()
                .map(|row| (sources[row], targets[row], row))
                .chain(turned().map(|row| (targets[row], sources[row], row)))
        };
        let mut offsets = vec![0i64; count + 2];
        all().for_each(|(_, target, _)| offsets[target as usize + 2] += 1);
        (1..=count).for_each(|node| offsets[node + 1] += offsets[node]);
        let mut edges = vec![(0, 0); offsets[count + 1] as usize];
        all().for_each(|(source, target, row)| {
            let next = &mut offsets[target as usize + 1];
            edges[*next as usize] = (source as u32, row as u32);
            *next += 1;
        });
        offsets.truncate(count + 1);
        (offsets, edges)
    })?;

    let (own, born, weights) = (
        items.read::<i64>("time")?,
        graph.nodes[relation.source].read::<i64>("time")?,
        items.read::<f32>("weight")?,
    );
    let time = |&(source, row): &(u32, u32)| {
        own.as_ref().map(|own| own[row as usize]).max(born.as_ref().map(|born| born[source as usize]))
    };
    let is_timed = own.is_some() || born.is_some();
    offsets
        .windows(2)
        .filter(|_| is_timed)
        .for_each(|ends| edges[ends[0] as usize..ends[1] as usize].sort_by_key(time));
    Ok(Incoming {
        times: is_timed.then(|| flat(edges.iter().filter_map(time).collect())).transpose()?,
        weights: weights
            .map(|weights| flat(edges.iter().map(|(_, row)| weights[*row as usize]).collect()))
            .transpose()?,
        sources: flat(edges.iter().map(|(source, _)| *source).collect())?,
        ids: flat(edges.iter().map(|(_, row)| *row).collect())?,
        offsets: integers(offsets)?,
    })
}

/// Adds the edges into `targets`, with `shift` added to the number of each end.
fn copy_edges(from: &Incoming, targets: std::ops::Range<usize>, shift: i64, to: &mut Edges) -> Result<()> {
    let (offsets, sources, ids) =
        (from.offsets.read::<i64>()?, from.sources.read::<u32>()?, from.ids.read::<u32>()?);
    for target in targets {
        let edges = offsets[target] as usize..offsets[target + 1] as usize;
        to.sources.extend(sources[edges.clone()].iter().map(|&source| i64::from(source) + shift));
        to.ids.extend(ids[edges].iter().map(|&id| i64::from(id)));
        to.targets.resize(to.ids.len(), target as i64 + shift);
    }
    Ok(())
}

/// All of a graph, in which each seed keeps its number.
pub fn whole(topology: &Topology, seeds: Vec<i64>) -> Result<Subgraph> {
    let nodes = topology
        .counts
        .iter()
        .map(|&count| Nodes { ids: (0..count as i64).collect(), hops: Vec::new() })
        .collect();
    let mut edges = vec![Edges::default(); topology.edges.len()];
    for ((from, edge_type), to) in topology.edges.iter().zip(&topology.layout.edges).zip(&mut edges) {
        copy_edges(from, 0..topology.counts[edge_type.target], 0, to)?;
    }
    Ok(Subgraph { seeds, nodes, edges })
}

/// Some graphs of a collection side by side, and the place among them of each node's.
pub fn union(topology: &Topology, ptr: &[i64], graphs: &[i64]) -> Result<(Subgraph, Vec<i64>)> {
    let (mut nodes, mut edges, mut places) = (Nodes::default(), Edges::default(), Vec::new());
    for (place, &graph) in graphs.iter().enumerate() {
        let (own, first, first_edge) =
            (ptr[graph as usize]..ptr[graph as usize + 1], nodes.ids.len() as i64, edges.ids.len());
        copy_edges(&topology.edges[0], own.start as usize..own.end as usize, first - own.start, &mut edges)?;
        nodes.ids.extend(own);
        places.resize(nodes.ids.len(), place as i64);
        if let Some(edge) = (first_edge..edges.ids.len())
            .find(|&edge| !(first..nodes.ids.len() as i64).contains(&edges.sources[edge]))
        {
            return Err(Error::input(format!("edge {} joins graph {graph} to another", edges.ids[edge])));
        }
    }
    Ok((Subgraph { seeds: Vec::new(), nodes: vec![nodes], edges: vec![edges] }, places))
}
