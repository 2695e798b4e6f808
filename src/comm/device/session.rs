//! A live NCCL communicator, and the watchdog that aborts it when anything goes wrong.
//!
//! NCCL notices neither a dead peer nor a mismatch, and its kernel then spins for ever. Only an abort frees the
//! stream, and the caller may be waiting on that stream and not on us, so it takes a thread.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::abilities::Abilities;
use super::in_flight::{InFlight, OldestWork, check_deadline};
use crate::cuda::{self, Context};
use crate::engine::Control;
use crate::nccl::abi::ResultCode;
use crate::nccl::config::InitConfig;
use crate::nccl::stub::CommHandle;
use crate::os::{Condvar, JoinHandle, lock, wait_until};
use crate::protocol::Replica;
use crate::{Error, ErrorKind, NcclStub, Result, os};

/// How often the watchdog looks.
const WATCH_PERIOD: Duration = Duration::from_millis(25);
/// How long work may outlast a lost rank, which may have exited after doing its part.
const LOST_RANK_GRACE: Duration = Duration::from_millis(75);
/// How long a send may outlast its receiver's orderly leaving.
const DEPARTURE_GRACE: Duration = Duration::from_secs(2);
/// How long the control channel is given to explain an error from NCCL, which names no rank.
const EXPLANATION_TIMEOUT: Duration = Duration::from_millis(150);
/// How long the control channel is given where NCCL says that the error is remote. NCCL may see a dying process's
/// sockets close well before the control channel does.
const REMOTE_EXPLANATION_TIMEOUT: Duration = Duration::from_secs(3);
/// How long each step of an orderly teardown is given.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// An NCCL communicator and its watchdog.
pub(super) struct Session {
    live: Arc<LiveNccl>,
    watchdog: Mutex<Option<JoinHandle<()>>>,
}

/// An NCCL communicator, which callers share with the watchdog.
pub(crate) struct LiveNccl {
    pub stub: NcclStub,
    pub comm: CommHandle,
    pub(super) abilities: Abilities,
    control: Arc<Control>,
    /// Held for the length of an abort, so that whoever comes second waits for it too.
    aborting: Mutex<()>,
    is_closing: Mutex<bool>,
    closing: Condvar,
    /// Dropped after the handle, whose resources live in it.
    _context: Context,
    /// NCCL may keep pointers to its strings.
    _config: InitConfig,
}

/// A communicator that NCCL has made, and what must outlive it.
pub(super) struct NewComm {
    pub stub: NcclStub,
    pub comm: CommHandle,
    pub context: Context,
    pub config: InitConfig,
}

/// How an NCCL communicator is to be freed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NcclTeardown {
    /// By finalize and destroy, unless the communicator has failed or one of those does.
    Orderly,
    Abort,
}

/// A rank that unfinished work may need, and that has died or left.
struct MissingRank {
    error: Error,
    /// How long the work may go on all the same.
    grace: Duration,
}

/// When the watchdog first saw that the oldest work misses a rank.
#[derive(Clone, Copy)]
struct FirstMissed {
    /// The work's [`since`](OldestWork::since), which identifies it.
    work_since: Duration,
    /// How long the work had waited then.
    waited: Duration,
}

impl Deref for Session {
    type Target = LiveNccl;

    fn deref(&self) -> &LiveNccl {
        &self.live
    }
}

impl Session {
    /// Starts the watchdog.
    pub fn start(
        NewComm { stub, comm, context, config }: NewComm,
        abilities: Abilities,
        control: Arc<Control>,
        in_flight: Arc<InFlight>,
    ) -> Result<Self> {
        let live = Arc::new(LiveNccl {
            stub,
            comm,
            abilities,
            control,
            aborting: Mutex::default(),
            is_closing: Mutex::default(),
            closing: Condvar::default(),
            _context: context,
            _config: config,
        });
        let watched = live.clone();
        let watchdog = os::spawn("nccl-stub-gpu", move || watched.watch(&in_flight))?;
        Ok(Self { live, watchdog: Mutex::new(Some(watchdog)) })
    }

    /// Stops the watchdog, and frees the communicator in bounded time.
    pub fn close(&self, teardown: NcclTeardown) {
        *lock(&self.is_closing) = true;
        self.closing.notify_one();
        if let Some(watchdog) = lock(&self.watchdog).take() {
            let _ = watchdog.join();
        }
        if teardown == NcclTeardown::Abort || self.control.failure().is_some() {
            return self.abort();
        }
        let destroyed = self.finalize_and_destroy();
        if destroyed.is_err() {
            self.abort();
        }
    }

    fn finalize_and_destroy(&self) -> Result<()> {
        let _ = self.stub.comm_finalize(&self.comm)?;
        self.stub.busy_wait(&self.comm, TEARDOWN_TIMEOUT)?;
        self.stub.comm_destroy_within(&self.comm, TEARDOWN_TIMEOUT)
    }
}

impl LiveNccl {
    /// Waits until NCCL's background work on `comm`, which is this communicator or its child, has ended.
    pub fn await_ready(&self, comm: &CommHandle) -> Result<()> {
        // If the caller's interrupt check panics, NCCL must not go on to launch work on the caller's buffers.
        let guard = scopeguard::guard((), |()| {
            self.control.abort("it panicked inside a call");
            self.abort();
        });
        let outcome = self.stub.busy_wait_with(comm, &|waited| {
            self.check()?;
            self.control.check_interrupt()?;
            if waited > LOST_RANK_GRACE
                && let Some(lost) = self.control.with_replica(Replica::lost)
            {
                return Err(lost);
            }
            check_deadline(&self.control, waited, &[])
        });
        scopeguard::ScopeGuard::into_inner(guard);
        outcome
    }

    fn check(&self) -> Result<()> {
        match self.control.failure() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Fails the communicator in `operation`. It returns only after the abort, since until then NCCL might yet
    /// launch work on buffers that the caller is about to free.
    pub fn give_up(&self, error: Error, operation: &dyn Display) -> Error {
        let error = self.control.fail_in(self.explained(error), Some(operation));
        self.abort();
        error
    }

    /// The error to report in place of `error`.
    /// NCCL's own errors often come of a peer's death, which the control channel can name.
    fn explained(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Nccl {
            return error;
        }
        let limit = if error.result_code() == ResultCode::REMOTE_ERROR {
            REMOTE_EXPLANATION_TIMEOUT
        } else {
            EXPLANATION_TIMEOUT
        };
        let explained = self.control.await_replica(limit, |replica| match replica.lost() {
            Some(lost) => Some(lost),
            // Any other failure ends the wait, and explains nothing.
            None if replica.failure().is_some() => Some(error.clone()),
            None => None,
        });
        explained.unwrap_or(error)
    }

    /// Aborts NCCL's communicator, which ends its kernels. It returns when that is done, whichever thread began it.
    pub fn abort(&self) {
        let _aborting = lock(&self.aborting);
        if !self.comm.is_aborted() {
            // An aborted kernel may hand its peers junk, so they must have heard of the failure first.
            os::sleep(WATCH_PERIOD);
        }
        if let Err(error) = self.stub.comm_abort(&self.comm) {
            crate::warning::warn(format_args!("NCCL's communicator was not freed: {error}"));
        }
    }

    /// The body of the watchdog's thread.
    fn watch(&self, in_flight: &InFlight) {
        let _ignoring = cuda::ignore_captures();
        let mut first_missed = None;
        loop {
            let is_closing = *wait_until(&self.closing, &self.is_closing, WATCH_PERIOD, |is_closing| *is_closing);
            if is_closing {
                return;
            }
            let inspected = self.inspect(in_flight, &mut first_missed);
            if inspected.is_err() {
                return self.abort();
            }
        }
    }

    /// Fails if the communicator has failed, or fails it if its oldest work will never finish.
    fn inspect(&self, in_flight: &InFlight, first_missed: &mut Option<FirstMissed>) -> Result<()> {
        self.check()?;
        let oldest = in_flight.oldest(&self.control, &|| self.check()).map_err(|error| self.control.fail(error))?;
        let Some(oldest) = oldest else { return Ok(()) };
        self.diagnose(&oldest, first_missed).map_err(|error| self.control.fail_in(error, Some(&oldest.call)))
    }

    /// Fails if `oldest` has missed a rank for too long, if NCCL reports an error, or if `oldest` is overdue.
    fn diagnose(&self, oldest: &OldestWork, first_missed: &mut Option<FirstMissed>) -> Result<()> {
        if let Some(missing) = self.control.with_replica(|replica| missing_rank(replica, &oldest.peers)) {
            let first = match *first_missed {
                Some(first) if first.work_since == oldest.since => first,
                _ => FirstMissed { work_since: oldest.since, waited: oldest.waited },
            };
            *first_missed = Some(first);
            if oldest.waited >= first.waited + missing.grace {
                return Err(missing.error);
            }
        }
        let _ = self.stub.comm_get_async_error(&self.comm).map_err(|error| self.explained(error))?;
        check_deadline(&self.control, oldest.waited, &oldest.peers)
    }
}

/// Any rank that is lost, or else the last of `peers` if all of them have left in good order.
fn missing_rank(replica: &Replica, peers: &[usize]) -> Option<MissingRank> {
    if let Some(error) = replica.lost() {
        return Some(MissingRank { error, grace: LOST_RANK_GRACE });
    }
    let mut departure = None;
    for &peer in peers {
        departure = Some(replica.departure(peer)?);
    }
    departure.map(|error| MissingRank { error, grace: DEPARTURE_GRACE })
}
