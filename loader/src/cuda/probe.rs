//! Finds out whether a GPU can be used, and which one it is.

use std::ffi::{CStr, c_int, c_uint};

use super::driver::{Code, Driver, SUCCESS};
use crate::Unavailable;

/// The driver's numbers for the attributes that give the major and the minor compute capability.
const COMPUTE_CAPABILITY: [c_uint; 2] = [75, 76];

/// A GPU that the driver answers for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// The newest CUDA that the driver supports, as major and minor.
    pub driver_version: (u32, u32),
    /// How many devices this process sees.
    pub device_count: usize,
    /// The model's name.
    pub name: String,
    /// The same in every process, whatever `CUDA_VISIBLE_DEVICES` says.
    pub uuid: [u8; 16],
    /// Major and minor: (9, 0) is sm90.
    pub compute_capability: (u32, u32),
}

/// Loads and initialises the driver, and describes a device. It makes no context.
pub fn probe(ordinal: usize) -> Result<Gpu, Unavailable> {
    let driver = Driver::get()?;
    let (device, device_count) = driver.find(ordinal)?;
    let mut version = 0;
    let mut name = [0_u8; 256];
    let mut uuid = [0; 16];
    let mut capability = [0; 2];
    // SAFETY: each pointer is to a local of the type and size that the call writes.
    unsafe {
        driver.require("cuDriverGetVersion", (driver.cuDriverGetVersion)(&mut version))?;
        // The last byte stays zero, so the name always ends.
        let capacity = name.len() as c_int - 1;
        driver.require("cuDeviceGetName", (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), capacity, device))?;
        driver.require("cuDeviceGetUuid_v2", (driver.cuDeviceGetUuid_v2)(&mut uuid, device))?;
        for (value, attribute) in capability.iter_mut().zip(COMPUTE_CAPABILITY) {
            driver.require("cuDeviceGetAttribute", (driver.cuDeviceGetAttribute)(value, attribute, device))?;
        }
    }
    Ok(Gpu {
        // The driver encodes its version as 1000 * major + 10 * minor.
        driver_version: (version as u32 / 1000, version as u32 % 1000 / 10),
        device_count,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid,
        compute_capability: (capability[0] as u32, capability[1] as u32),
    })
}

impl Driver {
    /// Initialises the driver, and gives its handle for a device and the number of devices.
    pub fn find(&self, ordinal: usize) -> Result<(c_int, usize), Unavailable> {
        let mut count = 0;
        let mut device = 0;
        // SAFETY: each pointer is to a local of the type that the call writes.
        unsafe {
            self.require("cuInit", (self.cuInit)(0))?;
            self.require("cuDeviceGetCount", (self.cuDeviceGetCount)(&mut count))?;
            if ordinal >= count as usize {
                return Err(Unavailable(format!("there is no CUDA device {ordinal}: this process sees {count}")));
            }
            self.require("cuDeviceGet", (self.cuDeviceGet)(&mut device, ordinal as c_int))?;
        }
        Ok((device, count as usize))
    }

    fn require(&self, function: &str, code: Code) -> Result<(), Unavailable> {
        if code == SUCCESS { Ok(()) } else { Err(Unavailable(self.describe_failure(function, code))) }
    }
}
