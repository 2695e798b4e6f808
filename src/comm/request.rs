//! Operations that run in the background, on buffers that they own meanwhile.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::buffer::{Buffer, BufferMut};
use super::dispatch::Dispatcher;
use super::reducer::guarded;
use super::refusals::Refusal;
use super::{Communicator, Reducer};
use crate::config::LONGEST_WAIT;
use crate::executor::{Completion, Order, Passing, RequestClaim};
use crate::os;
use crate::os::Condvar;
use crate::os::{lock, wait_until};
use crate::{Error, Result};

/// How long an operation is given to end once a wait for it has failed the communicator.
const GRACE: Duration = Duration::from_secs(5);

/// An operation in flight, from [`Communicator::start`]. It gives its buffers back when it ends.
///
/// It is a [`Future`], on any executor. Dropping it does not cancel the operation, which the other ranks
/// count on; the buffers are then dropped when it ends.
#[must_use = "the buffers and the outcome come back through the request"]
pub struct Request<B> {
    ticket: Arc<Ticket<B>>,
    /// The operation keeps this alive until it has ended.
    dispatcher: Weak<Dispatcher>,
    claim: Arc<RequestClaim>,
}

/// Why a [`Request`] failed, with its buffers. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct RequestError<B> {
    error: Error,
    buffers: Option<B>,
}

type Outcome<B> = Result<B, RequestError<B>>;

struct Ticket<B> {
    status: Mutex<Status<B>>,
    ended: Condvar,
}

struct Status<B> {
    has_ended: bool,
    outcome: Option<Outcome<B>>,
    /// Set if the outcome is an error that `synchronize` would otherwise report.
    refusal: Option<Arc<Refusal>>,
    waker: Option<Waker>,
    callback: Option<Box<dyn FnOnce(Outcome<B>) + Send>>,
}

/// Background requests.
impl Communicator {
    /// Runs `operation` on `buffers` in the background, and returns at once.
    ///
    /// Requests run in the order they were started, on a thread that starts with the first, and a blocking
    /// call made later waits for them. Device work is finished, not just enqueued, when its request ends.
    ///
    /// If that order would deadlock on a send or a receive in `operation`, later calls pass it after a moment, and any
    /// call of its own whose place they have taken is an error. [`start_transfer`](Self::start_transfer) has no such delay.
    ///
    /// A request that is refused leaves the communicator usable, but counts as abandoned: this rank's later calls are
    /// a mismatch with those of any rank whose own request was not. A request must not overlap another thread's
    /// blocking collective.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// let buffers = (vec![1.0f32; 4], vec![0.0; 4 * comm.ranks()]);
    /// let request = comm.start(buffers, |comm, (own, all)| comm.all_gather(own, all));
    /// // ...compute...
    /// let (_, all) = request.wait()?;
    /// assert!(all.iter().all(|&value| value == 1.0));
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    ///
    /// A request may outlive the caller's frame, so it cannot borrow from it:
    ///
    /// ```compile_fail,E0597
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new()).unwrap();
    /// let mut data = [0u8; 8];
    /// std::mem::forget(comm.start_all_reduce(&mut data, nccl_stub::Op::Sum));
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        operation: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        self.start_request(Passing::IfDeadlocked, buffers, operation)
    }

    /// Like [`start`](Self::start), for an `operation` that is one send or receive, or one group of them.
    ///
    /// While it waits for a peer, later calls and requests go on, unless they use the same memory. Those with the same
    /// peer, in the same direction, keep their order. That holds for host buffers, and for up to 1,024 such requests.
    pub fn start_transfer<B: Send + 'static>(
        &self,
        buffers: B,
        operation: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        self.start_request(Passing::AtOnce, buffers, operation)
    }

    /// [Starts](Self::start_transfer) a send of `buffer` to `peer`.
    pub fn start_send<B: Buffer + Send + 'static>(&self, buffer: B, peer: usize) -> Request<B> {
        self.start_transfer(buffer, move |comm, buffer| comm.send(&*buffer, peer))
    }

    /// [Starts](Self::start_transfer) a receive into `buffer` from `peer`.
    pub fn start_recv<B: BufferMut + Send + 'static>(&self, buffer: B, peer: usize) -> Request<B> {
        self.start_transfer(buffer, move |comm, buffer| comm.recv(buffer, peer))
    }

    fn start_request<B: Send + 'static>(
        &self,
        passing: Passing,
        mut buffers: B,
        operation: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        let status = Status { has_ended: false, outcome: None, refusal: None, waker: None, callback: None };
        let ticket = Arc::new(Ticket { status: Mutex::new(status), ended: Condvar::new() });
        let dispatcher = Arc::downgrade(&self.dispatcher);
        let executor = &self.dispatcher.executor;
        let is_ready = executor.engine.check().and_then(|()| executor.await_graphs());
        let claim = match is_ready.and_then(|()| executor.queue.start()).and_then(|()| executor.claim_request(passing))
        {
            Ok(claim) => claim,
            Err(error) => {
                ticket.clone().end(Err(RequestError { error, buffers: Some(buffers) }), &self.dispatcher);
                return Request { ticket, dispatcher, claim: Arc::default() };
            }
        };
        let request = Request { ticket: ticket.clone(), dispatcher, claim: claim.clone() };
        let comm = self.view();
        executor.queue.push(Order::Strict, move || {
            // Where no core is free, waking this thread takes the caller's, and the caller has work to start first.
            os::yield_now();
            let dispatcher = &comm.dispatcher;
            dispatcher.executor.begin_request(&claim);
            let run = || operation(&comm, &mut buffers).and_then(|()| dispatcher.finish_device_work());
            let outcome = guarded(comm.rank(), "request", run);
            let outcome = outcome.unwrap_or_else(|panic| Err(dispatcher.engine().fail(panic)));
            dispatcher.executor.end_request(&claim);
            match outcome {
                Ok(()) => ticket.end(Ok(buffers), dispatcher),
                Err(error) => ticket.end(Err(RequestError { error, buffers: Some(buffers) }), dispatcher),
            }
        });
        request
    }

    /// [Starts](Self::start) an in-place all-reduce of `buffer`.
    pub fn start_all_reduce<B>(&self, buffer: B, op: impl Reducer<B::Element> + Send + 'static) -> Request<B>
    where
        B: BufferMut + Send + 'static,
    {
        self.start(buffer, |comm, buffer| comm.all_reduce_in_place(buffer, op))
    }
}

impl<B: 'static> Ticket<B> {
    /// Hands over the outcome. Whatever runs the caller's code is left for the completion.
    fn end(self: Arc<Self>, outcome: Outcome<B>, dispatcher: &Dispatcher) -> Option<Completion> {
        let control = &dispatcher.engine().share_control();
        let mut refusal = None;
        if let Err(RequestError { error, .. }) = &outcome
            && dispatcher.engine().check().is_ok()
        {
            // The caller has gone on to its next call, which must not pair with what the peers made of this one.
            dispatcher.executor.abandon_call();
            refusal = Some(error.clone());
        }
        let mut status = lock(&self.status);
        status.has_ended = true;
        let completion: Completion = match (status.callback.take(), status.waker.take()) {
            (Some(callback), _) => Box::new(move || callback(outcome)),
            (None, waker) => {
                status.refusal = refusal.map(|error| dispatcher.refusals.add(error));
                status.outcome = Some(outcome);
                self.ended.notify_all();
                // If the request was dropped, the buffers go with this last reference.
                let ticket = self.clone();
                Box::new(move || {
                    drop(ticket);
                    waker.into_iter().for_each(Waker::wake);
                })
            }
        };
        let (rank, control) = (control.world().rank, Arc::downgrade(control));
        Some(Box::new(move || {
            if let Err(error) = guarded(rank, "callback", completion) {
                crate::warning::warn(&error);
                control.upgrade().into_iter().for_each(|control| _ = control.fail(error.clone()));
            }
        }))
    }
}

impl<B> Request<B> {
    /// Whether the operation has ended, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.ticket.status).has_ended
    }

    /// Waits for up to `timeout`, and says whether the operation has ended. If not, it goes on as before.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        if !timeout.is_zero() {
            self.claim.note_wait();
        }
        let is_done = |status: &mut Status<B>| status.has_ended;
        is_done(&mut wait_until(&self.ticket.ended, &self.ticket.status, timeout.min(LONGEST_WAIT), is_done))
    }

    /// Waits for the operation to end, and returns the buffers.
    ///
    /// If the caller's own code holds the operation up for twice the timeout, the communicator fails, and the
    /// error comes without the buffers. Requests and callbacks share a thread, so they cannot wait for a later request.
    pub fn wait(self) -> Result<B, RequestError<B>> {
        self.ensure_ended().map_err(|error| RequestError { error, buffers: None })?;
        lock(&self.ticket.status).take_outcome()
    }

    /// Like [`wait`](Self::wait), but leaves the buffers in the request. Any number of threads may call it at once.
    pub fn wait_in_place(&self) -> Result<()> {
        self.ensure_ended()?;
        let status = lock(&self.ticket.status);
        status.mark_seen();
        match &status.outcome {
            Some(Ok(_)) => Ok(()),
            Some(Err(failed)) => Err(failed.error.clone()),
            None => Err(spent()),
        }
    }

    /// Wakes `waker` when the operation ends, or here if it has. It takes the place of any earlier waker, as a poll's
    /// does, but the outcome stays in the request.
    pub fn wake_when_done(&self, waker: Waker) {
        let mut status = lock(&self.ticket.status);
        if status.has_ended {
            drop(status);
            return waker.wake();
        }
        let earlier = status.waker.replace(waker);
        // A waker's destructor is the caller's code.
        drop(status);
        drop(earlier);
    }

    /// Fails only if the wait was given up with the operation still running.
    fn ensure_ended(&self) -> Result<()> {
        if self.is_done() {
            return Ok(());
        }
        let waited = self.dispatcher.upgrade().map_or(Ok(()), |dispatcher| self.await_end(&dispatcher));
        if self.is_done() { Ok(()) } else { waited }
    }

    fn await_end(&self, dispatcher: &Dispatcher) -> Result<()> {
        if dispatcher.engine().is_inherited() {
            return dispatcher.engine().check();
        }
        if dispatcher.executor.queue.is_current() {
            return Err(Error::argument("a request or callback cannot wait for a request that runs after it"));
        }
        let waited = dispatcher.executor.await_jobs(|timeout| self.wait_timeout(timeout));
        if waited.is_err() && dispatcher.engine().check().is_err() {
            let _ = self.wait_timeout(GRACE);
        }
        waited
    }

    /// Calls `callback` when the operation ends: on the background thread, or here if it has ended already.
    /// Later requests wait for the callback, so it should be brief. Its collectives and requests count as
    /// another thread's. If it panics, the communicator fails.
    pub fn on_done(self, callback: impl FnOnce(Result<B, RequestError<B>>) + Send + 'static) {
        let mut status = lock(&self.ticket.status);
        if !status.has_ended {
            status.callback = Some(Box::new(callback));
            return;
        }
        let outcome = status.take_outcome();
        drop(status);
        // The callback may drop the communicator, which is then not kept open meanwhile.
        let guard = scopeguard::guard(&self.dispatcher, |dispatcher| {
            dispatcher.upgrade().into_iter().for_each(|each| each.engine().abort("it panicked in its callback"));
        });
        callback(outcome);
        scopeguard::ScopeGuard::into_inner(guard);
    }
}

impl<B> Status<B> {
    fn mark_seen(&self) {
        if let Some(refusal) = &self.refusal {
            refusal.mark_seen();
        }
    }

    fn take_outcome(&mut self) -> Outcome<B> {
        self.mark_seen();
        self.outcome.take().unwrap_or_else(|| Err(RequestError { error: spent(), buffers: None }))
    }
}

fn spent() -> Error {
    Error::argument("the request has been awaited to its end already")
}

impl<B> Future for Request<B> {
    type Output = Result<B, RequestError<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.is_done() {
            return Poll::Ready(lock(&self.ticket.status).take_outcome());
        }
        self.wake_when_done(context.waker().clone());
        Poll::Pending
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("is_done", &self.is_done()).finish()
    }
}

impl<B> RequestError<B> {
    /// Why the request failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers. Those that the operation writes may hold a mix of old and new data.
    ///
    /// `None` if [`wait`](Request::wait) gave up on an operation that still has them, or if they were returned before.
    pub fn into_buffers(self) -> Option<B> {
        self.buffers
    }
}

impl<B> From<RequestError<B>> for Error {
    fn from(failed: RequestError<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for RequestError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}
