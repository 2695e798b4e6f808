//! Operations in flight, which Python can wait for with or without a limit, or be called back about.
//!
//! No lock is held during a wait, since a signal handler that runs in it may wait for the same request.

use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use nccl_stub::Result;
use pyo3::prelude::*;

use crate::communicator::{Told, lock};
use crate::operation::Operation;
use crate::waiting::wait;

type Started = nccl_stub::Request<Vec<Py<Operation>>>;

#[pyclass(frozen, module = "nccl_stub._native")]
pub struct Request {
    state: Mutex<State>,
    callbacks: Arc<Callbacks>,
    comm: Weak<nccl_stub::Communicator>,
    told: Told,
}

#[derive(Clone)]
enum State {
    /// It holds the arrays.
    Started(Arc<Started>),
    /// A wait has returned this, and let go of the arrays.
    Awaited(Result<()>),
}

/// `None` once the request has ended.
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
    pub fn new(started: Started, comm: Weak<nccl_stub::Communicator>, told: Told) -> Self {
        let callbacks = Arc::new(Callbacks(Mutex::new(Some(Vec::new()))));
        started.wake_when_done(Waker::from(callbacks.clone()));
        Self { state: Mutex::new(State::Started(Arc::new(started))), callbacks, comm, told }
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
        wait(py, || self.told.note(self.outcome()))
    }

    /// Sleeps for up to `seconds`, which is a moment, and says whether the request has ended.
    fn ends_within(&self, py: Python<'_>, seconds: f64) -> bool {
        let State::Started(started) = self.state() else { return true };
        py.detach(|| started.wait_timeout(Duration::try_from_secs_f64(seconds).unwrap_or_default()))
    }

    /// Has the background thread call `callback` at the end. `false` if that has come already.
    fn notify(&self, callback: Py<PyAny>) -> bool {
        let mut callbacks = lock(&self.callbacks.0);
        let Some(callbacks) = callbacks.as_mut() else { return false };
        callbacks.push(callback);
        true
    }

    /// Aborts the communicator, if it is still open.
    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.told.set();
        wait(py, || {
            self.comm.upgrade().into_iter().for_each(|comm| comm.abort(reason));
            Ok(())
        })
    }
}
