//! Finds out whether a GPU can be used, and which one it is.

use std::ffi::{CStr, c_int, c_uint};

use super::driver::{Driver, call};
use crate::{Error, ErrorKind, Result};

const COMPUTE_CAPABILITY: [c_uint; 2] = [75, 76];

/// A GPU that the driver answers for.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    /// The newest CUDA that the driver supports, as major and minor.
    pub driver_version: (u32, u32),
    /// How many devices this process sees.
    pub device_count: usize,
    pub name: String,
    /// The same in every process, whatever `CUDA_VISIBLE_DEVICES` says.
    pub uuid: [u8; 16],
    /// Major and minor: (9, 0) is sm90.
    pub compute_capability: (u32, u32),
}

/// Whether the driver can be loaded. This does not initialise it.
pub(crate) fn has_driver() -> bool {
    Driver::get().is_ok()
}

/// Loads and initialises the driver, and describes a device. It makes no context.
/// The error, always `Unavailable`, is the reason why the device cannot be used.
pub(crate) fn probe(ordinal: usize) -> Result<Gpu> {
    describe(ordinal).map_err(|reason| Error::new(ErrorKind::Unavailable, reason))
}

fn describe(ordinal: usize) -> Result<Gpu> {
    let driver = Driver::get()?;
    let (device, device_count) = find(driver, ordinal)?;
    let (mut version, mut name, mut uuid, mut capability) = (0, [0_u8; 256], [0; 16], [0; 2]);
    // SAFETY: each pointer is to a local of the type and size that the call writes.
    unsafe {
        call!(driver, cuDriverGetVersion(&mut version))?;
        call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        call!(driver, cuDeviceGetUuid_v2(&mut uuid, device))?;
        for (value, attribute) in capability.iter_mut().zip(COMPUTE_CAPABILITY) {
            call!(driver, cuDeviceGetAttribute(value, attribute, device))?;
        }
    }
    Ok(Gpu {
        driver_version: (version as u32 / 1000, version as u32 % 1000 / 10),
        device_count,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid,
        compute_capability: (capability[0] as u32, capability[1] as u32),
    })
}

/// Initialises the driver, and gives its handle for a device and the number of devices.
pub(super) fn find(driver: &Driver, ordinal: usize) -> Result<(c_int, usize)> {
    let (mut count, mut device) = (0, 0);
    // SAFETY: each pointer is to a local of the type that the call writes.
    unsafe {
        call!(driver, cuInit(0))?;
        call!(driver, cuDeviceGetCount(&mut count))?;
        if ordinal >= count as usize {
            let reason = format_args!("there is no CUDA device {ordinal}: this process sees {count}");
            return Err(Error::new(ErrorKind::Unavailable, reason));
        }
        call!(driver, cuDeviceGet(&mut device, ordinal as c_int))?;
    }
    Ok((device, count as usize))
}
