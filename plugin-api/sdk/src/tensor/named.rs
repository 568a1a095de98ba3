//! Tensors by name.

use std::borrow::Cow;
use std::fmt;

use sconce_abi::{NamedTensor, RVec};

use crate::boundary::wrap;
use crate::{Error, Result, Tensor, options};

/// Named tensors, in the order in which they were added.
#[derive(Clone, Default)]
#[repr(transparent)]
pub struct Tensors(pub(crate) RVec<NamedTensor>);

impl Tensors {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor under a name that is not yet taken.
    pub fn push(&mut self, name: impl Into<Cow<'static, str>>, tensor: Tensor) {
        self.0.push(NamedTensor { name: name.into().into(), tensor: tensor.0 });
    }

    /// [`push`](Self::push), for chaining.
    #[must_use]
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, tensor: Tensor) -> Self {
        self.push(name, tensor);
        self
    }

    /// The tensor of that name, if there is one.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|(other, _)| *other == name).map(|(_, tensor)| tensor)
    }

    /// The tensor of that name.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.find(name).ok_or_else(|| {
            let names: Vec<_> = self.iter().map(|(name, _)| name).collect();
            Error::failure(format!("there is no tensor `{name}`")).with_help(options::suggest(name, &names))
        })
    }

    /// Each name and tensor.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|named| (&*named.name, wrap(&named.tensor)))
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Replaces each tensor, and keeps its name.
    pub fn try_map(&mut self, mut map: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<()> {
        self.0.iter_mut().try_for_each(|named| {
            named.tensor = map(wrap(&named.tensor))?.0;
            Ok(())
        })
    }
}

impl<N: Into<Cow<'static, str>>> FromIterator<(N, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        tensors.into_iter().fold(Self::new(), |all, (name, tensor)| all.with(name, tensor))
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
