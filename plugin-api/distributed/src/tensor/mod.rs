//! One tensor, laid out over a mesh of ranks.

mod mesh;
mod moves;
mod operations;

use std::hash::{DefaultHasher, Hash, Hasher};

pub use mesh::ProcessMesh;
use moves::{Spread, change};
use sconce_plugin::{Error, Operation, Result, Sharding, Tensor as Handle, share};
use sconce_torch::tch::Tensor;

/// How a tensor lies along one dimension of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Each rank has a stretch of this dimension of the tensor. Stretches may be uneven, or empty.
    Shard(usize),
    /// Each has all of it.
    Replicate,
    /// It is the sum of what they have.
    Partial,
}

/// A tensor of which each rank of a mesh holds a local one. All its methods are differentiable.
///
/// Every rank must call the same ones, and start a backward pass from the same replicated value. Where two
/// dimensions of the mesh shard one of the tensor, the later cuts the earlier one's stretches.
pub struct DistTensor {
    local: Tensor,
    mesh: ProcessMesh,
    spreads: Vec<Spread>,
}

impl DistTensor {
    /// The tensor that the ranks' `local` ones make. If they do not fit together, it fails on every rank.
    pub fn from_local(local: &Tensor, mesh: &ProcessMesh, placements: &[Placement]) -> Result<Self> {
        let (mut shape, mut spreads) = (local.size(), Vec::new());
        let mut is_sound = check(mesh, placements, shape.len()).is_ok();
        for (index, group) in mesh.groups().enumerate().rev() {
            let placement = placements.get(index).copied().unwrap_or(Placement::Replicate);
            let dim =
                if let (Placement::Shard(dim), true) = (placement, is_sound) { Some(dim) } else { None };
            // All else must be the same on each rank, and so must the way in which later dimensions cut it.
            let mut rest = DefaultHasher::new();
            (placements, format!("{:?}", local.kind())).hash(&mut rest);
            shape.iter().enumerate().for_each(|(at, side)| (Some(at) != dim).then_some(side).hash(&mut rest));
            for spread in &spreads {
                if let Spread::Shard(inner, sizes) = spread
                    && Some(*inner) != dim
                {
                    sizes.hash(&mut rest);
                }
            }
            let mut all = vec![i64::from(is_sound), rest.finish() as i64, dim.map_or(0, |dim| shape[dim])];
            if let Some(group) = group {
                let output = Handle::from_vec(vec![0i64; 3 * group.size()], &[3 * group.size()])?;
                group.run(Operation::AllGather {
                    input: Handle::from_vec(all, &[3])?,
                    output: output.clone(),
                    counts: vec![3; group.size()],
                })?;
                all = output.to_vec()?;
            }
            is_sound = all.chunks(3).all(|theirs| theirs[..2] == [1, all[1]]);
            let sizes: Vec<_> = all.chunks(3).map(|theirs| theirs[2]).collect();
            dim.iter().for_each(|dim| shape[*dim] = sizes.iter().sum());
            spreads.insert(
                0,
                dim.map_or(
                    if placement == Placement::Partial { Spread::Partial } else { Spread::Replicate },
                    |dim| Spread::Shard(dim, sizes),
                ),
            );
        }
        if !is_sound {
            return Err(Error::input(format!(
                "the ranks' tensors do not fit together as {placements:?}; this one's is {:?}",
                local.size()
            )));
        }
        Ok(Self { local: local.shallow_clone(), mesh: mesh.clone(), spreads })
    }

    /// Lays out a tensor that is the same on every rank. It sends nothing.
    pub fn shard_tensor(whole: &Tensor, mesh: &ProcessMesh, placements: &[Placement]) -> Result<Self> {
        Self::replicated(whole, mesh).reshard(placements)
    }

    /// A tensor that is the same on every rank.
    pub fn replicated(whole: &Tensor, mesh: &ProcessMesh) -> Self {
        Self {
            local: whole.shallow_clone(),
            mesh: mesh.clone(),
            spreads: vec![Spread::Replicate; mesh.shape().len()],
        }
    }

    /// A tensor whose dimension `dim` is cut as a strategy has cut a parameter. It sends nothing.
    pub fn sharded_like(local: &Tensor, dim: usize, sharding: &Sharding) -> Result<Self> {
        let sizes: Vec<_> = sharding.sizes.iter().map(|size| *size as i64).collect();
        if sizes.len() != sharding.group.size() || local.size().get(dim) != sizes.get(sharding.group.rank()) {
            return Err(Error::failure(format!(
                "{:?} is not this rank's share of {sizes:?} along {dim}",
                local.size()
            )));
        }
        Ok(Self {
            local: local.shallow_clone(),
            mesh: ProcessMesh::line("tensor", sharding.group.clone()),
            spreads: vec![Spread::Shard(dim, sizes)],
        })
    }

    /// The sum of the ranks' tensors, which must have one shape. It sends nothing yet.
    pub fn partial(local: &Tensor, mesh: &ProcessMesh) -> Self {
        Self { spreads: vec![Spread::Partial; mesh.shape().len()], ..Self::replicated(local, mesh) }
    }

    /// This rank's own tensor.
    pub fn local(&self) -> &Tensor {
        &self.local
    }

    /// The whole tensor, on every rank.
    pub fn full(&self) -> Result<Tensor> {
        Ok(self.reshard(&vec![Placement::Replicate; self.spreads.len()])?.local)
    }

    /// The shape of the whole.
    pub fn shape(&self) -> Vec<i64> {
        let mut shape = self.local.size();
        for spread in self.spreads.iter().rev() {
            if let Spread::Shard(dim, sizes) = spread {
                shape[*dim] = sizes.iter().sum();
            }
        }
        shape
    }

    /// Its mesh.
    pub fn mesh(&self) -> &ProcessMesh {
        &self.mesh
    }

    /// How it lies along each dimension of the mesh.
    pub fn placements(&self) -> Vec<Placement> {
        let placement = |spread: &Spread| match spread {
            Spread::Shard(dim, _) => Placement::Shard(*dim),
            Spread::Replicate => Placement::Replicate,
            Spread::Partial => Placement::Partial,
        };
        self.spreads.iter().map(placement).collect()
    }

    /// The same tensor, laid out otherwise. Stretches that are new differ by at most 1, and the longer come first.
    pub fn reshard(&self, placements: &[Placement]) -> Result<Self> {
        check(&self.mesh, placements, self.local.dim())?;
        self.reshard_to(&Vec::from_iter(placements.iter().map(|placement| (*placement, None))))
    }

    /// A shard takes the lengths that come with it, if they add up.
    fn reshard_to(&self, targets: &[(Placement, Option<Vec<i64>>)]) -> Result<Self> {
        let (mut local, mut spreads, now) =
            (self.local.shallow_clone(), self.spreads.clone(), self.placements());
        let groups: Vec<_> = self.mesh.groups().collect();
        let stays = |index: usize| match (&self.spreads[index], &targets[index]) {
            (Spread::Shard(_, sizes), (_, Some(wanted))) if sizes != wanted => false,
            (_, (placement, _)) => now[index] == *placement,
        };
        // A stretch that is cut from another must be joined before that one can move.
        for index in (0..spreads.len()).rev() {
            let is_disturbed =
                |outer: usize| !stays(outer) && [now[outer], targets[outer].0].contains(&now[index]);
            if matches!(now[index], Placement::Shard(_)) && (0..index).any(is_disturbed) {
                local = change(
                    &local,
                    groups[index],
                    &std::mem::replace(&mut spreads[index], Spread::Replicate),
                    &Spread::Replicate,
                )?;
            }
        }
        for (index, (placement, wanted)) in targets.iter().enumerate() {
            let to = match (*placement, &spreads[index]) {
                (_, spread) if stays(index) && *spread == self.spreads[index] => continue,
                (Placement::Replicate, _) => Spread::Replicate,
                (Placement::Partial, _) => Spread::Partial,
                (Placement::Shard(dim), from) => {
                    let len = if let Spread::Shard(was, sizes) = from
                        && *was == dim
                    {
                        sizes.iter().sum()
                    } else {
                        local.size()[dim]
                    };
                    let ranks = self.mesh.shape()[index];
                    let even =
                        || (0..ranks).map(|rank| share(len as usize, rank, ranks).len() as i64).collect();
                    Spread::Shard(
                        dim,
                        wanted.clone().filter(|sizes| sizes.iter().sum::<i64>() == len).unwrap_or_else(even),
                    )
                }
            };
            local = change(&local, groups[index], &std::mem::replace(&mut spreads[index], to.clone()), &to)?;
        }
        Ok(Self { local, mesh: self.mesh.clone(), spreads })
    }
}

fn check(mesh: &ProcessMesh, placements: &[Placement], dims: usize) -> Result<()> {
    if placements.len() != mesh.shape().len()
        || placements.iter().any(|placement| matches!(placement, Placement::Shard(dim) if *dim >= dims))
    {
        return Err(Error::input(format!(
            "{placements:?} does not suit a tensor of {dims} dimensions on a mesh of {:?}",
            mesh.shape()
        )));
    }
    Ok(())
}
