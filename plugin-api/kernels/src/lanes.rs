//! Sums and an exponential, in forms that the compiler vectorises.

/// Four registers of AVX2, so that no addition waits for the one before.
const LANES: usize = 32;

/// Joins `term` of the elements at each place of `rows`, which must be equally long.
#[inline(always)]
pub fn fold<const N: usize>(
    rows: [&[f32]; N],
    start: f32,
    term: impl Fn([f32; N]) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (mut lanes, parts) = ([start; LANES], rows.map(|row| row.as_chunks::<LANES>()));
    for index in 0..parts[0].0.len() {
        let blocks: [&[f32; LANES]; N] = std::array::from_fn(|k| &parts[k].0[index]);
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(std::array::from_fn(|k| blocks[k][lane])));
        }
    }
    // Halves that are joined in turn stay in vector registers.
    let sixteen: [f32; 16] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 16]));
    let eight: [f32; 8] = std::array::from_fn(|lane| join(sixteen[lane], sixteen[lane + 8]));
    let four: [f32; 4] = std::array::from_fn(|lane| join(eight[lane], eight[lane + 4]));
    let mut total = join(join(four[0], four[2]), join(four[1], four[3]));
    for at in 0..parts[0].1.len() {
        total = join(total, term(std::array::from_fn(|k| parts[k].1[at])));
    }
    total
}

#[inline(always)]
pub fn sum<const N: usize>(rows: [&[f32]; N], term: impl Fn([f32; N]) -> f32) -> f32 {
    fold(rows, 0.0, term, |a, b| a + b)
}

/// Within two units of the last place from -60 to 60. Below it is 0, which keeps slow subnormals out of what
/// follows, and above it stays level. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding it leaves the nearest whole number in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 0.693_359_4;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = if x > 60.0 { 60.0 } else { x };
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, SHIFT);
    let power = shifted - SHIFT;
    let rest = power.mul_add(-LN_2_LOW, power.mul_add(-LN_2_HIGH, bounded));
    let mut series = 1.0 / 5040.0f32;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, coefficient);
    }
    let result = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { result }
}
