//! Follows the growth of each tree through the messages of LightGBM's data learner, and corrects two things in them.
//!
//! The data learner is LightGBM's way to train on rows that are divided among ranks. It finds splits in *histograms*,
//! which hold the sums of the rows' gradients and hessians for each bin of a feature.
//!
//! Histograms hold no counts, so a split's rows on each side are estimated from their hessians. On one machine LightGBM
//! counts them once it has split. Across ranks it keeps the estimates, whose errors add up with depth and then decide
//! `min_data_in_leaf`, smoothing and SHAP values. So the follower divides this rank's rows by each leaf's best split,
//! and puts the true counts in the message that announces it.
//!
//! Under `regression_l1`, `quantile` and `mape`, a leaf's value is a percentile of its rows' residuals. LightGBM ends
//! such a tree by averaging the ranks' own percentiles, which is not the percentile of all the rows. The follower puts
//! the true value in the place of what is averaged, and LightGBM updates its scores from that.
//!
//! For each tree, LightGBM gathers: the root's totals; then the best splits of the root, and of the two sides of each
//! split that it makes, unless they are too deep or too small; then, for percentiles, the leaves' values and the
//! number of ranks that have each leaf.
//!
//! The messages do not say what they are. So the follower grows the tree by LightGBM's own rules, and knows from that
//! which message comes next.

use nccl_stub::{Communicator, Op, bytemuck};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::binned::Binned;
use super::failure::Failure;
use super::partition::{Partition, Runs};
use super::split::{self, Split};

/// The length of one rank's totals for a root: its number of rows, and the sums of their gradients and hessians.
/// LightGBM sends them as the bytes of a `std::tuple`, padding included.
const TOTALS_BYTES: usize = 24;
/// Where the number of rows is in the totals. libc++ lays a tuple out in order, and libstdc++ in reverse.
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
    /// Whether LightGBM is sure to draw the very same rows. Under GOSS it is not, because the draw depends on the last
    /// bits of the gradients.
    pub is_exact: bool,
}

/// The result of one of LightGBM's gathers, before LightGBM has read it.
pub struct Message<'a> {
    pub bytes: &'a mut [u8],
    /// How many of the bytes this rank sent.
    pub own_bytes: usize,
    /// LightGBM makes an all-reduce of a long message by a reduce-scatter and then this gather. The bytes are then one
    /// set of reduced records, and this is the size of a record. For a short message this is `None`: the bytes are a
    /// full set of records from each rank, which LightGBM has yet to reduce.
    pub reduced_size: Option<usize>,
}

/// The message that LightGBM will gather next.
enum Expected {
    /// Between rounds, callbacks may use the network for other things.
    Anything,
    /// A starting score, a root's totals, or the root's best splits. Their lengths tell them apart: a score is shorter
    /// than the totals, and splits are longer.
    Tree,
    /// The best splits of the two leaves that the last split made. LightGBM lists the one with fewer rows first.
    Splits { smaller: usize, larger: usize },
    /// Each leaf's percentile, to be added up over the ranks.
    LeafValues,
    /// How many ranks have rows in each leaf. LightGBM divides the sums of the percentiles by these numbers.
    LeafHolders,
}

/// The rows that go to one side of a split.
struct Side {
    /// Where this rank's rows of the side are in the [`Partition`].
    runs: Runs,
    /// The side's rows on all ranks together.
    rows: i32,
}

struct Leaf {
    /// Where this rank's rows of the leaf are in the [`Partition`].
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

/// One rank's copy of the tree that LightGBM is growing.
pub struct Follower {
    /// The bin of each of this rank's rows for each feature, which says to which side of a split the row goes.
    binned: Binned,
    /// A Python function, present only if the objective's leaves are percentiles. It takes each row's leaf and the
    /// number of leaves, and gives the leaves' values over all ranks' rows.
    percentiles: Option<Py<PyAny>>,
    limits: Limits,
    /// `None` if this round's trees are grown on all the rows.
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

    /// Says whether any of the round's trees has a split. It fails if the follower expects more of the last tree.
    pub fn end_round(&mut self) -> Result<bool, Failure> {
        match std::mem::replace(&mut self.expected, Expected::Anything) {
            Expected::Tree => Ok(self.has_split),
            _ => Err(Failure::Unexpected("a tree that ended early")),
        }
    }

    /// Whether the next message is about the leaves' percentiles, which its length alone would not show.
    pub fn expects_leaves(&self) -> bool {
        matches!(self.expected, Expected::LeafValues | Expected::LeafHolders)
    }

    /// Follows one gathered message, and corrects it in place. This may make collectives of its own on `comm`, so every
    /// rank must call it for every message.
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
                // The sums are the true values already, so LightGBM must divide them by 1.
                replace_sum(message, bytemuck::cast_slice(&vec![1i32; self.leaves.len()]))
            }
        }
    }

    /// Starts a tree with all the drawn rows in its root. LightGBM's own count of this rank's rows is in `own_totals`,
    /// and shows whether the follower has drawn as many.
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
    /// records, for the smaller leaf and the larger. For the root, the second record is blank. Unless the message is
    /// reduced, it has a pair from each rank, with the best splits among the features that the rank searched.
    fn count_sides(&mut self, comm: &Communicator, message: Message<'_>, leaves: &[usize]) -> Result<(), Failure> {
        debug_assert!(leaves.len() <= 2);
        let record_size = message.reduced_size.unwrap_or(message.own_bytes / 2);
        let mut divided = Vec::new();
        // These are the rows on the left and the right of the first leaf's split, and then of the second's.
        let mut counts = [0i32; 4];
        for (place, &leaf) in leaves.iter().enumerate() {
            let best = best_of(message.bytes.chunks_exact(record_size).skip(place).step_by(2))?;
            if best.gain > 0.0 {
                let sides = self.binned.sides(&best).ok_or(Failure::Unexpected("a split on a feature with no bins"))?;
                let runs = self.partition.divide(&self.leaves[leaf].runs, &sides).map_err(PyErr::from)?;
                counts[2 * place] = runs[0].rows() as i32;
                counts[2 * place + 1] = runs[1].rows() as i32;
                divided.push((place, best, runs));
            }
        }
        // All ranks see the same splits, so all of them make this call or none does.
        if !divided.is_empty() {
            comm.all_reduce_in_place(&mut counts[..], Op::Sum)?;
        }
        for (place, best, [left, right]) in divided {
            // Rounding errors in the hessians can propose an empty side, for which LightGBM would stop training.
            let left = Side { runs: left, rows: counts[2 * place].max(1) };
            let right = Side { runs: right, rows: counts[2 * place + 1].max(1) };
            // LightGBM keeps only the best of the records, so the counts that the others get do no harm.
            for record in message.bytes.chunks_exact_mut(record_size).skip(place).step_by(2) {
                split::set_counts(record, left.rows, right.rows);
            }
            self.leaves[leaves[place]].best = Some(BestSplit { split: best, left, right });
        }
        self.expected = self.grow();
        Ok(())
    }

    /// Makes the splits that LightGBM will make before its next message, and returns what that message is.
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
            // A leaf can be split only if it has twice `min_data_in_leaf` rows. If neither new leaf can be split,
            // LightGBM searches neither and sends nothing.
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

    /// Each leaf's percentile over the rows of all ranks.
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

/// The split that LightGBM will choose among `records`, which are the proposals for one leaf.
fn best_of<'a>(records: impl Iterator<Item = &'a [u8]>) -> Result<Split, Failure> {
    let splits: Option<Vec<Split>> = records.map(Split::parse).collect();
    let best = splits.into_iter().flatten().reduce(|best, next| if next.beats(&best) { next } else { best });
    best.ok_or(Failure::Unexpected("a message where splits were due"))
}

/// Makes a message, which LightGBM has added up or is about to, add up to `sum`. If the ranks' sets have yet to be
/// added, the first becomes `sum` and the others become zeros.
fn replace_sum(message: Message<'_>, sum: &[u8]) -> Result<(), Failure> {
    let length = if message.reduced_size.is_some() { message.bytes.len() } else { message.own_bytes };
    if length != sum.len() {
        return Err(Failure::Unexpected("a tree with another number of leaves than its splits make"));
    }
    message.bytes.fill(0);
    message.bytes[..length].copy_from_slice(sum);
    Ok(())
}
