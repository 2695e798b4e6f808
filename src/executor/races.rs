//! Finds collectives that two threads make at once.
//!
//! Ranks pair [collectives with data](crate::operation::Operation::is_collective_with_data) by their order. Threads
//! that overlap have none, so each rank would order them in its own way, and pair the wrong buffers with no mismatch.
//!
//! A blocking collective may overlap neither another thread's, nor another thread's request. Requests of several
//! threads may be in flight together, since a task of an async runtime moves between threads. But a thread that waits
//! for a collective that it has started is as good as in a blocking one.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{DetachWhen, Executor};
use crate::os::{self, lock};
use crate::{Error, ErrorKind, Result, cuda};

/// Stands in place of a thread's token while no thread is in a blocking collective.
const NO_CALLER: usize = 0;
/// Stands in place of a thread's token once two threads have raced.
const RACED: usize = 1;
/// How long the loser of a race waits for the winner's call to end, before it fails the communicator.
const RACE_GRACE: Duration = Duration::from_millis(400);

/// Which threads are making collectives on a communicator.
///
/// A blocking call writes `caller` and then reads `request_count`, and a request does the reverse. Those four
/// accesses are `SeqCst`, so that one of the two sees the other. Nothing here guards data.
#[derive(Default)]
pub(super) struct Claims {
    /// The thread that is in a blocking collective with data, or [`NO_CALLER`], or [`RACED`].
    caller: AtomicUsize,
    /// The requests that have neither ended nor been detached.
    requests: Mutex<VecDeque<Arc<RequestClaim>>>,
    /// The length of `requests`, which can be read without the lock.
    request_count: AtomicUsize,
    /// The request that the queue's thread is in.
    running: Mutex<Option<Arc<RequestClaim>>>,
}

/// Which thread a request belongs to, and what is known of its overlap with other threads.
#[derive(Default)]
pub(crate) struct RequestClaim {
    /// The token of the thread that started the request, or started its parent.
    starter: usize,
    pub(super) detach_when: DetachWhen,
    /// Whether the starter has begun to wait for the request.
    is_awaited: AtomicBool,
    /// Whether another thread has started a request during that wait.
    is_overlapped: AtomicBool,
    /// Whether the request has come to a collective with data.
    is_collective: AtomicBool,
}

/// Whether a blocking call has marked its thread as the one that is in a collective.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallClaim {
    /// The call cannot race, the world has one rank, or the call is inside a job, whose request has the claim.
    NotNeeded,
    /// The claim must be [released](Executor::release).
    Held,
}

impl RequestClaim {
    /// A thread's own requests come before its later calls, and a request of transfers has no collective to race with.
    fn allows_collective_on_this_thread(&self) -> bool {
        self.starter == os::thread_token() || self.detach_when == DetachWhen::AtOnce
    }

    /// Notes that this thread waits for the request.
    pub fn note_wait(&self) {
        if self.starter == os::thread_token() {
            self.is_awaited.store(true, Relaxed);
        }
    }
}

impl Executor {
    /// Marks this thread as the one in the collective `call`. Fails if another thread is in one.
    #[inline(always)]
    pub(super) fn claim(&self, call: &dyn Display) -> Result<CallClaim> {
        if self.engine.world().ranks == 1 {
            return Ok(CallClaim::NotNeeded);
        }
        if self.queue.is_in_job() {
            self.claim_in_request(call)?;
            return Ok(CallClaim::NotNeeded);
        }
        let thread = os::thread_token();
        match self.claims.caller.compare_exchange(NO_CALLER, thread, SeqCst, Relaxed) {
            Ok(_) if self.claims.request_count.load(SeqCst) == 0 => Ok(CallClaim::Held),
            Ok(_) => self.check_requests(call).map(|()| CallClaim::Held),
            // A callback, an interrupt check or a signal handler has come back in.
            Err(caller) if caller == thread => Err(os::reentry()),
            Err(_) => Err(self.lose_race(call)),
        }
    }

    /// Ends this thread's claim. It is an error if another thread came meanwhile.
    #[inline(always)]
    pub(super) fn release(&self, call: &dyn Display) -> Result<()> {
        // A racer that comes between the load and the store fails the communicator all the same.
        if self.claims.caller.load(Relaxed) == RACED {
            return Err(self.raced(call));
        }
        self.claims.caller.store(NO_CALLER, Relaxed);
        Ok(())
    }

    /// Fails if another thread's request is in flight.
    #[inline(never)]
    fn check_requests(&self, call: &dyn Display) -> Result<()> {
        // A forked child may have inherited the lock.
        let is_alone = !self.engine.is_inherited()
            && lock(&self.claims.requests).iter().all(|request| request.allows_collective_on_this_thread());
        if is_alone {
            return Ok(());
        }
        self.claims.caller.store(RACED, Relaxed);
        Err(self.raced(call))
    }

    /// Notes that the running request makes a collective. Fails if another thread has overlapped the request.
    #[inline(never)]
    fn claim_in_request(&self, call: &dyn Display) -> Result<()> {
        // The jobs of the C interface are no requests.
        let Some(running) = self.running_request() else { return Ok(()) };
        let requests = lock(&self.claims.requests);
        if running.detach_when == DetachWhen::AtOnce {
            return Err(Error::argument(format_args!("{call}: a transfer request makes only sends and receives")));
        }
        running.is_collective.store(true, Relaxed);
        let is_overlapped = running.is_overlapped.load(Relaxed);
        drop(requests);
        if is_overlapped { Err(self.raced(call)) } else { Ok(()) }
    }

    /// Counts a request as this thread's, until it is [released](Self::release_request).
    pub fn claim_request(&self, detach_when: DetachWhen) -> Result<Arc<RequestClaim>> {
        self.refuse_if_detached()?;
        // What a request starts is in its starter's order.
        let parent = self.running_request();
        let mut requests = lock(&self.claims.requests);
        let starter = parent.as_ref().map_or_else(os::thread_token, |parent| parent.starter);
        let claim = Arc::new(RequestClaim { starter, detach_when, ..RequestClaim::default() });
        let is_exempt = parent.is_some() || detach_when == DetachWhen::AtOnce || self.engine.world().ranks == 1;
        let mut overlaps_collective = false;
        if !is_exempt {
            for other in requests.iter().filter(|other| other.starter != starter && other.is_awaited.load(Relaxed)) {
                other.is_overlapped.store(true, Relaxed);
                overlaps_collective |= other.is_collective.load(Relaxed);
            }
        }
        requests.push_back(claim.clone());
        self.claims.request_count.store(requests.len(), SeqCst);
        drop(requests);

        let caller = self.claims.caller.load(SeqCst);
        let error = if overlaps_collective {
            self.raced(&"start")
        } else if caller == NO_CALLER || is_exempt {
            return Ok(claim);
        } else if caller == starter {
            os::reentry()
        } else {
            self.lose_race(&"start")
        };
        self.release_request(&claim);
        Err(error)
    }

    /// Notes which request the queue's thread is in. The request's job calls this before its operation.
    pub fn begin_request(&self, claim: &Arc<RequestClaim>) {
        *lock(&self.claims.running) = Some(claim.clone());
    }

    /// The request that this thread runs, unless that request is detached.
    pub(super) fn running_request(&self) -> Option<Arc<RequestClaim>> {
        if self.queue.is_in_job() { lock(&self.claims.running).clone() } else { None }
    }

    /// Stops counting a request, which has ended or been detached.
    pub(super) fn release_request(&self, claim: &Arc<RequestClaim>) {
        lock(&self.claims.running).take_if(|running| Arc::ptr_eq(running, claim));
        let mut requests = lock(&self.claims.requests);
        if let Some(index) = requests.iter().position(|request| Arc::ptr_eq(request, claim)) {
            requests.remove(index);
        }
        self.claims.request_count.store(requests.len(), SeqCst);
    }

    /// Makes the other thread's call fail too. That call has a moment to end first, since it may be failing for a cause
    /// of its own.
    #[cold]
    fn lose_race(&self, call: &dyn Display) -> Error {
        self.claims.caller.store(RACED, Relaxed);
        let check_wait = cuda::within(RACE_GRACE, || self.raced(call));
        let _ = cuda::poll_until(&check_wait, || {
            Ok(self.claims.caller.load(Relaxed) != RACED || self.engine.check().is_err())
        });
        self.raced(call)
    }

    /// Fails the communicator for a race in `call`, unless it has failed already.
    #[cold]
    fn raced(&self, call: &dyn Display) -> Error {
        if let Err(earlier) = self.engine.check() {
            return earlier;
        }
        let predicate = "made collectives or requests on one communicator from two threads at once, which the ranks \
             may pair wrongly. A lock is no cure, since it fixes no order: make the calls from one thread, put them in \
             a batch, or give each thread a communicator of its own";
        let error = Error::of_rank(ErrorKind::Mismatch, self.engine.world().rank, predicate);
        self.engine.fail_in(error, Some(call))
    }
}
