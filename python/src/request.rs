//! Operations in flight, which Python can wait for with or without a limit, or be called back about.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use nccl_stub::Result;
use pyo3::prelude::*;

use crate::communicator::{Told, lock};
use crate::operation::Operation;
use crate::waiting::wait;

type Started = nccl_stub::Request<Vec<Py<Operation>>>;

#[pyclass(frozen, module = "nccl_stub._native")]
pub struct Request {
    started: Mutex<Option<Started>>,
    outcome: OnceLock<Result<()>>,
    end: Arc<End>,
    comm: Weak<nccl_stub::Communicator>,
    told: Told,
}

/// Tells any number of waiters that a request has ended.
struct End {
    /// `None` once it has.
    callbacks: Mutex<Option<Vec<Py<PyAny>>>>,
    has_come: Condvar,
}

impl Wake for End {
    fn wake(self: Arc<Self>) {
        let callbacks = lock(&self.callbacks).take().unwrap_or_default();
        self.has_come.notify_all();
        for callback in callbacks {
            Python::try_attach(|py| callback.call0(py).map_err(|error| error.write_unraisable(py, None)));
        }
    }
}

impl Request {
    pub fn new(mut started: Started, comm: Weak<nccl_stub::Communicator>, told: Told) -> Self {
        let end = Arc::new(End { callbacks: Mutex::new(Some(Vec::new())), has_come: Condvar::new() });
        let waker = Waker::from(end.clone());
        let (started, outcome) = match Pin::new(&mut started).poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => (Some(started), OnceLock::new()),
            Poll::Ready(outcome) => {
                waker.wake();
                (None, OnceLock::from(outcome.map(drop).map_err(Into::into)))
            }
        };
        Self { started: Mutex::new(started), outcome, end, comm, told }
    }
}

#[pymethods]
impl Request {
    fn is_done(&self) -> bool {
        self.outcome.get().is_some() || lock(&self.started).as_ref().is_some_and(|request| request.is_done())
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let finish = || {
            let request = lock(&self.started).take();
            request.map_or(Ok(()), |request| Ok(request.wait().map(drop)?))
        };
        wait(py, || self.told.note(self.outcome.get_or_init(finish).clone()))
    }

    /// Sleeps for up to `seconds`, which is a moment, and says whether the request has ended.
    fn ends_within(&self, py: Python<'_>, seconds: f64) -> bool {
        let (End { callbacks, has_come }, limit) =
            (&*self.end, Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let sleep = || {
            let woken = has_come.wait_timeout_while(lock(callbacks), limit, |callbacks| callbacks.is_some());
            woken.unwrap_or_else(PoisonError::into_inner).0.is_none()
        };
        self.is_done() || py.detach(sleep)
    }

    /// Has the background thread call `callback` at the end. `false` if that has come already.
    fn notify(&self, callback: Py<PyAny>) -> bool {
        lock(&self.end.callbacks).as_mut().map(|callbacks| callbacks.push(callback)).is_some()
    }

    /// Aborts the communicator, if it is still open.
    fn abort(&self, py: Python<'_>, reason: &str) {
        self.told.set();
        py.detach(|| self.comm.upgrade().into_iter().for_each(|comm| comm.abort(reason)));
    }
}
