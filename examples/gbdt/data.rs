//! The table to learn from. It is stored as one shard for each rank of the first join, and a rank loads only its own.

use nccl_stub::Communicator;

/// Rows with a label of true or false.
#[derive(Default)]
pub struct Rows {
    /// One row after another.
    pub values: Vec<f32>,
    pub labels: Vec<bool>,
}

/// The size of the whole table, and the rows of it that this rank has loaded.
pub struct Table {
    pub name: &'static str,
    /// The number of rows on all ranks together.
    pub rows: usize,
    pub features: usize,
    source: Source,
    shards: usize,
    /// The numbers of the shards that this rank has loaded.
    loaded: Vec<usize>,
    pub training: Rows,
    /// Every fifth row, which is kept out of the training to score the model.
    pub held_out: Rows,
}

#[derive(Clone, Copy)]
enum Source {
    /// Breast Cancer Wisconsin (Diagnostic), by Wolberg, Mangasarian, Street and Street, from the UCI Machine Learning
    /// Repository (CC BY 4.0), as smartcore ships it.
    BreastCancer,
    /// Random rows, each of which depends only on its number.
    Synthetic,
}

impl Table {
    /// Describes a table of `synthetic_rows` rows, or without those, the breast cancer data. No row is loaded yet.
    pub fn new(synthetic_rows: Option<usize>, shards: usize) -> Self {
        let breast_cancer = Self {
            name: "breast cancer (Wisconsin)",
            rows: 569,
            features: 30,
            source: Source::BreastCancer,
            shards,
            loaded: Vec::new(),
            training: Rows::default(),
            held_out: Rows::default(),
        };
        match synthetic_rows {
            Some(rows) => Self { name: "synthetic", rows, features: 16, source: Source::Synthetic, ..breast_cancer },
            None => breast_cancer,
        }
    }

    /// Loads the shards that this rank should have and lacks, and returns their numbers.
    ///
    /// A rank should have its own shard, and after a failure its part of the lost ranks' shards.
    pub fn load(&mut self, comm: &Communicator) -> Vec<usize> {
        let members = comm.original_ranks();
        let mut wanted: Vec<_> = (0..self.shards).filter(|&shard| owner(shard, &members) == comm.rank()).collect();
        // The rows do not say which shard they came from. So to give up one shard, a rank starts again from nothing.
        let has_unwanted_shard = self.loaded.iter().any(|shard| !wanted.contains(shard));
        if has_unwanted_shard {
            self.loaded.clear();
            self.training = Rows::default();
            self.held_out = Rows::default();
        }
        wanted.retain(|shard| !self.loaded.contains(shard));
        for &shard in &wanted {
            self.read(shard);
        }
        wanted
    }

    fn read(&mut self, shard: usize) {
        let file = match self.source {
            Source::BreastCancer => Some(smartcore::dataset::breast_cancer::load_dataset()),
            Source::Synthetic => None,
        };
        let first_row = self.rows * shard / self.shards;
        let end_row = self.rows * (shard + 1) / self.shards;
        for number in first_row..end_row {
            let Rows { values, labels } = if number % 5 == 4 { &mut self.held_out } else { &mut self.training };
            let cells = number * self.features..(number + 1) * self.features;
            if let Some(file) = &file {
                values.extend(&file.data[cells]);
                labels.push(file.target[number] == 1);
            } else {
                values.extend(cells.map(uniform));
                let row = &values[values.len() - self.features..];
                labels.push(synthetic_label(number, row));
            }
        }
        self.loaded.push(shard);
    }
}

/// The rank that should hold `shard`. `members` has the number that each present rank had in the first join.
fn owner(shard: usize, members: &[usize]) -> usize {
    match members.iter().position(|&member| member == shard) {
        Some(rank) => rank,
        // The shard's own rank is lost, and the survivors take such shards in turn.
        None => shard % members.len(),
    }
}

/// The label of the synthetic `row` with this `number`: an arbitrary function of five features, with some noise.
fn synthetic_label(number: usize, row: &[f32]) -> bool {
    let signal = row[0] + 2.0 * row[1] * row[2] + row[3].abs() - 0.5 + 0.5 * row[4];
    // The complement of the row's number is a seed that no cell uses.
    let noise = 0.25 * uniform(!number);
    signal + noise > 0.0
}

/// A number from -1 to 1 that depends only on `seed`.
fn uniform(seed: usize) -> f32 {
    let mut bits = seed as u64;
    for _ in 0..3 {
        bits = (bits ^ (bits >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
    // An `f32` holds the top 24 bits exactly. Divided by 2^23, they are from 0 to 2.
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}
