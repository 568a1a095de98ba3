//! From one layout to another along one dimension of a mesh, by the cheapest collective.

use sconce_plugin::{Collectives, Operation, Reduce, Result};
use sconce_torch::tch::Tensor;
use sconce_torch::{IntoHandle, record};

/// A placement, with each rank's length if it is a shard.
#[derive(Clone, Debug, PartialEq)]
pub enum Spread {
    Shard(usize, Vec<i64>),
    Replicate,
    Partial,
}

impl Spread {
    /// Every term of a sum has the sum's gradient.
    fn of_gradient(&self) -> Self {
        if *self == Self::Partial { Self::Replicate } else { self.clone() }
    }
}

/// [`convert`], under autograd.
pub fn change(x: &Tensor, group: Option<&Collectives>, from: &Spread, to: &Spread) -> Result<Tensor> {
    let Some(group) = group.filter(|_| from != to).cloned() else { return Ok(x.shallow_clone()) };
    let (moved, back) = (convert(&x.detach(), &group, from, to)?, [to.of_gradient(), from.of_gradient()]);
    record([x], moved.detach(), move |gradient, _| Ok([Some(convert(gradient, &group, &back[0], &back[1])?)]))
}

/// A replicated tensor that each rank goes on to use for its own share of some work, so that its gradient is a sum.
pub fn fan_out(x: &Tensor, group: Option<&Collectives>) -> Result<Tensor> {
    let Some(group) = group.cloned() else { return Ok(x.shallow_clone()) };
    record([x], x.detach(), move |gradient, _| {
        Ok([Some(convert(gradient, &group, &Spread::Partial, &Spread::Replicate)?)])
    })
}

fn convert(x: &Tensor, group: &Collectives, from: &Spread, to: &Spread) -> Result<Tensor> {
    use Spread::{Partial, Replicate, Shard};
    let (rank, handle) = (group.rank(), |tensor: &Tensor| tensor.shallow_clone().into_handle());
    let own =
        |x: &Tensor, dim: usize, sizes: &[i64]| x.narrow(dim as i64, sizes[..rank].iter().sum(), sizes[rank]);
    let resized = |shape: &[i64], dim: usize, len: i64| [&shape[..dim], &[len], &shape[dim + 1..]].concat();
    let counts = |shapes: &[Vec<i64>]| {
        Vec::from_iter(shapes.iter().map(|shape| shape.iter().product::<i64>() as usize))
    };
    let empty = |shape: &[i64]| Tensor::empty(shape, (x.kind(), x.device()));
    let pack = |dim: usize, sizes: &[i64]| {
        let parts = x.split_with_sizes(sizes, dim as i64);
        (
            Tensor::cat(&Vec::from_iter(parts.iter().map(|part| part.reshape([part.numel() as i64]))), 0),
            counts(&Vec::from_iter(parts.iter().map(Tensor::size))),
        )
    };
    // Receives a block of each shape, one from each rank, and joins them along `dim`.
    let receive =
        |shapes: Vec<Vec<i64>>, dim: usize, ask: &dyn Fn(sconce_plugin::Tensor, Vec<usize>) -> Operation| {
            let lengths = Vec::from_iter(counts(&shapes).into_iter().map(|count| count as i64));
            let flat = empty(&[lengths.iter().sum()]);
            group.run(ask(handle(&flat), counts(&shapes)))?;
            let blocks = flat
                .split_with_sizes(&lengths[..], 0)
                .into_iter()
                .zip(&shapes)
                .map(|(block, shape)| block.view(&shape[..]));
            Ok(Tensor::cat(&Vec::from_iter(blocks), dim as i64))
        };
    let shape = x.size();
    match (from, to) {
        _ if from == to => Ok(x.shallow_clone()),
        (Replicate, Shard(dim, sizes)) => Ok(own(x, *dim, sizes).copy()),
        (Replicate, _) => Ok(if rank == 0 { x.copy() } else { x.zeros_like() }),
        (Partial, Shard(dim, sizes)) => {
            let ((input, counts), output) = (pack(*dim, sizes), empty(&resized(&shape, *dim, sizes[rank])));
            group
                .run(Operation::ReduceScatter {
                    input: handle(&input),
                    output: handle(&output),
                    counts,
                    reduce: Reduce::Sum,
                })
                .map(|()| output)
        }
        (Partial, _) => {
            let mut sum = empty(&shape);
            sum.copy_(x);
            group.run(Operation::AllReduce { tensor: handle(&sum), reduce: Reduce::Sum }).map(|()| sum)
        }
        (Shard(dim, sizes), Replicate) => {
            let shapes = sizes.iter().map(|len| resized(&shape, *dim, *len)).collect();
            receive(shapes, *dim, &|output, counts| Operation::AllGather {
                input: handle(&x.contiguous()),
                output,
                counts,
            })
        }
        (Shard(dim, sizes), Partial) => {
            let whole = empty(&resized(&shape, *dim, sizes.iter().sum())).zero_();
            own(&whole, *dim, sizes).copy_(x);
            Ok(whole)
        }
        (Shard(was, old), Shard(dim, new)) => {
            let span = |sizes: &[i64], rank: usize| {
                (sizes[..rank].iter().sum::<i64>(), sizes[..=rank].iter().sum::<i64>())
            };
            let overlap = |from: usize, to: usize| {
                (span(old, from).1.min(span(new, to).1) - span(old, from).0.max(span(new, to).0)).max(0)
            };
            let (sent, shapes): (Vec<_>, Vec<_>) = (0..old.len())
                .map(|peer| match was == dim {
                    true => (overlap(rank, peer), resized(&shape, *dim, overlap(peer, rank))),
                    false => (new[peer], resized(&resized(&shape, *dim, new[rank]), *was, old[peer])),
                })
                .unzip();
            let (input, input_counts) = pack(*dim, &sent);
            receive(shapes, *was, &|output, output_counts| Operation::AllToAll {
                input: handle(&input),
                input_counts: input_counts.clone(),
                output,
                output_counts,
            })
        }
    }
}
