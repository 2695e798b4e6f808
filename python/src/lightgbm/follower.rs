//! Follows the growth of each tree through the messages of LightGBM's data learner, and corrects two things in them.
//!
//! Histograms hold no counts, so a split's rows on each side are estimated from their hessians. On one machine LightGBM
//! counts them once it has split. Across ranks it keeps the estimates, whose errors add up with depth and then decide
//! `min_data_in_leaf`, smoothing and SHAP values. So the follower divides this rank's rows by each leaf's best split,
//! and puts the true counts in the message that announces it.
//!
//! Objectives whose leaves are percentiles end a tree by averaging the ranks' own. The follower replaces what is
//! averaged with the percentile of all the rows, and LightGBM updates its scores from that.
//!
//! For each tree, LightGBM gathers: the root's totals; then the best splits of the root, and of the two sides of each
//! split that it makes, unless they are too deep or too small; then, for percentiles, the leaves' values and the
//! number of ranks that have each leaf.

use nccl_stub::{Communicator, Op, bytemuck};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::binned::Binned;
use super::failure::Failure;
use super::partition::{Partition, Runs};
use super::split::{self, Split};

/// A count and two sums, in the order of the C++ library's tuple.
const TOTALS_BYTES: usize = 24;
/// Where the count is in libc++ and in libstdc++.
const COUNT_OFFSETS: [usize; 2] = [0, 16];

/// LightGBM's parameters of the same names, as they are in this round.
#[derive(Clone, Copy, Default, FromPyObject)]
pub struct Limits {
    num_leaves: usize,
    max_depth: i32,
    min_data_in_leaf: i32,
    num_threads: usize,
}

/// The rows that this round's trees are grown on.
pub struct Sample {
    /// A byte for each of the rank's rows, which is not 0 if the row is drawn.
    pub is_drawn: Vec<u8>,
    /// Whether LightGBM is sure to draw the very same rows.
    pub is_exact: bool,
}

/// The result of one of LightGBM's gathers, before LightGBM has read it.
pub struct Message<'a> {
    pub bytes: &'a mut [u8],
    /// How many of the bytes this rank sent.
    pub own_bytes: usize,
    /// The size of the records, if they were reduced before they were gathered. If not, each rank sent a full set.
    pub reduced_size: Option<usize>,
}

/// The message that LightGBM will gather next.
enum Expected {
    /// Between rounds, callbacks may use the network for other things.
    Anything,
    /// A starting score, a root's totals, or the root's best splits.
    Tree,
    Splits {
        smaller: usize,
        larger: usize,
    },
    LeafValues,
    LeafHolders,
}

struct Side {
    runs: Runs,
    /// The side's rows on all ranks together.
    rows: i32,
}

struct Leaf {
    runs: Runs,
    depth: i32,
    /// The leaf's best split, if that gains anything.
    best: Option<BestSplit>,
}

struct BestSplit {
    split: Split,
    left: Side,
    right: Side,
}

pub struct Follower {
    binned: Binned,
    /// Takes each row's leaf and the number of leaves, and gives the leaves' values.
    percentiles: Option<Py<PyAny>>,
    limits: Limits,
    sample: Option<Sample>,
    /// Whether any tree of this round has a split.
    has_split: bool,
    partition: Partition,
    /// Numbered as LightGBM's are: a split's left side keeps the number, and its right side takes the next.
    leaves: Vec<Leaf>,
    expected: Expected,
}

impl Follower {
    pub fn new(binned: Binned, percentiles: Option<Py<PyAny>>) -> Self {
        Self {
            binned,
            percentiles,
            limits: Limits::default(),
            sample: None,
            has_split: false,
            partition: Partition::default(),
            leaves: Vec::new(),
            expected: Expected::Anything,
        }
    }

    pub fn rows(&self) -> usize {
        self.binned.rows()
    }

    pub fn begin_round(&mut self, limits: Limits, sample: Option<Sample>) {
        self.limits = limits;
        self.sample = sample;
        self.has_split = false;
        self.expected = Expected::Tree;
    }

    /// Says whether any of the round's trees has a split.
    pub fn end_round(&mut self) -> Result<bool, Failure> {
        match std::mem::replace(&mut self.expected, Expected::Anything) {
            Expected::Tree => Ok(self.has_split),
            _ => Err(Failure::Unexpected("a tree that ended early")),
        }
    }

    pub fn expects_leaves(&self) -> bool {
        matches!(self.expected, Expected::LeafValues | Expected::LeafHolders)
    }

    pub fn correct(&mut self, comm: &Communicator, message: Message<'_>) -> Result<(), Failure> {
        match self.expected {
            Expected::Anything => Ok(()),
            Expected::Tree if message.own_bytes < TOTALS_BYTES => Ok(()),
            Expected::Tree if message.own_bytes == TOTALS_BYTES => {
                self.start_tree(&message.bytes[comm.rank() * TOTALS_BYTES..])
            }
            Expected::Tree if self.leaves.len() == 1 => self.count_sides(comm, message, &[0]),
            Expected::Tree => Err(Failure::Unexpected("splits before the root's totals")),
            Expected::Splits { smaller, larger } => self.count_sides(comm, message, &[smaller, larger]),
            Expected::LeafValues => {
                let values = self.leaf_values()?;
                self.expected = Expected::LeafHolders;
                replace_sum(message, bytemuck::cast_slice(&values))
            }
            Expected::LeafHolders => {
                self.expected = Expected::Tree;
                replace_sum(message, bytemuck::cast_slice(&vec![1i32; self.leaves.len()]))
            }
        }
    }

    fn start_tree(&mut self, own_totals: &[u8]) -> Result<(), Failure> {
        let is_drawn = self.sample.as_ref().map(|sample| sample.is_drawn.as_slice());
        let runs = self.partition.reset(self.binned.rows(), is_drawn, self.limits.num_threads);
        let count = (runs.rows() as i32).to_ne_bytes();
        let is_exact = self.sample.as_ref().is_none_or(|sample| sample.is_exact);
        if is_exact && !COUNT_OFFSETS.iter().any(|&offset| own_totals[offset..].starts_with(&count)) {
            return Err(Failure::Unexpected("a tree on other rows than its parameters draw"));
        }
        self.leaves.clear();
        self.leaves.push(Leaf { runs, depth: 0, best: None });
        Ok(())
    }

    /// Replaces the estimated counts in the best splits of `leaves` with the true ones. The message has pairs of
    /// records, for the smaller leaf and the larger. For the root, the second record is blank.
    fn count_sides(&mut self, comm: &Communicator, message: Message<'_>, leaves: &[usize]) -> Result<(), Failure> {
        debug_assert!(leaves.len() <= 2);
        let size = message.reduced_size.unwrap_or(message.own_bytes / 2);
        let mut divided = Vec::new();
        let mut counts = [0i32; 4];
        for (place, &leaf) in leaves.iter().enumerate() {
            let best = best_of(message.bytes.chunks_exact(size).skip(place).step_by(2))?;
            if best.gain > 0.0 {
                let sides = self.binned.sides(&best).ok_or(Failure::Unexpected("a split on a feature with no bins"))?;
                let runs = self.partition.divide(&self.leaves[leaf].runs, &sides).map_err(PyErr::from)?;
                counts[2 * place] = runs[0].rows() as i32;
                counts[2 * place + 1] = runs[1].rows() as i32;
                divided.push((place, best, runs));
            }
        }
        if !divided.is_empty() {
            comm.all_reduce_in_place(&mut counts[..], Op::Sum)?;
        }
        for (place, best, [left, right]) in divided {
            // Rounding errors in the hessians can propose an empty side, for which LightGBM would stop training.
            let left = Side { runs: left, rows: counts[2 * place].max(1) };
            let right = Side { runs: right, rows: counts[2 * place + 1].max(1) };
            for record in message.bytes.chunks_exact_mut(size).skip(place).step_by(2) {
                split::set_counts(record, left.rows, right.rows);
            }
            self.leaves[leaves[place]].best = Some(BestSplit { split: best, left, right });
        }
        self.expected = self.grow();
        Ok(())
    }

    /// Makes the splits that LightGBM will make before its next message.
    fn grow(&mut self) -> Expected {
        while let Some((index, BestSplit { left, right, .. })) = self.take_best_split() {
            let depth = self.leaves[index].depth + 1;
            let added = self.leaves.len();
            self.leaves[index] = Leaf { runs: left.runs, depth, best: None };
            self.leaves.push(Leaf { runs: right.runs, depth, best: None });
            self.has_split = true;
            if self.leaves.len() >= self.limits.num_leaves {
                break;
            }
            let is_too_deep = self.limits.max_depth > 0 && depth >= self.limits.max_depth;
            let are_too_small = left.rows.max(right.rows) / 2 < self.limits.min_data_in_leaf;
            if is_too_deep || are_too_small {
                continue;
            }
            if left.rows < right.rows {
                return Expected::Splits { smaller: index, larger: added };
            }
            return Expected::Splits { smaller: added, larger: index };
        }
        if self.percentiles.is_some() && self.leaves.len() > 1 { Expected::LeafValues } else { Expected::Tree }
    }

    /// Takes the split that gains most, and returns it with its leaf's number. Of equal splits, the first leaf's wins.
    fn take_best_split(&mut self) -> Option<(usize, BestSplit)> {
        let mut winner: Option<(usize, &Split)> = None;
        for (index, leaf) in self.leaves.iter().enumerate() {
            if let Some(BestSplit { split, .. }) = &leaf.best
                && winner.is_none_or(|(_, best)| split.beats(best))
            {
                winner = Some((index, split));
            }
        }
        let (index, _) = winner?;
        Some((index, self.leaves[index].best.take()?))
    }

    fn leaf_values(&self) -> PyResult<Vec<f64>> {
        let percentiles = self.percentiles.as_ref().expect("only percentiles lead to the leaves' values");
        // Rows outside the sample are in no leaf.
        let mut leaf_of_row = vec![-1i32; self.binned.rows()];
        for (index, leaf) in self.leaves.iter().enumerate() {
            for row in self.partition.rows_of(&leaf.runs) {
                leaf_of_row[row] = index as i32;
            }
        }
        Python::attach(|py| {
            let leaf_of_row = PyBytes::new(py, bytemuck::cast_slice(&leaf_of_row));
            percentiles.bind(py).call1((leaf_of_row, self.leaves.len()))?.extract()
        })
    }
}

fn best_of<'a>(records: impl Iterator<Item = &'a [u8]>) -> Result<Split, Failure> {
    let splits: Option<Vec<Split>> = records.map(Split::parse).collect();
    let best = splits.into_iter().flatten().reduce(|best, next| if next.beats(&best) { next } else { best });
    best.ok_or(Failure::Unexpected("a message where splits were due"))
}

/// Makes a message, which LightGBM has added up or is about to, add up to `sum`.
fn replace_sum(message: Message<'_>, sum: &[u8]) -> Result<(), Failure> {
    let length = if message.reduced_size.is_some() { message.bytes.len() } else { message.own_bytes };
    if length != sum.len() {
        return Err(Failure::Unexpected("a tree with another number of leaves than its splits make"));
    }
    message.bytes.fill(0);
    message.bytes[..length].copy_from_slice(sum);
    Ok(())
}
