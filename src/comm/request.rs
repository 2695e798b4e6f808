//! Operations that run in the background, on buffers that they own meanwhile.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::buffer::{Buffer, BufferMut};
use super::dispatch::Dispatcher;
use super::reducer::catch_panic;
use super::refusals::RefusedRequest;
use super::{Communicator, Reducer};
use crate::config::LONGEST_WAIT;
use crate::engine::Control;
use crate::executor::{Completion, DetachWhen, JobOrder, RequestClaim};
use crate::os::{self, Condvar, lock, wait_until};
use crate::{Error, Result};

/// How long an operation is given to end once a wait for it has failed the communicator.
const GRACE: Duration = Duration::from_secs(5);

/// An operation in flight, from [`Communicator::start`]. It gives its buffers back when it ends.
///
/// It is a [`Future`], on any executor. Dropping it does not cancel the operation, which the other ranks
/// count on; the buffers are then dropped when it ends.
#[must_use = "the buffers and the outcome come back through the request"]
pub struct Request<B> {
    cell: Arc<OutcomeCell<B>>,
    /// Weak, so that a request that has ended does not keep its communicator open. The operation itself holds a strong
    /// reference until it ends.
    dispatcher: Weak<Dispatcher>,
    /// The executor's record of this request, by which it detects races and learns that someone waits.
    claim: Arc<RequestClaim>,
}

/// Why a [`Request`] failed, with its buffers. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct RequestError<B> {
    error: Error,
    buffers: Option<B>,
}

type RequestOutcome<B> = Result<B, RequestError<B>>;

/// Where the background thread leaves an operation's outcome for the [`Request`].
struct OutcomeCell<B> {
    status: Mutex<RequestStatus<B>>,
    /// Notified when the outcome is stored.
    ended: Condvar,
}

struct RequestStatus<B> {
    has_ended: bool,
    /// The outcome, from the end of the operation until the owner takes it.
    outcome: Option<RequestOutcome<B>>,
    /// Set if the outcome is an error that `synchronize` would otherwise report.
    refusal: Option<Arc<RefusedRequest>>,
    /// The task to wake at the end, if the request is polled as a future.
    waker: Option<Waker>,
    /// The callback of [`Request::on_done`], which gets the outcome in place of this struct.
    callback: Option<Box<dyn FnOnce(RequestOutcome<B>) + Send>>,
}

/// Background requests.
impl Communicator {
    /// Runs `operation` on `buffers` in the background, and returns at once.
    ///
    /// Requests run in the order they were started, on a thread that starts with the first, and a blocking
    /// call made later waits for them. Device work is finished, not just enqueued, when its request ends.
    ///
    /// That order could deadlock on a send or a receive in `operation`. If it would, later calls pass the request after
    /// a moment, and any further call in `operation` whose place they have taken is an error.
    /// [`start_transfer`](Self::start_transfer) lets later calls pass without that delay.
    ///
    /// A request whose arguments are refused leaves the communicator usable, but counts as abandoned. This rank's later
    /// calls are then a mismatch with those of any rank that did not abandon its own request.
    ///
    /// A request must not overlap another thread's blocking collective.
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
        self.start_request(DetachWhen::IfDeadlocked, buffers, operation)
    }

    /// Runs `operation`, which is one send or receive or one group of them, in the background, and returns at once.
    ///
    /// Unlike with [`start`](Self::start), later calls and requests go on while this one waits for a peer, unless they
    /// use the same memory. Transfers with the same peer, in the same direction, keep their order. All that holds for
    /// host buffers, and for up to 1,024 such requests.
    pub fn start_transfer<B: Send + 'static>(
        &self,
        buffers: B,
        operation: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        self.start_request(DetachWhen::AtOnce, buffers, operation)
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
        detach_when: DetachWhen,
        mut buffers: B,
        operation: impl FnOnce(&Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        let cell = Arc::new(OutcomeCell::new());
        let dispatcher = Arc::downgrade(&self.dispatcher);
        let claim = match self.admit_request(detach_when) {
            Ok(claim) => claim,
            Err(error) => {
                // The request does not exist yet, so it has no callback or waker for the completion to run.
                cell.clone().end(Err(RequestError { error, buffers: Some(buffers) }), &self.dispatcher);
                return Request { cell, dispatcher, claim: Arc::default() };
            }
        };
        let request = Request { cell: cell.clone(), dispatcher, claim: claim.clone() };
        let comm = self.view();
        self.dispatcher.executor.queue.push(JobOrder::Strict, move || {
            // Where no core is free, waking this thread takes the caller's core, and the caller has work to start
            // first.
            os::yield_now();
            let outcome = match comm.run_request(&claim, operation, &mut buffers) {
                Ok(()) => Ok(buffers),
                Err(error) => Err(RequestError { error, buffers: Some(buffers) }),
            };
            cell.end(outcome, &comm.dispatcher)
        });
        request
    }

    /// Makes the executor ready to queue a request, and registers the request as this thread's.
    fn admit_request(&self, detach_when: DetachWhen) -> Result<Arc<RequestClaim>> {
        let executor = &self.dispatcher.executor;
        executor.engine.check()?;
        executor.await_graphs()?;
        executor.queue.start()?;
        executor.claim_request(detach_when)
    }

    /// Runs a request's `operation` on the background thread, and waits for its device work. A panic in it fails the
    /// communicator.
    fn run_request<B>(
        &self,
        claim: &Arc<RequestClaim>,
        operation: impl FnOnce(&Communicator, &mut B) -> Result<()>,
        buffers: &mut B,
    ) -> Result<()> {
        let dispatcher = &self.dispatcher;
        dispatcher.executor.begin_request(claim);
        let returned = catch_panic(self.rank(), "request", || {
            operation(self, buffers)?;
            dispatcher.finish_device_work()
        });
        let outcome = returned.unwrap_or_else(|panic| Err(dispatcher.engine().fail(panic)));
        dispatcher.executor.end_request(claim);
        outcome
    }

    /// [Starts](Self::start) an in-place all-reduce of `buffer`.
    pub fn start_all_reduce<B>(&self, buffer: B, op: impl Reducer<B::Element> + Send + 'static) -> Request<B>
    where
        B: BufferMut + Send + 'static,
    {
        self.start(buffer, |comm, buffer| comm.all_reduce_in_place(buffer, op))
    }
}

impl<B: 'static> OutcomeCell<B> {
    fn new() -> Self {
        let status = RequestStatus { has_ended: false, outcome: None, refusal: None, waker: None, callback: None };
        Self { status: Mutex::new(status), ended: Condvar::new() }
    }

    /// Ends the request with `outcome`.
    ///
    /// A callback, a waker and the buffers' destructors are the caller's code, which may make calls of its own. So they
    /// are left to the returned completion, which the queue runs once the job has given up its place in the order.
    fn end(self: Arc<Self>, outcome: RequestOutcome<B>, dispatcher: &Dispatcher) -> Option<Completion> {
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
        debug_assert!(!status.has_ended, "a request ends once");
        status.has_ended = true;
        let waker = status.waker.take();
        let completion: Completion = if let Some(callback) = status.callback.take() {
            Box::new(move || {
                callback(outcome);
                // Giving a callback consumed the request, so no task can poll it again.
                drop(waker);
            })
        } else {
            status.refusal = refusal.map(|error| dispatcher.refusals.add(error));
            status.outcome = Some(outcome);
            self.ended.notify_all();
            // If the request was dropped, the buffers go with this last reference.
            let cell = self.clone();
            Box::new(move || {
                drop(cell);
                if let Some(waker) = waker {
                    waker.wake();
                }
            })
        };
        Some(failing_on_panic(completion, control))
    }
}

/// Wraps `completion` so that a panic in it is reported, and fails the communicator if that still exists.
fn failing_on_panic(completion: Completion, control: &Arc<Control>) -> Completion {
    let rank = control.world().rank;
    let control = Arc::downgrade(control);
    Box::new(move || {
        let Err(error) = catch_panic(rank, "callback", completion) else { return };
        crate::warning::warn(&error);
        if let Some(control) = control.upgrade() {
            let _ = control.fail(error);
        }
    })
}

impl<B> Request<B> {
    /// Whether the operation has ended, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.cell.status).has_ended
    }

    /// Waits for up to `timeout`, and says whether the operation has ended. If not, it goes on as before.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        if !timeout.is_zero() {
            self.claim.note_wait();
        }
        let timeout = timeout.min(LONGEST_WAIT);
        let status = wait_until(&self.cell.ended, &self.cell.status, timeout, |status| status.has_ended);
        status.has_ended
    }

    /// Waits for the operation to end, and returns the buffers.
    ///
    /// If the caller's own code holds the operation up for twice the timeout, the communicator fails, and the
    /// error comes without the buffers. Requests and callbacks share a thread, so they cannot wait for a later request.
    pub fn wait(self) -> Result<B, RequestError<B>> {
        self.ensure_ended().map_err(|error| RequestError { error, buffers: None })?;
        lock(&self.cell.status).take_outcome()
    }

    /// Waits for the operation to end as [`wait`](Self::wait) does, but leaves the buffers in the request. Any number
    /// of threads may call this at once.
    pub fn wait_in_place(&self) -> Result<()> {
        self.ensure_ended()?;
        let status = lock(&self.cell.status);
        status.mark_seen();
        match &status.outcome {
            Some(Ok(_)) => Ok(()),
            Some(Err(failed)) => Err(failed.error.clone()),
            None => Err(already_awaited()),
        }
    }

    /// Wakes `waker` when the operation ends, or at once if it has ended. The outcome stays in the request. As with a
    /// poll, `waker` replaces any earlier waker.
    pub fn wake_when_done(&self, waker: Waker) {
        let mut status = lock(&self.cell.status);
        if status.has_ended {
            drop(status);
            waker.wake();
            return;
        }
        let earlier = status.waker.replace(waker);
        // A waker's destructor is the caller's code, so it must not run under the lock.
        drop(status);
        drop(earlier);
    }

    /// Waits for the operation to end. Fails only if the wait was given up with the operation still running.
    fn ensure_ended(&self) -> Result<()> {
        if self.is_done() {
            return Ok(());
        }
        let waited = match self.dispatcher.upgrade() {
            Some(dispatcher) => self.await_end(&dispatcher),
            None => Ok(()),
        };
        if self.is_done() { Ok(()) } else { waited }
    }

    /// Waits under the communicator's deadline, unless this thread could never see the operation end.
    fn await_end(&self, dispatcher: &Dispatcher) -> Result<()> {
        if dispatcher.engine().is_inherited() {
            // A forked child has no background thread.
            return dispatcher.engine().check();
        }
        if dispatcher.executor.queue.is_current() {
            return Err(Error::argument("a request or callback cannot wait for a request that runs after it"));
        }
        let waited = dispatcher.executor.await_jobs(|timeout| self.wait_timeout(timeout));
        if waited.is_err() && dispatcher.engine().check().is_err() {
            // The failure frees the operation from its own waits, so the buffers usually come back soon.
            let _ = self.wait_timeout(GRACE);
        }
        waited
    }

    /// Calls `callback` when the operation ends: on the background thread, or here if it has ended already.
    /// Later requests wait for the callback, so it should be brief. Its collectives and requests count as
    /// another thread's. If it panics, the communicator fails.
    pub fn on_done(self, callback: impl FnOnce(Result<B, RequestError<B>>) + Send + 'static) {
        let mut status = lock(&self.cell.status);
        if !status.has_ended {
            status.callback = Some(Box::new(callback));
            return;
        }
        let outcome = status.take_outcome();
        drop(status);
        // The guard holds only a weak reference, so that a callback that drops the communicator does close it.
        let on_panic = scopeguard::guard(&self.dispatcher, |dispatcher| {
            if let Some(dispatcher) = dispatcher.upgrade() {
                dispatcher.engine().abort("it panicked in its callback");
            }
        });
        callback(outcome);
        scopeguard::ScopeGuard::into_inner(on_panic);
    }
}

impl<B> RequestStatus<B> {
    /// Notes that the owner has seen the outcome, so that `synchronize` does not report it again.
    fn mark_seen(&self) {
        if let Some(refusal) = &self.refusal {
            refusal.mark_seen();
        }
    }

    fn take_outcome(&mut self) -> RequestOutcome<B> {
        self.mark_seen();
        self.outcome.take().unwrap_or_else(|| Err(RequestError { error: already_awaited(), buffers: None }))
    }
}

fn already_awaited() -> Error {
    Error::argument("the request has been awaited to its end already")
}

impl<B> Future for Request<B> {
    type Output = Result<B, RequestError<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.is_done() {
            return Poll::Ready(lock(&self.cell.status).take_outcome());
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

    /// Returns the request's buffers. Those that the operation writes may hold a mix of old and new data.
    ///
    /// The result is `None` if [`wait`](Request::wait) gave up on an operation that still has the buffers, or if they
    /// were returned before.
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
