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

use super::{Executor, Passing};
use crate::os::{self, lock};
use crate::{Error, ErrorKind, Result, cuda};

/// Stands in place of a thread's token once two threads have raced.
const RACED: usize = 1;
const RACE_GRACE: Duration = Duration::from_millis(400);

/// A blocking call writes `caller` and then reads `request_count`, and a request does the reverse. Those four
/// accesses are `SeqCst`, so that one of the two sees the other. Nothing here guards data.
#[derive(Default)]
pub(super) struct Claims {
    /// The thread that is in a blocking collective with data, or 0.
    caller: AtomicUsize,
    /// The requests that have not ended or stepped aside.
    requests: Mutex<VecDeque<Arc<RequestClaim>>>,
    request_count: AtomicUsize,
    /// The one that the queue's thread is in.
    running: Mutex<Option<Arc<RequestClaim>>>,
}

/// Whose a request is.
#[derive(Default)]
pub(crate) struct RequestClaim {
    starter: usize,
    pub(super) passing: Passing,
    /// Whether the starter has begun to wait for the request.
    is_awaited: AtomicBool,
    /// Whether another thread has started a request during that wait.
    is_overlapped: AtomicBool,
    /// Whether the request has come to a collective with data.
    is_collective: AtomicBool,
}

impl RequestClaim {
    /// Notes that this thread waits for the request.
    pub fn note_wait(&self) {
        if self.starter == os::thread_token() {
            self.is_awaited.store(true, Relaxed);
        }
    }
}

impl Executor {
    /// Marks this thread as the one in the collective `call`. `false` if there is no claim to [release](Self::release).
    #[inline(always)]
    pub(super) fn claim(&self, call: &dyn Display) -> Result<bool> {
        if self.engine.world().ranks == 1 {
            return Ok(false);
        }
        if self.queue.is_in_job() {
            return self.claim_in_request(call).map(|()| false);
        }
        let thread = os::thread_token();
        match self.claims.caller.compare_exchange(0, thread, SeqCst, Relaxed) {
            Ok(_) if self.claims.request_count.load(SeqCst) == 0 => Ok(true),
            Ok(_) => self.check_requests(call).map(|()| true),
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
        self.claims.caller.store(0, Relaxed);
        Ok(())
    }

    /// Fails if another thread's request is in flight.
    #[inline(never)]
    fn check_requests(&self, call: &dyn Display) -> Result<()> {
        // A forked child may have inherited the lock.
        let is_alone = !self.engine.is_inherited()
            && lock(&self.claims.requests)
                .iter()
                .all(|request| request.starter == os::thread_token() || request.passing == Passing::AtOnce);
        if is_alone {
            return Ok(());
        }
        self.claims.caller.store(RACED, Relaxed);
        Err(self.raced(call))
    }

    #[inline(never)]
    fn claim_in_request(&self, call: &dyn Display) -> Result<()> {
        // The jobs of the C interface are no requests.
        let Some(running) = self.running_request() else { return Ok(()) };
        let requests = lock(&self.claims.requests);
        if running.passing == Passing::AtOnce {
            return Err(Error::argument(format_args!("{call}: a transfer request makes only sends and receives")));
        }
        running.is_collective.store(true, Relaxed);
        let is_overlapped = running.is_overlapped.load(Relaxed);
        drop(requests);
        if is_overlapped { Err(self.raced(call)) } else { Ok(()) }
    }

    /// Counts a request as this thread's, until it is [released](Self::release_request).
    pub fn claim_request(&self, passing: Passing) -> Result<Arc<RequestClaim>> {
        self.refuse_aside()?;
        // What a request starts is in its starter's order.
        let parent = self.running_request();
        let mut requests = lock(&self.claims.requests);
        let starter = parent.as_ref().map_or_else(os::thread_token, |parent| parent.starter);
        let claim = Arc::new(RequestClaim { starter, passing, ..RequestClaim::default() });
        let is_exempt = parent.is_some() || passing == Passing::AtOnce || self.engine.world().ranks == 1;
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

        let error = match self.claims.caller.load(SeqCst) {
            _ if overlaps_collective => self.raced(&"start"),
            caller if caller == 0 || is_exempt => return Ok(claim),
            caller if caller == starter => os::reentry(),
            _ => self.lose_race(&"start"),
        };
        self.release_request(&claim);
        Err(error)
    }

    /// Called by the request's job, before its operation.
    pub fn begin_request(&self, claim: &Arc<RequestClaim>) {
        *lock(&self.claims.running) = Some(claim.clone());
    }

    /// The request that this thread runs, unless that has stepped aside.
    pub(super) fn running_request(&self) -> Option<Arc<RequestClaim>> {
        self.queue.is_in_job().then(|| lock(&self.claims.running).clone())?
    }

    pub(super) fn release_request(&self, claim: &Arc<RequestClaim>) {
        lock(&self.claims.running).take_if(|running| Arc::ptr_eq(running, claim));
        let mut requests = lock(&self.claims.requests);
        if let Some(index) = requests.iter().position(|request| Arc::ptr_eq(request, claim)) {
            requests.remove(index);
        }
        self.claims.request_count.store(requests.len(), SeqCst);
    }

    /// Spoils the other thread's call. That has a moment to end first, since it may be failing for a cause of its own.
    #[cold]
    fn lose_race(&self, call: &dyn Display) -> Error {
        self.claims.caller.store(RACED, Relaxed);
        let has_ended = || Ok(self.claims.caller.load(Relaxed) != RACED || self.engine.check().is_err());
        let _ = cuda::poll_until(&cuda::within(RACE_GRACE, || self.raced(call)), has_ended);
        self.raced(call)
    }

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
