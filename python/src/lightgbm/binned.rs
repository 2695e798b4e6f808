//! A rank's binned rows, read from LightGBM's binary file of a `Dataset`, which is the only way that it gives them out.
//!
//! Features come in groups that share one column. A column stores 0 for a row whose features all have their most
//! frequent bin, and otherwise the bin of the one feature that does not, after an offset for that feature.

use std::ops::Range;

use super::split::Split;

const TOKEN: &[u8] = b"______LightGBM_Binary_File_Token______\n";
/// A feature in which this share of the rows has one bin is stored sparsely, if it has a column to itself.
const SPARSE_RATE: f64 = 0.7;

pub struct Binned {
    file: Vec<u8>,
    rows: usize,
    /// In the table's order. LightGBM drops the features that no split could use.
    features: Vec<Option<Feature>>,
    columns: Vec<Column>,
}

struct Feature {
    bins: usize,
    is_categorical: bool,
    missing_bin: Option<usize>,
    most_frequent_bin: usize,
    is_sparse: bool,
    column: usize,
    /// What the column stores for the lowest bin that it stores at all.
    offset: usize,
}

struct Column {
    /// Every stored value is below this.
    values: usize,
    layout: Layout,
}

enum Layout {
    /// Two rows to a byte, the even row in the low half.
    Nibbles(Range<usize>),
    Dense {
        bytes: Range<usize>,
        width: usize,
    },
    Sparse {
        rows: Vec<u32>,
        values: Vec<u32>,
    },
}

/// Where one split sends each row.
pub struct Sides<'a> {
    file: &'a [u8],
    layout: &'a Layout,
    /// Indexed by the value that the column stores for a row.
    goes_left: Vec<bool>,
}

impl Binned {
    /// `None` if the file does not have the layout that LightGBM 4 writes.
    pub fn parse(file: Vec<u8>) -> Option<Self> {
        let mut reader = Reader { file: &file, position: 0 };
        let token = reader.padded(TOKEN.len())?;
        if file[token] != *TOKEN {
            return None;
        }
        let mut header = reader.section()?;
        let rows = header.integer()?;
        let used_features = header.integer()?;
        let all_features = header.integer()?;
        // The label's position, and six settings of the binning.
        header.take(7 * 8)?;
        // For each of the table's features, its place among those in use.
        header.padded(4 * all_features)?;
        let groups = header.integer()?;
        let places = header.padded(4 * used_features)?;
        // Labels, weights and queries.
        reader.section()?;

        let mut columns = Vec::new();
        let mut used = Vec::new();
        for _ in 0..groups {
            used.extend(reader.section()?.group(rows, &mut columns)?);
        }
        if used.len() != used_features {
            return None;
        }
        let mut features: Vec<Option<Feature>> = (0..all_features).map(|_| None).collect();
        for (index, feature) in used.into_iter().enumerate() {
            let place = value_at(&file[places.clone()], 4, index);
            *features.get_mut(place)? = Some(feature);
        }
        Some(Self { file, rows, features, columns })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Where `split` sends each row, or `None` if it names a feature that has no bins.
    pub fn sides(&self, split: &Split) -> Option<Sides<'_>> {
        let feature = self.features.get(usize::try_from(split.feature).ok()?)?.as_ref()?;
        let column = &self.columns[feature.column];
        let mut goes_left = vec![feature.goes_left(feature.most_frequent_bin, split); column.values];
        for (index, bin) in feature.stored_bins().enumerate() {
            goes_left[feature.offset + index] = feature.goes_left(bin, split);
        }
        Some(Sides { file: &self.file, layout: &column.layout, goes_left })
    }
}

impl Feature {
    fn stored_bins(&self) -> Range<usize> {
        usize::from(self.most_frequent_bin == 0)..self.bins
    }

    fn goes_left(&self, bin: usize, split: &Split) -> bool {
        if self.is_categorical {
            split.categories.contains(&(bin as u32))
        } else if self.missing_bin == Some(bin) {
            split.is_missing_left
        } else {
            bin <= split.threshold as usize
        }
    }
}

impl Sides<'_> {
    /// Moves the ascending `rows` that go left ahead of the others, each side still ascending, and counts them.
    /// `spare` is at least as long as `rows`.
    pub fn partition(&self, rows: &mut [u32], spare: &mut [u32]) -> usize {
        debug_assert!(spare.len() >= rows.len());
        match self.layout {
            Layout::Nibbles(bytes) => {
                let bytes = &self.file[bytes.clone()];
                self.partition_by(rows, spare, |row| usize::from((bytes[row / 2] >> (4 * (row % 2))) & 0xf))
            }
            Layout::Dense { bytes, width: 1 } => {
                let bytes = &self.file[bytes.clone()];
                self.partition_by(rows, spare, |row| usize::from(bytes[row]))
            }
            Layout::Dense { bytes, width } => {
                let bytes = &self.file[bytes.clone()];
                self.partition_by(rows, spare, |row| value_at(bytes, *width, row))
            }
            Layout::Sparse { rows: stored_rows, values } => {
                let mut next = 0;
                self.partition_by(rows, spare, |row| {
                    next += count_below(&stored_rows[next..], row as u32);
                    if stored_rows.get(next) == Some(&(row as u32)) { values[next] as usize } else { 0 }
                })
            }
        }
    }

    #[inline]
    fn partition_by(&self, rows: &mut [u32], spare: &mut [u32], mut stored: impl FnMut(usize) -> usize) -> usize {
        let mut left = 0;
        for index in 0..rows.len() {
            let row = rows[index];
            // Writing to both sides spares a branch that could not be predicted.
            rows[left] = row;
            spare[index - left] = row;
            left += usize::from(self.goes_left[stored(row as usize)]);
        }
        let right = rows.len() - left;
        rows[left..].copy_from_slice(&spare[..right]);
        left
    }
}

/// How many of the ascending `rows` are below `row`, in a time that grows with the answer's logarithm.
fn count_below(rows: &[u32], row: u32) -> usize {
    let mut end = 1;
    while end < rows.len() && rows[end - 1] < row {
        end *= 2;
    }
    rows[..end.min(rows.len())].partition_point(|&each| each < row)
}

/// One of the unsigned integers in `bytes`, which are `width` bytes wide.
#[inline]
fn value_at(bytes: &[u8], width: usize, index: usize) -> usize {
    let at = &bytes[width * index..];
    match width {
        1 => usize::from(at[0]),
        2 => usize::from(u16::from_ne_bytes([at[0], at[1]])),
        _ => u32::from_ne_bytes([at[0], at[1], at[2], at[3]]) as usize,
    }
}

/// The bytes that a column gives each value.
fn width_for(values: usize) -> usize {
    match values {
        0..=0x100 => 1,
        0x101..=0x1_0000 => 2,
        _ => 4,
    }
}

/// Every read gives `None` past the end of `file`.
struct Reader<'a> {
    file: &'a [u8],
    position: usize,
}

impl Reader<'_> {
    fn take(&mut self, length: usize) -> Option<Range<usize>> {
        let range = self.position..self.position.checked_add(length)?;
        self.file.get(range.clone())?;
        self.position = range.end;
        Some(range)
    }

    /// Most fields are padded to a multiple of 8 bytes.
    fn padded(&mut self, length: usize) -> Option<Range<usize>> {
        let start = self.take(length.next_multiple_of(8))?.start;
        Some(start..start + length)
    }

    fn word(&mut self) -> Option<[u8; 8]> {
        let range = self.take(8)?;
        self.file[range].try_into().ok()
    }

    fn integer(&mut self) -> Option<usize> {
        Some(value_at(&self.word()?, 4, 0))
    }

    fn flag(&mut self) -> Option<bool> {
        Some(self.word()?[0] != 0)
    }

    /// A part of the file that starts with its length.
    fn section(&mut self) -> Option<Self> {
        let length = usize::try_from(u64::from_ne_bytes(self.word()?)).ok()?;
        let range = self.take(length)?;
        Some(Self { file: &self.file[..range.end], position: range.start })
    }

    /// A group's features. Adds its columns to `columns`.
    fn group(mut self, rows: usize, columns: &mut Vec<Column>) -> Option<Vec<Feature>> {
        let has_column_for_each = self.flag()?;
        // How such columns are laid out in histograms.
        self.flag()?;
        let is_sparse = self.flag()?;
        let count = self.integer()?;
        let mut features = (0..count).map(|_| self.feature()).collect::<Option<Vec<_>>>()?;
        if has_column_for_each {
            for feature in &mut features {
                feature.column = columns.len();
                columns.push(self.column(rows, 1 + feature.stored_bins().len(), feature.is_sparse)?);
            }
        } else {
            let mut values = 1;
            for feature in &mut features {
                feature.column = columns.len();
                feature.offset = values;
                values += feature.stored_bins().len();
            }
            columns.push(self.column(rows, values, is_sparse)?);
        }
        (self.position == self.file.len()).then_some(features)
    }

    fn feature(&mut self) -> Option<Feature> {
        let bins = self.integer()?;
        let missing_kind = self.integer()?;
        // Whether the feature is constant.
        self.flag()?;
        let sparse_rate = f64::from_ne_bytes(self.word()?);
        let is_categorical = self.integer()? == 1;
        // Its least and greatest values.
        self.take(2 * 8)?;
        let bin_of_zero = self.integer()?;
        let most_frequent_bin = self.integer()?;
        // Each bin's category or upper bound.
        self.take(bins * if is_categorical { 4 } else { 8 })?;
        let missing_bin = match missing_kind {
            0 => None,
            1 => Some(bin_of_zero),
            _ => Some(bins.checked_sub(1)?),
        };
        let is_sparse = sparse_rate >= SPARSE_RATE;
        Some(Feature { bins, is_categorical, missing_bin, most_frequent_bin, is_sparse, column: 0, offset: 1 })
    }

    fn column(&mut self, rows: usize, values: usize, is_sparse: bool) -> Option<Column> {
        let width = width_for(values);
        let layout = if is_sparse {
            self.sparse(width)?
        } else if values <= 16 {
            Layout::Nibbles(self.padded(rows.div_ceil(2))?)
        } else {
            Layout::Dense { bytes: self.padded(rows * width)?, width }
        };
        Some(Column { values, layout })
    }

    /// Each entry is a step of up to 255 rows and a value. Entries of 0 bridge longer gaps.
    fn sparse(&mut self, width: usize) -> Option<Layout> {
        let entries = self.integer()?;
        let steps = self.padded(entries + 1)?;
        let stored = self.padded(entries * width)?;
        let mut rows = Vec::with_capacity(entries);
        let mut values = Vec::with_capacity(entries);
        let mut row = 0;
        for (index, &step) in self.file[steps][..entries].iter().enumerate() {
            row += u32::from(step);
            let value = value_at(&self.file[stored.clone()], width, index);
            if value != 0 {
                rows.push(row);
                values.push(value as u32);
            }
        }
        Some(Layout::Sparse { rows, values })
    }
}
