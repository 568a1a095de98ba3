//! The edges of one type in a batch, by their targets.

use std::sync::{Arc, OnceLock};

use sconce_plugin::{Error, Result, Tensor as Handle};
use sconce_torch::ToTorch;
use sconce_torch::tch::{Device, Tensor};

/// Edges from one set of nodes into another, or into the same. Clones share them.
#[derive(Clone)]
pub struct Adjacency(pub(super) Arc<Rows>);

pub(super) struct Rows {
    /// The edges into node `n` are those from `offsets[n]` to `offsets[n + 1]`.
    pub offsets: Vec<usize>,
    pub sources: Vec<u32>,
    /// Where each edge was in the list that this was made from, unless that is where it is now.
    order: Option<Vec<i64>>,
    source_count: usize,
    looped: OnceLock<Adjacency>,
    scales: OnceLock<Vec<f32>>,
}

impl Adjacency {
    /// From a batch's `edge_index`, of `[2, edges]` and on the CPU, given how many sources and targets there are.
    pub fn new(edge_index: &Handle, source_count: usize, target_count: usize) -> Result<Self> {
        let ends = edge_index.read::<i64>()?;
        let (sources, targets) = ends.split_at(ends.len() / 2);
        Self::from_ends(sources, targets, source_count, target_count)
    }

    /// From each edge's source and target.
    pub fn from_ends(
        sources: &[i64],
        targets: &[i64],
        source_count: usize,
        target_count: usize,
    ) -> Result<Self> {
        let are_below =
            |ends: &[i64], count: usize| ends.iter().fold(true, |all, end| all & ((*end as usize) < count));
        if sources.len() != targets.len()
            || !are_below(sources, source_count.min(u32::MAX as usize))
            || !are_below(targets, target_count)
        {
            return Err(Error::failure(format!(
                "the edges do not lie between {source_count} sources and {target_count} targets"
            )));
        }
        let mut offsets = vec![0; target_count + 1];
        targets.iter().for_each(|&target| offsets[target as usize + 1] += 1);
        (0..target_count).for_each(|target| offsets[target + 1] += offsets[target]);
        let order = (!targets.is_sorted()).then(|| {
            let (mut order, mut next) = (vec![0; targets.len()], offsets.clone());
            for (edge, &target) in targets.iter().enumerate() {
                order[next[target as usize]] = edge as i64;
                next[target as usize] += 1;
            }
            order
        });
        let sources = match &order {
            Some(order) => order.iter().map(|&edge| sources[edge as usize] as u32).collect(),
            None => sources.iter().map(|&source| source as u32).collect(),
        };
        Ok(Self::of_rows(offsets, sources, order, source_count))
    }

    /// From `[rows, columns]` codes below `vocabulary`: each row is the target of its codes, apart from any -1.
    pub fn of_codes(codes: &Handle, vocabulary: usize) -> Result<Self> {
        let (rows, values) = (codes.shape().first().copied().unwrap_or(0), codes.read::<i64>()?);
        let columns = values.len() / rows.max(1);
        let present = values.iter().enumerate().filter(|(_, code)| **code >= 0);
        let (sources, targets): (Vec<_>, Vec<_>) =
            present.map(|(index, code)| (*code, (index / columns) as i64)).unzip();
        Self::from_ends(&sources, &targets, vocabulary, rows)
    }

    fn of_rows(offsets: Vec<usize>, sources: Vec<u32>, order: Option<Vec<i64>>, source_count: usize) -> Self {
        Self(Arc::new(Rows {
            offsets,
            sources,
            order,
            source_count,
            looped: OnceLock::new(),
            scales: OnceLock::new(),
        }))
    }

    /// The number of targets.
    pub fn targets(&self) -> usize {
        self.0.offsets.len() - 1
    }

    /// The number of edges into the first `targets`.
    pub fn edges(&self, targets: usize) -> usize {
        self.0.offsets[targets]
    }

    pub(super) fn row(&self, target: usize) -> std::ops::Range<usize> {
        self.0.offsets[target]..self.0.offsets[target + 1]
    }

    /// The same within one set of nodes, with exactly one loop on each, which comes last among its edges.
    pub(super) fn looped(&self) -> &Self {
        self.0.looped.get_or_init(|| {
            let (mut offsets, mut sources, mut order) = (vec![0], Vec::new(), Vec::new());
            for target in 0..self.targets() {
                for edge in self.row(target).filter(|&edge| self.0.sources[edge] as usize != target) {
                    sources.push(self.0.sources[edge]);
                    order.push(self.0.order.as_ref().map_or(edge as i64, |order| order[edge]));
                }
                sources.push(target as u32);
                // Past the last edge: `GatConv` puts the features of the loops there.
                order.push((self.0.sources.len() + target) as i64);
                offsets.push(sources.len());
            }
            Self::of_rows(offsets, sources, Some(order), self.0.source_count)
        })
    }

    /// For each edge, one over the root of the product of its ends' degrees. Within one set of nodes, both are
    /// the edges that come in; between two, the source's is those that go out.
    pub(super) fn symmetric_scales(&self, is_within: bool) -> &[f32] {
        self.0.scales.get_or_init(|| {
            let mut degrees = vec![0usize; self.0.source_count];
            if is_within {
                degrees.iter_mut().enumerate().for_each(|(node, degree)| *degree = self.row(node).len());
            } else {
                self.0.sources.iter().for_each(|&source| degrees[source as usize] += 1);
            }
            let of_row = |target| self.row(target).map(move |edge| (edge, self.row(target).len()));
            let scale = |(edge, degree): (usize, usize)| {
                ((degree * degrees[self.0.sources[edge] as usize]) as f32).sqrt().recip()
            };
            (0..self.targets()).flat_map(of_row).map(scale).collect()
        })
    }

    /// The sources and the targets of the edges into the first `targets`, in the order that weights go by.
    pub fn ends(&self, targets: usize, device: Device) -> [Tensor; 2] {
        let sources: Vec<_> =
            self.0.sources[..self.edges(targets)].iter().map(|&source| i64::from(source)).collect();
        let of_targets: Vec<_> =
            (0..targets).flat_map(|target| self.row(target).map(move |_| target as i64)).collect();
        [sources, of_targets].map(|ends| Tensor::from_slice(&ends).to_device(device))
    }

    /// Puts rows that go with the edges as they were given into that same order.
    pub fn arrange(&self, rows: &Tensor, targets: usize) -> Result<Tensor> {
        let count = self.edges(targets);
        Ok(match &self.0.order {
            Some(order) => rows.index_select(
                0,
                &Handle::from_vec(order[..count].to_vec(), &[count])?.to_torch()?.to_device(rows.device()),
            ),
            None => rows.narrow(0, 0, count as i64),
        })
    }
}
