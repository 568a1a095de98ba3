//! Ranks, arranged in a grid with named dimensions.

use sconce_plugin::options::suggest;
use sconce_plugin::{Collectives, Error, Result};

/// A grid of ranks, as one of them sees it. Ranks fill it in row-major order.
#[derive(Clone)]
pub struct ProcessMesh {
    /// Each name, with the ranks that differ from this one only there; none if it is alone in that.
    dims: Vec<(String, Option<Collectives>)>,
}

impl ProcessMesh {
    /// Arranges all of `ranks`, which must all ask for it. With none, this process is alone.
    pub fn new(ranks: Option<&Collectives>, dims: &[(&str, usize)]) -> Result<Self> {
        let (rank, size) = ranks.map_or((0, 1), |ranks| (ranks.rank(), ranks.size()));
        let is_repeated = |index: usize| dims[..index].iter().any(|(name, _)| *name == dims[index].0);
        if dims.iter().try_fold(1usize, |count, (_, side)| count.checked_mul(*side)) != Some(size)
            || (0..dims.len()).any(is_repeated)
        {
            return Err(Error::input(format!("{dims:?} is not a mesh of {size} ranks with distinct names")));
        }
        let mut stride = size;
        let line = |&(name, side): &(&str, usize)| {
            stride /= side;
            let members =
                Vec::from_iter((0..side).map(|index| rank - rank / stride % side * stride + index * stride));
            Ok((
                name.to_owned(),
                ranks.filter(|_| side > 1).map(|ranks| ranks.subgroup(&members)).transpose()?.flatten(),
            ))
        };
        dims.iter().map(line).collect::<Result<_>>().map(|dims| Self { dims })
    }

    /// The mesh of one dimension that a group already is.
    pub fn line(name: &str, ranks: Collectives) -> Self {
        Self { dims: vec![(name.to_owned(), Some(ranks))] }
    }

    /// The mesh of some of the dimensions, through this rank.
    pub fn sub_mesh(&self, names: &[&str]) -> Result<Self> {
        names
            .iter()
            .map(|name| Ok(self.dims[self.dim(name)?].clone()))
            .collect::<Result<_>>()
            .map(|dims| Self { dims })
    }

    /// The names of its dimensions.
    pub fn names(&self) -> Vec<&str> {
        self.dims.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// The ranks along each dimension.
    pub fn shape(&self) -> Vec<usize> {
        self.groups().map(|group| group.map_or(1, Collectives::size)).collect()
    }

    /// This rank's place along each.
    pub fn coordinates(&self) -> Vec<usize> {
        self.groups().map(|group| group.map_or(0, Collectives::rank)).collect()
    }

    /// The ranks along one dimension, through this one; none if it has only one.
    pub fn group(&self, name: &str) -> Result<Option<&Collectives>> {
        Ok(self.dims[self.dim(name)?].1.as_ref())
    }

    pub(super) fn groups(&self) -> impl DoubleEndedIterator<Item = Option<&Collectives>> + ExactSizeIterator {
        self.dims.iter().map(|(_, group)| group.as_ref())
    }

    fn dim(&self, name: &str) -> Result<usize> {
        let names = self.names();
        let unknown =
            || Error::input(format!("the mesh has no dimension `{name}`")).with_help(suggest(name, &names));
        names.iter().position(|known| *known == name).ok_or_else(unknown)
    }
}
