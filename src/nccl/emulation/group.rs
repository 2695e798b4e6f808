//! Queues a thread's calls while a group is open, and launches them: at once, or for non-blocking
//! communicators, on a thread of their own.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

use super::joining::{self, Joining};
use super::outcome::{DONE, Failure, Outcome, caught};
use super::transfer::{self, Transfers};
use crate::nccl::abi::{ResultCode, SimInfo};
use crate::os;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static QUEUE: RefCell<Queue> = RefCell::default();
}

#[derive(Default)]
struct Queue {
    batch: Batch,
    /// The first call that failed, which spoils the whole group.
    failure: Option<Failure>,
}

/// Calls that are launched together.
#[derive(Default)]
pub(super) struct Batch {
    pub joinings: Vec<Joining>,
    /// One entry for each communicator.
    pub transfers: Vec<Transfers>,
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

pub(super) fn spoil(failure: Failure) {
    if is_open() {
        let _ = QUEUE.try_with(|queue| _ = queue.borrow_mut().failure.get_or_insert(failure));
    }
}

/// Adds a call to the open group, or with none, launches it alone.
pub(super) fn submit(add: impl FnOnce(&mut Batch)) -> Outcome {
    if is_open() {
        QUEUE.with_borrow_mut(|queue| add(&mut queue.batch));
        return DONE;
    }
    let mut batch = Batch::default();
    add(&mut batch);
    batch.launch()
}

pub(super) fn group_start() -> Outcome {
    DEPTH.set(DEPTH.get() + 1);
    DONE
}

pub(super) fn group_end() -> Outcome {
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(|| Failure::usage("no group is open on this thread"))?);
    if is_open() {
        return DONE;
    }
    match QUEUE.take() {
        Queue { batch, failure: None } => batch.launch(),
        Queue { batch, failure: Some(failure) } => Err(batch.discard(failure)),
    }
}

pub(super) fn group_simulate_end(_estimate: *mut SimInfo) -> Outcome {
    let refusal = Failure::unsupported("simulating a group");
    spoil(refusal.clone());
    group_end().and(Err(refusal))
}

impl Batch {
    /// A communicator whose init never runs keeps the reason.
    fn discard(self, failure: Failure) -> Failure {
        self.joinings.iter().fold(failure, |failure, joining| joining.comm.note(failure))
    }

    fn launch(self) -> Outcome {
        if let Err(failure) = self.transfers.iter().try_for_each(Transfers::check) {
            return Err(self.discard(failure));
        }
        let joining = self.joinings.iter().map(|joining| &joining.comm);
        let comms: Vec<_> = joining.chain(self.transfers.iter().map(|each| &each.comm)).cloned().collect();
        let is_blocking = comms.is_empty() || comms.iter().any(|comm| comm.is_blocking);
        if is_blocking || self.transfers.iter().any(Transfers::need_their_thread) {
            return self.run();
        }
        let busy: Vec<_> = comms.iter().map(|comm| comm.busy()).collect();
        // Weak, so that once a communicator is seen to be idle, destroying it frees it.
        let comms: Vec<_> = comms.into_iter().map(|comm| Arc::downgrade(&comm)).collect();
        let fail_all =
            move |failure: &Failure| comms.iter().flat_map(Weak::upgrade).for_each(|comm| comm.fail(failure));
        let fail_later = fail_all.clone();
        let job = move || {
            let _ = caught(|| self.run()).inspect_err(fail_later);
            drop(busy);
        };
        os::spawn("nccl-stub-call", job).map_err(Failure::from).inspect_err(fail_all)?;
        Ok(ResultCode::IN_PROGRESS)
    }

    fn run(self) -> Outcome {
        joining::run(self.joinings)?;
        transfer::run(self.transfers)
    }
}
