//! The ways to get a communicator.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Communicator;
use super::device::{CommOrigin, Device, Parent};
use super::dispatch::Dispatcher;
use super::idle_ranks::IdleRanks;
use super::ledger::Ledger;
use super::position::ParentInfo;
use crate::config::launcher;
use crate::engine::Engine;
use crate::executor::{Executor, Queue};
use crate::nccl::config::InitConfig;
use crate::operation::{Operation, World};
use crate::{Config, Error, ErrorKind, Result, UniqueId};

/// This process's rank among those that its launcher started on this host, or `None` if no launcher says.
/// It is the usual choice of [device](Config::device).
pub fn local_rank() -> Result<Option<usize>> {
    Ok(launcher::numbers()?.and_then(|numbers| numbers.local_rank))
}

/// The size of the world that [`Communicator::from_env`] would join.
#[doc(hidden)]
pub fn launched_ranks() -> Result<usize> {
    Ok(launcher::numbers()?.map_or(1, |numbers| numbers.ranks))
}

/// The ways to get a communicator. Each returns when all the ranks have joined, or fails on every rank.
impl Communicator {
    /// Joins the job that a launcher started: `nccl-stub run`, `mpirun`, `torchrun`, `srun` and others.
    ///
    /// With no launcher, the result is a world of one rank. The call fails under a launcher whose variables say too
    /// little. It also fails in a child process of a rank, which has only inherited that rank's variables.
    pub fn from_env(config: Config) -> Result<Self> {
        Self::from_engine(Engine::from_env(config.resolve()?)?, CommOrigin::Joined)
    }

    /// Joins the job that `id` names, as `rank` of `ranks`. The ranks may be threads or processes, on any hosts.
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, config: Config) -> Result<Self> {
        let world = World::new(rank, ranks)?;
        let mut settings = config.resolve()?;
        // A child process of a rank must not join as that rank. It could do so by accident only with an id that comes
        // from the environment, so only then is the rank's number claimed.
        if ranks > 1
            && let Some(address) = launcher::named_address()?
        {
            settings.claim_rank(&format!("{ranks} {id} {}", launcher::job_at(address)?.identity()), rank)?;
        }
        Self::from_engine(Engine::join(id, world, &settings)?, CommOrigin::Joined)
    }

    /// Joins the threads of this process that give the same `name`, as `rank` of `ranks`. Each thread has
    /// its own `config`, and so can name its own device. Once all have joined, the name is free again.
    pub fn join_named(name: &str, rank: usize, ranks: usize, config: Config) -> Result<Self> {
        let world = World::new(rank, ranks)?;
        Self::from_engine(Engine::join_named(name, world, &config.resolve()?)?, CommOrigin::Joined)
    }

    /// Makes all `ranks` of a world at once, one for each thread to take.
    ///
    /// The ranks wait for each other, so all must run at once. A pool with fewer threads than ranks never finishes, and
    /// gets a warning.
    ///
    /// ```
    /// use nccl_stub::{Communicator, Config, Op};
    ///
    /// std::thread::scope(|scope| {
    ///     for comm in Communicator::local(4, Config::new()).unwrap() {
    ///         scope.spawn(move || {
    ///             let mut total = [comm.rank() as u32];
    ///             comm.all_reduce_in_place(&mut total, Op::Sum).unwrap();
    ///             assert_eq!(total, [6]);
    ///         });
    ///     }
    /// });
    /// ```
    pub fn local(ranks: usize, config: Config) -> Result<Vec<Self>> {
        let settings = config.resolve()?;
        let idle = IdleRanks::new(World::new(0, ranks)?.ranks);
        let engines = Engine::local((0..ranks).map(|rank| idle.added_to(settings.clone(), rank)).collect())?;
        idle.watch(&engines);
        if engines[0].wants_gpu() {
            return Self::from_engines_in_parallel(engines);
        }
        engines.into_iter().map(|engine| Self::from_engine(engine, CommOrigin::Joined)).collect()
    }

    /// Makes a communicator of each engine on a thread of its own, because ranks with devices must talk to each other
    /// to agree on a backend.
    fn from_engines_in_parallel(engines: Vec<Engine>) -> Result<Vec<Self>> {
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for engine in engines {
                let thread = thread::Builder::new()
                    .spawn_scoped(scope, move || Self::from_engine(engine, CommOrigin::Joined))
                    .map_err(|cause| Error::system("start a thread", cause))?;
                threads.push(thread);
            }
            let outcomes = threads.into_iter().map(|thread| {
                thread.join().unwrap_or_else(|_| Err(Error::new(ErrorKind::Aborted, "a joining thread panicked")))
            });
            outcomes.collect()
        })
    }

    /// Splits the world by `color`. Every rank calls this; those with no color get no communicator.
    /// The new ranks are ordered by `key`, and then by their old rank.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.setup_call(Operation::Split, || {
            let Some(engine) = self.dispatcher.engine().split(color.map(u64::from), key)? else {
                Device::sit_out_split(self.parent())?;
                return Ok(None);
            };
            Self::with_parent_info(engine, CommOrigin::Split(self.parent()), self.info_for_subset()).map(Some)
        })
    }

    /// Makes a communicator of `ranks`, in that order. Only those ranks call this, each with the same list.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let executor = &self.dispatcher.executor;
        executor.call(&"subgroup", false, || {
            executor.catch_up()?;
            Self::with_parent_info(executor.engine.regroup(ranks, true)?, CommOrigin::Subgroup, self.info_for_subset())
        })
    }

    /// After a failure, makes a new communicator of the survivors, in their old order. Any rank may have
    /// died, rank 0 too. This communicator is then of no more use.
    ///
    /// The survivors are the ranks that call this. A rank that has died, has dropped its communicator or was named by a
    /// timeout is left out at once. Any other rank that does not call is left out at the timeout.
    ///
    /// Survivors may be one collective apart, and a failed call may have written part of its buffers. So their first
    /// task is to agree on where to resume.
    pub fn shrink(&self) -> Result<Self> {
        let engine = self.dispatcher.engine().shrink()?;
        Self::with_parent_info(engine, CommOrigin::Shrunk(self.parent()), self.info_for_successor())
    }

    /// This communicator as the device side of a new one needs to see it.
    fn parent(&self) -> Parent<'_> {
        Parent { executor: &self.dispatcher.executor, device: self.dispatcher.device.as_ref() }
    }

    /// After a failure, makes a new communicator of the survivors and of new processes that replace the lost ranks.
    ///
    /// This waits up to `wait` for replacements to take the numbers of all the ranks that the job has lost. If they all
    /// come, every survivor has its number from the first join again. If they do not, the result holds the survivors
    /// alone, as after [`shrink`](Self::shrink), and a later call can still admit the replacements.
    ///
    /// Under a launcher a replacement calls [`from_env`](Self::from_env) with the lost rank's variables. Otherwise it
    /// [joins](Self::join) a new `id`, which every survivor gives here.
    pub fn replace(&self, wait: Duration, id: Option<&UniqueId>) -> Result<Self> {
        let engine = self.dispatcher.engine().replace(wait, id)?;
        Self::with_parent_info(engine, CommOrigin::Shrunk(self.parent()), self.info_for_successor())
    }

    /// Whether this communicator comes from a join in which this rank took the place of a lost one, and so lacks
    /// the state that the others have.
    pub fn is_replacement(&self) -> bool {
        self.dispatcher.engine().is_replacement() || self.dispatcher.parent_info.is_replacement
    }

    /// Makes the communicator of a first join, which has no parent.
    fn from_engine(engine: Engine, lineage: CommOrigin<'_>) -> Result<Self> {
        Self::with_parent_info(engine, lineage, ParentInfo::NONE)
    }

    /// Builds a communicator around `engine`. If the ranks name devices, they agree on a backend here.
    pub(super) fn with_parent_info(engine: Engine, lineage: CommOrigin<'_>, parent_info: ParentInfo) -> Result<Self> {
        let ledger = Ledger::new(engine.world(), engine.waits());
        let executor = Executor::new(engine, Queue::new());
        let (device, backend_reason) = if executor.engine.wants_gpu() {
            Device::choose_backend(&executor, lineage, InitConfig::default())?
        } else {
            (None, "no device is named, so there are only host buffers".to_owned())
        };
        let account = ledger.account("");
        let dispatcher = Dispatcher {
            guests: Default::default(),
            device,
            executor,
            ledger,
            refusals: Default::default(),
            backend_reason,
            parent_info,
            is_composing: false.into(),
        };
        let comm = Self { dispatcher: Arc::new(dispatcher), account, is_view: false };
        tracing::info!(rank = comm.rank(), backend = %comm.backend(), reason = comm.backend_reason(), "chose a backend");
        Ok(comm)
    }
}
