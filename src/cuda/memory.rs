//! Device memory: allocating it and copying it.

use super::context::Context;
use super::driver::{Driver, call};
use crate::Result;
use crate::memory::{Span, SpanMut, Stream};

/// Starts a copy between device spans of one length, in the current context.
pub(crate) fn copy(to: SpanMut, from: Span, stream: Stream) -> Result<()> {
    assert!([*to, from].iter().all(|span| span.on_device() || span.is_empty()));
    // SAFETY: device spans last until their stream has run its work.
    unsafe { copy_with_host(to, from, stream) }
}

/// Like [`copy`], where either span may be on the host.
///
/// # Safety
/// Host memory stays allocated until the stream has run the copy.
pub(crate) unsafe fn copy_with_host(to: SpanMut, from: Span, stream: Stream) -> Result<()> {
    let driver = Driver::get()?;
    let len = to.len().min(from.len());
    if len == 0 || *to == from {
        return Ok(());
    }
    // SAFETY: spans are valid in the order of their operation's stream.
    unsafe { call!(driver, cuMemcpyAsync(to.address() as u64, from.address() as u64, len, stream.0)) }
}

/// Starts to set every byte of a device span to `value`, in the current context.
pub(crate) fn fill(span: SpanMut, value: u8, stream: Stream) -> Result<()> {
    debug_assert!(span.on_device());
    let driver = Driver::get()?;
    // SAFETY: device spans last until their stream has run its work.
    unsafe { call!(driver, cuMemsetD8Async(span.address() as u64, value, span.len(), stream.0)) }
}

/// Device memory of our own. Freeing it waits for the device, so drop it through [`release`](super::release).
pub(crate) struct DeviceMemory {
    context: Context,
    address: u64,
    len: usize,
}

impl DeviceMemory {
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        let mut address = 0;
        // SAFETY: the call writes an address to the local.
        unsafe { call!(context.driver, cuMemAlloc_v2(&mut address, len.max(1)))? };
        Ok(Self { context: context.clone(), address, len })
    }

    /// # Safety
    /// The span is not used by two streams at once.
    pub unsafe fn span(&self) -> SpanMut<'_> {
        // SAFETY: freeing the memory waits for the work that uses it. The rest is passed on to the caller.
        unsafe { SpanMut::device(self.address, self.len) }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the memory is ours, and the driver waits for the work that uses it.
            unsafe { (self.context.driver.cuMemFree_v2)(self.address) };
        }
    }
}
