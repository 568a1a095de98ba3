//! What every component has, whatever its kind, and what the host offers it.

use abi_stable::{StableAbi, sabi_trait};

use crate::{Extension, NamedTensor, RArc, RBox, ROption, RResult, RStr, RString, RVec};

/// Empty strings stand for absent parts.
#[repr(C)]
#[derive(StableAbi, Clone)]
pub struct Error {
    /// The user's input is at fault, not the run.
    pub bad_input: bool,
    pub message: RString,
    pub help: RString,
    /// The dotted path of the option at fault.
    pub option: RString,
}

pub type Outcome<T> = RResult<T, Error>;

/// What a component keeps in a checkpoint.
#[repr(C)]
#[derive(StableAbi, Clone)]
pub struct State {
    pub version: u32,
    pub json: RString,
    pub tensors: RVec<NamedTensor>,
}

#[sabi_trait]
pub trait Component: Send + Sync {
    fn name(&self) -> RStr<'_>;
    /// A JSON object of facts for people to read.
    fn describe(&self) -> Outcome<RString>;
    fn state(&self) -> Outcome<ROption<State>>;
    fn restore(&self, state: State) -> Outcome<()>;
    /// The interface of the component's kind, under the kind's name, or any later one under its own id.
    #[sabi(last_prefix_field)]
    fn extension(&self, id: RStr<'_>) -> Outcome<ROption<Extension>>;
}

pub type ComponentRef = RArc<Component_TO<'static, RBox<()>>>;

#[sabi_trait]
pub trait Host: Send + Sync {
    /// A JSON object: what was known of the run when the component was made.
    fn facts(&self) -> RStr<'_>;
    /// A component that was made earlier, by its section of the config.
    fn component(&self, section: RStr<'_>) -> ROption<ComponentRef>;
    /// Makes another component. `options` is a JSON object.
    fn create(&self, kind: RStr<'_>, name: RStr<'_>, options: RStr<'_>) -> Outcome<ComponentRef>;
    #[sabi(last_prefix_field)]
    fn extension(&self, id: RStr<'_>) -> ROption<Extension>;
}

pub type HostRef = RArc<Host_TO<'static, RBox<()>>>;
