//! [`Communicator`], the safe and typed API.
//!
//! Most files here add one family of methods to it. A call on buffers of known length takes this path:
//!
//! 1. `collectives` borrows the caller's buffers as spans, through the traits in `buffer`.
//! 2. `prepared` checks the spans, and makes a task of them.
//! 3. `ledger` counts the call.
//! 4. `dispatch` gives the task to the executor, or to `device` if a buffer is on a GPU.
//!
//! Calls on data of unknown length, on serde objects and on tables are made of several such tasks.

mod agree;
mod batch;
mod buffer;
mod collectives;
mod composed;
#[cfg(feature = "cuda")]
mod cudarc_buffers;
pub(crate) mod device;
mod dispatch;
mod fixed_point;
mod group;
pub mod hand_off;
mod idle_ranks;
mod join;
mod kernel;
mod labelled;
mod ledger;
mod objects;
mod position;
mod prepared;
mod raw;
mod reducer;
mod refusals;
mod request;
mod shared_buffer;
mod stats;
mod stub_calls;
mod table;
mod unsized_data;
mod unsized_rooted;
mod unsized_steps;
mod value;

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

pub use batch::{Batch, Key};
pub use buffer::{Allocate, Buffer, BufferMut};
use dispatch::Dispatcher;
pub use fixed_point::FixedPoint;
pub use group::Group;
pub use join::{launched_ranks, local_rank};
pub use kernel::{Kernel, Operands};
pub use labelled::Labelled;
use ledger::Account;
use prepared::Prepared;
pub use raw::{Dynamic, RawBuffer, RawBufferMut};
pub use reducer::Reducer;
pub use request::{Request, RequestError};
pub use shared_buffer::SharedBuffer;
pub use stats::{CallStats, Stats};
pub use stub_calls::Calls;
pub use table::Real;
pub use value::Value;

use crate::operation::{Call, LabelHash, Operation, Task, World};
use crate::{Backend, Error, Result, Transport};

/// How long dropping a communicator waits for its requests. After that they end in the background.
const DROP_GRACE: Duration = Duration::from_secs(5);

/// One rank's handle on a group of ranks.
///
/// Host buffers go through the CPU engine. If the [`Config`](crate::Config) names a device, device buffers
/// go through NCCL where every rank can use it, and through the CPU engine otherwise.
///
/// Every wait has a deadline. The first failure reaches every rank and names the rank at fault, and every later call
/// returns it. An argument that is refused before anything is sent is no such failure: the communicator stays usable.
///
/// Any thread may make calls, and they take turns. But ranks pair collectives by their order, so if a blocking
/// collective that carries data overlaps another thread's, or another thread's request, the communicator fails. To
/// reduce from several threads at once, use a [batch](Self::batch).
///
/// A panic that leaves a call fails the communicator. Dropping the communicator tells the peers that this rank has
/// left, or during a panic, that it has aborted.
#[must_use = "dropping a communicator tells its peers that this rank has left"]
pub struct Communicator {
    dispatcher: Arc<Dispatcher>,
    /// The label of this handle's calls, and their counters.
    account: Account,
    /// Whether this is a view: a second handle that a label, a batch or a request holds. Dropping a view does not wait
    /// for requests, and does not abort during a panic.
    is_view: bool,
}

impl Communicator {
    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.world().rank
    }

    /// The number of ranks in this communicator, also known as the world size.
    pub fn ranks(&self) -> usize {
        self.world().ranks
    }

    /// The device that the [`Config`](crate::Config::device) named.
    pub fn device(&self) -> Option<usize> {
        self.dispatcher.engine().settings().device
    }

    /// The backend that carries device buffers: [`Backend::Nccl`] or [`Backend::Cpu`]. It is the same on every rank.
    pub fn backend(&self) -> Backend {
        self.dispatcher.device.as_ref().map_or(Backend::Cpu, device::Device::backend)
    }

    /// Why the [backend](Self::backend) was chosen, for people to read.
    pub fn backend_reason(&self) -> &str {
        &self.dispatcher.backend_reason
    }

    /// How the CPU engine reaches `peer`: [`Transport::Shm`] or [`Transport::Tcp`]. The result is `None` if `peer` is
    /// not another rank of this communicator.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        self.dispatcher.engine().transport(peer)
    }

    /// The first failure, if there has been one.
    pub fn failure(&self) -> Option<Error> {
        self.dispatcher.engine().check().err()
    }

    /// Returns when every rank has called it. It does not wait for device work.
    pub fn barrier(&self) -> Result<()> {
        self.call(&mut Task::barrier(self.world(), Call::bare(Operation::Barrier)))
    }

    /// Waits for this rank's requests and device work. Device results can be trusted once this succeeds.
    ///
    /// It also reports, once, a request that was refused and whose outcome nobody has taken.
    pub fn synchronize(&self) -> Result<()> {
        let executor = &self.dispatcher.executor;
        self.finish_issued_work().map_err(|error| executor.engine.turned_away(error, &"synchronize"))?;
        // A request that calls this must not fail because another request was refused.
        let is_in_request = executor.queue.is_in_job() || executor.is_detached();
        if is_in_request {
            return Ok(());
        }
        self.dispatcher.refusals.report()
    }

    /// Waits for this rank's requests and then for its device work, and fails if any call made so far has failed.
    fn finish_issued_work(&self) -> Result<()> {
        let engine = self.dispatcher.engine();
        engine.fail_on_panic(|| {
            self.dispatcher.executor.finish_requests()?;
            self.dispatcher.finish_device_work()
        })?;
        engine.check_so_far()
    }

    /// Fails the communicator on every rank, and frees any call that is blocked. Peers get `reason` (up to
    /// about 2,000 characters). Any thread may call this; only the first failure counts.
    pub fn abort(&self, reason: &str) {
        let engine = self.dispatcher.engine();
        if !engine.is_inherited() {
            self.dispatcher.guests.share_failures(&engine.share_control());
        }
        engine.abort(reason);
    }

    /// Returns a view with the same label.
    fn view(&self) -> Self {
        Self { dispatcher: self.dispatcher.clone(), account: self.account.clone(), is_view: true }
    }

    #[inline]
    fn world(&self) -> World {
        self.dispatcher.engine().world()
    }

    /// Labels, counts and makes a call that consists of one task.
    #[inline(always)]
    fn call(&self, task: &mut Task<'_>) -> Result<()> {
        task.call = task.call.with_label(self.account.label);
        self.dispatcher.ledger.measure(
            &self.account,
            task,
            #[inline(always)]
            |task| self.dispatcher.call(task),
        )
    }

    /// Makes a call of several `steps`, which are given its labelled fingerprint.
    ///
    /// An error in any step fails the communicator, because the peers are in the middle of the same call.
    fn call_in_steps<T>(&self, call: Call, bytes: usize, steps: impl FnOnce(Call) -> Result<T>) -> Result<T> {
        let call = call.with_label(self.account.label);
        let engine = self.dispatcher.engine();
        engine.check().map_err(|error| engine.turned_away(error, &call))?;
        self.counted(call, bytes, || steps(call).map_err(|error| engine.fail_in(error, Some(&call))))
    }

    /// Makes a call, such as a split, whose `steps` the engine runs without a task.
    ///
    /// The engine's own messages carry no label. So if this handle has one, the ranks compare it in a step before them.
    fn setup_call<T>(&self, operation: Operation, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        let call = Call::bare(operation).with_label(self.account.label);
        let executor = &self.dispatcher.executor;
        self.counted(call, 0, || {
            executor.catch_up()?;
            if call.label() != LabelHash::NONE {
                executor.engine.agree(call)?;
            }
            steps()
        })
    }

    /// Runs `steps` as one call of the user's, which the statistics show with a length of `bytes`.
    fn counted<T>(&self, call: Call, bytes: usize, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        let operation = call.operation().unwrap_or(Operation::Barrier);
        let parts = std::iter::once((operation, bytes));
        self.dispatcher.ledger.measure_parts(&self.account, operation.describe().name, parts, || {
            self.dispatcher.executor.call(&call, operation.is_collective_with_data(), steps)
        })
    }

    /// Runs a task that needs no reducer. A [`Group`] has a method of the same name, so that one macro serves both.
    #[inline]
    fn submit(&self, mut prepared: Prepared<'_>) -> Result<()> {
        self.call(&mut prepared.task)
    }

    /// Runs a task that combines elements of type `T` with `reducer`.
    #[inline(always)]
    fn submit_reduction<T, R: Reducer<T>>(&self, prepared: Prepared<'_>, reducer: R) -> Result<()> {
        let Prepared { task, guards: _guards } = prepared;
        reducer.with_erased(
            self.rank(),
            #[inline(always)]
            |erased| {
                let mut task = task;
                task.call = task.call.flattened(R::LANE);
                task.reduce_with(erased.reduction)?;
                self.call(&mut task)
            },
        )
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.dispatcher.engine().is_inherited() {
            // The threads that teardown waits for do not exist in a forked child. Leaking a reference prevents
            // teardown.
            std::mem::forget(self.dispatcher.clone());
            return;
        }
        if self.is_view {
            return;
        }
        if std::thread::panicking() {
            self.abort("it panicked");
        }
        self.dispatcher.executor.queue.finish_within(DROP_GRACE);
    }
}

// A panic inside a call fails the communicator, so nothing half changed can be seen afterwards.
impl UnwindSafe for Communicator {}
impl RefUnwindSafe for Communicator {}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank()).field("ranks", &self.ranks()).field("backend", &self.backend());
        fields.finish_non_exhaustive()
    }
}

// These types promise to be `Send` and `Sync`, so a field that breaks the promise must not compile.
const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<Communicator>();
    is_shareable::<Request<Vec<u8>>>();
    is_shareable::<Batch<'_>>();
    is_shareable::<Error>();
};
