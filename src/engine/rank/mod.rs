//! One rank of a CPU communicator. `join.rs` makes it, and `run.rs` runs its tasks.

mod join;
mod run;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use scopeguard::ScopeGuard;

use super::bootstrap::{Network, Origin};
use super::control::Control;
use super::endpoint::sharing::Sharing;
use super::endpoint::{Endpoint, Pipes};
use super::hosts::Hosts;
use crate::config::Settings;
use crate::operation::World;
use crate::os::{Exclusive, HostShare};
use crate::protocol::UNNUMBERED;
use crate::reduce::Pairing;
use crate::{Error, Result, Transport};

/// One rank of a CPU communicator. Collectives from several threads take turns, and sends and receives go on beside
/// them. Dropping the engine tells the peers that this rank has left.
pub(crate) struct Engine {
    /// Holds the first failure and what is known of the peers. Any thread may abort through it.
    pub(super) control: Arc<Control>,
    wants_gpu: bool,
    host: HostShare,
    /// The windows that the ranks have registered.
    pub(super) sharing: Arc<Sharing>,
    /// The links for collectives. A collective holds them from its start to its end.
    pub(super) endpoint: Exclusive<Endpoint>,
    /// The most bytes in one message on a link.
    piece: usize,
    /// Which ranks share a host, if the order of reductions is to follow that.
    followed_hosts: Option<Box<Hosts>>,
    is_replacement: bool,
    /// The links for sends and receives.
    pipes: Arc<Pipes>,
    pub(super) network: Network,
    /// How the job was joined, for `replace`. A sub-communicator has none.
    pub(super) origin: Option<Origin>,
    /// Whether `shrink` has been called, which may happen only once.
    pub(super) has_shrunk: AtomicBool,
    /// How often `split` has been called.
    pub(super) splits: AtomicU64,
    /// How many calls this rank has [abandoned](Self::abandon_call).
    abandoned: AtomicU64,
    /// How often `subgroup` has been called with each list.
    pub(super) subgroup_calls: Mutex<BTreeMap<Vec<usize>, u64>>,
}

impl Engine {
    #[inline]
    pub fn world(&self) -> World {
        self.control.world
    }

    pub fn settings(&self) -> &Settings {
        &self.control.settings
    }

    /// Whether any rank names a device or requires NCCL, so that all the ranks must agree on a backend.
    #[inline]
    pub fn wants_gpu(&self) -> bool {
        self.wants_gpu
    }

    /// How this rank shares its host with other ranks.
    #[inline]
    pub fn host(&self) -> HostShare {
        self.host
    }

    /// Whether this rank joined a running job, in the place of a lost rank.
    #[inline]
    pub fn is_replacement(&self) -> bool {
        self.is_replacement
    }

    /// The pairs of ranks whose operands a reduction combines, level by level as [`Pairing::levels`] gives them, in the
    /// order that the settings ask for.
    pub fn pairs(&self) -> Vec<Vec<(usize, usize)>> {
        match &self.followed_hosts {
            Some(hosts) => hosts.levels(),
            None => Pairing::new(self.world().ranks).levels().collect(),
        }
    }

    /// How `peer` is reached; `None` for this rank itself and for a rank that does not exist.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        self.network.links.transport(peer)
    }

    /// How long this rank has waited, and for whom. The figures can be read during a call.
    pub fn waits(&self) -> Arc<super::Waits> {
        self.pipes.waits.clone()
    }

    /// Whether this is a forked child's copy, which must not touch the parent's communicator in any way.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.network.fork_generation.is_inherited()
    }

    /// Fails if the communicator has failed or was inherited.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::argument("this communicator was inherited through fork: a child must join its own"));
        }
        self.control.check(UNNUMBERED)
    }

    /// Like [`check`](Self::check), but lets pass a peer's failure that came after every call made here.
    pub fn check_so_far(&self) -> Result<()> {
        let completed = self.control.completed();
        if completed == 0 || self.is_inherited() { self.check() } else { self.control.check(completed) }
    }

    /// Fails the communicator on every rank, and frees a call that is blocked on another thread.
    pub fn abort(&self, reason: &str) {
        if !self.is_inherited() {
            self.control.abort(reason);
        }
    }

    /// Runs `body`, and fails the communicator if a panic leaves it. That holds during another panic too.
    #[inline(always)]
    pub fn fail_on_panic<T>(&self, body: impl FnOnce() -> T) -> T {
        let guard = self.panic_guard();
        let outcome = body();
        ScopeGuard::into_inner(guard);
        outcome
    }

    /// A guard that aborts the communicator when it is dropped. [`ScopeGuard::into_inner`] disarms it.
    #[inline(always)]
    fn panic_guard(&self) -> ScopeGuard<(), impl FnOnce(())> {
        scopeguard::guard((), |()| self.abort("it panicked inside a call"))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort("it panicked");
        }
        // The fields are dropped after this, so the peers hear that the rank has left before any link closes.
        if !self.is_inherited() {
            self.control.leave();
        }
    }
}
