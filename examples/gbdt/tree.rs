//! Trees, and the arithmetic that chooses their splits. Nothing here communicates.

use nccl_stub::FixedPoint;
use nccl_stub::bytemuck::{self, Pod, Zeroable};
use sha2::{Digest, Sha256};

/// The number of levels of splits in a tree.
pub const DEPTH: usize = 4;
pub const SPLITS_PER_TREE: usize = (1 << DEPTH) - 1;
const LEARNING_RATE: f64 = 0.3;
/// Gradients are summed in fixed point, since integer sums are the same in any order.
pub const FRACTION_BITS: i32 = 24;
/// A penalty of 1.0, in fixed point, that keeps a leaf with few rows from predicting a large value.
const L2_PENALTY: f64 = (1 << FRACTION_BITS) as f64;

/// The first and the second derivative of the logistic loss, in fixed point, for one row or summed over many.
///
/// It is an array, and not a struct, so that `Op::Sum` can reduce it.
pub type Gradient = [i64; 2];

/// The gradient of one row, for which the model so far predicts the log-odds `margin`. Neither derivative exceeds ±1.
pub fn gradient(margin: f64, label: bool, fixed: FixedPoint) -> nccl_stub::Result<Gradient> {
    // The system's `exp` may differ in its last bit from one machine to the next.
    let probability = 1.0 / (1.0 + libm::exp(-margin));
    let first = probability - f64::from(label);
    let second = probability * (1.0 - probability);
    Ok([fixed.encode(first)?, fixed.encode(second)?])
}

pub fn add(left: Gradient, right: Gradient) -> Gradient {
    [left[0] + right[0], left[1] + right[1]]
}

fn subtract(left: Gradient, right: Gradient) -> Gradient {
    [left[0] - right[0], left[1] - right[1]]
}

/// The prediction that minimises the loss of rows with these sums: one step of Newton's method.
fn best_value([first, second]: Gradient) -> f64 {
    -first as f64 / (second as f64 + L2_PENALTY)
}

/// How much predicting [`best_value`] lowers the loss of rows with these `sums`, up to a constant factor.
fn loss_reduction(sums: Gradient) -> f64 {
    let [first, _] = sums;
    -first as f64 * best_value(sums)
}

/// A way to split a node. The default, with no gain, leaves the node whole.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Split {
    /// How much lower the loss is with the split than without it.
    gain: f64,
    feature: u32,
    /// Rows with a smaller value go left.
    threshold: f32,
    /// What the tree predicts on the left and on the right, unless they are split again.
    values: [f64; 2],
}

impl Split {
    /// The best split on one feature. Bin `n` of its `histogram` has the rows between `cuts[n - 1]` and `cuts[n]`.
    pub fn best(feature: usize, cuts: &[f64], histogram: &[Gradient]) -> Self {
        let total = histogram.iter().copied().fold([0; 2], add);
        let mut best = Self::default();
        let mut left = [0; 2];
        for (&cut, &bin) in cuts.iter().zip(histogram) {
            left = add(left, bin);
            let right = subtract(total, left);
            best = best.better(Self {
                gain: loss_reduction(left) + loss_reduction(right) - loss_reduction(total),
                feature: feature as u32,
                // A cut is one of the feature's own `f32` values, so nothing is rounded.
                threshold: cut as f32,
                values: [LEARNING_RATE * best_value(left), LEARNING_RATE * best_value(right)],
            });
        }
        best
    }

    /// The split with the higher gain. A tie goes to `self`, so that the first feature wins if splits are compared in
    /// order.
    pub fn better(self, other: Self) -> Self {
        if other.gain > self.gain { other } else { self }
    }

    /// The side that `row` goes to: 0 for left, 1 for right. In a node that is left whole, every row goes left.
    pub fn side(&self, row: &[f32]) -> usize {
        usize::from(self.gain > 0.0 && row[self.feature as usize] >= self.threshold)
    }
}

/// The splits level by level: the children of split `n` are `2n + 1` and `2n + 2`.
pub type Tree = Vec<Split>;

/// What `tree` adds to the margin of `row`.
pub fn predict(tree: &Tree, row: &[f32]) -> f64 {
    let mut node = 0;
    let mut value = 0.0;
    while let Some(split) = tree.get(node)
        && split.gain > 0.0
    {
        let side = split.side(row);
        value = split.values[side];
        node = 2 * node + 1 + side;
    }
    value
}

/// A short hash of all the model's bits, to compare the models of different runs.
pub fn hash(model: &[Tree]) -> String {
    hex::encode(&Sha256::digest(bytemuck::cast_slice(&model.concat()))[..8])
}
