//! The loader's table of the driver's entry points, with its result codes as errors.

use std::ops::Deref;

use nccl_stub_loader::cuda::driver::Driver as EntryPoints;
pub(super) use nccl_stub_loader::cuda::driver::{BatchMemOp, Code, Handle, SUCCESS};
use nccl_stub_loader::{Unavailable, cuda::Gpu};
use once_cell::sync::OnceCell;

use crate::{Error, ErrorKind, Result};

pub(super) const INVALID_CONTEXT: Code = 201;
pub(super) const NOT_READY: Code = 600;
pub(super) const CAPTURE_IMPLICIT: Code = 906;

/// Calls an entry point, and makes a failure an error that names it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(super) use call;

/// The loaded CUDA driver.
pub(super) struct Driver(EntryPoints);

static DRIVER: OnceCell<Driver> = OnceCell::new();

impl Driver {
    /// Loads the driver if need be. This does not initialise it.
    #[inline]
    pub fn get() -> Result<&'static Self> {
        DRIVER.get_or_try_init(|| EntryPoints::get().map(|table| Self(*table)).map_err(unavailable))
    }

    /// The driver, if something has loaded it into this process.
    #[inline(always)]
    pub fn if_loaded() -> Option<&'static Self> {
        if DRIVER.get().is_none() && !EntryPoints::is_loaded() {
            return None;
        }
        Self::get().ok()
    }

    /// Makes an error of the `code` that `function` returned, unless that is success.
    #[inline]
    pub fn check(&self, function: &str, code: Code) -> Result<()> {
        if code == SUCCESS { Ok(()) } else { Err(Error::new(ErrorKind::Cuda, self.describe_failure(function, code))) }
    }

    /// Whether the answer to a query means that the work has finished.
    #[inline]
    pub fn is_ready(&self, function: &str, code: Code) -> Result<bool> {
        if code == NOT_READY {
            return Ok(false);
        }
        self.check(function, code)?;
        Ok(true)
    }
}

impl Deref for Driver {
    type Target = EntryPoints;

    #[inline]
    fn deref(&self) -> &EntryPoints {
        &self.0
    }
}

pub(super) fn unavailable(reason: Unavailable) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

/// Whether the driver can be loaded. This does not initialise it.
pub(crate) fn has_driver() -> bool {
    Driver::get().is_ok()
}

/// Loads and initialises the driver, and describes a device. It makes no context.
/// The error, always `Unavailable`, is the reason why the device cannot be used.
pub(crate) fn probe(ordinal: usize) -> Result<Gpu> {
    nccl_stub_loader::cuda::probe(ordinal).map_err(unavailable)
}
