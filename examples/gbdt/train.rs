//! Data-parallel boosting: each rank has some of the rows, and all grow the same trees.

use std::error::Error;

use nccl_stub::{Communicator, Op, bytemuck};

use super::data::{Rows, Table};
use super::histogram::Summer;
use super::tree::{self, DEPTH, Gradient, Split, Tree};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// How many features' histograms a thread builds in one pass over the rows.
const FEATURES_PER_TASK: usize = 4;

const BINS: usize = 64;

/// How well the model does on all ranks' held-out rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    pub right: usize,
    pub rows: usize,
    pub auc: f64,
}

/// This rank's rows, with what the model so far predicts for them.
struct Shard<'a> {
    rows: &'a Rows,
    features: usize,
    margins: Vec<f64>,
}

impl<'a> Shard<'a> {
    fn new(rows: &'a Rows, features: usize, model: &[Tree]) -> Self {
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
    // Survivors may be a tree apart, and a replacement has none, so all take the longest model.
    let longer = |left: Vec<u8>, right: Vec<u8>| if right.len() > left.len() { right } else { left };
    let longest = comm.labelled("trees").all_reduce_bytes(bytemuck::cast_slice::<_, u8>(&model.concat()), longer)?;
    *model = bytemuck::pod_collect_to_vec::<_, Split>(&longest).chunks((1 << DEPTH) - 1).map(Vec::from).collect();

    let features = table.features;
    let [mut training, mut held_out] = [&table.training, &table.held_out].map(|rows| Shard::new(rows, features, model));

    let columns = (0..features).map(|feature| training.rows().map(move |row| row[feature]));
    let fractions = Vec::from_iter((1..BINS).map(|bin| bin as f64 / BINS as f64));
    let cuts = comm.column_quantiles(columns, &fractions, None)?;
    let cells = training.rows.values.iter().zip(cuts.iter().cycle());
    let bins: Vec<u8> = cells.map(|(&value, cuts)| cuts.partition_point(|&cut| cut <= value.into()) as u8).collect();

    let fixed = comm.fixed_point(1.0, training.margins.len())?.with_fraction_bits(tree::FRACTION_BITS)?;
    let (summer, mut histograms) = (Summer::new(comm)?, comm.alloc_shared((features * BINS) << (DEPTH - 1))?);
    while model.len() < trees {
        let gradients = training.labelled_margins().map(|(margin, label)| tree::gradient(margin, label, fixed));
        let gradients = gradients.collect::<nccl_stub::Result<Vec<_>>>()?;
        let tree = grow(&summer, &mut histograms, &training, &gradients, &bins, &cuts)?;
        held_out.add(&tree);
        training.add(&tree);
        model.push(tree);
        progress(model.len(), held_out.score(comm)?);
    }
    Ok(())
}

fn grow(
    summer: &Summer,
    histograms: &mut [Gradient],
    shard: &Shard,
    gradients: &[Gradient],
    bins: &[u8],
    cuts: &[Vec<f64>],
) -> Result<Tree> {
    // Each row's node, counted from the left of the current level.
    let (mut places, mut tree) = (vec![0; gradients.len()], Tree::new());
    for nodes in (0..DEPTH).map(|level| 1 << level) {
        let histograms = &mut histograms[..shard.features * nodes * BINS];
        summer.sum(histograms, FEATURES_PER_TASK * nodes * BINS, |task, block| {
            block.fill([0; 2]);
            for ((bins, node), &gradient) in bins.chunks(shard.features).zip(&places).zip(gradients) {
                for (feature, &bin) in bins[task * FEATURES_PER_TASK..].iter().take(FEATURES_PER_TASK).enumerate() {
                    let sums = &mut block[(feature * nodes + node) * BINS + usize::from(bin)];
                    *sums = tree::add(*sums, gradient);
                }
            }
        })?;
        let mut splits = vec![Split::default(); nodes];
        for (index, histogram) in histograms.chunks(BINS).enumerate() {
            let (feature, node) = (index / nodes, index % nodes);
            splits[node] = splits[node].better(Split::best(feature, &cuts[feature], histogram));
        }
        for (node, row) in places.iter_mut().zip(shard.rows()) {
            *node = 2 * *node + splits[*node].side(row);
        }
        tree.extend(splits);
    }
    Ok(tree)
}
