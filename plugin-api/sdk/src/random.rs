//! Randomness that is derived from the run's seed, never saved.
//!
//! The algorithms are part of Sconce's results: a resumed run must draw what the unbroken one would have,
//! on any later release. That is why they are written out here, and not left to a crate that may change them.

const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function (Steele, Lea and Flood, 2014).
fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// A seed for one `purpose` at one `position`, unrelated to the seed for any other.
pub fn derive(seed: u64, purpose: &str, position: &[u64]) -> u64 {
    let words = purpose.bytes().map(u64::from).chain([u64::MAX]).chain(position.iter().copied());
    words.fold(mix(seed.wrapping_add(GOLDEN_GAMMA)), |state, word| {
        mix(state.wrapping_add(GOLDEN_GAMMA) ^ word)
    })
}

/// A SplitMix64 stream, which can start at any of its draws.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// The stream of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Passes over `draws` draws at no cost.
    pub fn skip(&mut self, draws: u64) {
        self.0 = self.0.wrapping_add(draws.wrapping_mul(GOLDEN_GAMMA));
    }

    /// One draw.
    pub fn bits(&mut self) -> u64 {
        self.skip(1);
        mix(self.0)
    }

    /// Uniform on `[0, 1)`, from one draw.
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Standard normal, from two draws.
    pub fn normal(&mut self) -> f64 {
        let radius = (-2.0 * (1.0 - self.uniform()).ln()).sqrt();
        radius * (std::f64::consts::TAU * self.uniform()).cos()
    }

    /// Uniform on `0..bound`, from one draw. The bias is below `bound / 2^64`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Puts `items` in a uniformly random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}
