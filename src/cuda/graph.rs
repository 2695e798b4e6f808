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
    /// No other capture of this process has had it.
    id: u64,
    graph: Handle,
}

impl Capture {
    /// The capture that `stream` is part of, if any.
    pub fn of(stream: Stream) -> Result<Option<Self>> {
        const NONE: u32 = 0;
        const ACTIVE: u32 = 1;
        let (driver, mut status, mut id, mut graph) = (Driver::get()?, NONE, 0, 0);
        let (nodes, count) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is the caller's to vouch for, and the call writes only to the locals.
        match unsafe { (driver.cuStreamGetCaptureInfo_v2)(stream.0, &mut status, &mut id, &mut graph, nodes, count) } {
            CAPTURE_IMPLICIT => return Err(Self::refusal("it is on the legacy default stream")),
            INVALID_CONTEXT if stream.is_default() => {}
            code => driver.check("cuStreamGetCaptureInfo_v2", code)?,
        }
        match status {
            NONE => Ok(None),
            ACTIVE => Ok(Some(Self { id, graph })),
            _ => Err(Self::refusal("an earlier error has spoiled the capture")),
        }
    }

    #[cold]
    pub fn refusal(reason: impl Display) -> Error {
        Error::argument(format_args!("this call cannot be captured into a CUDA graph, because {reason}"))
    }
}

/// Fails if `stream` is being captured, which this call cannot be for `reason`.
pub(crate) fn refuse_capture(stream: Stream, reason: &str) -> Result<()> {
    Capture::of(stream)?.map_or(Ok(()), |_| Err(Capture::refusal(reason)))
}

/// Until the guard is dropped, lets this thread allocate and ask about events without spoiling a capture.
pub(crate) fn ignore_captures() -> impl Sized {
    const RELAXED: u32 = 2;
    let exchange = |mut mode| {
        if let Ok(driver) = Driver::get() {
            // SAFETY: the call swaps the thread's mode with the local.
            unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        }
        mode
    };
    scopeguard::guard(exchange(RELAXED), move |earlier| _ = exchange(earlier))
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
    let (driver, function, mut owner) = (Driver::get()?, Box::into_raw(Box::new(function)).cast(), 0);
    // SAFETY: the stream is the caller's to vouch for, and its capture keeps the graph alive. An error leaks the box.
    unsafe {
        let Some(Capture { graph, .. }) = capture else {
            return call!(driver, cuLaunchHostFunc(stream.0, run_once::<F>, function));
        };
        call!(driver, cuUserObjectCreate(&mut owner, function, free::<F>, 1, NO_DESTRUCTOR_SYNC))?;
        call!(driver, cuGraphRetainUserObject(graph, owner, 1, MOVE))?;
        call!(driver, cuLaunchHostFunc(stream.0, run::<F>, function))
    }
}
