//! Host memory that a GPU can reach by itself.

use std::cell::OnceCell;
use std::fs::File;
use std::io;

use super::context::Context;
use super::driver::call;
use crate::memory::SpanMut;
use crate::os::Pages;
use crate::{Error, Result};

/// Host memory that is page-locked at its first use. It is ours and not the driver's, so that it
/// stays valid whatever becomes of the context that locked it.
pub(crate) struct Pinned {
    /// The memory shares no page with other memory, which its owner might also lock.
    pages: Pages,
    locked_by: OnceCell<Context>,
}

impl Pinned {
    pub fn new(len: usize) -> Result<Self> {
        Self::of(Pages::new(len))
    }

    /// A mapping of its own of the shared memory in `file`.
    ///
    /// # Safety
    /// The memory is used only through this value's spans, and by the engine during a call on them.
    pub unsafe fn of_file(file: &File) -> Result<Self> {
        Self::of(Pages::shared(file))
    }

    fn of(pages: io::Result<Pages>) -> Result<Self> {
        let pages = pages.map_err(|cause| Error::system("allocate memory for staging", cause))?;
        Ok(Self { pages, locked_by: OnceCell::new() })
    }

    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: the memory outlives the borrow, and the constructors keep others from it.
        unsafe { SpanMut::host(self.pages.start(), self.pages.len()) }
    }

    /// Page-locks the memory, unless that has been done. `context` is current.
    pub fn pin(&self, context: &Context) -> Result<()> {
        const FOR_ALL_CONTEXTS_AND_MAPPED: u32 = 1 | 2;
        if self.locked_by.get().is_none() {
            let start = self.span().as_mut_ptr().cast();
            let len = self.span().len();
            // SAFETY: the memory stays allocated until `drop` has unlocked it.
            unsafe { call!(context.driver, cuMemHostRegister_v2(start, len, FOR_ALL_CONTEXTS_AND_MAPPED))? };
            self.locked_by.get_or_init(|| context.clone());
        }
        Ok(())
    }

    /// [Pins](Self::pin) the memory, and gives the address at which the device sees it.
    pub fn map(&self, context: &Context) -> Result<u64> {
        self.pin(context)?;
        let mut on_device = 0;
        // SAFETY: the memory is pinned, and the call writes an address to the local.
        unsafe { call!(context.driver, cuMemHostGetDevicePointer_v2(&mut on_device, self.pages.start().cast(), 0))? };
        Ok(on_device)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(context) = self.locked_by.get()
            && let Ok(_entered) = context.enter()
        {
            // SAFETY: `pin` locked this memory, and its copies have ended.
            unsafe { (context.driver.cuMemHostUnregister)(self.span().as_mut_ptr().cast()) };
        }
    }
}
