//! Which of a batch's tensors each argument of a method gets.

use sconce_plugin::options::list;
use sconce_plugin::{Batch, Error, Result};
use sconce_torch::{ToTorch, tch};

pub struct Arguments {
    method: &'static str,
    /// Each name, and whether it has a default.
    declared: Vec<(String, bool)>,
    chosen: Option<Vec<String>>,
}

impl Arguments {
    pub fn new(
        method: &'static str,
        declared: Vec<(String, bool)>,
        chosen: Option<Vec<String>>,
    ) -> Result<Self> {
        let this = Self { method, declared, chosen };
        let needed = this.declared.iter().filter(|(_, has_default)| !has_default).count();
        match this.chosen.as_ref().map(Vec::len) {
            Some(count) if !(needed..=this.declared.len()).contains(&count) => Err(Error::option(
                "inputs",
                format!("`inputs` names {count} tensors for `{}`", this.signature()),
            )),
            _ => Ok(this),
        }
    }

    pub fn signature(&self) -> String {
        format!(
            "{}({})",
            self.method,
            Vec::from_iter(self.declared.iter().map(|(name, _)| name.as_str())).join(", ")
        )
    }

    pub fn takes(&self, tensor: &str) -> bool {
        self.chosen
            .iter()
            .flatten()
            .chain(self.declared.iter().map(|(name, _)| name))
            .any(|name| name == tensor)
    }

    pub fn reads_first_from(&self, batch: &Batch) -> bool {
        self.declared.first().is_some_and(|(name, _)| batch.tensors().find(name).is_some())
    }

    /// The first gets `first`, if there is one. One whose name is no tensor's gets the `usual` one of its place.
    pub fn of(
        &self,
        batch: &Batch,
        usual: &[&str],
        mut first: Option<&tch::Tensor>,
    ) -> Result<Vec<(&str, tch::Tensor)>> {
        let (tensors, mut arguments) = (batch.tensors(), Vec::new());
        for (place, (name, has_default)) in self.declared.iter().enumerate() {
            if let Some(first) = first.take() {
                arguments.push((name.as_str(), first.shallow_clone()));
                continue;
            }
            let wanted = self.chosen.as_ref().map_or(Some(name), |chosen| chosen.get(place));
            let Some(wanted) = wanted else { break };
            let usual = || tensors.find(usual.get(place).filter(|_| self.chosen.is_none() && !has_default)?);
            match tensors.find(wanted).or_else(usual) {
                Some(tensor) => arguments.push((name.as_str(), tensor.to_torch()?)),
                None if *has_default && (self.chosen.is_none() || wanted == "y") => {}
                None => {
                    let names: Vec<_> = tensors.iter().map(|(name, _)| name).collect();
                    return Err(Error::input(format!(
                        "the batch has no `{wanted}` for the module's `{}`",
                        self.signature()
                    ))
                    .with_help(format!(
                        "it has {}; `model.inputs` says which go to `forward`",
                        list(&names)
                    )));
                }
            }
        }
        Ok(arguments)
    }
}
