//! One build's communicator as another build reaches it: a table of C functions.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, slice};

use crate::engine::Control;
use crate::error::WireError;
use crate::os::lock;
use crate::{Error, ErrorKind};

/// A counted reference to a communicator of any build with the same [protocol](super::PROTOCOL).
#[repr(C)]
pub struct Port {
    context: *const c_void,
    functions: &'static PortFunctions,
}

/// What can be done with a port. Another build reads this table, so its layout is part of the protocol.
///
/// Each function takes the port's context first. The functions are in the library that made the port, and stay valid
/// because CPython never unloads a library.
#[repr(C)]
struct PortFunctions {
    retain: unsafe extern "C" fn(*const c_void),
    release: unsafe extern "C" fn(*const c_void),
    /// Takes a [`WireError`] as MessagePack.
    fail: unsafe extern "C" fn(*const c_void, *const u8, usize),
    pass_failure_to: unsafe extern "C" fn(*const c_void, &Port),
    close: unsafe extern "C" fn(*const c_void),
    has_failed: unsafe extern "C" fn(*const c_void) -> bool,
    is_interrupted: unsafe extern "C" fn(*const c_void) -> bool,
}

/// What a port of this build points to.
struct PortContext {
    control: Weak<Control>,
    /// The value that keeps a guest's communicator open, until the port is closed.
    owned: Mutex<Option<Arc<dyn Send + Sync>>>,
}

// SAFETY: in every build, the context is an `Arc` of a type that is `Send` and `Sync`.
unsafe impl Send for Port {}
// SAFETY: as for `Send`.
unsafe impl Sync for Port {}

impl Port {
    /// The name of a Python capsule that holds a port.
    pub const CAPSULE: &CStr = c"nccl_stub.port.1";

    /// Makes a port that reaches a communicator but does not keep it open.
    pub(super) fn to_host(control: &Arc<Control>) -> Self {
        Self::owning(control, Arc::new(()))
    }

    /// Makes a port that keeps `owned` alive until the port is closed, or its last copy is dropped.
    pub(super) fn owning(control: &Arc<Control>, owned: Arc<dyn Send + Sync>) -> Self {
        let context = Arc::new(PortContext { control: Arc::downgrade(control), owned: Mutex::new(Some(owned)) });
        Self { context: Arc::into_raw(context).cast(), functions: &FUNCTIONS }
    }

    /// Fails the communicator on every rank with `cause`, unless it has failed already.
    pub(crate) fn fail(&self, cause: &Error) {
        let bytes = rmp_serde::to_vec_named(&WireError::from(cause)).unwrap_or_default();
        // SAFETY: the functions are those of the context, which this port keeps alive.
        unsafe { (self.functions.fail)(self.context, bytes.as_ptr(), bytes.len()) }
    }

    /// If this port's communicator has failed, fails that of `other` with the same cause.
    pub(super) fn pass_failure_to(&self, other: &Self) {
        // SAFETY: as for `fail`.
        unsafe { (self.functions.pass_failure_to)(self.context, other) }
    }

    /// Closes a guest's communicator. That is not left to dropping the last port, which could happen on a thread that
    /// closing has to wait for.
    pub(super) fn close(&self) {
        // SAFETY: as for `fail`.
        unsafe { (self.functions.close)(self.context) }
    }

    /// Whether the communicator has failed, or exists no more.
    #[cfg(feature = "pyo3")]
    pub(super) fn has_failed(&self) -> bool {
        // SAFETY: as for `fail`.
        unsafe { (self.functions.has_failed)(self.context) }
    }

    /// Asks the communicator's [interrupt](crate::Config::interrupt).
    #[cfg(feature = "pyo3")]
    pub(super) fn is_interrupted(&self) -> bool {
        // SAFETY: as for `fail`.
        unsafe { (self.functions.is_interrupted)(self.context) }
    }
}

impl Clone for Port {
    fn clone(&self) -> Self {
        // SAFETY: as for `fail`.
        unsafe { (self.functions.retain)(self.context) };
        Self { context: self.context, functions: self.functions }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: this gives up the port's own count.
        unsafe { (self.functions.release)(self.context) }
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port").finish_non_exhaustive()
    }
}

static FUNCTIONS: PortFunctions =
    PortFunctions { retain, release, fail, pass_failure_to, close, has_failed, is_interrupted };

/// Returns the control state of a port's communicator, if that still exists.
///
/// # Safety
/// `context` belongs to a live port of this build. Each function below asks the same promise of its caller.
unsafe fn control_of(context: *const c_void) -> Option<Arc<Control>> {
    // SAFETY: the caller's promise.
    unsafe { &*context.cast::<PortContext>() }.control.upgrade()
}

unsafe extern "C" fn retain(context: *const c_void) {
    // SAFETY: the pointer came from `Arc::into_raw`, and the caller holds a count.
    unsafe { Arc::increment_strong_count(context.cast::<PortContext>()) }
}

unsafe extern "C" fn release(context: *const c_void) {
    // SAFETY: as for `retain`, and the caller gives its count up.
    unsafe { Arc::decrement_strong_count(context.cast::<PortContext>()) }
}

unsafe extern "C" fn fail(context: *const c_void, bytes: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    let Some(control) = (unsafe { control_of(context) }) else { return };
    // SAFETY: the caller passes a slice.
    let bytes = unsafe { slice::from_raw_parts(bytes, len) };
    let decoded = rmp_serde::from_slice::<WireError>(bytes);
    if control.failure().is_none() {
        let cause = match decoded {
            Ok(cause) => Error::from(cause),
            Err(_) => Error::new(ErrorKind::Protocol, "the job failed in another wheel, whose error cannot be read"),
        };
        control.fail_from_outside(cause);
    }
}

unsafe extern "C" fn pass_failure_to(context: *const c_void, other: &Port) {
    // SAFETY: the caller's promise.
    let Some(control) = (unsafe { control_of(context) }) else { return };
    if control.failure().is_some() {
        let other = other.clone();
        // After a failure, `on_failure` calls its watcher at once, and gives it the bare cause to pass on.
        control.on_failure(move |cause| other.fail(cause));
    }
}

unsafe extern "C" fn close(context: *const c_void) {
    // SAFETY: the caller's promise.
    let context = unsafe { &*context.cast::<PortContext>() };
    let owned = lock(&context.owned).take();
    // Closing the communicator may wait, so it happens after the lock is released.
    drop(owned);
}

unsafe extern "C" fn has_failed(context: *const c_void) -> bool {
    // SAFETY: the caller's promise.
    unsafe { control_of(context) }.is_none_or(|control| control.failure().is_some())
}

unsafe extern "C" fn is_interrupted(context: *const c_void) -> bool {
    // SAFETY: the caller's promise.
    unsafe { control_of(context) }.is_some_and(|control| control.settings().interrupted())
}
