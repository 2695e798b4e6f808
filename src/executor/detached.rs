//! Lets later calls pass a request that waits in a send or a receive.
//!
//! Such a request is *detached* from the queue: it keeps its thread, and a new thread runs the later jobs.
//!
//! A request of [transfers alone](DetachWhen::AtOnce) is detached as soon as it has to wait. Any other may go on to make
//! calls that must come before the later ones, so it is detached only if it would otherwise deadlock. If it then makes
//! a call whose place a later one has taken, that is an error, and never a wrong pairing.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::staged_chunk::overlap;
use super::{Executor, RequestClaim};
use crate::engine::{NeedToPass, NextPlaces, QueuedCalls};
use crate::memory::Span;
use crate::operation::Task;
use crate::os::{self, Condvar, lock, wait_until};
use crate::{Error, ErrorKind, Result};

/// Each detached request has a thread. Past this many, the next holds up the queue until it ends.
const MAX_DETACHED: usize = 1024;

/// When a request that waits in a send or a receive is detached, so that later calls pass it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum DetachWhen {
    #[default]
    IfDeadlocked,
    AtOnce,
}

/// The requests that are detached and have not ended, oldest first.
#[derive(Default)]
pub(super) struct DetachedRequests {
    requests: Mutex<Vec<DetachedRequest>>,
    has_ended: Condvar,
}

struct DetachedRequest {
    thread: usize,
    claim: Arc<RequestClaim>,
    /// The addresses that are read by the call in which the request was detached.
    read: Vec<Range<usize>>,
    /// The addresses that are written by that call.
    written: Vec<Range<usize>>,
    /// The place in each peer's order that the request's next send or receive gets, unless a later call has taken it.
    places: NextPlaces,
}

impl DetachedRequest {
    fn is_on_this_thread(&self) -> bool {
        self.thread == os::thread_token()
    }

    /// Whether the request races with a call that reads `read` and writes `written`.
    fn conflicts_with(&self, read: Span<'_>, written: Span<'_>) -> bool {
        any_overlaps(&self.written, read) || any_overlaps(&self.written, written) || any_overlaps(&self.read, written)
    }
}

fn any_overlaps(ranges: &[Range<usize>], span: Span<'_>) -> bool {
    ranges.iter().any(|range| overlap(range, &span.addresses()))
}

impl QueuedCalls for Executor {
    fn need(&self) -> NeedToPass {
        let detach_when = self.running_request().map(|claim| claim.detach_when);
        if self.queue.detached() >= MAX_DETACHED {
            return NeedToPass::None;
        }
        match detach_when {
            Some(DetachWhen::AtOnce) => NeedToPass::Now,
            Some(DetachWhen::IfDeadlocked) if self.queue.is_wanted() => NeedToPass::IfDeadlocked,
            _ => NeedToPass::None,
        }
    }

    fn let_pass(&self, tasks: &[Task<'_>], places: NextPlaces) {
        let Some(claim) = self.running_request() else { return };
        // Later calls start as soon as the queue lets them, and then look at this list, so it is locked first.
        let mut requests = lock(&self.detached_requests.requests);
        let is_detached = self.queue.detach_job(|| self.release_request(&claim));
        if is_detached {
            requests.push(DetachedRequest {
                thread: os::thread_token(),
                claim,
                read: tasks.iter().flat_map(Task::buffers).map(|blocks| blocks.send.addresses()).collect(),
                written: tasks.iter().flat_map(Task::buffers).map(|blocks| blocks.recv.addresses()).collect(),
                places,
            });
        }
    }

    fn check_place(&self, peer: usize, is_send: bool, place: u64) -> Result<()> {
        if self.queue.detached() == 0 {
            return Ok(());
        }
        let mut requests = lock(&self.detached_requests.requests);
        let Some(own) = requests.iter_mut().find(|request| request.is_on_this_thread()) else { return Ok(()) };
        let expected = std::mem::replace(&mut own.places[peer][usize::from(is_send)], place + 1);
        if place == expected { Ok(()) } else { Err(self.lost_place()) }
    }
}

impl Executor {
    /// Whether this thread runs a request that is detached, and so waits for no other.
    #[inline]
    pub fn is_detached(&self) -> bool {
        // A forked child may have inherited the lock.
        self.queue.detached() > 0
            && !self.engine.is_inherited()
            && lock(&self.detached_requests.requests).iter().any(DetachedRequest::is_on_this_thread)
    }

    /// Fails the communicator if this thread's request is detached, and so has no place in the order of calls.
    #[inline(always)]
    pub(super) fn refuse_if_detached(&self) -> Result<()> {
        if self.is_detached() { Err(self.engine.fail(self.lost_place())) } else { Ok(()) }
    }

    #[cold]
    fn lost_place(&self) -> Error {
        let predicate = "made a call in a request that later calls had passed, while it waited in a send or a receive, \
                         so the ranks may pair it wrongly. Give each send and receive a request of its own";
        Error::of_rank(ErrorKind::Mismatch, self.engine.world().rank, predicate)
    }

    /// Waits for the earlier requests that are detached, and use the memory of `tasks`.
    #[inline(always)]
    pub(super) fn await_memory_of(&self, tasks: &[Task<'_>]) -> Result<()> {
        if self.queue.detached() == 0 {
            return Ok(());
        }
        for blocks in tasks.iter().flat_map(Task::buffers) {
            self.await_memory(blocks.send, *blocks.recv)?;
        }
        Ok(())
    }

    /// Waits for the earlier requests that are detached, and would race with a call that reads `read` and writes
    /// `written`.
    #[inline(never)]
    pub fn await_memory(&self, read: Span<'_>, written: Span<'_>) -> Result<()> {
        if self.queue.detached() == 0 {
            return Ok(());
        }
        self.engine.check()?;
        let is_free = |requests: &mut Vec<DetachedRequest>| {
            let mut earlier = requests.iter().take_while(|request| !request.is_on_this_thread());
            !earlier.any(|request| request.conflicts_with(read, written))
        };
        let DetachedRequests { requests, has_ended } = &self.detached_requests;
        self.await_jobs(|timeout| is_free(&mut wait_until(has_ended, requests, timeout, is_free)))
    }

    /// Forgets a request whose operation has returned, whether or not it was detached.
    pub fn end_request(&self, claim: &Arc<RequestClaim>) {
        if self.queue.is_in_job() {
            return self.release_request(claim);
        }
        lock(&self.detached_requests.requests).retain(|request| !Arc::ptr_eq(&request.claim, claim));
        self.detached_requests.has_ended.notify_all();
    }
}
