//! Lets Ctrl-C end a wait. Python runs its signal handlers only on its main thread, and only when that thread asks.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{panic, thread};

use pyo3::prelude::*;
use scopeguard::ScopeGuard;

use crate::config::Settings;
use crate::{Communicator, Error};

/// The stack of the thread that works in place of the main thread. It is what the main thread has on Linux and macOS.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// The exception that a signal's handler raised during a wait of this thread. An interrupt can only tell the wait
    /// to stop, so the exception is kept here until the wait's error reaches Python.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Takes the exception with which a signal's handler ended this thread's wait, if one did.
pub(super) fn take_raised() -> Option<PyErr> {
    RAISED.take()
}

/// Returns an [interrupt](crate::Config::interrupt) that runs Python's signal handlers, and fires if one raises.
pub(super) fn check(py: Python<'_>) -> PyResult<impl Fn() -> bool + Send + Sync + use<>> {
    // Only the main thread runs handlers, so any other would ask for the GIL in vain.
    let main = if is_main_thread(py)? { Some(thread::current().id()) } else { None };
    Ok(move || {
        if main != Some(thread::current().id()) {
            return false;
        }
        let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) else { return false };
        RAISED.set(Some(raised));
        true
    })
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import("threading")?;
    threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)
}

/// Calls `work` without the GIL. If it fails or panics, `comm` is aborted, and the peers are told why.
///
/// Ctrl-C aborts `comm` too, on whichever thread `work` waits, and is raised once `work` has returned. For that,
/// Python's main thread only watches, and `work` runs on a new thread. Any other thread runs `work` itself.
pub fn detach<T: Send>(
    py: Python<'_>,
    comm: &Communicator,
    work: impl FnOnce(&Communicator) -> PyResult<T> + Send,
) -> PyResult<T> {
    if is_main_thread(py)? {
        py.detach(|| watching_signals(comm, || aborting_on_failure(comm, work)))
    } else {
        py.detach(|| aborting_on_failure(comm, work))
    }
}

/// Calls `work`, and aborts `comm` if it fails or panics.
fn aborting_on_failure<T>(comm: &Communicator, work: impl FnOnce(&Communicator) -> PyResult<T>) -> PyResult<T> {
    let on_panic = scopeguard::guard((), |()| comm.abort("it panicked"));
    let outcome = work(comm);
    ScopeGuard::into_inner(on_panic);
    outcome.inspect_err(|error| abort(comm, error))
}

/// Runs `work` on a new thread, while this one runs the signal handlers. A handler that raises aborts `comm`, and its
/// exception takes the place of the outcome.
fn watching_signals<T: Send>(comm: &Communicator, work: impl FnOnce() -> PyResult<T> + Send) -> PyResult<T> {
    thread::scope(|scope| {
        // Nothing is ever sent. The channel closes when the worker ends, even by a panic.
        let (is_working, has_ended) = mpsc::channel::<()>();
        let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
            let _is_working = is_working;
            work()
        });
        let worker = worker.map_err(|cause| Error::system("start a thread", cause))?;
        let mut raised = None;
        while let Err(RecvTimeoutError::Timeout) = has_ended.recv_timeout(Settings::INTERRUPT_PERIOD) {
            if let Err(error) = Python::attach(|py| py.check_signals()) {
                abort(comm, &error);
                raised = Some(error);
                break;
            }
        }
        let outcome = worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        match raised {
            Some(error) => Err(error),
            None => outcome,
        }
    })
}

fn abort(comm: &Communicator, error: &PyErr) {
    // An exception with no message would end in a colon.
    comm.abort(error.to_string().trim_end_matches(": "));
}
