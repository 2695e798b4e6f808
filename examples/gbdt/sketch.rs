//! A quantile sketch, from which the ranks choose the same histogram bins.
//!
//! It counts values by their leading bits. Merging only adds counts, so the merged sketch is the same however the
//! rows were shared out.

use std::collections::BTreeMap;

use nccl_stub::bytemuck::{self, Pod, Zeroable};

pub const BINS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bucket {
    feature: u32,
    leading_bits: i32,
    count: u64,
}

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

fn encode(buckets: impl Iterator<Item = Bucket>) -> Vec<u8> {
    let mut counts = BTreeMap::new();
    for Bucket { feature, leading_bits, count } in buckets {
        *counts.entry((feature, leading_bits)).or_default() += count;
    }
    let buckets = counts.into_iter().map(|((feature, leading_bits), count)| Bucket { feature, leading_bits, count });
    bytemuck::cast_slice(&buckets.collect::<Vec<_>>()).to_vec()
}

fn decode(sketch: &[u8]) -> impl Iterator<Item = Bucket> {
    sketch.chunks_exact(size_of::<Bucket>()).map(bytemuck::pod_read_unaligned)
}

/// The sketch of rows of `features` values. Its length depends on the values.
pub fn of(values: &[f32], features: usize) -> Vec<u8> {
    let cells = (0..features as u32).cycle().zip(values);
    encode(cells.map(|(feature, &value)| Bucket { feature, leading_bits: leading_bits(value), count: 1 }))
}

pub fn merge(left: &[u8], right: &[u8]) -> Vec<u8> {
    encode(decode(left).chain(decode(right)))
}

/// For each feature, fewer than [`BINS`] ascending values that cut its rows into bins of about equal size.
pub fn cuts(sketch: &[u8], features: usize) -> Vec<Vec<f32>> {
    let rows = decode(sketch).map(|bucket| bucket.count).sum::<u64>() / features as u64;
    let (mut cuts, mut below) = (vec![Vec::new(); features], vec![0; features]);
    for bucket in decode(sketch) {
        let (cuts, below) = (&mut cuts[bucket.feature as usize], &mut below[bucket.feature as usize]);
        if *below * BINS as u64 >= (cuts.len() as u64 + 1) * rows {
            cuts.push(lower_edge(bucket.leading_bits));
        }
        *below += bucket.count;
    }
    cuts
}
