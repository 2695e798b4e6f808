//! Data-parallel boosting: each rank has some of the rows, and all grow the same trees.

use std::error::Error;

use nccl_stub::{Communicator, Op};

use super::data::{Rows, Table, share};
use super::histogram::Summer;
use super::sketch::{self, BINS};
use super::tree::{self, DEPTH, Gradient, Split, Tree};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// How many rows of all ranks the model labels rightly, and how many there are.
pub type Accuracy = [u64; 2];

/// This rank's rows, with what the model so far predicts for them.
struct Shard {
    rows: Rows,
    features: usize,
    margins: Vec<f64>,
}

impl Shard {
    fn new(rows: Rows, features: usize, model: &[Tree]) -> Self {
        let mut shard = Self { margins: vec![0.0; rows.labels.len()], rows, features };
        model.iter().for_each(|tree| shard.add(tree));
        shard
    }

    fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.rows.values.chunks(self.features)
    }

    fn add(&mut self, tree: &Tree) {
        for (margin, row) in self.margins.iter_mut().zip(self.rows.values.chunks(self.features)) {
            *margin += tree::predict(tree, row);
        }
    }

    fn labelled_margins(&self) -> impl Iterator<Item = (f64, bool)> {
        self.margins.iter().copied().zip(self.rows.labels.iter().copied())
    }

    fn accuracy(&self) -> Accuracy {
        let right = self.labelled_margins().filter(|&(margin, label)| (margin > 0.0) == label).count();
        [right as u64, self.margins.len() as u64]
    }
}

/// Grows `model` to `trees` trees, and calls `progress` with their number and the held-out accuracy after each.
///
/// After a failure, the survivors call this again with their new communicator, and it carries on.
pub fn train(
    comm: &Communicator,
    table: &Table,
    model: &mut Vec<Tree>,
    trees: usize,
    mut progress: impl FnMut(usize, Accuracy),
) -> Result<()> {
    // A failure can reach one survivor before the last step of a tree, and another after it.
    let mut common = [model.len() as u64];
    comm.all_reduce_in_place(&mut common, Op::Min)?;
    model.truncate(common[0] as usize);

    let features = table.features();
    let own_rows = table.load(share(table.rows(), comm.rank(), comm.ranks()));
    let [mut training, mut held_out] = own_rows.map(|rows| Shard::new(rows, features, model));

    let own_sketch = sketch::of(&training.rows.values, features);
    let cuts = sketch::cuts(&comm.all_reduce_bytes(&own_sketch, |left, right| sketch::merge(&left, &right))?, features);
    let cells = training.rows.values.iter().zip(cuts.iter().cycle());
    let bins: Vec<u8> = cells.map(|(value, cuts)| cuts.partition_point(|cut| cut <= value) as u8).collect();

    let summer = Summer::new(comm)?;
    while model.len() < trees {
        let tree = grow(comm, &summer, &training, &bins, &cuts)?;
        held_out.add(&tree);
        // The ranks add up their scores in the background, while each updates its training rows.
        let accuracy = comm.start_all_reduce(held_out.accuracy(), Op::Sum);
        training.add(&tree);
        model.push(tree);
        progress(model.len(), accuracy.wait()?);
    }
    Ok(())
}

fn grow(comm: &Communicator, summer: &Summer, shard: &Shard, bins: &[u8], cuts: &[Vec<f32>]) -> Result<Tree> {
    let gradients: Vec<_> = shard.labelled_margins().map(|(margin, label)| tree::gradient(margin, label)).collect();
    let features_of = |rank| share(shard.features, rank, comm.ranks());
    // Each row's node, counted from the left of the current level.
    let mut places = vec![0; gradients.len()];
    let mut tree = Tree::new();
    for nodes in (0..DEPTH).map(|level| 1 << level) {
        let mut histograms: Vec<Gradient> = vec![[0; 2]; shard.features * nodes * BINS];
        for ((bins, node), &gradient) in bins.chunks(shard.features).zip(&places).zip(&gradients) {
            for (feature, &bin) in bins.iter().enumerate() {
                let sums = &mut histograms[(feature * nodes + node) * BINS + usize::from(bin)];
                *sums = tree::add(*sums, gradient);
            }
        }

        // Each rank gets the totals for its share of the features, and searches only those.
        let counts: Vec<_> = (0..comm.ranks()).map(|rank| features_of(rank).len() * nodes * BINS * 2).collect();
        let totals = summer.sum_and_scatter(histograms.as_flattened(), &counts)?;
        let mut splits = vec![Split::default(); nodes];
        for (feature, totals) in features_of(comm.rank()).zip(totals.as_chunks().0.chunks(nodes * BINS)) {
            for (split, histogram) in splits.iter_mut().zip(totals.chunks(BINS)) {
                *split = split.better(Split::best(feature, &cuts[feature], histogram));
            }
        }
        // Operands come in rank order, so ties go to the first feature whatever the number of ranks.
        comm.all_reduce_in_place(&mut splits, |best: &mut [Split], next: &[Split]| {
            best.iter_mut().zip(next).for_each(|(best, next)| *best = best.better(*next));
        })?;

        for (node, row) in places.iter_mut().zip(shard.rows()) {
            *node = 2 * *node + splits[*node].side(row);
        }
        tree.extend(splits);
    }
    Ok(tree)
}
