//! A quantile sketch, from which the ranks choose the same histogram bins.
//!
//! It counts values by their leading bits. Merging only adds counts, so the merged sketch is the same however the
//! rows were shared out.

use std::collections::BTreeMap;

pub const BINS: usize = 64;

/// How many values there are, for each feature and run of leading bits.
pub type Sketch = BTreeMap<(usize, i32), u64>;

/// Keeps the sign, the exponent and 7 bits of the fraction, as an integer that sorts as the floats do.
fn leading_bits(value: f32) -> i32 {
    let bits = value.to_bits() as i32 >> 16;
    if bits < 0 { bits ^ 0x7fff } else { bits }
}

/// The smallest float with these leading bits.
fn lower_edge(leading_bits: i32) -> f32 {
    let bits = leading_bits << 16;
    f32::from_bits(if bits < 0 { bits ^ i32::MAX } else { bits } as u32)
}

/// The sketch of rows of `features` values.
pub fn of(values: &[f32], features: usize) -> Sketch {
    let cells = (0..features).cycle().zip(values);
    merge(Sketch::new(), cells.map(|(feature, &value)| ((feature, leading_bits(value)), 1)))
}

pub fn merge(mut sketch: Sketch, more: impl IntoIterator<Item = ((usize, i32), u64)>) -> Sketch {
    more.into_iter().for_each(|(bucket, count)| *sketch.entry(bucket).or_default() += count);
    sketch
}

/// For each feature, fewer than [`BINS`] ascending values that cut its rows into bins of about equal size.
pub fn cuts(sketch: &Sketch, features: usize) -> Vec<Vec<f32>> {
    let rows = sketch.values().sum::<u64>() / features as u64;
    let (mut cuts, mut below) = (vec![Vec::new(); features], vec![0; features]);
    for (&(feature, leading_bits), count) in sketch {
        if below[feature] * BINS as u64 >= (cuts[feature].len() as u64 + 1) * rows {
            cuts[feature].push(lower_edge(leading_bits));
        }
        below[feature] += count;
    }
    cuts
}
