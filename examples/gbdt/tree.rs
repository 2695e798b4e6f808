//! Trees, and the arithmetic that chooses their splits. Nothing here communicates.

use nccl_stub::FixedPoint;
use nccl_stub::bytemuck::{self, Pod, Zeroable};
use sha2::{Digest, Sha256};

pub const DEPTH: usize = 4;
const LEARNING_RATE: f64 = 0.3;
/// Gradients are summed in fixed point, since integer sums are the same in any order.
pub const FRACTION_BITS: i32 = 24;
const L2_PENALTY: f64 = (1 << FRACTION_BITS) as f64;

/// Sums of the logistic loss's first and second derivatives, each of which is at most 1.
pub type Gradient = [i64; 2];

pub fn gradient(margin: f64, label: bool, fixed: FixedPoint) -> nccl_stub::Result<Gradient> {
    // The system's `exp` may differ in its last bit from one machine to the next.
    let probability = 1.0 / (1.0 + libm::exp(-margin));
    Ok([fixed.encode(probability - f64::from(label))?, fixed.encode(probability * (1.0 - probability))?])
}

pub fn add(left: Gradient, right: Gradient) -> Gradient {
    [left[0] + right[0], left[1] + right[1]]
}

/// A way to split a node. The default, with no gain, leaves the node whole.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Split {
    gain: f64,
    feature: u32,
    /// Rows with a smaller value go left.
    threshold: f32,
    /// What the tree predicts on the left and on the right, unless they are split again.
    values: [f64; 2],
}

impl Split {
    /// The best split on one feature, from its histogram.
    pub fn best(feature: usize, cuts: &[f64], histogram: &[Gradient]) -> Self {
        let weight = |[first, second]: Gradient| -first as f64 / (second as f64 + L2_PENALTY);
        let score = |sums: Gradient| -sums[0] as f64 * weight(sums);
        let total = histogram.iter().copied().fold([0; 2], add);
        let mut left = [0; 2];
        let candidates = cuts.iter().zip(histogram).map(|(&cut, &bin)| {
            // A quantile is one of the values, so it fits.
            let threshold = cut as f32;
            left = add(left, bin);
            let right = [total[0] - left[0], total[1] - left[1]];
            let values = [left, right].map(|side| LEARNING_RATE * weight(side));
            Self { gain: score(left) + score(right) - score(total), feature: feature as u32, threshold, values }
        });
        candidates.fold(Self::default(), Self::better)
    }

    /// A tie goes to `self`, so that the first feature wins if splits are compared in order.
    pub fn better(self, other: Self) -> Self {
        if other.gain > self.gain { other } else { self }
    }

    /// 0 for left, 1 for right.
    pub fn side(&self, row: &[f32]) -> usize {
        usize::from(self.gain > 0.0 && row[self.feature as usize] >= self.threshold)
    }
}

/// The splits level by level: the children of split `n` are `2n + 1` and `2n + 2`.
pub type Tree = Vec<Split>;

pub fn predict(tree: &Tree, row: &[f32]) -> f64 {
    let (mut node, mut value) = (0, 0.0);
    while let Some(split) = tree.get(node).filter(|split| split.gain > 0.0) {
        let side = split.side(row);
        (node, value) = (2 * node + 1 + side, split.values[side]);
    }
    value
}

pub fn hash(model: &[Tree]) -> String {
    hex::encode(&Sha256::digest(bytemuck::cast_slice(&model.concat()))[..8])
}
