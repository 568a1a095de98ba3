//! Dropout whose mask is a function of a seed and a position, so that none is kept.

/// One mask.
#[derive(Clone, Copy, Debug)]
pub struct Mask {
    threshold: u32,
    scale: f32,
    seed: u64,
}

impl Mask {
    /// Drops with probability `rate`, which is below 1.
    pub fn new(rate: f64, seed: u64) -> Self {
        Self { threshold: (rate * 2f64.powi(32)) as u32, scale: (1.0 - rate).recip() as f32, seed }
    }

    /// Zero, or `value` scaled up. The hash is MurmurHash3's finaliser, with half of the seed before each round.
    #[inline(always)]
    pub fn apply(&self, position: usize, value: f32) -> f32 {
        let mut bits = (position as u32).wrapping_mul(0x9e37_79b9).wrapping_add(self.seed as u32);
        bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b) ^ (self.seed >> 32) as u32;
        bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
        if bits ^ bits >> 16 < self.threshold { 0.0 } else { value * self.scale }
    }
}
