//! Operations in flight, which Python can wait for with or without a limit, or be called back about.
//!
//! No lock is held during a wait, since a signal handler that runs in it may wait for the same request.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use nccl_stub::Result;
use pyo3::prelude::*;

use crate::failure_seen::FailureSeen;
use crate::lock::lock;
use crate::operation::Operation;
use crate::waiting::wait;

type Started = nccl_stub::Request<Vec<Py<Operation>>>;

#[pyclass(frozen, module = "nccl_stub._native")]
pub struct Request {
    state: Mutex<State>,
    callbacks: Arc<Callbacks>,
    comm: Weak<nccl_stub::Communicator>,
    failure_seen: FailureSeen,
}

#[derive(Clone)]
enum State {
    /// No wait has seen the request end. The crate's request holds the arrays.
    Started(Arc<Started>),
    /// A wait has returned this outcome, and let go of the arrays.
    Awaited(Result<()>),
}

/// The Python functions to call when the request ends. `None` once it has ended.
struct Callbacks(Mutex<Option<Vec<Py<PyAny>>>>);

impl Wake for Callbacks {
    fn wake(self: Arc<Self>) {
        let callbacks = lock(&self.0).take().unwrap_or_default();
        for callback in callbacks {
            Python::try_attach(|py| callback.call0(py).map_err(|error| error.write_unraisable(py, None)));
        }
    }
}

impl Request {
    pub fn new(started: Started, comm: Weak<nccl_stub::Communicator>, failure_seen: FailureSeen) -> Self {
        let callbacks = Arc::new(Callbacks(Mutex::new(Some(Vec::new()))));
        started.wake_when_done(Waker::from(callbacks.clone()));
        Self { state: Mutex::new(State::Started(Arc::new(started))), callbacks, comm, failure_seen }
    }

    fn state(&self) -> State {
        lock(&self.state).clone()
    }

    fn outcome(&self) -> Result<()> {
        let started = match self.state() {
            State::Started(started) => started,
            State::Awaited(outcome) => return outcome,
        };
        let outcome = started.wait_in_place();
        if started.is_done() {
            *lock(&self.state) = State::Awaited(outcome.clone());
            // The last waiter takes the arrays out, or the background thread would hold them a moment longer.
            drop(Arc::into_inner(started).map(Started::wait));
        }
        outcome
    }
}

#[pymethods]
impl Request {
    fn is_done(&self) -> bool {
        match self.state() {
            State::Started(started) => started.is_done(),
            State::Awaited(_) => true,
        }
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, || self.failure_seen.note(self.outcome()))
    }

    /// Sleeps for up to `seconds`, and says whether the request has ended. The caller keeps that time short, since
    /// Ctrl-C does not end the sleep.
    fn ends_within(&self, py: Python<'_>, seconds: f64) -> bool {
        let State::Started(started) = self.state() else { return true };
        py.detach(|| started.wait_timeout(Duration::try_from_secs_f64(seconds).unwrap_or_default()))
    }

    /// Has the background thread call `callback` when the request ends. Returns `false`, and keeps nothing, if it has
    /// ended already.
    fn notify(&self, callback: Py<PyAny>) -> bool {
        let mut callbacks = lock(&self.callbacks.0);
        let Some(callbacks) = callbacks.as_mut() else { return false };
        callbacks.push(callback);
        true
    }

    /// Aborts the communicator, if it is still open.
    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.failure_seen.set();
        wait(py, || {
            if let Some(comm) = self.comm.upgrade() {
                comm.abort(reason);
            }
            Ok(())
        })
    }
}
