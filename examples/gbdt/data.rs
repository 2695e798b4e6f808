//! The table to learn from, of which each rank loads its own rows.

use std::ops::Range;

/// Rows with a label of true or false.
#[derive(Default)]
pub struct Rows {
    /// One row after another.
    pub values: Vec<f32>,
    pub labels: Vec<bool>,
}

pub enum Table {
    /// Breast Cancer Wisconsin (Diagnostic), by Wolberg, Mangasarian, Street and Street, from the UCI Machine
    /// Learning Repository (CC BY 4.0), as smartcore ships it.
    BreastCancer(smartcore::dataset::Dataset<f32, u32>),
    /// Each row is a function of its number, so any rank can make any row.
    Synthetic { rows: usize },
}

impl Table {
    pub fn new(synthetic_rows: Option<usize>) -> Self {
        match synthetic_rows {
            Some(rows) => Self::Synthetic { rows },
            None => Self::BreastCancer(smartcore::dataset::breast_cancer::load_dataset()),
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::BreastCancer(_) => "breast cancer (Wisconsin)",
            Self::Synthetic { .. } => "synthetic",
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::BreastCancer(data) => data.num_samples,
            Self::Synthetic { rows } => *rows,
        }
    }

    pub fn features(&self) -> usize {
        match self {
            Self::BreastCancer(data) => data.num_features,
            Self::Synthetic { .. } => 16,
        }
    }

    /// Loads some rows, as those to train on and those held out: every fifth.
    pub fn load(&self, numbers: Range<usize>) -> [Rows; 2] {
        let (mut parts, features) = (<[Rows; 2]>::default(), self.features());
        for number in numbers {
            let Rows { values, labels } = &mut parts[usize::from(number % 5 == 4)];
            let cells = number * features..(number + 1) * features;
            match self {
                Self::BreastCancer(data) => {
                    values.extend(&data.data[cells]);
                    labels.push(data.target[number] == 1);
                }
                Self::Synthetic { .. } => {
                    values.extend(cells.map(uniform));
                    let row = &values[values.len() - features..];
                    let signal = row[0] + 2.0 * row[1] * row[2] + row[3].abs() - 0.5 + 0.5 * row[4];
                    labels.push(signal + 0.25 * uniform(!number) > 0.0);
                }
            }
        }
        parts
    }
}

/// The part of `0..total` that falls to `rank`. It may be empty.
pub fn share(total: usize, rank: usize, ranks: usize) -> Range<usize> {
    total * rank / ranks..total * (rank + 1) / ranks
}

/// A number from -1 to 1 that depends only on `seed`.
fn uniform(seed: usize) -> f32 {
    let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(seed as u64))) >> 40) as f32 / (1 << 23) as f32 - 1.0
}
