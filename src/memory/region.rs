//! Memory that two ranks both hold, whether they are processes or threads.

use std::sync::{Arc, Mutex};

use super::{Scratch, SpanMut};
use crate::os::{Mapping, lock};

/// One rank's hold on shared memory, which starts as zeros and is [aligned](super::ALIGNMENT).
pub struct Region {
    start: *mut u8,
    len: usize,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the owner keeps the memory allocated on any thread. Spans of it stay on the thread that asked for them.
unsafe impl Send for Region {}

impl Region {
    /// This process's hold on memory that another process maps too.
    ///
    /// # Safety
    /// `mapping` has `len` bytes. Its holders keep to a protocol in which none uses a byte that another is writing.
    pub unsafe fn mapped(mapping: Mapping, len: usize) -> Self {
        debug_assert!(mapping.start().addr().is_multiple_of(super::ALIGNMENT));
        Self { start: mapping.start(), len, _owner: Arc::new(mapping) }
    }

    /// Two holds on the same `len` new bytes, for two threads.
    ///
    /// # Safety
    /// The two holders keep to a protocol in which neither uses a byte that the other is writing.
    pub unsafe fn pair(len: usize) -> [Self; 2] {
        // The mutex only makes the scratch `Sync`, so that either thread can be the one to free it.
        let owner = Arc::new(Mutex::new(Scratch::new(len)));
        let start = lock(&owner).span().as_mut_ptr();
        std::array::from_fn(|_| Self { start, len, _owner: owner.clone() })
    }

    /// Gives up the bytes from `offset` on, as a region of their own.
    pub fn split_off(&mut self, offset: usize) -> Self {
        assert!(offset <= self.len);
        let rest = Self { start: self.start.wrapping_add(offset), len: self.len - offset, _owner: self._owner.clone() };
        self.len = offset;
        rest
    }

    #[inline]
    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: the owner outlives the borrow, and the constructors' contracts keep the holders apart.
        unsafe { SpanMut::host(self.start, self.len) }
    }
}
