//! The record in which a rank proposes a leaf's best split. Its fields lie end to end, with no padding.

const FEATURE: usize = 0;
const LEFT_COUNT: usize = 4;
const RIGHT_COUNT: usize = 8;
const GAIN: usize = 12;
const THRESHOLD: usize = 20;
// Each side's output and sums lie between.
const IS_MISSING_LEFT: usize = 88;
const CATEGORY_COUNT: usize = 90;
const CATEGORIES: usize = 94;

pub struct Split {
    /// The feature's position in the table, or -1 if the rank found no split.
    pub feature: i32,
    pub gain: f64,
    /// The highest bin that goes left.
    pub threshold: u32,
    pub is_missing_left: bool,
    /// The bins that go left, if the feature is categorical.
    pub categories: Vec<u32>,
}

impl Split {
    /// `None` if the record is too short for what it says.
    pub fn parse(record: &[u8]) -> Option<Self> {
        let count = u32::from_ne_bytes(field(record, CATEGORY_COUNT)?) as usize;
        let categories = (0..count).map(|index| field(record, CATEGORIES + 4 * index).map(u32::from_ne_bytes));
        Some(Self {
            feature: i32::from_ne_bytes(field(record, FEATURE)?),
            gain: f64::from_ne_bytes(field(record, GAIN)?),
            threshold: u32::from_ne_bytes(field(record, THRESHOLD)?),
            is_missing_left: record[IS_MISSING_LEFT] != 0,
            categories: categories.collect::<Option<_>>()?,
        })
    }

    /// LightGBM's order: by gain, and then the earlier feature.
    pub fn beats(&self, other: &Self) -> bool {
        if self.gain == other.gain {
            // As an unsigned number, -1 comes last.
            self.feature.cast_unsigned() < other.feature.cast_unsigned()
        } else {
            self.gain > other.gain
        }
    }
}

/// Replaces the numbers of rows on each side, in a record that [`Split::parse`] took.
pub fn set_counts(record: &mut [u8], left: i32, right: i32) {
    record[LEFT_COUNT..][..4].copy_from_slice(&left.to_ne_bytes());
    record[RIGHT_COUNT..][..4].copy_from_slice(&right.to_ne_bytes());
}

fn field<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}
