//! Lets later calls pass a request that waits in a send or a receive.
//!
//! A request of [transfers alone](Passing::AtOnce) steps aside as soon as it has to wait. Any other may go on to make
//! calls that must come before the later ones, so it steps aside only if it would otherwise deadlock. If it then makes
//! a call whose place a later one has taken, that is an error, and never a wrong pairing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::Mutex;

use super::{Executor, RequestClaim};
use crate::engine::{Bystanders, Need, Places};
use crate::memory::Span;
use crate::operation::Task;
use crate::os::{self, Condvar, lock, wait_until};
use crate::{Error, ErrorKind, Result};

/// Each request that is aside has a thread. Past this many, the next holds up the queue until it ends.
const MOST_ASIDE: usize = 1024;

/// When a request that waits in a send or a receive may be passed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Passing {
    #[default]
    IfDeadlocked,
    AtOnce,
}

/// The requests that have stepped aside and not ended, oldest first.
#[derive(Default)]
pub(super) struct Asides {
    requests: Mutex<Vec<Aside>>,
    has_ended: Condvar,
}

struct Aside {
    thread: usize,
    claim: Arc<RequestClaim>,
    /// Those of the call in which it stepped aside.
    read: Vec<Range<usize>>,
    written: Vec<Range<usize>>,
    /// The place that its next send or receive gets, unless a later call has taken it.
    places: Places,
}

impl Aside {
    fn is_disturbed_by(&self, read: Span<'_>, written: Span<'_>) -> bool {
        let meets = |ranges: &[Range<usize>], other: Range<usize>| {
            ranges.iter().any(|range| range.start.max(other.start) < range.end.min(other.end))
        };
        meets(&self.written, read.addresses())
            || meets(&self.written, written.addresses())
            || meets(&self.read, written.addresses())
    }
}

impl Bystanders for Executor {
    fn need(&self) -> Need {
        match self.running_request().map(|claim| claim.passing) {
            _ if self.queue.aside() >= MOST_ASIDE => Need::None,
            Some(Passing::AtOnce) => Need::Now,
            Some(Passing::IfDeadlocked) if self.queue.is_wanted() => Need::IfDeadlocked,
            _ => Need::None,
        }
    }

    fn let_pass(&self, tasks: &[Task<'_>], places: Places) {
        let Some(claim) = self.running_request() else { return };
        let blocks = || tasks.iter().flat_map(Task::buffers);
        // Later calls start as soon as the queue lets them, and then look here.
        let mut requests = lock(&self.asides.requests);
        if self.queue.step_aside(|| self.release_request(&claim)) {
            requests.push(Aside {
                thread: os::thread_token(),
                claim,
                read: blocks().map(|blocks| blocks.send.addresses()).collect(),
                written: blocks().map(|blocks| blocks.recv.addresses()).collect(),
                places,
            });
        }
    }

    fn check_place(&self, peer: usize, is_send: bool, place: u64) -> Result<()> {
        if self.queue.aside() == 0 {
            return Ok(());
        }
        let mut requests = lock(&self.asides.requests);
        let Some(own) = requests.iter_mut().find(|aside| aside.thread == os::thread_token()) else { return Ok(()) };
        let expected = std::mem::replace(&mut own.places[peer][usize::from(is_send)], place + 1);
        if place == expected { Ok(()) } else { Err(self.lost_place()) }
    }
}

impl Executor {
    /// Whether this thread runs a request that has stepped aside, and so waits for no other.
    #[inline]
    pub fn is_aside(&self) -> bool {
        let is_own = |aside: &Aside| aside.thread == os::thread_token();
        // A forked child may have inherited the lock.
        self.queue.aside() > 0 && !self.engine.is_inherited() && lock(&self.asides.requests).iter().any(is_own)
    }

    /// Fails the communicator if this thread's request has stepped aside, and so has no place in the order of calls.
    #[inline(always)]
    pub(super) fn refuse_aside(&self) -> Result<()> {
        if self.is_aside() { Err(self.engine.fail(self.lost_place())) } else { Ok(()) }
    }

    #[cold]
    fn lost_place(&self) -> Error {
        let predicate = "made a call in a request that later calls had passed, while it waited in a send or a receive, \
                         so the ranks may pair it wrongly. Give each send and receive a request of its own";
        Error::of_rank(ErrorKind::Mismatch, self.engine.world().rank, predicate)
    }

    /// Waits for the earlier requests that are aside, and use the memory of `tasks`.
    #[inline(always)]
    pub(super) fn await_memory_of(&self, tasks: &[Task<'_>]) -> Result<()> {
        if self.queue.aside() == 0 {
            return Ok(());
        }
        let mut buffers = tasks.iter().flat_map(Task::buffers);
        buffers.try_for_each(|blocks| self.await_memory(blocks.send, *blocks.recv))
    }

    /// Waits for the earlier requests that are aside, and would disturb or be disturbed by such use of two spans.
    #[inline(never)]
    pub fn await_memory(&self, read: Span<'_>, written: Span<'_>) -> Result<()> {
        if self.queue.aside() == 0 {
            return Ok(());
        }
        self.engine.check()?;
        let is_free = |requests: &mut Vec<Aside>| {
            let mut earlier = requests.iter().take_while(|aside| aside.thread != os::thread_token());
            !earlier.any(|aside| aside.is_disturbed_by(read, written))
        };
        let Asides { requests, has_ended } = &self.asides;
        self.await_jobs(|timeout| is_free(&mut wait_until(has_ended, requests, timeout, is_free)))
    }

    /// Called when a request's operation has returned.
    pub fn end_request(&self, claim: &Arc<RequestClaim>) {
        if self.queue.is_in_job() {
            return self.release_request(claim);
        }
        lock(&self.asides.requests).retain(|aside| !Arc::ptr_eq(&aside.claim, claim));
        self.asides.has_ended.notify_all();
    }
}
