//! A live NCCL communicator, and the watchdog that aborts it when anything goes wrong.
//!
//! NCCL notices neither a dead peer nor a mismatch, and its kernel then spins for ever. Only an abort frees the
//! stream, and the caller may be waiting on that stream and not on us, so it takes a thread.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::abilities::Abilities;
use super::in_flight::{InFlight, check_deadline};
use crate::cuda::{self, Context};
use crate::engine::Control;
use crate::nccl::abi::ResultCode;
use crate::nccl::config::InitConfig;
use crate::nccl::stub::CommHandle;
use crate::os::{Condvar, JoinHandle};
use crate::os::{lock, wait_until};
use crate::protocol::Replica;
use crate::{Error, ErrorKind, NcclStub, Result, os};

const TICK: Duration = Duration::from_millis(25);
/// How long work may outlast a lost rank, which may have exited after doing its part.
const SUSPICION: Duration = Duration::from_millis(75);
/// How long a send may outlast its receiver's orderly leaving.
const LINGER: Duration = Duration::from_secs(2);
/// How long the control channel is given to explain an error from NCCL, which names no rank.
const EXPLANATION: Duration = Duration::from_millis(150);
/// The same where NCCL says that the error is remote. NCCL may see a dying process's sockets close well before the
/// control channel does.
const REMOTE_EXPLANATION: Duration = Duration::from_secs(3);
/// How long each step of an orderly teardown is given.
const TEARDOWN: Duration = Duration::from_secs(5);

pub(super) struct Session {
    live: Arc<Live>,
    watchdog: Mutex<Option<JoinHandle<()>>>,
}

pub(crate) struct Live {
    pub stub: NcclStub,
    pub comm: CommHandle,
    pub abilities: Abilities,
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
pub(super) struct Started {
    pub stub: NcclStub,
    pub comm: CommHandle,
    pub context: Context,
    pub config: InitConfig,
}

impl Deref for Session {
    type Target = Live;

    fn deref(&self) -> &Live {
        &self.live
    }
}

impl Session {
    pub fn start(
        Started { stub, comm, context, config }: Started,
        abilities: Abilities,
        control: Arc<Control>,
        in_flight: Arc<InFlight>,
    ) -> Result<Self> {
        let live = Arc::new(Live {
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

    /// Frees the communicator in bounded time: in good order if it `is_sound`, and otherwise by abort.
    pub fn close(&self, is_sound: bool) {
        *lock(&self.is_closing) = true;
        self.closing.notify_one();
        let _ = lock(&self.watchdog).take().map(JoinHandle::join);
        let finish = || {
            let _ = self.stub.comm_finalize(&self.comm)?;
            self.stub.busy_wait(&self.comm, TEARDOWN)?;
            self.stub.comm_destroy_within(&self.comm, TEARDOWN)
        };
        if !is_sound || self.control.failure().is_some() || finish().is_err() {
            self.abort();
        }
    }
}

impl Live {
    /// Waits until NCCL's background work on `comm`, which is this communicator or its child, has ended.
    pub fn await_ready(&self, comm: &CommHandle) -> Result<()> {
        // If the caller's interrupt check panics, NCCL must not go on to launch work on the caller's buffers.
        let guard = scopeguard::guard((), |()| {
            self.control.abort("it panicked inside a call");
            self.abort();
        });
        let outcome = self.stub.busy_wait_with(comm, &|waited| {
            self.check().and_then(|()| self.control.check_interrupt())?;
            let lost = (waited > SUSPICION).then(|| self.control.with_replica(Replica::lost)).flatten();
            lost.map_or_else(|| check_deadline(&self.control, waited, &[]), Err)
        });
        scopeguard::ScopeGuard::into_inner(guard);
        outcome
    }

    fn check(&self) -> Result<()> {
        self.control.failure().map_or(Ok(()), Err)
    }

    /// Fails the communicator in `operation`. It returns only after the abort, since until then NCCL might yet
    /// launch work on buffers that the caller is about to free.
    pub fn give_up(&self, error: Error, operation: &dyn Display) -> Error {
        let error = self.control.fail_in(self.explained(error), Some(operation));
        self.abort();
        error
    }

    /// NCCL's own errors often come of a peer's death, which the control channel can name.
    fn explained(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Nccl {
            return error;
        }
        let explanation = |replica: &Replica| replica.lost().map(Some).or(replica.failure().map(|_| None));
        let limit = if error.result_code() == ResultCode::REMOTE_ERROR { REMOTE_EXPLANATION } else { EXPLANATION };
        self.control.await_replica(limit, explanation).flatten().unwrap_or(error)
    }

    pub fn abort(&self) {
        let _aborting = lock(&self.aborting);
        if !self.comm.is_aborted() {
            // An aborted kernel may hand its peers junk, so they must have heard of the failure first.
            os::sleep(TICK);
        }
        if let Err(error) = self.stub.comm_abort(&self.comm) {
            crate::warning::warn(format_args!("NCCL's communicator was not freed: {error}"));
        }
    }

    fn watch(&self, in_flight: &InFlight) {
        let _ignoring = cuda::ignore_captures();
        let mut noticed = None;
        while !*wait_until(&self.closing, &self.is_closing, TICK, |is_closing| *is_closing) {
            if self.inspect(in_flight, &mut noticed).is_err() {
                return self.abort();
            }
        }
    }

    /// `noticed` is when the oldest work began to wait, and how long it had waited when first seen to miss a rank.
    fn inspect(&self, in_flight: &InFlight, noticed: &mut Option<(Duration, Duration)>) -> Result<()> {
        self.check()?;
        let oldest = in_flight.oldest(&self.control, &|| self.check()).map_err(|error| self.control.fail(error))?;
        let Some(oldest) = oldest else { return Ok(()) };
        let mut diagnose = || {
            let gone = self.control.with_replica(|replica| {
                let departures = oldest.peers.iter().map(|&peer| replica.departure(peer)).collect::<Option<Vec<_>>>();
                let left = departures.and_then(|mut departures| departures.pop()).map(|error| (error, LINGER));
                replica.lost().map(|error| (error, SUSPICION)).or(left)
            });
            if let Some((error, grace)) = gone {
                noticed.take_if(|(since, _)| *since != oldest.since);
                if oldest.waited >= noticed.get_or_insert((oldest.since, oldest.waited)).1 + grace {
                    return Err(error);
                }
            }
            let _ = self.stub.comm_get_async_error(&self.comm).map_err(|error| self.explained(error))?;
            check_deadline(&self.control, oldest.waited, &oldest.peers)
        };
        diagnose().map_err(|error| self.control.fail_in(error, Some(&oldest.call)))
    }
}
