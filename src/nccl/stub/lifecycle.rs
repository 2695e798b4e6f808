//! The calls that make, query, wait for and end communicators.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::time::Duration;

use super::{CommHandle, NcclStub, Status, group, integer, present};
use crate::nccl::abi::{CommConfig, NcclId, RawComm, ResultCode, SHRINK_ABORT, SPLIT_NO_COLOR};
use crate::operation::World;
use crate::{Backend, Error, Result};

/// Whether a communicator's calls may return before their work is on the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// A call returns only once its work is on the stream. While it is blocked inside NCCL it has no deadline, and no
    /// abort can free it.
    Blocking,
    /// A call may return early, with [`Status::InProgress`]. Only in this mode can every wait on NCCL have a deadline.
    NonBlocking,
}

impl NcclStub {
    /// Makes an id, which every rank of one new communicator must be given. This process must outlive their init.
    pub fn get_unique_id(&self) -> Result<NcclId> {
        let mut id = NcclId([0; 128]);
        // SAFETY: the call writes an id to the local.
        let _ = self
            .0
            .status("ncclGetUniqueId", self.with_own_settings(|| unsafe { (self.0.table.get_unique_id)(&mut id) }))?;
        Ok(id)
    }

    /// Joins a blocking communicator, on the thread's current CUDA device.
    pub fn comm_init_rank(&self, ranks: usize, id: &NcclId, rank: usize) -> Result<CommHandle> {
        let (ranks, rank) = self.check_init(ranks, id, rank)?;
        // SAFETY: the slot outlives the communicator.
        self.init("ncclCommInitRank", |slot| unsafe { (self.0.table.comm_init_rank)(slot, ranks, *id, rank) })
    }

    /// Joins a communicator, on the thread's current CUDA device. [`busy_wait`](Self::busy_wait) for it before use,
    /// whatever the mode: `NCCL_COMM_BLOCKING` overrides it.
    pub fn comm_init_rank_config(&self, ranks: usize, id: &NcclId, rank: usize, mode: Mode) -> Result<CommHandle> {
        // SAFETY: the argument is a whole config, with no strings.
        unsafe { self.comm_init_rank_with(ranks, id, rank, &mut CommConfig::new(mode == Mode::Blocking)) }
    }

    /// Like [`comm_init_rank_config`](Self::comm_init_rank_config), with a whole config.
    ///
    /// # Safety
    /// `config` is an `ncclConfig_t` of some release, whose strings outlive the communicator.
    pub(crate) unsafe fn comm_init_rank_with(
        &self,
        ranks: usize,
        id: &NcclId,
        rank: usize,
        config: *mut CommConfig,
    ) -> Result<CommHandle> {
        let (ranks, rank) = self.check_init(ranks, id, rank)?;
        let init = self.0.table.comm_init_rank_config;
        let mut code = ResultCode::SUCCESS;
        let comm = self.init("ncclCommInitRankConfig", |slot| {
            // SAFETY: the slot outlives the communicator, and the config is copied.
            code = unsafe { init(slot, ranks, *id, rank, config) };
            code
        });
        if code == ResultCode::UNHANDLED_CUDA_ERROR && !group::is_open() {
            // With no usable device, NCCL from 2.23.4 leaves a group of its own open, which would swallow this
            // thread's later calls. Where it left none, the extra end is refused and does no harm.
            // SAFETY: the call has no arguments, and no call is queued.
            let _ = unsafe { (self.0.table.group_end)() };
        }
        comm
    }

    /// Makes a whole blocking communicator in this process, with one rank on each of `devices`.
    pub fn comm_init_all(&self, devices: &[usize]) -> Result<Vec<CommHandle>> {
        let ranks = integer("the number of devices", devices.len())?;
        let devices = devices.iter().map(|&device| integer("a device", device)).collect::<Result<Vec<_>>>()?;
        if group::is_open() {
            return Err(Error::argument("comm_init_all cannot be part of a group"));
        }
        let mut raws = vec![RawComm::NULL; devices.len()];
        // SAFETY: both arrays hold `ranks` items, and outside a group the call is done with them when it returns.
        let code = self
            .with_own_settings(|| unsafe { (self.0.table.comm_init_all)(raws.as_mut_ptr(), ranks, devices.as_ptr()) });
        let _ = self.0.status("ncclCommInitAll", code)?;
        Ok(raws.into_iter().map(|raw| CommHandle::new(&self.0, raw, None)).collect())
    }

    /// Checks the arguments of an init, and returns the number of ranks and the rank as C takes them.
    fn check_init(&self, ranks: usize, id: &NcclId, rank: usize) -> Result<(c_int, c_int)> {
        if rank >= ranks {
            return Err(Error::argument(format_args!("the rank is {rank}: expected less than the {ranks} ranks")));
        }
        self.check_id(id)?;
        Ok((integer("the number of ranks", ranks)?, integer("the rank", rank)?))
    }

    /// Makes a handle, and has `init` fill its slot. A failed init may leave a live communicator there, which is aborted
    /// as the handle is dropped.
    fn init(&self, name: &str, init: impl FnOnce(*mut RawComm) -> ResultCode) -> Result<CommHandle> {
        let comm = CommHandle::new(&self.0, RawComm::NULL, None);
        let state = comm.state();
        let guard = state.lock()?;
        let status = self.0.status(name, self.with_own_settings(|| init(state.slot())));
        state.pass_lock_to_group(guard);
        let _ = status?;
        Ok(comm)
    }

    /// Divides a communicator: ranks of one color form a new one, ordered by key and then by rank. Every rank
    /// must call this, and those with no color get `None`. Needs NCCL 2.18.
    ///
    /// [`busy_wait`](Self::busy_wait) for the new communicator, or with none, for `comm`. To stop a split that
    /// is in progress, abort `comm`.
    pub fn comm_split(&self, comm: &CommHandle, color: Option<usize>, key: i32) -> Result<Option<CommHandle>> {
        // SAFETY: there is no config.
        unsafe { self.comm_split_with(comm, color, key, ptr::null_mut()) }
    }

    /// Like [`comm_split`](Self::comm_split), with a config for the new communicator.
    ///
    /// # Safety
    /// `config` is null, or as for [`comm_init_rank_with`](Self::comm_init_rank_with).
    pub(crate) unsafe fn comm_split_with(
        &self,
        comm: &CommHandle,
        color: Option<usize>,
        key: i32,
        config: *mut CommConfig,
    ) -> Result<Option<CommHandle>> {
        const NAME: &str = "ncclCommSplit";
        /// For a rank with no color, the library only ever writes null here.
        static UNUSED_SLOT: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
        let split = present(self.0.table.comm_split, NAME)?;
        let code = match color {
            Some(color) => integer("the color", color)?,
            None => SPLIT_NO_COLOR,
        };
        let child = color.map(|_| CommHandle::new(&self.0, RawComm::NULL, Some(comm)));
        let slot = match &child {
            Some(child) => child.state().slot(),
            None => UNUSED_SLOT.as_ptr().cast(),
        };
        // SAFETY: the slot stays allocated until the library has written it.
        let _ = self.state_of(comm)?.call(NAME, |comm| unsafe { split(comm, code, key, slot, config) })?;
        Ok(child)
    }

    /// Makes a communicator without the `excluded` ranks, which do not call this. With `abort_pending`, work
    /// still pending on `comm` is abandoned first, as it must be after a failure. Needs NCCL 2.27.
    ///
    /// [`busy_wait`](Self::busy_wait) for the new communicator.
    pub fn comm_shrink(&self, comm: &CommHandle, excluded: &[usize], abort_pending: bool) -> Result<CommHandle> {
        const NAME: &str = "ncclCommShrink";
        let shrink = present(self.0.table.comm_shrink, NAME)?;
        // NCCL takes the list's length for the number of ranks that go, and indexes by what is left.
        let excluded = BTreeSet::from_iter(excluded.iter().copied());
        if self.backend() == Backend::Nccl
            && let Some(&highest) = excluded.last()
        {
            World { rank: 0, ranks: self.comm_count(comm)? }.check("excluded rank", highest)?;
        }
        let mut excluded = excluded.into_iter().map(|rank| integer("a rank", rank)).collect::<Result<Vec<_>>>()?;
        let count = integer("the number of excluded ranks", excluded.len())?;
        let flags = if abort_pending { SHRINK_ABORT } else { 0 };
        let child = CommHandle::new(&self.0, RawComm::NULL, Some(comm));
        let slot = child.state().slot();
        // SAFETY: the slot stays allocated until the library has written it, and the list is sorted and copied.
        let _ = self
            .state_of(comm)?
            .call(NAME, |comm| unsafe { shrink(comm, excluded.as_mut_ptr(), count, slot, ptr::null_mut(), flags) })?;
        Ok(child)
    }

    /// The number of ranks.
    pub fn comm_count(&self, comm: &CommHandle) -> Result<usize> {
        self.query("ncclCommCount", self.0.table.comm_count, comm)
    }

    /// This rank's number.
    pub fn comm_user_rank(&self, comm: &CommHandle) -> Result<usize> {
        self.query("ncclCommUserRank", self.0.table.comm_user_rank, comm)
    }

    /// This rank's CUDA device. A rank of the CPU backend that has none gives 0.
    pub fn comm_cu_device(&self, comm: &CommHandle) -> Result<usize> {
        self.query("ncclCommCuDevice", self.0.table.comm_cu_device, comm)
    }

    fn query(
        &self,
        name: &'static str,
        query: unsafe extern "C" fn(RawComm, *mut c_int) -> ResultCode,
        comm: &CommHandle,
    ) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the call writes an integer to the local.
        let _ = self.state_of(comm)?.call(name, |comm| unsafe { query(comm, &mut value) })?;
        Ok(value as usize)
    }

    /// The state of the communicator's background work, or the error that ended it. This never waits: while
    /// another thread is inside a call on `comm`, the answer is [`Status::InProgress`].
    pub fn comm_get_async_error(&self, comm: &CommHandle) -> Result<Status> {
        self.state_of(comm)?.poll()
    }

    /// Flushes the communicator's work. Follow it with [`busy_wait`](Self::busy_wait) and
    /// [`comm_destroy`](Self::comm_destroy). After an abort it fails, and does not reach the library.
    pub fn comm_finalize(&self, comm: &CommHandle) -> Result<Status> {
        // SAFETY: the handle is open and locked.
        self.state_of(comm)?.call("ncclCommFinalize", |comm| unsafe { (self.0.table.comm_finalize)(comm) })
    }

    /// Frees the communicator, within the [timeout](crate::Config::timeout). One that has failed or is still in
    /// progress is aborted instead. After an abort or a destroy this does nothing.
    pub fn comm_destroy(&self, comm: &CommHandle) -> Result<()> {
        self.comm_destroy_within(comm, self.0.settings.timeout)
    }

    pub(crate) fn comm_destroy_within(&self, comm: &CommHandle, timeout: Duration) -> Result<()> {
        self.state_of(comm)?.destroy(timeout)
    }

    /// Stops the communicator's work and frees it. Any thread may call this, any number of times.
    ///
    /// Calls on `comm` fail from now on. NCCL's own abort runs once no call is inside the handle, on a thread of
    /// its own. If it has not returned after 5 seconds it is left behind, and the result is a timeout.
    pub fn comm_abort(&self, comm: &CommHandle) -> Result<()> {
        self.state_of(comm)?.abort()
    }
}
