//! Tells device memory from host memory.

use std::ffi::{c_int, c_uint, c_void};

use super::driver::{Driver, SUCCESS};
use crate::memory::Span;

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

    /// Whether the process has loaded the driver, and so may come to have device buffers.
    pub fn has_driver(self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn place(self, address: usize) -> Place {
        self.0.map_or(Place::Host, |driver| locate(driver, address).0)
    }
}

/// Whether `address` is in device memory that was mapped with the driver's virtual memory calls, as NCCL's windows
/// need. Those are the only device allocations that the older kind of IPC cannot share.
pub(crate) fn is_mapped_device_memory(address: usize) -> bool {
    const IS_LEGACY_IPC_CAPABLE: c_uint = 10;
    let Some(driver) = Driver::if_loaded() else { return false };
    let mut is_legacy: c_uint = 0;
    let mut value = (&raw mut is_legacy).cast::<c_void>();
    // SAFETY: the value has room for the attribute, which stays 0 if the call fails. The address is only looked up.
    unsafe { (driver.cuPointerGetAttributes)(1, &IS_LEGACY_IPC_CAPABLE, &mut value, address as u64) };
    is_legacy == 0 && locate(driver, address).0 == Place::Device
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
