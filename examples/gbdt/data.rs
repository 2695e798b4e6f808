//! The table to learn from. It is stored as one shard for each rank of the first join, and a rank loads only its own.

use nccl_stub::Communicator;

/// Rows with a label of true or false.
#[derive(Default)]
pub struct Rows {
    /// One row after another.
    pub values: Vec<f32>,
    pub labels: Vec<bool>,
}

pub struct Table {
    pub name: &'static str,
    pub rows: usize,
    pub features: usize,
    is_synthetic: bool,
    shards: usize,
    loaded: Vec<usize>,
    pub training: Rows,
    /// Every fifth row.
    pub held_out: Rows,
}

impl Table {
    /// With no `synthetic_rows` it is Breast Cancer Wisconsin (Diagnostic), by Wolberg, Mangasarian, Street and Street,
    /// from the UCI Machine Learning Repository (CC BY 4.0), as smartcore ships it.
    pub fn new(synthetic_rows: Option<usize>, shards: usize) -> Self {
        let (name, rows, features) =
            synthetic_rows.map_or(("breast cancer (Wisconsin)", 569, 30), |rows| ("synthetic", rows, 16));
        let [training, held_out] = Default::default();
        Self {
            name,
            rows,
            features,
            is_synthetic: synthetic_rows.is_some(),
            shards,
            loaded: vec![],
            training,
            held_out,
        }
    }

    /// Loads the shards that this rank lacks, and returns their numbers. It has its own, and a share of the lost ranks'.
    pub fn load(&mut self, comm: &Communicator) -> Vec<usize> {
        let members = comm.original_ranks();
        let owner = |shard: usize| members.iter().position(|&member| member == shard).unwrap_or(shard % members.len());
        let mut wanted = Vec::from_iter((0..self.shards).filter(|&shard| owner(shard) == comm.rank()));
        if !self.loaded.iter().all(|shard| wanted.contains(shard)) {
            *self = Self::new(self.is_synthetic.then_some(self.rows), self.shards);
        }
        wanted.retain(|shard| !self.loaded.contains(shard));
        wanted.iter().for_each(|&shard| self.read(shard));
        wanted
    }

    fn read(&mut self, shard: usize) {
        let file = (!self.is_synthetic).then(smartcore::dataset::breast_cancer::load_dataset);
        for number in self.rows * shard / self.shards..self.rows * (shard + 1) / self.shards {
            let Rows { values, labels } = if number % 5 == 4 { &mut self.held_out } else { &mut self.training };
            let cells = number * self.features..(number + 1) * self.features;
            if let Some(file) = &file {
                values.extend(&file.data[cells]);
                labels.push(file.target[number] == 1);
            } else {
                values.extend(cells.map(uniform));
                let row = &values[values.len() - self.features..];
                let signal = row[0] + 2.0 * row[1] * row[2] + row[3].abs() - 0.5 + 0.5 * row[4];
                labels.push(signal + 0.25 * uniform(!number) > 0.0);
            }
        }
        self.loaded.push(shard);
    }
}

/// A number from -1 to 1 that depends only on `seed`.
fn uniform(seed: usize) -> f32 {
    let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(seed as u64))) >> 40) as f32 / (1 << 23) as f32 - 1.0
}
