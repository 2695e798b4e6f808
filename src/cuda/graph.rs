//! Graph capture, and the host functions by which a stream or a graph says that it has come to a call.

use std::ffi::c_void;
use std::fmt::Display;
use std::ptr;

use super::driver::{CAPTURE_IMPLICIT, Driver, Handle, INVALID_CONTEXT, call};
use crate::memory::Stream;
use crate::{Error, Result};

/// A capture that is under way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capture {
    /// No other capture of this process has had this id.
    id: u64,
    graph: Handle,
}

impl Capture {
    /// The capture that `stream` is part of, if any.
    pub fn of(stream: Stream) -> Result<Option<Self>> {
        const NONE: u32 = 0;
        const ACTIVE: u32 = 1;
        let driver = Driver::get()?;
        let mut status = NONE;
        let mut id = 0;
        let mut graph = 0;
        // SAFETY: the stream is the caller's to vouch for, and the call writes only to the locals. The null pointers
        // decline the list of the stream's dependencies.
        let code = unsafe {
            (driver.cuStreamGetCaptureInfo_v2)(
                stream.0,
                &mut status,
                &mut id,
                &mut graph,
                ptr::null_mut(),
                ptr::null_mut(),
            )
        };
        match code {
            CAPTURE_IMPLICIT => return Err(Self::refusal("it is on the legacy default stream")),
            // A thread with no context has no default stream, and so no capture on it.
            INVALID_CONTEXT if stream.is_default() => {}
            code => driver.check("cuStreamGetCaptureInfo_v2", code)?,
        }
        match status {
            NONE => Ok(None),
            ACTIVE => Ok(Some(Self { id, graph })),
            _ => Err(Self::refusal("an earlier error has spoiled the capture")),
        }
    }

    /// The error of a call that cannot be captured, for `reason`.
    #[cold]
    pub fn refusal(reason: impl Display) -> Error {
        Error::argument(format_args!("this call cannot be captured into a CUDA graph, because {reason}"))
    }
}

/// Fails if `stream` is being captured, which this call cannot be for `reason`.
pub(crate) fn refuse_capture(stream: Stream, reason: &str) -> Result<()> {
    match Capture::of(stream)? {
        Some(_) => Err(Capture::refusal(reason)),
        None => Ok(()),
    }
}

/// Until the guard is dropped, lets this thread allocate and ask about events without spoiling a capture.
pub(crate) fn ignore_captures() -> impl Sized {
    const RELAXED: u32 = 2;
    let earlier_mode = exchange_capture_mode(RELAXED);
    scopeguard::guard(earlier_mode, |mode| {
        exchange_capture_mode(mode);
    })
}

/// Sets this thread's capture mode, and returns the one that it had. With no driver this does nothing.
fn exchange_capture_mode(mut mode: u32) -> u32 {
    if let Ok(driver) = Driver::get() {
        // SAFETY: the call swaps the thread's mode with the local.
        unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
    }
    mode
}

/// Has the driver call `function` when `stream` gets here: once, or under `capture`, at every launch of the graph.
/// Neither `function` nor its destructor may panic or call the driver.
pub(crate) fn call_from_stream<F>(stream: Stream, capture: Option<Capture>, function: F) -> Result<()>
where
    F: Fn() + Send + Sync + 'static,
{
    const NO_DESTRUCTOR_SYNC: u32 = 1;
    const MOVE: u32 = 1;
    unsafe extern "system" fn run<F: Fn()>(function: *mut c_void) {
        // SAFETY: the graph that is running owns the box.
        unsafe { (*function.cast::<F>())() }
    }
    unsafe extern "system" fn run_once<F: Fn()>(function: *mut c_void) {
        // SAFETY: the box was leaked for this one call.
        unsafe { Box::from_raw(function.cast::<F>())() }
    }
    unsafe extern "system" fn free<F>(function: *mut c_void) {
        // SAFETY: the driver calls this once, when no graph that could run the function is left.
        drop(unsafe { Box::from_raw(function.cast::<F>()) });
    }
    let driver = Driver::get()?;
    let function = Box::into_raw(Box::new(function)).cast();
    let Some(Capture { graph, .. }) = capture else {
        // SAFETY: the stream is the caller's to vouch for. An error leaks the box.
        return unsafe { call!(driver, cuLaunchHostFunc(stream.0, run_once::<F>, function)) };
    };
    // The graph owns the box through a user object, which frees it when the last copy of the graph is destroyed.
    let mut owner = 0;
    // SAFETY: the stream is the caller's to vouch for, and its capture keeps the graph alive. An error leaks the box.
    unsafe {
        call!(driver, cuUserObjectCreate(&mut owner, function, free::<F>, 1, NO_DESTRUCTOR_SYNC))?;
        call!(driver, cuGraphRetainUserObject(graph, owner, 1, MOVE))?;
        call!(driver, cuLaunchHostFunc(stream.0, run::<F>, function))
    }
}
