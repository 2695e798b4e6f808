//! Reused, aligned working memory.
#![allow(unsafe_code)]

use crate::memory::Span;

/// Enough for any vector register, for the element types of custom reducers, and for the rings.
pub const ALIGNMENT: usize = 128;

/// Memory that grows to the most that was asked of it, and is zero when fresh.
#[derive(Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// `len` aligned bytes. They stay where they are until more than ever before is asked for.
    #[inline]
    pub fn take(&mut self, len: usize) -> Span {
        if self.0.len() < len + ALIGNMENT {
            // Bytes, aligned by hand, come from `calloc` and cost no memory until they are touched.
            self.0 = vec![0; len + ALIGNMENT];
        }
        let start = self.0.as_mut_ptr();
        // SAFETY: the padding is less than the extra that was allocated, and owners keep a scratch alive
        // and at its size while they use its span.
        unsafe { Span::host(start.add(start.addr().wrapping_neg() % ALIGNMENT), len) }
    }
}
