//! Lets Ctrl-C end a wait. Python runs its signal handlers only on its main thread, and only when that thread asks.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{panic, thread};

use pyo3::prelude::*;
use scopeguard::ScopeGuard;

use crate::config::Settings;
use crate::{Communicator, Error};

/// What the main thread itself has on Linux and macOS.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// What a signal's handler raised while this thread was in a wait, which could only be told to stop.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub(super) fn take_raised() -> Option<PyErr> {
    RAISED.take()
}

/// An [interrupt](crate::Config::interrupt) that runs the signal handlers.
pub(super) fn check(py: Python<'_>) -> PyResult<impl Fn() -> bool + Send + Sync + use<>> {
    // Any other thread would ask for the GIL in vain.
    let main = is_main_thread(py)?.then(|| thread::current().id());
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
    let work = || {
        let on_panic = scopeguard::guard((), |()| comm.abort("it panicked"));
        let outcome = work(comm);
        ScopeGuard::into_inner(on_panic);
        outcome.inspect_err(|error| abort(comm, error))
    };
    if is_main_thread(py)? { py.detach(|| watching_signals(comm, work)) } else { py.detach(work) }
}

fn watching_signals<T: Send>(comm: &Communicator, work: impl FnOnce() -> PyResult<T> + Send) -> PyResult<T> {
    thread::scope(|scope| {
        let (is_working, has_ended) = mpsc::channel::<()>();
        let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || {
            let _is_working = is_working;
            work()
        });
        let worker = worker.map_err(|cause| Error::system("start a thread", cause))?;
        let mut raised = None;
        while raised.is_none() && has_ended.recv_timeout(Settings::INTERRUPT_PERIOD) == Err(RecvTimeoutError::Timeout) {
            raised = Python::attach(|py| py.check_signals()).inspect_err(|error| abort(comm, error)).err();
        }
        let outcome = worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
        raised.map_or(outcome, Err)
    })
}

fn abort(comm: &Communicator, error: &PyErr) {
    // An exception with no message would end in a colon.
    comm.abort(error.to_string().trim_end_matches(": "));
}
