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
        match self.0 {
            Some(driver) => locate(driver, address).place,
            None => Place::Host,
        }
    }
}

/// Whether `address` is in device memory that was mapped with the driver's virtual memory calls, as NCCL's windows
/// need. Those are the only device allocations that the older kind of IPC cannot share.
pub(crate) fn is_mapped_device_memory(address: usize) -> bool {
    const IS_LEGACY_IPC_CAPABLE: c_uint = 10;
    let Some(driver) = Driver::if_loaded() else { return false };
    let mut is_legacy: c_uint = 0;
    let mut value = (&raw mut is_legacy).cast::<c_void>();
    // SAFETY: the value is large enough for the attribute, which stays 0 if the call fails. The address is only looked
    // up.
    unsafe { (driver.cuPointerGetAttributes)(1, &IS_LEGACY_IPC_CAPABLE, &mut value, address as u64) };
    is_legacy == 0 && locate(driver, address).place == Place::Device
}

/// The device that holds `buffer`, if one does.
pub(super) fn device_of(driver: &Driver, buffer: Span) -> Option<usize> {
    let PointerFacts { place, device } = locate(driver, buffer.address());
    if place == Place::Host { None } else { usize::try_from(device).ok() }
}

/// What the driver knows of an address.
struct PointerFacts {
    place: Place,
    /// The ordinal of the device that the memory was allocated or registered for, or a negative number.
    device: c_int,
}

fn locate(driver: &Driver, address: usize) -> PointerFacts {
    const MEMORY_TYPE_AND_DEVICE: [c_uint; 2] = [2, 9];
    const HOST_MEMORY: c_uint = 1;
    /// The types above this one are also of memory on a device.
    const DEVICE_MEMORY: c_uint = 2;
    let mut memory_type: c_uint = 0;
    let mut device: c_int = -1;
    let mut values: [*mut c_void; 2] = [(&raw mut memory_type).cast(), (&raw mut device).cast()];
    // SAFETY: each value has its attribute's type. The address is only looked up.
    let code = unsafe {
        (driver.cuPointerGetAttributes)(2, MEMORY_TYPE_AND_DEVICE.as_ptr(), values.as_mut_ptr(), address as u64)
    };
    // A driver that nobody has initialised fails, and it has handed out no memory.
    let place = match (code, memory_type) {
        (SUCCESS, HOST_MEMORY) => Place::Pinned,
        (SUCCESS, DEVICE_MEMORY..) => Place::Device,
        _ => Place::Host,
    };
    PointerFacts { place, device }
}
