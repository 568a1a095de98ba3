//! Moves weights and components' state between a snapshot and a rank, which may hold only parts of them.

use std::collections::HashMap;

use sconce_plugin::{Parameter, Part, Result, Tensor, Tensors};

use super::{Session, weights};
use crate::checkpoint::pieces::{Piece, Stored};
use crate::checkpoint::{MODEL, Snapshot};

/// The parameters of which this rank holds a part, by name, each with the shape that it has here.
pub struct Parts(HashMap<String, (Part, Vec<usize>)>);

impl Parts {
    pub fn of(parameters: &[Parameter]) -> Result<Self> {
        let mut parts = HashMap::new();
        for parameter in parameters {
            parts.extend(
                parameter
                    .part()?
                    .map(|part| (parameter.name().to_owned(), (part, parameter.value().shape()))),
            );
        }
        Ok(Self(parts))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The parameter that a tensor of state goes with: the one of its name, or of the longest start of it.
    fn owner(&self, name: &str) -> Option<&(Part, Vec<usize>)> {
        self.0.get(name).or_else(|| name.rmatch_indices('.').find_map(|(dot, _)| self.0.get(&name[..dot])))
    }

    /// What this rank takes of a saved tensor of that name.
    pub fn take(&self, name: &str, stored: Stored<'_>) -> Result<Tensor> {
        match self.owner(name).filter(|(part, _)| part.whole == stored.shape()) {
            Some((part, shape)) => stored.part(part, shape),
            None => stored.whole(),
        }
    }
}

impl Session {
    /// Replaces all the weights with those of `snapshot`.
    pub fn load(&self, snapshot: &Snapshot) -> Result<()> {
        self.overwrite(snapshot, &weights::fit(snapshot, &self.declarations, &[])?)?;
        self.assembly.restore("model", Some(snapshot), None)
    }

    pub(super) fn overwrite(&self, source: &Snapshot, given: &[Option<Stored<'_>>]) -> Result<()> {
        for (given, parameter) in given.iter().zip(&self.parameters) {
            let Some(given) = given else { continue };
            self.accelerator.copy(&self.parts.take(parameter.name(), *given)?, parameter.value())?;
            parameter
                .working()
                .iter()
                .try_for_each(|working| self.accelerator.copy(parameter.value(), working))?;
            source.release();
        }
        self.strategy.weights_changed()
    }

    /// The weights and every component's state, on the CPU. What is there already is shared, not copied.
    ///
    /// Of what is in parts, it has those that this rank answers for.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let mut snapshot = Snapshot::new("the trainer's state".to_owned(), Tensors::new());
        let mut keep = |wholes: &mut Tensors, key: &str, name: &str, owner: &str, tensor: &Tensor| {
            let tensor = self.accelerator.to_host(tensor)?;
            match self
                .parts
                .owner(owner)
                .filter(|(_, shape)| *shape == tensor.shape() && [MODEL, "optimizer"].contains(&key))
            {
                Some((part, _)) if part.is_copy || part.elements.is_empty() => {}
                Some((part, _)) => {
                    _ = snapshot
                        .pieces
                        .insert(format!("{key}/{name}"), vec![Piece::new(part.clone(), tensor)])
                }
                None => wholes.push(name.to_owned(), tensor),
            }
            Result::<()>::Ok(())
        };
        let (mut weights, mut states) = (Tensors::new(), Vec::new());
        for (parameter, declared) in self.parameters.iter().zip(&self.declarations) {
            for name in [&declared.name].into_iter().chain(&declared.aliases) {
                keep(&mut weights, MODEL, name, &declared.name, parameter.value())?;
            }
        }
        for part in &self.assembly.parts {
            let Some(mut state) = part.component.state()? else { continue };
            for (name, tensor) in std::mem::take(&mut state.tensors).iter() {
                keep(&mut state.tensors, &part.key, name, name, tensor)?;
            }
            states.push((part.key.clone(), (part.component.name().to_owned(), state)));
        }
        Ok(Snapshot { weights, states: states.into_iter().collect(), ..snapshot })
    }

    /// Gives rank 0 the whole of each tensor that is in parts, one tensor at a time.
    pub fn gather(&self, mut own: Snapshot) -> Result<Snapshot> {
        if self.parts.is_empty() {
            return Ok(own);
        }
        let names = self.world.gather(Vec::from_iter(own.pieces.keys().cloned()))?;
        for name in std::collections::BTreeSet::from_iter(names.into_iter().flatten()) {
            let pieces = own.pieces.remove(&name).unwrap_or_default();
            let parts =
                pieces.iter().map(|piece| serde_json::to_string(&piece.part)).collect::<Result<_, _>>()?;
            for (parts, tensors) in self
                .world
                .gather_rows(parts, pieces.into_iter().map(|piece| ("piece", piece.tensor)).collect())?
            {
                for (part, (_, tensor)) in parts.iter().zip(tensors.iter()).filter(|_| self.world.rank == 0) {
                    own.pieces
                        .entry(name.clone())
                        .or_default()
                        .push(Piece::new(serde_json::from_str(part)?, tensor.clone()));
                }
            }
        }
        own.joined()
    }
}
