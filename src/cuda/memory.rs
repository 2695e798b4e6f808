//! Device memory: telling it from host memory, allocating it and copying it.

use std::ffi::{c_int, c_uint, c_void};

use super::Context;
use super::driver::{Driver, SUCCESS, call};
use crate::Result;
use crate::memory::{Span, SpanMut, Stream};

/// Where a pointer leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Host memory that CUDA does not know.
    Host,
    /// Page-locked host memory, which work on a stream may still be reading or writing.
    Pinned,
    /// Device or managed memory.
    Device,
}

/// Tells where pointers lead. Make one for each call: the process may load the driver at any time.
#[derive(Clone, Copy)]
pub(crate) struct Locator(Option<&'static Driver>);

impl Locator {
    /// This never loads or initialises the driver.
    #[inline]
    pub fn new() -> Self {
        Self(Driver::if_loaded())
    }

    #[inline]
    pub fn place(self, address: usize) -> Place {
        self.0.map_or(Place::Host, |driver| locate(driver, address).0)
    }
}

/// The device that holds `buffer`, if one does.
pub(super) fn device_of(driver: &Driver, buffer: Span) -> Option<usize> {
    let (place, device) = locate(driver, buffer.address());
    usize::try_from(device).ok().filter(|_| place != Place::Host)
}

fn locate(driver: &Driver, address: usize) -> (Place, c_int) {
    const MEMORY_TYPE_AND_DEVICE: [c_uint; 2] = [2, 9];
    let (mut memory_type, mut device): (c_uint, c_int) = (0, -1);
    let mut values: [*mut c_void; 2] = [(&raw mut memory_type).cast(), (&raw mut device).cast()];
    // SAFETY: each value has its attribute's type. The address is only looked up.
    let code = unsafe {
        (driver.cuPointerGetAttributes)(2, MEMORY_TYPE_AND_DEVICE.as_ptr(), values.as_mut_ptr(), address as u64)
    };
    // A driver that nobody has initialised fails, and it has handed out no memory.
    let place = match (code, memory_type) {
        (SUCCESS, 1) => Place::Pinned,
        (SUCCESS, 2..) => Place::Device,
        _ => Place::Host,
    };
    (place, device)
}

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
    let (driver, len) = (Driver::get()?, to.len().min(from.len()));
    if len == 0 || *to == from {
        return Ok(());
    }
    let [to, from] = [*to, from].map(|span| span.address() as u64);
    // SAFETY: spans are valid in the order of their operation's stream.
    unsafe { call!(driver, cuMemcpyAsync(to, from, len, stream.0)) }
}

/// Device memory of our own. Freeing it waits for the device, so drop it through [`release`](super::release).
pub(crate) struct DeviceMemory {
    context: Context,
    address: u64,
    len: usize,
}

impl DeviceMemory {
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let (_entered, mut address) = (context.enter()?, 0);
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
