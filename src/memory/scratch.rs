//! Reused, aligned working memory.

use std::cell::{Cell, OnceCell};

use super::SpanMut;

/// The alignment of scratch, which is enough for any vector register, for the element types of custom reducers, and for
/// the rings.
pub const ALIGNMENT: usize = 128;

/// Zeroed memory of a fixed size, which is allocated at its first use and then never moves.
#[derive(Default)]
pub struct Scratch {
    len: usize,
    alignment: usize,
    /// `alignment` more bytes than `len`, so that an aligned span of `len` fits in them.
    cells: OnceCell<Vec<Cell<u8>>>,
}

impl Scratch {
    pub fn new(len: usize) -> Self {
        Self::aligned(len, ALIGNMENT)
    }

    /// `alignment` is a power of two.
    pub fn aligned(len: usize, alignment: usize) -> Self {
        debug_assert!(alignment.is_power_of_two());
        Self { len, alignment, cells: OnceCell::new() }
    }

    /// All of the memory.
    #[inline]
    pub fn span(&self) -> SpanMut<'_> {
        // Bytes, aligned by hand, come from `calloc` and cost no memory until they are touched.
        let cells = SpanMut::of_cells(self.cells.get_or_init(|| bytemuck::zeroed_vec(self.len + self.alignment)));
        // The default scratch is empty and has an alignment of 0, hence the wrapping subtraction.
        let to_aligned = cells.address().wrapping_neg() & self.alignment.wrapping_sub(1);
        cells.part(to_aligned, self.len)
    }

    /// The first `len` bytes. Scratch is made for the most that its owner needs.
    #[inline]
    pub fn take(&self, len: usize) -> SpanMut<'_> {
        assert!(len <= self.len);
        if len == 0 { SpanMut::EMPTY } else { self.span().part(0, len) }
    }
}
