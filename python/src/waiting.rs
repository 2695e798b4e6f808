//! Waits without the GIL, and lets Ctrl-C end them.

use std::cell::Cell;
use std::ffi::c_ulong;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::logging;

thread_local! {
    /// What Python code raised while this thread was inside the crate, which could only be told to stop.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `call` while other Python threads run.
#[inline]
pub fn wait<T: Send>(py: Python<'_>, call: impl FnOnce() -> nccl_stub::Result<T> + Send) -> PyResult<T> {
    conclude(py, py.detach(call))
}

/// Raises what ended a call: the exception that interrupted it, or else its own error.
#[inline]
pub fn conclude<T>(py: Python<'_>, outcome: nccl_stub::Result<T>) -> PyResult<T> {
    let raised = RAISED.take();
    logging::flush(py)?;
    match raised {
        Some(exception) => Err(exception),
        None => outcome.or_raise(py),
    }
}

/// Keeps `error` for [`conclude`].
pub fn defer(error: PyErr) {
    RAISED.set(Some(error));
}

/// The check for `Config::interrupt`. It runs Python's signal handlers, logs the queued events, and then runs the
/// user's `own` check.
pub fn interrupt_check(py: Python<'_>, own: Option<Py<PyAny>>) -> PyResult<impl Fn() -> bool + Send + Sync + use<>> {
    let main = main_thread_ident(py)?;
    Ok(move || {
        // Only the main thread runs handlers, so the others seldom have a reason to ask for the GIL.
        if own.is_none() && thread_ident() != main && !logging::has_events() {
            return false;
        }
        is_interrupted(|py| {
            py.check_signals()?;
            logging::flush(py)?;
            match &own {
                Some(own) => own.bind(py).call0()?.is_truthy(),
                None => Ok(false),
            }
        })
    })
}

/// A check that leaves signal handlers until the call has returned, so that they may make calls of their own.
/// It does the work of Python's default handler for Ctrl-C itself.
pub fn ctrl_c_check(py: Python<'_>) -> PyResult<impl Fn() -> bool + Send + Sync + use<>> {
    let main = main_thread_ident(py)?;
    let check_other_thread = interrupt_check(py, None)?;
    // The functions of `signal` are wrappers in Python, and any Python code would run the pending handlers.
    let signal = py.import("_signal")?.unbind();
    Ok(move || {
        if thread_ident() != main {
            return check_other_thread();
        }
        is_interrupted(|py| {
            let signal = signal.bind(py);
            let handler = signal.call_method1("getsignal", (signal.getattr("SIGINT")?,))?;
            if handler.is(signal.getattr("default_int_handler")?) && take_ctrl_c(py) {
                return Err(PyKeyboardInterrupt::new_err(()));
            }
            Ok(false)
        })
    })
}

/// Runs `check` with the GIL. An exception from it interrupts the wait too, and is kept for [`conclude`].
/// Once Python has shut down, nothing interrupts.
fn is_interrupted(check: impl FnOnce(Python<'_>) -> PyResult<bool>) -> bool {
    match Python::try_attach(check) {
        Some(Ok(answer)) => answer,
        Some(Err(exception)) => {
            defer(exception);
            true
        }
        None => false,
    }
}

/// Whether SIGINT has come. If so, its handler will not run.
#[allow(unsafe_code)]
fn take_ctrl_c(_: Python<'_>) -> bool {
    // SAFETY: this thread holds the GIL.
    unsafe { pyo3::ffi::PyOS_InterruptOccurred() != 0 }
}

fn main_thread_ident(py: Python<'_>) -> PyResult<c_ulong> {
    py.import("threading")?.call_method0("main_thread")?.getattr("ident")?.extract()
}

#[allow(unsafe_code)]
fn thread_ident() -> c_ulong {
    // SAFETY: the function takes nothing, and may be called without the GIL.
    unsafe { pyo3::ffi::PyThread_get_thread_ident() }
}
