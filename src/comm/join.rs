//! The ways to get a communicator.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Communicator;
use super::device::{Device, Lineage, Parent};
use super::dispatch::Dispatcher;
use super::idle_ranks::IdleRanks;
use super::ledger::Ledger;
use super::place::Heritage;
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

/// Joining. Each of these returns when all the ranks have joined, or fails on all.
impl Communicator {
    /// Joins the job that a launcher started: `nccl-stub run`, `mpirun`, `torchrun`, `srun` and others.
    /// With no launcher, this is a world of one. Under a launcher whose variables say too little it is an error, and
    /// so it is in a child process of a rank, which has only inherited them.
    pub fn from_env(config: Config) -> Result<Self> {
        Self::from_engine(Engine::from_env(config.resolve()?)?, Lineage::Joined)
    }

    /// Joins the job that `id` names, as `rank` of `ranks`. The ranks may be threads or processes, on any hosts.
    pub fn join(id: &UniqueId, rank: usize, ranks: usize, config: Config) -> Result<Self> {
        let world = World::new(rank, ranks)?;
        let mut settings = config.resolve()?;
        // Only an id that comes from the environment is the same in a child process.
        if ranks > 1
            && let Some(address) = launcher::named_address()?
        {
            settings.take_seat(&format!("{ranks} {id} {}", launcher::job_at(address)?.identity()), rank)?;
        }
        Self::from_engine(Engine::join(id, world, &settings)?, Lineage::Joined)
    }

    /// Joins the threads of this process that give the same `name`, as `rank` of `ranks`. Each thread has
    /// its own `config`, and so can name its own device. Once all have joined, the name is free again.
    pub fn join_named(name: &str, rank: usize, ranks: usize, config: Config) -> Result<Self> {
        Self::from_engine(Engine::join_named(name, World::new(rank, ranks)?, &config.resolve()?)?, Lineage::Joined)
    }

    /// Makes all `ranks` of a world at once, one for each thread to take.
    ///
    /// They wait for each other, so all must run at once. A pool with fewer threads never finishes, and gets a warning.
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
        let finish = |engine| Self::from_engine(engine, Lineage::Joined);
        if !engines[0].wants_gpu {
            return engines.into_iter().map(finish).collect();
        }
        // The ranks must talk to agree on a backend.
        thread::scope(|scope| {
            let start = |engine| thread::Builder::new().spawn_scoped(scope, move || finish(engine));
            let threads = engines.into_iter().map(start).collect::<Result<Vec<_>, _>>();
            let threads = threads.map_err(|cause| Error::system("start a thread", cause))?;
            let panicked = |_| Err(Error::new(ErrorKind::Aborted, "a joining thread panicked"));
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
        })
    }

    /// Splits the world by `color`. Every rank calls this; those with no color get no communicator.
    /// The new ranks are ordered by `key`, and then by their old rank.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        let parent = &*self.dispatcher;
        self.setting_up(Operation::Split, || match parent.engine().split(color.map(u64::from), key)? {
            Some(engine) => {
                Self::with_heritage(engine, Lineage::Split(self.parent()), self.heritage_of_part()).map(Some)
            }
            None => Device::sit_out_split(self.parent()).map(|()| None),
        })
    }

    /// Makes a communicator of `ranks`, in that order. Only those ranks call this, each with the same list.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let executor = &self.dispatcher.executor;
        executor.call(&"subgroup", false, || {
            executor.catch_up()?;
            Self::with_heritage(executor.engine.regroup(ranks, true)?, Lineage::Subgroup, self.heritage_of_part())
        })
    }

    /// After a failure, makes a new communicator of the survivors, in their old order. Any rank may have
    /// died, rank 0 too. This communicator is then of no more use.
    ///
    /// The survivors are the ranks that call this. One that has died, has dropped its communicator or was
    /// named by a timeout is left out at once, and any other at the timeout. They may be one collective
    /// apart, and a failed call may have written part of its buffers, so their first task is to agree on
    /// where to resume.
    pub fn shrink(&self) -> Result<Self> {
        Self::with_heritage(
            self.dispatcher.engine().shrink()?,
            Lineage::Shrunk(self.parent()),
            self.heritage_of_successor(),
        )
    }

    fn parent(&self) -> Parent<'_> {
        Parent { executor: &self.dispatcher.executor, device: self.dispatcher.device.as_ref() }
    }

    /// Like [`shrink`](Self::shrink), but waits up to `wait` for new processes to take the numbers of all the ranks
    /// that the job has lost. The survivors then have their first numbers too. If the replacements do not all come,
    /// the result holds the survivors alone, and a later call can still admit them.
    ///
    /// Under a launcher a replacement calls [`from_env`](Self::from_env) with the lost rank's variables. Otherwise it
    /// [joins](Self::join) a new `id`, which every survivor gives here.
    pub fn replace(&self, wait: Duration, id: Option<&UniqueId>) -> Result<Self> {
        Self::with_heritage(
            self.dispatcher.engine().replace(wait, id)?,
            Lineage::Shrunk(self.parent()),
            self.heritage_of_successor(),
        )
    }

    /// Whether this communicator comes from a join in which this rank took the place of a lost one, and so lacks
    /// the state that the others have.
    pub fn is_replacement(&self) -> bool {
        self.dispatcher.engine().is_replacement || self.dispatcher.heritage.is_replacement
    }

    fn from_engine(engine: Engine, lineage: Lineage<'_>) -> Result<Self> {
        Self::with_heritage(engine, lineage, Heritage::NONE)
    }

    pub(super) fn with_heritage(engine: Engine, lineage: Lineage<'_>, heritage: Heritage) -> Result<Self> {
        let ledger = Ledger::new(engine.world(), engine.waits());
        let executor = Executor::new(engine, Queue::new());
        let (device, reason) = match executor.engine.wants_gpu {
            true => Device::choose_backend(&executor, lineage, InitConfig::default())?,
            false => (None, "no device is named, so there are only host buffers".to_owned()),
        };
        let account = ledger.account("");
        let comm = Self {
            dispatcher: Arc::new(Dispatcher {
                device,
                executor,
                ledger,
                refusals: Default::default(),
                reason,
                heritage,
                guests: Default::default(),
                is_composing: false.into(),
            }),
            account,
            is_view: false,
        };
        tracing::info!(rank = comm.rank(), backend = %comm.backend(), reason = comm.backend_reason(), "chose a backend");
        Ok(comm)
    }
}
