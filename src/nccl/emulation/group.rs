//! Queues a thread's calls while a group is open, and launches them: onto their streams, at once, or for
//! non-blocking communicators, on the executor's queue.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::comm::Comm;
use super::launch::{self, Transfers};
use super::management::{self, Management};
use super::outcome::{DONE, Failure, Outcome, caught};
use crate::executor::Order;
use crate::nccl::abi::{ResultCode, SimInfo};

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPEN: RefCell<OpenGroup> = RefCell::default();
}

#[derive(Default)]
struct OpenGroup {
    batch: Batch,
    /// The first call that failed, which spoils the whole group.
    failure: Option<Failure>,
}

/// Calls that are launched together.
#[derive(Default)]
pub(super) struct Batch {
    pub management: Vec<Management>,
    /// One entry for each communicator.
    pub transfers: Vec<Transfers>,
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

pub(super) fn spoil(failure: Failure) {
    if is_open() {
        let _ = OPEN.try_with(|open| _ = open.borrow_mut().failure.get_or_insert(failure));
    }
}

/// Adds a call to the open group, or with none, launches it alone.
pub(super) fn submit(add: impl FnOnce(&mut Batch)) -> Outcome {
    if is_open() {
        OPEN.with_borrow_mut(|open| add(&mut open.batch));
        return DONE;
    }
    let mut batch = Batch::default();
    add(&mut batch);
    batch.launch()
}

/// [Submits](submit) work that waits for other ranks, on behalf of `comm`.
pub(super) fn manage(comm: Arc<Comm>, work: impl FnOnce(&Comm) -> Outcome<()> + Send + 'static) -> Outcome {
    submit(|batch| batch.management.push(Management { comm, work: Box::new(work) }))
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
    match OPEN.take() {
        OpenGroup { batch, failure: None } => batch.launch(),
        OpenGroup { batch, failure: Some(failure) } => Err(batch.discard(failure)),
    }
}

pub(super) fn group_simulate_end(_estimate: *mut SimInfo) -> Outcome {
    // NVIDIA's library is used in its non-blocking mode, in which it would run the group in earnest.
    let refusal = Failure::unsupported("simulating a group");
    spoil(refusal.clone());
    group_end().and(Err(refusal))
}

impl Batch {
    pub fn transfers_of(&mut self, comm: Arc<Comm>) -> &mut Transfers {
        let index = self.transfers.iter().position(|each| Arc::ptr_eq(&each.comm, &comm)).unwrap_or_else(|| {
            self.transfers.push(Transfers::new(comm));
            self.transfers.len() - 1
        });
        &mut self.transfers[index]
    }

    /// A communicator whose init never runs keeps the reason.
    fn discard(self, failure: Failure) -> Failure {
        self.management.iter().fold(failure, |failure, call| call.comm.note(failure))
    }

    fn launch(mut self) -> Outcome {
        if let Err(failure) = self.transfers.iter().try_for_each(Transfers::check) {
            return Err(self.discard(failure));
        }
        if self.management.is_empty()
            && let Some(code) = launch::try_queue(&mut self.transfers)?
        {
            return Ok(code);
        }
        let managed = self.management.iter().map(|call| &call.comm);
        let comms: Vec<_> = managed.chain(self.transfers.iter().map(|each| &each.comm)).cloned().collect();
        let is_blocking = comms.is_empty() || comms.iter().any(|comm| comm.options.is_blocking);
        if is_blocking || self.transfers.iter().any(Transfers::need_their_thread) {
            return self.run();
        }
        // A failure here is the communicator's, and the job will find it.
        comms.iter().filter_map(|comm| comm.executor().ok()).for_each(|executor| _ = executor.await_graphs());
        // The first communicator's thread does the work of all.
        let queue = comms[0].queue.clone();
        let reservations: Vec<_> = comms[1..].iter().map(|comm| comm.queue.reserve()).collect();
        queue.start().map_err(Failure::from).inspect_err(|failure| comms.iter().for_each(|comm| comm.fail(failure)))?;
        queue.push(Order::Strict, move || {
            let _ = caught(|| self.run()).inspect_err(|failure| comms.iter().for_each(|comm| comm.fail(failure)));
            // In this order, so that once a communicator is seen to be idle, destroying it frees it.
            drop((comms, reservations));
            None
        });
        Ok(ResultCode::IN_PROGRESS)
    }

    fn run(self) -> Outcome {
        management::run(self.management)?;
        launch::run(self.transfers)
    }
}
