//! Runs the calls of a group that move no data but wait for other ranks: inits, splits and registrations.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};

use super::comm::{Comm, End};
use super::outcome::{Outcome, caught};
use crate::executor::Order;

thread_local! {
    /// The communicator whose abort ends the work that this thread is doing.
    static WATCHED: RefCell<Option<Arc<Comm>>> = const { RefCell::new(None) };
}

/// Whether this thread works for a communicator that has been aborted.
pub(super) fn is_aborted() -> bool {
    WATCHED.try_with(|watched| watched.borrow().iter().any(|comm| comm.has(End::Aborted))).unwrap_or(false)
}

/// Work that waits for other ranks, on behalf of a new communicator or of the parent of one.
pub(super) struct Management {
    pub comm: Arc<Comm>,
    pub work: Work,
}

pub(super) type Work = Box<dyn FnOnce(&Comm) -> Outcome<()> + Send>;

/// Runs each communicator's work in order. They may be waiting for each other, so all but the first use their queues.
pub(super) fn run(mut calls: Vec<Management>) -> Outcome<()> {
    let run_all = |calls: Vec<Management>| {
        calls.into_iter().try_for_each(|Management { comm, work }| {
            comm.flush();
            let outer = WATCHED.replace(Some(comm.clone()));
            let outcome = caught(|| work(&comm));
            WATCHED.set(outer);
            outcome.map_err(|failure| comm.note(failure))
        })
    };
    let mut next = || {
        let comm = calls.first()?.comm.clone();
        Some((Vec::from_iter(calls.extract_if(.., |each| Arc::ptr_eq(&each.comm, &comm))), comm))
    };
    let Some((first, _)) = next() else { return Ok(()) };
    let ((sender, outcomes), mut outcome) = (mpsc::channel(), Ok(()));
    while let Some((own, comm)) = next() {
        let sender = sender.clone();
        match comm.queue.start() {
            Ok(()) => comm.queue.push(Order::Strict, move || {
                let outcome = run_all(own);
                Some(Box::new(move || _ = sender.send(outcome)))
            }),
            Err(error) => outcome = Err(comm.note(error.into())),
        }
    }
    drop(sender);
    outcomes.iter().fold(outcome.and(run_all(first)), Outcome::and)
}
