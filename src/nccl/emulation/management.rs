//! Runs the calls of a group that move no data but wait for other ranks: inits, splits and registrations.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};

use super::comm::{Comm, CommEnd};
use super::outcome::{Outcome, caught};
use crate::executor::JobOrder;

thread_local! {
    /// The communicator whose abort ends the work that this thread is doing.
    static WATCHED: RefCell<Option<Arc<Comm>>> = const { RefCell::new(None) };
}

/// Whether this thread works for a communicator that has been aborted.
pub(super) fn is_aborted() -> bool {
    WATCHED.try_with(|watched| watched.borrow().iter().any(|comm| comm.has(CommEnd::Aborted))).unwrap_or(false)
}

/// Work that waits for other ranks, on behalf of a new communicator or of the parent of one.
pub(super) struct ManagementCall {
    pub comm: Arc<Comm>,
    pub work: ManagementWork,
}

pub(super) type ManagementWork = Box<dyn FnOnce(&Comm) -> Outcome<()> + Send>;

/// Runs each communicator's calls in their order, and returns the first failure.
///
/// The communicators may be ranks that wait for each other, so they must run at once. The first runs on this thread,
/// and each of the others on its own queue.
pub(super) fn run(mut calls: Vec<ManagementCall>) -> Outcome<()> {
    let Some(first_call) = calls.first() else { return Ok(()) };
    let first_comm = first_call.comm.clone();
    let for_this_thread = take_calls_of(&first_comm, &mut calls);
    drop(first_comm);

    let (sender, queued_outcomes) = mpsc::channel();
    let mut start_outcome = Ok(());
    while let Some(next_call) = calls.first() {
        let comm = next_call.comm.clone();
        let for_queue = take_calls_of(&comm, &mut calls);
        let sender = sender.clone();
        match comm.queue.start() {
            Ok(()) => comm.queue.push(JobOrder::Strict, move || {
                let outcome = run_in_order(for_queue);
                // The queue calls this once the job no longer counts as pending.
                Some(Box::new(move || _ = sender.send(outcome)))
            }),
            Err(error) => start_outcome = Err(comm.note(error.into())),
        }
    }
    drop(sender);

    // Every communicator is waited for, even after a failure.
    let own_outcome = run_in_order(for_this_thread);
    let mut outcome = start_outcome.and(own_outcome);
    for queued_outcome in queued_outcomes {
        if outcome.is_ok() {
            outcome = queued_outcome;
        }
    }
    outcome
}

fn take_calls_of(comm: &Arc<Comm>, calls: &mut Vec<ManagementCall>) -> Vec<ManagementCall> {
    calls.extract_if(.., |call| Arc::ptr_eq(&call.comm, comm)).collect()
}

/// Runs `calls` on this thread, up to the first that fails.
fn run_in_order(calls: Vec<ManagementCall>) -> Outcome<()> {
    for ManagementCall { comm, work } in calls {
        comm.flush();
        let outer = WATCHED.replace(Some(comm.clone()));
        let outcome = caught(|| work(&comm));
        WATCHED.set(outer);
        outcome.map_err(|failure| comm.note(failure))?;
    }
    Ok(())
}
