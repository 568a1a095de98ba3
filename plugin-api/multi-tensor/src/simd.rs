//! Compiles a loop once for each set of vector instructions, and picks one at run time.

// The one unsafe act is calling code that was compiled for features which the CPU was found to have.
#![allow(unsafe_code)]

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A set of vector instructions. All give the same bits, because multiplies and adds are never fused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Simd {
    #[default]
    Auto,
    Avx512,
    Avx2,
    Sse2,
    Neon,
}

impl Simd {
    /// Those that this CPU has, widest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let sets = [
            (Self::Avx512, is_x86_feature_detected!("avx512f")),
            (Self::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
            (Self::Sse2, true),
        ];
        #[cfg(target_arch = "aarch64")]
        let sets = [(Self::Neon, std::arch::is_aarch64_feature_detected!("neon"))];
        sets.into_iter().filter_map(|(set, present)| present.then_some(set)).collect()
    }

    /// Its name in a config.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub(crate) fn detect(self) -> Option<Detected> {
        Self::available().into_iter().find(|set| self == Self::Auto || self == *set).map(Detected)
    }
}

/// A set that the CPU is known to have.
#[derive(Clone, Copy)]
pub(crate) struct Detected(Simd);

impl Detected {
    pub(crate) fn set(self) -> Simd {
        self.0
    }

    /// Runs `body`, which must be `#[inline(always)]` in order to be compiled for the set.
    #[inline(always)]
    pub(crate) fn run<T>(self, body: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512f")]
            fn avx512<T>(body: impl FnOnce() -> T) -> T {
                body()
            }
            #[target_feature(enable = "avx2,fma")]
            fn avx2<T>(body: impl FnOnce() -> T) -> T {
                body()
            }
            match self.0 {
                // SAFETY: `Detected` holds only a set that the CPU has.
                Simd::Avx512 => return unsafe { avx512(body) },
                // SAFETY: as above.
                Simd::Avx2 => return unsafe { avx2(body) },
                _ => {}
            }
        }
        // SSE2 and NEON are what their targets compile to anyway.
        body()
    }
}

/// Runs `body`, which must be `#[inline(always)]`, compiled for the widest set that this CPU has.
#[inline(always)]
pub fn vectorised<T>(body: impl FnOnce() -> T) -> T {
    match Simd::Auto.detect() {
        Some(widest) => widest.run(body),
        None => body(),
    }
}
