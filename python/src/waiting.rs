//! Waits without the GIL, and lets Ctrl-C end them.

use std::cell::Cell;
use std::ffi::c_ulong;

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
    raised.map_or_else(|| outcome.or_raise(py), Err)
}

/// Keeps `error` for [`conclude`].
pub fn defer(error: PyErr) {
    RAISED.set(Some(error));
}

/// The check for `Config::interrupt`: runs Python's signal handlers, logs what is queued, and then runs the user's own check.
pub fn interrupt_check(py: Python<'_>, own: Option<Py<PyAny>>) -> PyResult<impl Fn() -> bool + Send + Sync + use<>> {
    let main: c_ulong = py.import("threading")?.call_method0("main_thread")?.getattr("ident")?.extract()?;
    Ok(move || {
        // Only the main thread runs handlers, so the others seldom have a reason to ask for the GIL.
        if own.is_none() && thread_ident() != main && !logging::has_events() {
            return false;
        }
        let check = |py: Python<'_>| {
            py.check_signals()?;
            logging::flush(py)?;
            own.as_ref().map_or(Ok(false), |own| own.bind(py).call0()?.is_truthy())
        };
        Python::try_attach(check).is_some_and(|answer| answer.map_err(defer).unwrap_or(true))
    })
}

#[allow(unsafe_code)]
fn thread_ident() -> c_ulong {
    // SAFETY: the function takes nothing, and may be called without the GIL.
    unsafe { pyo3::ffi::PyThread_get_thread_ident() }
}
