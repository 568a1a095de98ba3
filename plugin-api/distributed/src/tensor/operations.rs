//! Arithmetic that works out where its result lies, and moves its operands only when it must.

use sconce_plugin::{Error, Result};
use sconce_torch::tch::{TchError, Tensor};
use sconce_torch::torch_error;

use super::moves::{Spread, fan_out};
use super::{DistTensor, Placement};

/// In which of its operands an operation is linear, so that terms of a sum can pass through it.
#[derive(Clone, Copy, PartialEq)]
enum Linear {
    BothTogether,
    Either,
    First,
    Neither,
}

/// For each dimension of an operand, the dimension of the result that it runs along; none if it is stretched to fit.
type Labels = Vec<Option<usize>>;

/// The label of the dimension that a matrix product sums over.
const INNER: usize = usize::MAX;

/// Labels for two shapes that are broadcast together from their ends, and the result's number of dimensions.
fn broadcast(shapes: [&[i64]; 2]) -> Result<([Labels; 2], usize)> {
    let dims = shapes[0].len().max(shapes[1].len());
    let side = |shape: &[i64], dim: usize| (dim + shape.len()).checked_sub(dims).map_or(1, |at| shape[at]);
    if (0..dims).map(|dim| shapes.map(|shape| side(shape, dim))).any(|[a, b]| a != b && a != 1 && b != 1) {
        return Err(Error::input(format!(
            "the shapes {:?} and {:?} do not go together",
            shapes[0], shapes[1]
        )));
    }
    let labels = |own: usize| {
        let is_stretched = |dim: usize| side(shapes[own], dim) == 1 && side(shapes[1 - own], dim) != 1;
        (dims - shapes[own].len()..dims).map(|dim| (!is_stretched(dim)).then_some(dim)).collect()
    };
    Ok(([labels(0), labels(1)], dims))
}

impl DistTensor {
    /// The matrix product over the last two dimensions, with any before them broadcast.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        let (a, b) = (self.shape(), other.shape());
        let (Some((a_stack, [_, a_inner])), Some((b_stack, [b_inner, _]))) =
            (a.split_last_chunk(), b.split_last_chunk())
        else {
            return Err(Error::input(format!("{a:?} and {b:?} are not both matrices")));
        };
        if a_inner != b_inner {
            return Err(Error::input(format!("cannot multiply {a:?} by {b:?}")));
        }
        let ([mut first, mut second], dims) = broadcast([a_stack, b_stack])?;
        first.extend([Some(dims), Some(INNER)]);
        second.extend([Some(INNER), Some(dims + 1)]);
        self.combine(other, [first, second], Linear::Either, Tensor::f_matmul)
    }

    /// The sum, element by element.
    pub fn add(&self, other: &Self) -> Result<Self> {
        self.element_wise(other, Linear::BothTogether, Tensor::f_add)
    }

    /// The difference.
    pub fn sub(&self, other: &Self) -> Result<Self> {
        self.element_wise(other, Linear::BothTogether, Tensor::f_sub)
    }

    /// The product.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        self.element_wise(other, Linear::Either, Tensor::f_mul)
    }

    /// The quotient.
    pub fn div(&self, other: &Self) -> Result<Self> {
        self.element_wise(other, Linear::First, Tensor::f_div)
    }

    /// Any function of two tensors that works element by element.
    pub fn zip_with(&self, other: &Self, apply: impl FnOnce(&Tensor, &Tensor) -> Tensor) -> Result<Self> {
        self.element_wise(other, Linear::Neither, |a, b| Ok(apply(a, b)))
    }

    /// Any function that works element by element, such as `Tensor::relu`.
    pub fn map(&self, apply: impl FnOnce(&Tensor) -> Tensor) -> Result<Self> {
        let summed = self.replicating(|placement| placement == Placement::Partial)?;
        let local = apply(&summed.local);
        if local.size() != summed.local.size() {
            return Err(Error::input("a function that is mapped must keep the shape"));
        }
        Ok(Self { local, ..summed })
    }

    /// With two dimensions swapped.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        let local = self.local.f_transpose(first as i64, second as i64).map_err(torch_error)?;
        let swap = |dim| {
            if dim == first {
                second
            } else if dim == second {
                first
            } else {
                dim
            }
        };
        Ok(self.with(local, |dim| Some(swap(dim))))
    }

    /// The sum over some dimensions, which go. Over one that is sharded it is left `Partial`.
    pub fn sum(&self, dims: &[usize]) -> Result<Self> {
        let sum = |dims: &[i64]| self.local.f_sum_dim_intlist(dims, false, None);
        self.reduced(dims, sum)
    }

    /// The mean over some dimensions, in which every element weighs the same however uneven the shards are.
    pub fn mean(&self, dims: &[usize]) -> Result<Self> {
        let (sum, shape) = (self.sum(dims)?, self.shape());
        Ok(Self { local: &sum.local / dims.iter().map(|dim| shape[*dim]).product::<i64>() as f64, ..sum })
    }

    /// The greatest value over some dimensions. It joins those that are sharded first.
    pub fn max(&self, dims: &[usize]) -> Result<Self> {
        let is_needed = |placement| {
            matches!(placement, Placement::Shard(dim) if dims.contains(&dim))
                || placement == Placement::Partial
        };
        let joined = self.replicating(is_needed)?;
        joined.reduced(dims, |dims| joined.local.f_amax(dims, false))
    }

    fn reduced(
        &self,
        dims: &[usize],
        reduce: impl FnOnce(&[i64]) -> Result<Tensor, TchError>,
    ) -> Result<Self> {
        // To libtorch, no dimension means all of them.
        let local = if dims.is_empty() {
            self.local.shallow_clone()
        } else {
            reduce(&Vec::from_iter(dims.iter().map(|dim| *dim as i64))).map_err(torch_error)?
        };
        Ok(self.with(local, |dim| {
            (!dims.contains(&dim)).then(|| dim - dims.iter().filter(|gone| **gone < dim).count())
        }))
    }

    /// `local`, with each sharded dimension where `moved` says it went; one that is gone leaves a sum.
    fn with(&self, local: Tensor, moved: impl Fn(usize) -> Option<usize>) -> Self {
        let spread = |spread: &Spread| match spread {
            Spread::Shard(dim, sizes) => {
                moved(*dim).map_or(Spread::Partial, |dim| Spread::Shard(dim, sizes.clone()))
            }
            other => other.clone(),
        };
        Self { local, mesh: self.mesh.clone(), spreads: self.spreads.iter().map(spread).collect() }
    }

    fn replicating(&self, must: impl Fn(Placement) -> bool) -> Result<Self> {
        self.reshard(&Vec::from_iter(
            self.placements()
                .into_iter()
                .map(|placement| if must(placement) { Placement::Replicate } else { placement }),
        ))
    }

    fn element_wise(
        &self,
        other: &Self,
        linear: Linear,
        apply: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor, TchError>,
    ) -> Result<Self> {
        self.combine(other, broadcast([&self.shape(), &other.shape()])?.0, linear, apply)
    }

    /// Along each dimension of the mesh, the larger operand that is sharded stays, and the other comes to meet it.
    fn combine(
        &self,
        other: &Self,
        labels: [Labels; 2],
        linear: Linear,
        apply: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor, TchError>,
    ) -> Result<Self> {
        use Placement::{Partial, Replicate, Shard};
        if (self.mesh.names(), self.mesh.shape()) != (other.mesh.names(), other.mesh.shape()) {
            return Err(Error::input("the two tensors lie on different meshes"));
        }
        let (operands, elements) = ([self, other], |operand: &Self| operand.shape().iter().product::<i64>());
        let order = if elements(self) >= elements(other) { [0, 1] } else { [1, 0] };
        let mut targets = [Vec::new(), Vec::new()];
        for index in 0..self.spreads.len() {
            let leader = order.into_iter().find_map(|which| match &operands[which].spreads[index] {
                Spread::Shard(dim, sizes) => Some((labels[which][*dim]?, sizes)),
                _ => None,
            });
            let is_partial = operands.map(|operand| operand.spreads[index] == Spread::Partial);
            let stays_partial = match linear {
                Linear::BothTogether => [is_partial == [true; 2]; 2],
                Linear::Either => [is_partial[0], is_partial == [false, true]],
                Linear::First => [is_partial[0], false],
                Linear::Neither => [false; 2],
            };
            for which in 0..2 {
                targets[which].push(match leader {
                    Some((label, sizes)) => labels[which]
                        .iter()
                        .position(|own| *own == Some(label))
                        .map_or((Replicate, None), |dim| (Shard(dim), Some(sizes.clone()))),
                    None => (if stays_partial[which] { Partial } else { Replicate }, None),
                });
            }
        }
        let mut moved = [self.reshard_to(&targets[0])?, other.reshard_to(&targets[1])?];
        let mut spreads = Vec::new();
        for (index, group) in self.mesh.groups().enumerate() {
            let of_result = |which: usize| match &moved[which].spreads[index] {
                Spread::Shard(dim, sizes) => labels[which][*dim].map(|label| {
                    if label == INNER { Spread::Partial } else { Spread::Shard(label, sizes.clone()) }
                }),
                spread => Some(spread.clone()).filter(|spread| *spread == Spread::Partial),
            };
            let spread = of_result(0).or_else(|| of_result(1)).unwrap_or(Spread::Replicate);
            for operand in moved
                .iter_mut()
                .filter(|operand| operand.spreads[index] == Spread::Replicate && spread != Spread::Replicate)
            {
                operand.local = fan_out(&operand.local, group)?;
            }
            spreads.push(spread);
        }
        Ok(Self {
            local: apply(&moved[0].local, &moved[1].local).map_err(torch_error)?,
            mesh: self.mesh.clone(),
            spreads,
        })
    }
}
