//! A communicator's health as its threads share it: the first failure, this rank's progress, and what is known of
//! the peers.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::channel::Channel;
use super::shared_family::SharedFamily;
use super::signals::CallSignals;
use crate::config::Settings;
use crate::engine::transport::Wakeup;
use crate::operation::World;
use crate::os::Yielding;
use crate::protocol::{
    CallProgress, CommunicatorId, ControlDelivery, Lineage, Replica, Timers, UNNUMBERED, collectives,
};
use crate::{Error, ErrorKind, Result};

/// One rank's handle on the control state of one communicator. Any thread may read it, or fail the communicator with it.
pub struct Control {
    pub(in crate::engine) world: World,
    pub(in crate::engine) settings: Settings,
    pub(in crate::engine) id: CommunicatorId,
    pub(in crate::engine) lineage: Lineage,
    pub(in crate::engine) timers: Timers,
    /// What this rank's calls sleep on.
    pub(in crate::engine) wakeup: Arc<Wakeup>,
    /// Tells a wait whether yielding the processor has been paying off.
    pub(in crate::engine) yielding: Yielding,
    pub(in crate::engine) progress: Arc<CallProgress>,
    /// Holds this communicator's replica, beside the replicas of the other communicators from the same join.
    pub(in crate::engine) shared_family: Arc<SharedFamily>,
    pub(super) signals: Arc<CallSignals>,
}

impl Control {
    /// Adds a communicator to this rank's family. Dropping the result takes it out again.
    pub(in crate::engine) fn open(
        shared_family: Arc<SharedFamily>,
        id: CommunicatorId,
        world: World,
        lineage: Lineage,
        settings: Settings,
        wakeup: Arc<Wakeup>,
        channel: Channel,
    ) -> Arc<Self> {
        let timers = Timers::new(settings.timeout, settings.host_timeout, world.ranks);
        let progress = Arc::<CallProgress>::default();
        let signals = Arc::new(CallSignals::new(wakeup.clone()));
        let delivery = match channel {
            Channel::Sockets { .. } => ControlDelivery::Relayed,
            Channel::Threads(_) => ControlDelivery::Direct,
        };
        let replica = Replica::new(world, lineage.clone(), timers, progress.clone(), delivery);
        shared_family.add(id, replica, signals.clone(), channel);
        let yielding = Yielding::default();
        Arc::new(Self { world, settings, id, lineage, timers, wakeup, yielding, progress, shared_family, signals })
    }

    #[inline]
    pub fn world(&self) -> World {
        self.world
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Starts the next collective and returns its number. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn enter(&self) -> u64 {
        let number = self.progress.enter();
        self.be_present();
        number
    }

    /// Notes that the collective with this `number` has finished on this rank.
    #[inline]
    pub fn complete(&self, number: u64) {
        self.progress.complete(number);
    }

    /// How many collectives this rank has finished.
    pub fn completed(&self) -> u64 {
        self.progress.completed()
    }

    /// Notes that a collective has moved data. Only the thread that holds the endpoint calls this.
    #[inline]
    pub fn step(&self) {
        self.progress.step_collective();
        self.be_present();
    }

    /// Notes that this rank is using the communicator, so its peers can expect it again if they had been told not to.
    #[inline]
    pub fn be_present(&self) {
        if self.progress.is_absent() {
            self.end_absences();
        }
    }

    #[cold]
    pub(in crate::engine) fn end_absences(&self) {
        self.shared_family.update(|family| family.end_absences());
    }

    /// A number that grows for as long as this rank's calls, or the calls that they wait behind, make progress.
    pub fn progress_count(&self) -> u64 {
        self.progress.steps() + self.signals.extensions.load(Ordering::Relaxed)
    }

    /// The number that `rank` had in the join that this communicator comes from.
    pub fn original_rank(&self, rank: usize) -> usize {
        self.lineage.original_of(rank)
    }

    /// A copy of [`Replica::alarms`], so that a waiter can tell cheaply whether to look.
    #[inline]
    pub(in crate::engine) fn alarms(&self) -> u64 {
        // Acquire: whoever sees the count also sees all that a departed peer wrote to shared memory.
        self.signals.alarms.load(Ordering::Acquire)
    }

    /// Reads this rank's replica, under the family's lock.
    pub fn with_replica<T>(&self, read: impl FnOnce(&Replica) -> T) -> T {
        self.shared_family.locally(|family| read(family.replica(self.id)))
    }

    /// Changes this rank's replica, and tells the peers.
    pub(in crate::engine) fn update<T>(&self, change: impl FnOnce(&mut Replica) -> T) -> T {
        self.shared_family.update(|family| change(family.replica_mut(self.id)))
    }

    /// Tells the peers that this rank is done.
    pub fn leave(&self) {
        self.update(Replica::leave);
    }
}

/// Failures.
impl Control {
    /// Fails if the call with this number must not go on.
    #[inline]
    pub fn check(&self, number: u64) -> Result<()> {
        self.signals.latch.check(number)
    }

    /// The first failure, if there has been one.
    pub fn failure(&self) -> Option<Error> {
        self.check(UNNUMBERED).err()
    }

    /// Has `watcher` called with the first failure as peers are told it: here and now if there has been one, and
    /// otherwise before any call ends in it. Several threads may call the watcher at once. No lock is held then, so the
    /// watcher may fail any communicator [from outside](Self::fail_from_outside).
    pub fn on_failure(&self, watcher: impl Fn(&Error) + Send + Sync + 'static) {
        self.signals.add_watcher(Arc::new(watcher));
        self.signals.tell_watchers();
    }

    /// Keeps this communicator's failure from being given as a warning.
    pub(in crate::engine) fn mute_failure_warning(&self) {
        self.signals.mute_warning();
    }

    /// Fails the communicator on every rank, unless it has failed already. Returns the first failure.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.fail_in(error, None)
    }

    /// Like [`fail`](Self::fail). With an `operation`, it is the one way in which a call's failure reaches the
    /// communicator and the related communicators. The first operation to end in the failure is named in it from then on.
    #[cold]
    pub fn fail_in(&self, error: Error, operation: Option<&dyn Display>) -> Error {
        // A lost or late rank that is not named belongs to a related communicator.
        let may_be_of_outsider = matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Timeout);
        let error = if may_be_of_outsider { error } else { error.or_of_rank(self.world.rank) };
        let latch = &self.signals.latch;
        self.shared_family.update(|family| {
            latch.set(&error, 0, operation);
            // An earlier failure may have spared the call that ends here. Peers must learn that it cannot finish.
            family.replica_mut(self.id).fail(&error);
            if operation.is_some() {
                family.note_failed_call(self.id);
            }
        });
        self.wakeup.wake();
        self.signals.tell_watchers();
        latch.reported(None).unwrap_or(error)
    }

    /// Fails the communicator on every rank, but lets the collectives that this rank has finished finish elsewhere.
    pub fn fail_from_outside(&self, error: Error) {
        self.update(|replica| replica.fail(&error));
    }

    /// The error for an `operation` that `error` kept from starting. Unless the caller's arguments were at fault, that is
    /// the communicator's failure. A failure that came between calls is given the name of `operation`.
    #[cold]
    pub fn turned_away(&self, error: Error, operation: &dyn Display) -> Error {
        if error.kind() == ErrorKind::InvalidArgument {
            return error;
        }
        self.shared_family.update(|family| family.note_failed_call(self.id));
        self.signals.tell_watchers();
        self.signals.latch.reported(Some(operation)).unwrap_or(error)
    }

    /// Fails the communicator because this rank gives up for `reason`. Returns the first failure.
    pub fn abort(&self, reason: &str) -> Error {
        self.fail(self.aborted(reason))
    }

    /// Ends this rank's calls as [`abort`](Self::abort) does, but tells the peers only that it has left.
    pub fn leave_at_once(&self, reason: &str) {
        self.signals.latch.set(&self.aborted(reason), 0, None);
        self.leave();
        self.wakeup.wake();
    }

    /// The error that says that this rank gave up for `reason`.
    pub fn aborted(&self, reason: &str) -> Error {
        let predicate = format_args!("aborted after {}: {reason}", collectives(self.completed()));
        Error::of_rank(ErrorKind::Aborted, self.world.rank, predicate)
    }

    /// Fails if the host program wants the current wait to end.
    pub fn check_interrupt(&self) -> Result<()> {
        if self.settings.interrupted() { Err(self.aborted("interrupted")) } else { Ok(()) }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.shared_family.remove(self.id);
    }
}
