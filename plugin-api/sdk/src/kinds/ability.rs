//! What a component declares that it can do.

use serde::{Deserialize, Serialize};

/// Something that not every component of a kind can do. The host works around its lack, or refuses by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Ability {
    /// An optimizer applies [`Update::gradient_factor`](crate::Update::gradient_factor) itself.
    FoldsGradientFactor,
    /// An optimizer reads gradients of 16 bits, and writes each [working copy](crate::Parameter::working) itself.
    Casts,
    /// A strategy shares the statistics of batch norms when [asked to](crate::Context::syncs_batchnorm).
    SyncsBatchNorm,
    /// One that is newer than this SDK.
    #[doc(hidden)]
    #[serde(other)]
    Unknown,
}
