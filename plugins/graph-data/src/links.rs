//! Keeps the links that are to be predicted away from the messages, and draws pairs that are no links.

use rustc_hash::FxHashSet;
use sconce_graph::{Layout, Subgraph};
use sconce_plugin::random::Random;
use sconce_plugin::{Error, Result};

use crate::examples::Examples;
use crate::graph::Graph;

/// The draws after which an example does without a negative that exists by its time.
const MOST_DRAWS: usize = 100;

/// Pairs of nodes that some type of edge joins, in whichever type and direction they may be met.
pub struct Pairs {
    kind: usize,
    pairs: FxHashSet<(i64, i64)>,
}

impl Pairs {
    pub fn new(kind: usize, pairs: impl Iterator<Item = (i64, i64)>) -> Self {
        Self { kind, pairs: pairs.collect() }
    }

    fn concerns(&self, layout: &Layout, edge_type: usize) -> bool {
        edge_type == self.kind || layout.edges[self.kind].reverse == Some(edge_type)
    }

    /// Whether an edge of some type is one of them, or the reverse of one.
    fn has(&self, layout: &Layout, edge_type: usize, source: i64, target: i64) -> bool {
        let is_within = layout.edges[edge_type].source == layout.edges[edge_type].target;
        let (forward, backward) = (is_within || edge_type == self.kind, is_within || edge_type != self.kind);
        self.concerns(layout, edge_type)
            && (forward && self.pairs.contains(&(source, target))
                || backward && self.pairs.contains(&(target, source)))
    }

    /// Takes them out of a subgraph, whatever sampler made it.
    pub fn hide(&self, layout: &Layout, subgraph: &mut Subgraph) {
        for (index, edges) in
            subgraph.edges.iter_mut().enumerate().filter(|(index, _)| self.concerns(layout, *index))
        {
            let (sources, targets) = (
                &subgraph.nodes[layout.edges[index].source].ids,
                &subgraph.nodes[layout.edges[index].target].ids,
            );
            let is_kept = |(source, target): (&i64, &i64)| {
                !self.has(layout, index, sources[*source as usize], targets[*target as usize])
            };
            let kept: Vec<_> = edges.sources.iter().zip(&edges.targets).map(is_kept).collect();
            let mut rest = kept.iter();
            edges.hops.iter_mut().for_each(|count| {
                *count = rest.by_ref().take(*count as usize).filter(|is_kept| **is_kept).count() as i64
            });
            for list in [&mut edges.sources, &mut edges.targets, &mut edges.ids] {
                let mut kept = kept.iter();
                list.retain(|_| kept.next() == Some(&true));
            }
        }
    }
}

/// For each type of edge, the split that each edge is held out for: 0 none, 1 validation, 2 the test.
///
/// Unless the split is by time, where a pair may rightly meet again, every edge between a held-out pair goes
/// with it, and leaves the training examples too.
pub fn hold_out(
    graph: &Graph,
    layout: &Layout,
    splits: &mut [Examples; 4],
    is_by_time: bool,
) -> Result<Vec<Vec<u8>>> {
    let mut held: Vec<_> =
        (0..graph.edges.len()).map(|index| vec![0; graph.edge_items(index).count]).collect();
    for split in [1, 2] {
        let Examples { kind, firsts, seconds, rows, .. } = &splits[split];
        let (pairs, is_by_row) = (
            Pairs::new(*kind, firsts.iter().copied().zip(seconds.iter().copied())),
            is_by_time && !rows.is_empty(),
        );
        for (index, held) in held
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| !firsts.is_empty() && pairs.concerns(layout, *index))
        {
            rows.iter().for_each(|&row| held[row] = split as u8);
            graph.with_ends(index, |sources, targets| {
                let is_one =
                    |row: &usize| !is_by_row && pairs.has(layout, index, sources[*row], targets[*row]);
                (0..sources.len()).filter(is_one).for_each(|row| held[row] = split as u8);
            })?;
        }
        if !is_by_row {
            splits[0].retain(|train, index| {
                !pairs.has(layout, train.kind, train.firsts[index], train.seconds[index])
            });
        }
    }
    Ok(held)
}

/// Refuses a type of edge that mostly is the target turned round, since nothing would keep it from telling.
pub fn refuse_undeclared_reverse(graph: &Graph, layout: &Layout, kind: usize) -> Result<()> {
    let target = &graph.edges[kind];
    let is_candidate = |index: &usize| {
        let edges = &graph.edges[*index];
        *index != kind
            && layout.edges[kind].reverse != Some(*index)
            && (edges.source, edges.target) == (target.target, target.source)
    };
    for index in (0..graph.edges.len()).filter(is_candidate) {
        let pairs = graph
            .with_ends(kind, |sources, targets| {
                Pairs::new(kind, targets.iter().copied().zip(sources.iter().copied()))
            })?
            .pairs;
        let mirrored = graph.with_ends(index, |sources, targets| {
            sources.iter().zip(targets).filter(|(a, b)| pairs.contains(&(**a, **b))).count()
        })?;
        if 10 * mirrored >= 9 * pairs.len().max(graph.edge_items(index).count).max(1) {
            let (name, target) = (&graph.edges[index].triple[1], &target.triple[1]);
            return Err(Error::option(
                "target",
                format!("the edges `{name}` are those of `{target}` turned round, and would give them away"),
            )
            .with_help(format!("declare that, with `reverse = \"{name}\"` in `[data]`")));
        }
    }
    Ok(())
}

/// For each source, the targets that it is known to have in any split, in order.
pub struct Negatives {
    offsets: Vec<usize>,
    known: Vec<u32>,
    targets: usize,
    born: Option<Vec<i64>>,
}

impl Negatives {
    pub fn new(graph: &Graph, kind: usize, splits: &[Examples]) -> Result<Self> {
        let (sources, targets) =
            (&graph.nodes[graph.edges[kind].source], &graph.nodes[graph.edges[kind].target]);
        let pairs = |firsts: &[i64], seconds: &[i64]| {
            Vec::from_iter(firsts.iter().zip(seconds).map(|(a, b)| (*a as u32, *b as u32)))
        };
        let mut known = graph.with_ends(kind, pairs)?;
        splits
            .iter()
            .filter(|examples| examples.kind == kind && examples.rows.is_empty())
            .for_each(|examples| known.extend(pairs(&examples.firsts, &examples.seconds)));
        if graph.edges[kind].source == graph.edges[kind].target {
            known.extend(
                known
                    .clone()
                    .into_iter()
                    .map(|(source, target)| (target, source))
                    .chain((0..sources.count as u32).map(|node| (node, node))),
            );
        }
        known.sort_unstable();
        known.dedup();
        let offsets = (0..=sources.count)
            .map(|source| known.partition_point(|pair| (pair.0 as usize) < source))
            .collect();
        let born = targets.read("time")?.map(|times| times.to_vec());
        Ok(Self {
            offsets,
            known: known.into_iter().map(|(_, target)| target).collect(),
            targets: targets.count,
            born,
        })
    }

    /// Uniform over the targets that `source` has no edge to; none if it has one to all.
    pub fn draw(&self, source: i64, time: Option<i64>, random: &mut Random) -> Option<i64> {
        let known = &self.known[self.offsets[source as usize]..self.offsets[source as usize + 1]];
        let free @ 1.. = self.targets - known.len() else { return None };
        let draw = |_| {
            // The `rank`-th free target lies as many places further on as there are known ones before it.
            let (rank, mut before, mut after) = (random.below(free), 0, known.len());
            while before < after {
                let middle = (before + after) / 2;
                if known[middle] as usize - middle <= rank { before = middle + 1 } else { after = middle }
            }
            rank + before
        };
        (0..MOST_DRAWS)
            .map(draw)
            .find(|target| self.born.as_ref().zip(time).is_none_or(|(born, time)| born[*target] <= time))
            .map(|target| target as i64)
    }
}
