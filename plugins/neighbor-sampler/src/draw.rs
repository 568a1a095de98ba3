//! Chooses among the edges into one node.

use std::ops::Range;

use sconce_plugin::random::Random;

/// Up to this many, looking through what is already drawn is faster than shuffling.
const FEW: usize = 64;

pub struct Draw<'a> {
    /// Negative for all.
    pub count: i64,
    pub replace: bool,
    /// Take the last ones, which are the latest.
    pub latest: bool,
    pub weights: Option<&'a [f32]>,
}

impl Draw<'_> {
    /// Adds the positions of the chosen edges to `chosen`.
    #[inline]
    pub fn among(&self, edges: Range<usize>, random: &mut Random, chosen: &mut Vec<usize>) {
        let (len, count) = (edges.len(), self.count as usize);
        match self.weights {
            _ if self.count < 0 || len == 0 => chosen.extend(edges),
            _ if self.latest => chosen.extend(edges.end - count.min(len)..edges.end),
            Some(weights) => self.by_weight(edges, weights, random, chosen),
            None if self.replace => chosen.extend((0..count).map(|_| edges.start + random.below(len))),
            None if count >= len => chosen.extend(edges),
            None if count <= FEW => {
                // Floyd's algorithm: every set of `count` is as likely as any other.
                let first = chosen.len();
                for last in edges.end - count..edges.end {
                    let pick = edges.start + random.below(last - edges.start + 1);
                    let is_taken =
                        chosen[first..].iter().fold(false, |is_taken, other| is_taken | (*other == pick));
                    chosen.push(if is_taken { last } else { pick });
                }
            }
            None => {
                let first = chosen.len();
                chosen.extend(edges);
                (0..count)
                    .for_each(|index| chosen.swap(first + index, first + index + random.below(len - index)));
                chosen.truncate(first + count);
            }
        }
    }

    /// An edge of weight 0 is never drawn.
    fn by_weight(&self, edges: Range<usize>, weights: &[f32], random: &mut Random, chosen: &mut Vec<usize>) {
        let possible = edges.filter(|&edge| weights[edge] > 0.0).map(|edge| (f64::from(weights[edge]), edge));
        let count = self.count as usize;
        if self.replace {
            let mut sums: Vec<_> = possible.collect();
            (1..sums.len()).for_each(|index| sums[index].0 += sums[index - 1].0);
            let Some(&(total, last)) = sums.last() else { return };
            let mut pick = || {
                let point = random.uniform() * total;
                sums.get(sums.partition_point(|(sum, _)| *sum <= point)).map_or(last, |(_, edge)| *edge)
            };
            return chosen.extend((0..count).map(|_| pick()));
        }
        // Efraimidis and Spirakis, 2006: the first to ring of exponential clocks that run at these rates.
        let mut clocks: Vec<_> =
            possible.map(|(weight, edge)| (-(1.0 - random.uniform()).ln() / weight, edge)).collect();
        if count < clocks.len() {
            clocks.select_nth_unstable_by(count, |a, b| a.0.total_cmp(&b.0));
        }
        chosen.extend(clocks.iter().take(count).map(|(_, edge)| edge));
    }
}
