//! Data-parallel boosting: each rank has some of the rows, and all grow the same trees.

use std::error::Error;

use nccl_stub::{Communicator, Op, bytemuck};

use super::data::{Rows, Table, share};
use super::histogram::Summer;
use super::sketch::{self, BINS};
use super::tree::{self, DEPTH, Gradient, Split, Tree};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// How many features' histograms a thread builds in one pass over the rows.
const FEATURES_PER_TASK: usize = 4;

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
    // Survivors may be a tree apart, and a replacement has none, so all take the longest model.
    let longer = |left: Vec<u8>, right: Vec<u8>| if right.len() > left.len() { right } else { left };
    let longest = comm.labelled("trees").all_reduce_bytes(bytemuck::cast_slice::<_, u8>(&model.concat()), longer)?;
    *model = bytemuck::pod_collect_to_vec::<_, Split>(&longest).chunks((1 << DEPTH) - 1).map(Vec::from).collect();

    let features = table.features();
    let own_rows = table.load(share(table.rows(), comm.rank(), comm.ranks()));
    let [mut training, mut held_out] = own_rows.map(|rows| Shard::new(rows, features, model));

    let own_sketch = sketch::of(&training.rows.values, features);
    let cuts = sketch::cuts(&comm.labelled("sketch").all_reduce_object(&own_sketch, sketch::merge)?, features);
    let cells = training.rows.values.iter().zip(cuts.iter().cycle());
    let bins: Vec<u8> = cells.map(|(value, cuts)| cuts.partition_point(|cut| cut <= value) as u8).collect();

    let fixed = comm.fixed_point(1.0, training.margins.len())?.with_fraction_bits(tree::FRACTION_BITS)?;
    let (summer, mut histograms) = (Summer::new(comm)?, comm.alloc_shared((features * BINS) << (DEPTH - 1))?);
    while model.len() < trees {
        let gradients = training.labelled_margins().map(|(margin, label)| tree::gradient(margin, label, fixed));
        let gradients = gradients.collect::<nccl_stub::Result<Vec<_>>>()?;
        let tree = grow(&summer, &mut histograms, &training, &gradients, &bins, &cuts)?;
        held_out.add(&tree);
        // The ranks add up their scores in the background, while each updates its training rows.
        let accuracy = comm.labelled("accuracy").start_all_reduce(held_out.accuracy(), Op::Sum);
        training.add(&tree);
        model.push(tree);
        progress(model.len(), accuracy.wait()?);
    }
    Ok(())
}

fn grow(
    summer: &Summer,
    histograms: &mut [Gradient],
    shard: &Shard,
    gradients: &[Gradient],
    bins: &[u8],
    cuts: &[Vec<f32>],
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
