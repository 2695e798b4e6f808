//! Collects a thread's calls between `ncclGroupStart` and `ncclGroupEnd`, and launches them together.
//!
//! A group has two kinds of call. *Management* calls, such as inits and splits, move no data but wait for other ranks.
//! *Transfers* are all the calls that move data, collectives included.
//!
//! A group of transfers alone goes onto its streams, if all of them can be queued there. Any other group needs a thread
//! to run it. That is the caller's, unless all the group's communicators are non-blocking. A background thread then
//! runs it, and the caller gets `ncclInProgress` and polls for the outcome.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::comm::Comm;
use super::launch::{self, CommTransfers};
use super::management::{self, ManagementCall};
use super::outcome::{DONE, Failure, Outcome, caught};
use crate::executor::JobOrder;
use crate::nccl::abi::{ResultCode, SimInfo};

thread_local! {
    /// How many groups are open on this thread, one inside the other.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// What the open groups have collected. Nested groups share it, since only the outermost end launches anything.
    static OPEN: RefCell<OpenGroup> = RefCell::default();
}

#[derive(Default)]
struct OpenGroup {
    calls: CallGroup,
    /// The failure of the first call that failed. The group's end reports it, and launches nothing.
    failure: Option<Failure>,
}

/// Calls that are launched together.
#[derive(Default)]
pub(super) struct CallGroup {
    pub management: Vec<ManagementCall>,
    /// One entry for each communicator.
    pub transfers: Vec<CommTransfers>,
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Makes the thread's open group, if there is one, fail at its end. Every entry point that fails comes here, so that a
/// group is never launched with one of its calls missing.
pub(super) fn spoil(failure: Failure) {
    if is_open() {
        // A thread that is ending has no group left to fail.
        let _ = OPEN.try_with(|open| {
            open.borrow_mut().failure.get_or_insert(failure);
        });
    }
}

/// Adds a call to the open group, or with none, launches it alone.
pub(super) fn submit(add: impl FnOnce(&mut CallGroup)) -> Outcome {
    if is_open() {
        OPEN.with_borrow_mut(|open| add(&mut open.calls));
        return DONE;
    }
    let mut calls = CallGroup::default();
    add(&mut calls);
    calls.launch()
}

/// [Submits](submit) work that waits for other ranks, on behalf of `comm`.
pub(super) fn manage(comm: Arc<Comm>, work: impl FnOnce(&Comm) -> Outcome<()> + Send + 'static) -> Outcome {
    submit(|calls| calls.management.push(ManagementCall { comm, work: Box::new(work) }))
}

pub(super) fn group_start() -> Outcome {
    DEPTH.set(DEPTH.get() + 1);
    DONE
}

pub(super) fn group_end() -> Outcome {
    if !is_open() {
        return Err(Failure::usage("no group is open on this thread"));
    }
    DEPTH.set(DEPTH.get() - 1);
    if is_open() {
        return DONE;
    }
    match OPEN.take() {
        OpenGroup { calls, failure: None } => calls.launch(),
        OpenGroup { calls, failure: Some(failure) } => Err(calls.discard(failure)),
    }
}

/// Ends a group and refuses to estimate its time. None of the group's calls is launched.
pub(super) fn group_simulate_end(_estimate: *mut SimInfo) -> Outcome {
    // The request cannot be passed on to NVIDIA's library. That library is used in its non-blocking mode, in which it
    // would run the group in earnest.
    let refusal = Failure::unsupported("simulating a group");
    spoil(refusal.clone());
    let _ = group_end()?;
    Err(refusal)
}

impl CallGroup {
    /// The transfers of `comm` in this group, to which a call can be added.
    pub fn transfers_of(&mut self, comm: Arc<Comm>) -> &mut CommTransfers {
        let index = match self.transfers.iter().position(|each| Arc::ptr_eq(&each.comm, &comm)) {
            Some(index) => index,
            None => {
                self.transfers.push(CommTransfers::new(comm));
                self.transfers.len() - 1
            }
        };
        &mut self.transfers[index]
    }

    /// Drops the calls because of `failure`, and returns the failure to give to the caller. A communicator whose init
    /// now never runs keeps the failure as its state, or it would be in progress for ever.
    fn discard(self, mut failure: Failure) -> Failure {
        for call in &self.management {
            failure = call.comm.note(failure);
        }
        failure
    }

    /// Puts the calls on their streams if that is possible. Otherwise a thread has to run them: the caller's if a
    /// communicator is blocking, and a background thread if none is.
    fn launch(mut self) -> Outcome {
        if let Err(failure) = self.transfers.iter().try_for_each(CommTransfers::check) {
            return Err(self.discard(failure));
        }
        if self.management.is_empty()
            && let Some(code) = launch::try_queue(&mut self.transfers)?
        {
            return Ok(code);
        }
        let managed = self.management.iter().map(|call| &call.comm);
        let comms: Vec<_> = managed.chain(self.transfers.iter().map(|each| &each.comm)).cloned().collect();
        // An empty group has no communicator whose thread could run it.
        let is_blocking = comms.is_empty() || comms.iter().any(|comm| comm.options.is_blocking);
        // `cudaStreamPerThread` would mean another stream on a background thread, so its calls stay on this one.
        if is_blocking || self.transfers.iter().any(CommTransfers::uses_per_thread_stream) {
            return self.run();
        }
        self.run_in_background(comms)
    }

    /// Has the first communicator's thread run all the calls. Each of `comms` is in progress until they have ended.
    fn run_in_background(self, comms: Vec<Arc<Comm>>) -> Outcome {
        debug_assert!(!comms.is_empty());
        // Graphs that were launched earlier have yet to push their jobs, which must come before this group's.
        for comm in &comms {
            if let Ok(executor) = comm.executor() {
                // A failure here also fails the communicator, so the job will find it.
                let _ = executor.await_graphs();
            }
        }
        let queue = comms[0].queue.clone();
        // A reservation counts as a job on another communicator's queue, so that communicator is in progress too, and
        // its later calls wait for this group.
        let reservations: Vec<_> = comms[1..].iter().map(|comm| comm.queue.reserve()).collect();
        if let Err(error) = queue.start() {
            let failure = Failure::from(error);
            fail_all(&comms, &failure);
            return Err(failure);
        }
        queue.push(JobOrder::Strict, move || {
            if let Err(failure) = caught(|| self.run()) {
                fail_all(&comms, &failure);
            }
            // The job lets go of the communicators before their reservations end. So once a communicator is seen to be
            // idle, destroying it frees it.
            drop(comms);
            drop(reservations);
            None
        });
        Ok(ResultCode::IN_PROGRESS)
    }

    fn run(self) -> Outcome {
        if let Err(failure) = management::run(self.management) {
            // The peers wait for the transfers, and would otherwise pair them with this rank's later calls.
            launch::abort_all(&self.transfers, &failure);
            return Err(launch::note_on_all(&self.transfers, failure));
        }
        launch::run(self.transfers)
    }
}

/// Makes `failure` the state of each communicator, which is where the caller of a non-blocking group looks for it.
fn fail_all(comms: &[Arc<Comm>], failure: &Failure) {
    for comm in comms {
        comm.fail(failure);
    }
}
