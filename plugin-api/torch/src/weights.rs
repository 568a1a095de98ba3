//! The parameters that a block is given.

use std::ops::Index;

use sconce_plugin::Sharding;
use tch::Tensor;

/// The parameters of a [`Network`](crate::Network), by their positions among its declarations.
///
/// A block can reach only those that were declared for it, since no others need be in memory.
#[derive(Default)]
pub struct Weights(pub(crate) Vec<Option<(Tensor, Option<Sharding>)>>);

impl Weights {
    /// Who has the other slices of a parameter, if this rank has only one.
    pub fn sharding(&self, position: usize) -> Option<&Sharding> {
        self.0.get(position)?.as_ref()?.1.as_ref()
    }
}

impl Index<usize> for Weights {
    type Output = Tensor;

    fn index(&self, position: usize) -> &Tensor {
        match self.0.get(position) {
            Some(Some((tensor, _))) => tensor,
            _ => panic!("parameter {position} was not declared for this block"),
        }
    }
}

/// The clone shares the tensors.
impl Clone for Weights {
    fn clone(&self) -> Self {
        let share =
            |(tensor, sharding): &(Tensor, Option<Sharding>)| (tensor.shallow_clone(), sharding.clone());
        Self(self.0.iter().map(|weight| weight.as_ref().map(share)).collect())
    }
}

/// Whole tensors, which it shares.
impl From<&[Tensor]> for Weights {
    fn from(tensors: &[Tensor]) -> Self {
        Self(tensors.iter().map(|tensor| Some((tensor.shallow_clone(), None))).collect())
    }
}
