//! Curves, drawn in characters.

use crate::terminal::figure;

const WIDTH: usize = 64;
const HEIGHT: usize = 10;

/// A curve's name, its mark, and its value by step.
pub type Series<'a> = (&'a str, char, &'a [(u64, f64)]);

/// Later curves are drawn over earlier ones. Nothing is drawn of fewer than two steps.
pub fn chart(series: &[Series<'_>]) -> String {
    let series: Vec<_> = series.iter().filter(|(.., points)| !points.is_empty()).collect();
    let points = || series.iter().flat_map(|(.., points)| points.iter());
    let (first, last) = (points().map(|(step, _)| *step).min(), points().map(|(step, _)| *step).max());
    let Some((first, last)) = first.zip(last).filter(|(first, last)| first < last) else {
        return String::new();
    };
    let values = || points().map(|(_, value)| *value);
    let (low, high) = (values().fold(f64::INFINITY, f64::min), values().fold(f64::NEG_INFINITY, f64::max));

    let mut grid = [[' '; HEIGHT]; WIDTH];
    for (_, mark, points) in &series {
        for (column, cells) in grid.iter_mut().enumerate() {
            let step = first as f64 + (last - first) as f64 * column as f64 / (WIDTH - 1) as f64;
            if let Some(value) = between(points, step) {
                let depth = if high > low { (high - value) / (high - low) } else { 0.0 };
                cells[((depth * (HEIGHT - 1) as f64).round() as usize).min(HEIGHT - 1)] = *mark;
            }
        }
    }
    let label = |row: usize| match row {
        0 => figure(high),
        _ if row == HEIGHT - 1 && high > low => figure(low),
        _ => String::new(),
    };
    let legend: Vec<_> = series.iter().map(|(name, mark, _)| format!("{mark} {name}")).collect();
    let mut text = format!("{:12}{}\n", "", legend.join("   "));
    for row in 0..HEIGHT {
        text +=
            &format!("{:>10} │{}\n", label(row), String::from_iter(grid.map(|cells| cells[row])).trim_end());
    }
    let start = format!("step {first}");
    text + &format!(
        "{:11}└{}\n{:12}{start}{last:>rest$}\n",
        "",
        "─".repeat(WIDTH),
        "",
        rest = WIDTH - start.len()
    )
}

/// The value on the line between the points on either side of `step`.
fn between(points: &[(u64, f64)], step: f64) -> Option<f64> {
    let after = points.partition_point(|(at, _)| (*at as f64) < step);
    let (right, right_value) = *points.get(after)?;
    let Some((left, left_value)) = after.checked_sub(1).map(|before| points[before]) else {
        return (right as f64 == step).then_some(right_value);
    };
    Some(left_value + (right_value - left_value) * (step - left as f64) / (right - left) as f64)
}
