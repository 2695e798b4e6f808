//! Host memory that a GPU can reach by itself.

use std::cell::OnceCell;

use super::context::Context;
use super::driver::call;
use crate::Result;
use crate::memory::{Scratch, SpanMut};

/// Host memory that is page-locked at its first use. It is ours and not the driver's, so that it
/// stays valid whatever becomes of the context that locked it.
#[derive(Default)]
pub(super) struct Pinned {
    memory: Scratch,
    locked_by: OnceCell<Context>,
}

impl Pinned {
    pub fn new(len: usize) -> Self {
        // No page is shared with other memory, which its owner might also lock.
        const LARGEST_PAGE: usize = 64 << 10;
        Self { memory: Scratch::aligned(len.next_multiple_of(LARGEST_PAGE), LARGEST_PAGE), locked_by: OnceCell::new() }
    }

    pub fn span(&self) -> SpanMut<'_> {
        self.memory.span()
    }

    /// `context` is current.
    pub fn pin(&self, context: &Context) -> Result<()> {
        const FOR_ALL_CONTEXTS_AND_MAPPED: u32 = 1 | 2;
        if self.locked_by.get().is_none() {
            let (start, len) = (self.memory.span().as_mut_ptr().cast(), self.memory.span().len());
            // SAFETY: the memory stays allocated until `drop` has unlocked it.
            unsafe { call!(context.driver, cuMemHostRegister_v2(start, len, FOR_ALL_CONTEXTS_AND_MAPPED))? };
            self.locked_by.get_or_init(|| context.clone());
        }
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(context) = self.locked_by.get()
            && let Ok(_entered) = context.enter()
        {
            // SAFETY: `pin` locked this memory, and its copies have ended.
            unsafe { (context.driver.cuMemHostUnregister)(self.memory.span().as_mut_ptr().cast()) };
        }
    }
}
