//! What a component keeps in a checkpoint.

use sconce_abi as abi;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, Tensors};

/// A value in a format of the component's own numbering, and any tensors that go with it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct State {
    /// The version of the component's format.
    pub version: u32,
    /// The value, as JSON.
    pub json: String,
    /// Tensors on any device. They are written without a copy, and come back on the CPU.
    pub tensors: Tensors,
}

impl State {
    /// `value`, in format `version`.
    pub fn new(version: u32, value: &impl Serialize) -> Result<Self> {
        Ok(Self { version, json: serde_json::to_string(value)?, tensors: Tensors::new() })
    }

    /// Adds tensors.
    #[must_use]
    pub fn with_tensors(self, tensors: Tensors) -> Self {
        Self { tensors, ..self }
    }

    /// The value, which must be in format `version`. To go on reading an older format, match on
    /// [`self.version`](Self::version) first, and read each as its own type.
    pub fn value<T: DeserializeOwned>(&self, version: u32) -> Result<T> {
        if self.version != version {
            let found = self.version;
            return Err(Error::input(format!("the saved state has format {found}, not {version}"))
                .with_help(
                    "use the version of the plugin that wrote the checkpoint, or one that reads its format",
                ));
        }
        serde_json::from_str(&self.json)
            .map_err(|e| Error::input(format!("the saved state is unreadable: {e}")))
    }

    pub(crate) fn from_abi(state: abi::State) -> Self {
        Self { version: state.version, json: state.json.into(), tensors: Tensors(state.tensors) }
    }

    pub(crate) fn into_abi(self) -> abi::State {
        abi::State { version: self.version, json: self.json.into(), tensors: self.tensors.0 }
    }
}
