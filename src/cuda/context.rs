//! CUDA contexts, entered so that the thread's own is left as it was found.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::Arc;

use super::driver::{Driver, Handle, SUCCESS, call, unavailable};
use super::place;
use crate::Result;
use crate::memory::{Span, Stream};

/// A context. A primary one is kept alive by this value; any other is its owner's to keep.
#[derive(Clone)]
pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) handle: Handle,
    retained: Option<Arc<Retained>>,
}

/// One count on a device's primary context, which the driver keeps alive while it has any.
struct Retained {
    driver: &'static Driver,
    device: c_int,
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: this undoes the one retain that made the value.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

/// Keeps a context current on this thread.
#[must_use]
pub(crate) struct Entered {
    /// `None` if the context was current already, so that there is nothing to undo.
    pushed: Option<&'static Driver>,
    not_send: PhantomData<*const ()>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(driver) = self.pushed {
            // SAFETY: this undoes the push that made the value, on the same thread.
            unsafe { (driver.cuCtxPopCurrent_v2)(&mut 0) };
        }
    }
}

impl Context {
    /// A device's primary context, which the CUDA runtime and NCCL use.
    pub fn primary(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let (device, _) = driver.find(ordinal).map_err(unavailable)?;
        let mut handle = 0;
        // SAFETY: the call writes a handle to the local.
        unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))? };
        Ok(Self { driver, handle, retained: Some(Arc::new(Retained { driver, device })) })
    }

    /// The context in which `stream` works on `buffer`. `known` is reused if it is the one.
    ///
    /// A default stream belongs to whichever context is current. On a thread that has none, or one
    /// of another device, it is taken to be that of the buffer's device.
    pub fn of_stream(stream: Stream, buffer: Span, known: Option<&Self>) -> Result<Self> {
        let driver = Driver::get()?;
        if stream.is_default()
            && let Some(device) = place::device_of(driver, buffer)
            && Some(device) != current_device()
        {
            return Self::primary(device);
        }
        let mut handle = 0;
        // SAFETY: the stream is the caller's to vouch for, and the call writes a handle to the local.
        unsafe { call!(driver, cuStreamGetCtx(stream.0, &mut handle))? };
        if let Some(known) = known.filter(|known| known.handle == handle) {
            return Ok(known.clone());
        }
        let borrowed = Self { driver, handle, retained: None };
        let _entered = borrowed.enter()?;
        // Nearly always it is the primary one, which can be kept alive for as long as it is needed.
        let primary = current_device().and_then(|device| Self::primary(device).ok());
        Ok(primary.filter(|primary| *primary == borrowed).unwrap_or(borrowed))
    }

    pub fn is_primary(&self) -> bool {
        self.retained.is_some()
    }

    /// What tells this context's GPU from every other.
    pub fn gpu_uuid(&self) -> Result<[u8; 16]> {
        let _entered = self.enter()?;
        let mut device = 0;
        let mut uuid = [0; 16];
        // SAFETY: each call writes to a local.
        unsafe {
            call!(self.driver, cuCtxGetDevice(&mut device))?;
            call!(self.driver, cuDeviceGetUuid_v2(&mut uuid, device))?;
        }
        Ok(uuid)
    }

    /// Makes this the thread's context until the guard is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Entered> {
        let driver = self.driver;
        let mut current = 0;
        // SAFETY: the call writes a handle to the local.
        unsafe { call!(driver, cuCtxGetCurrent(&mut current))? };
        if current == self.handle {
            return Ok(Entered { pushed: None, not_send: PhantomData });
        }
        // SAFETY: the context is live.
        unsafe { call!(driver, cuCtxPushCurrent_v2(self.handle))? };
        Ok(Entered { pushed: Some(driver), not_send: PhantomData })
    }
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

/// The device of this thread's context, if it has one. This never loads the driver.
pub(crate) fn current_device() -> Option<usize> {
    let driver = Driver::if_loaded()?;
    let mut device = 0;
    // SAFETY: the call writes a device, which is its ordinal, to the local.
    let code = unsafe { (driver.cuCtxGetDevice)(&mut device) };
    if code == SUCCESS { Some(device as usize) } else { None }
}
