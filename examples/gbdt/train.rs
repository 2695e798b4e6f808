//! Data-parallel boosting: each rank has some of the rows, and all grow the same trees.
//!
//! To choose a split, a trainer needs only a histogram: the sum of the rows' gradients in each bin of a feature. So
//! each rank builds the histograms of its own rows, and the ranks add them up. All then hold the same sums, and make
//! the same choice. No row ever leaves its rank.

use std::error::Error;

use nccl_stub::{Communicator, Op, bytemuck};

use super::data::{Rows, Table};
use super::histogram::HistogramReducer;
use super::tree::{self, DEPTH, Gradient, SPLITS_PER_TREE, Split, Tree};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// How many features' histograms a thread builds in one pass over the rows.
const FEATURES_PER_TASK: usize = 4;

/// The number of bins into which each feature's values are cut.
const BINS: usize = 64;

/// How well the model does on all ranks' held-out rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The number of rows whose label the model gets right.
    pub right: usize,
    pub rows: usize,
    /// The area under the ROC curve.
    pub auc: f64,
}

/// This rank's rows, with what the model so far predicts for them.
struct Shard<'a> {
    rows: &'a Rows,
    features: usize,
    /// For each row, the log-odds that its label is true.
    margins: Vec<f64>,
}

impl<'a> Shard<'a> {
    fn new(rows: &'a Rows, features: usize, model: &[Tree]) -> Self {
        let mut shard = Self { margins: vec![0.0; rows.labels.len()], rows, features };
        for tree in model {
            shard.add(tree);
        }
        shard
    }

    fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.rows.values.chunks(self.features)
    }

    /// Adds the predictions of one more tree to the margins.
    fn add(&mut self, tree: &Tree) {
        for (margin, row) in self.margins.iter_mut().zip(self.rows.values.chunks(self.features)) {
            *margin += tree::predict(tree, row);
        }
    }

    fn labelled_margins(&self) -> impl Iterator<Item = (f64, bool)> {
        self.margins.iter().copied().zip(self.rows.labels.iter().copied())
    }

    /// Scores the model on the shards of all ranks.
    fn score(&self, comm: &Communicator) -> Result<Score> {
        let right = self.labelled_margins().filter(|&(margin, label)| (margin > 0.0) == label).count();
        let [right, rows] = comm.all_reduce_value([right, self.margins.len()], Op::Sum)?;
        Ok(Score { right, rows, auc: comm.roc_auc(&self.margins, &self.rows.labels, None)? })
    }
}

/// Grows `model` to `trees` trees, and calls `progress` with their number and the held-out score after each.
///
/// After a failure, the survivors call this again with their new communicator, and it carries on.
pub fn train(
    comm: &Communicator,
    table: &Table,
    model: &mut Vec<Tree>,
    trees: usize,
    mut progress: impl FnMut(usize, Score),
) -> Result<()> {
    comm.agree("the rows and trees", &(table.rows, trees))?;
    *model = longest_model(comm, model)?;
    let mut training = Shard::new(&table.training, table.features, model);
    let mut held_out = Shard::new(&table.held_out, table.features, model);
    let binned = BinnedRows::new(comm, &training)?;

    // Each row adds one term of at most 1. The fixed number of bits keeps the scale the same for any number of rows.
    let fixed = comm.fixed_point(1.0, training.margins.len())?.with_fraction_bits(tree::FRACTION_BITS)?;
    let reducer = HistogramReducer::new(comm)?;
    // Ranks on one host sum shared buffers without copying them. The deepest level has the most histograms.
    let most_nodes = 1 << (DEPTH - 1);
    let mut histograms = comm.alloc_shared(table.features * most_nodes * BINS)?;

    while model.len() < trees {
        let gradients = training.labelled_margins().map(|(margin, label)| tree::gradient(margin, label, fixed));
        let gradients = gradients.collect::<nccl_stub::Result<Vec<_>>>()?;
        let tree = grow(&reducer, &mut histograms, &training, &gradients, &binned)?;
        held_out.add(&tree);
        training.add(&tree);
        model.push(tree);
        progress(model.len(), held_out.score(comm)?);
    }
    Ok(())
}

/// Returns the longest of all ranks' models. After a failure the survivors may be a tree apart, and a replacement has
/// no trees at all.
fn longest_model(comm: &Communicator, own: &[Tree]) -> Result<Vec<Tree>> {
    let own_splits = own.concat();
    let own_bytes: &[u8] = bytemuck::cast_slice(&own_splits);
    let longest = comm
        .labelled("trees")
        .all_reduce_bytes(own_bytes, |left, right| if right.len() > left.len() { right } else { left })?;
    let splits: Vec<Split> = bytemuck::pod_collect_to_vec(&longest);
    Ok(splits.chunks(SPLITS_PER_TREE).map(Vec::from).collect())
}

/// This rank's training rows, with each value replaced by the number of its bin.
struct BinnedRows {
    /// For each feature, the values at which one bin ends and the next begins. They are the same on every rank.
    cuts: Vec<Vec<f64>>,
    /// The bins of one row after another.
    bins: Vec<u8>,
}

impl BinnedRows {
    /// Cuts each feature at its quantiles over all ranks' rows, so that the bins do not depend on the sharding.
    fn new(comm: &Communicator, shard: &Shard) -> Result<Self> {
        let columns = (0..shard.features).map(|feature| shard.rows().map(move |row| row[feature]));
        let fractions: Vec<f64> = (1..BINS).map(|bin| bin as f64 / BINS as f64).collect();
        let cuts = comm.column_quantiles(columns, &fractions, None)?;
        let mut bins = Vec::with_capacity(shard.rows.values.len());
        for row in shard.rows() {
            for (&value, cuts) in row.iter().zip(&cuts) {
                bins.push(cuts.partition_point(|&cut| cut <= f64::from(value)) as u8);
            }
        }
        Ok(Self { cuts, bins })
    }
}

/// Grows one tree, a level at a time. The ranks communicate once for each level, to sum its histograms.
fn grow(
    reducer: &HistogramReducer,
    histograms: &mut [Gradient],
    shard: &Shard,
    gradients: &[Gradient],
    binned: &BinnedRows,
) -> Result<Tree> {
    let mut tree = Tree::new();
    // Each row's node, counted from the left of the current level.
    let mut node_of_row = vec![0; gradients.len()];
    for depth in 0..DEPTH {
        let nodes = 1 << depth;
        let level = Level { binned, gradients, node_of_row: &node_of_row, nodes };
        let histograms = &mut histograms[..shard.features * nodes * BINS];
        reducer.sum(histograms, FEATURES_PER_TASK * nodes * BINS, |task, block| {
            level.build_histograms(task * FEATURES_PER_TASK, block);
        })?;
        let splits = level.best_splits(histograms);
        for (node, row) in node_of_row.iter_mut().zip(shard.rows()) {
            *node = 2 * *node + splits[*node].side(row);
        }
        tree.extend(splits);
    }
    Ok(tree)
}

/// One level of a growing tree. Its histograms lie end to end, by feature and within a feature by node.
struct Level<'a> {
    binned: &'a BinnedRows,
    gradients: &'a [Gradient],
    node_of_row: &'a [usize],
    nodes: usize,
}

impl Level<'_> {
    /// Fills `block` with this rank's histograms of up to [`FEATURES_PER_TASK`] features, from `first_feature` on.
    fn build_histograms(&self, first_feature: usize, block: &mut [Gradient]) {
        block.fill([0; 2]);
        let features = self.binned.cuts.len();
        let rows = self.binned.bins.chunks(features);
        for ((bins, &node), &gradient) in rows.zip(self.node_of_row).zip(self.gradients) {
            for (feature_in_block, &bin) in bins[first_feature..].iter().take(FEATURES_PER_TASK).enumerate() {
                let histogram = feature_in_block * self.nodes + node;
                let sums = &mut block[histogram * BINS + usize::from(bin)];
                *sums = tree::add(*sums, gradient);
            }
        }
    }

    /// The best split of each node, given the `histograms` of all ranks' rows.
    fn best_splits(&self, histograms: &[Gradient]) -> Vec<Split> {
        let mut splits = vec![Split::default(); self.nodes];
        for (index, histogram) in histograms.chunks(BINS).enumerate() {
            let feature = index / self.nodes;
            let node = index % self.nodes;
            splits[node] = splits[node].better(Split::best(feature, &self.binned.cuts[feature], histogram));
        }
        splits
    }
}
