//! The thread's open group. A call outside one is a group of its own.

use std::cell::RefCell;
use std::sync::Arc;
use std::{mem, thread};

use crate::comm::Comm;
use crate::control::refuse;
use crate::operation::{self, Operation};
use crate::{IN_PROGRESS, INVALID_USAGE, Status};

/// What a group has queued for one communicator.
struct Queued {
    comm: Arc<Comm>,
    calls: Vec<&'static str>,
    /// With none, the communicator is to be initialised.
    operations: Vec<Operation>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    error: Option<i32>,
    queued: Vec<Queued>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

/// Queues an operation, or else an init. One call that fails spoils the whole group.
pub fn submit(call: &'static str, work: Status<(Arc<Comm>, Option<Operation>)>) -> Status {
    start();
    let accepted = GROUP.with_borrow_mut(|group| {
        let (comm, operation) = work.inspect_err(|&code| group.error = Some(code))?;
        let index = group.queued.iter().position(|queued| Arc::ptr_eq(&queued.comm, &comm)).unwrap_or_else(|| {
            group.queued.push(Queued { comm, calls: Vec::new(), operations: Vec::new() });
            group.queued.len() - 1
        });
        group.queued[index].calls.push(call);
        group.queued[index].operations.extend(operation);
        Ok(())
    });
    end(None).and(accepted)
}

pub fn end(call: Option<(&'static str, Status)>) -> Status {
    let closed = GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.checked_sub(1).map_or_else(|| refuse(INVALID_USAGE, "no group is open"), Ok)?;
        group.error = group.error.or(call.and_then(|(_, status)| status.err()));
        Status::Ok((group.depth == 0).then(|| mem::take(group)))
    })?;
    let Some(Group { error, mut queued, .. }) = closed else { return Ok(()) };
    error.map_or(Ok(()), Err)?;
    let perform = |Queued { comm, mut calls, operations }| {
        calls.extend(call.map(|(name, _)| name));
        let launched = comm.clone();
        comm.perform(
            calls,
            |comm| if operations.is_empty() { comm.join() } else { operation::launch(launched, operations) },
        )
    };
    if queued.len() == 1 {
        return perform(queued.remove(0));
    }
    // One thread may be driving several ranks, which wait for each other.
    thread::scope(|scope| {
        let threads: Vec<_> = queued.into_iter().map(|queued| scope.spawn(|| perform(queued))).collect();
        let codes = threads.into_iter().filter_map(|thread| thread.join().unwrap().err());
        codes.min_by_key(|&code| code == IN_PROGRESS).map_or(Ok(()), Err)
    })
}
