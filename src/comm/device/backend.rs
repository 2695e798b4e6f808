//! How the ranks agree on a backend. Each decides from the same facts, so all decide alike and give one reason.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::abilities::Abilities;
use super::in_flight::InFlight;
use super::poll::{NcclObstacle, NcclStartError, gather, poll, shortened};
use super::route::Device;
use super::session::{NewComm, Session};
use crate::config::{Settings, text};
use crate::cuda::{self, Context};
use crate::engine::Engine;
use crate::executor::{Executor, process_identity};
use crate::nccl::config::InitConfig;
use crate::nccl::stub::{self, CommHandle, NcclId};
use crate::operation::Operation;
use crate::protocol::Deadline;
use crate::{Backend, Error, ErrorKind, NcclStub, Result, os};

/// Where a communicator came from.
#[derive(Clone, Copy)]
pub(crate) enum CommOrigin<'a> {
    Joined,
    /// Every rank of the parent takes part, also those with no color, which get no engine.
    Split(Parent<'a>),
    Subgroup,
    Shrunk(Parent<'a>),
}

/// The communicator that a new one is made from.
#[derive(Clone, Copy)]
pub(crate) struct Parent<'a> {
    pub executor: &'a Executor,
    pub device: Option<&'a Device>,
}

/// What a rank that could use NCCL tells the others.
#[derive(Serialize, Deserialize)]
struct NcclFacts {
    version: String,
    gpu: GpuIdentity,
    /// Whether this NCCL lets ranks share a GPU.
    shares_gpus: bool,
    process: u64,
    reduces_fp8: bool,
    has_exchanges: bool,
    has_split: bool,
}

/// What NCCL tells GPUs apart by.
#[derive(PartialEq, Serialize, Deserialize)]
struct GpuIdentity {
    uuid: [u8; 16],
    /// The value of `NCCL_HOSTID`.
    host_id: Option<String>,
}

/// This rank's NCCL, before the ranks have agreed to use it.
struct LocalNccl {
    stub: NcclStub,
    facts: NcclFacts,
}

/// NCCL, which every rank has started.
struct StartedNccl {
    session: Session,
    version: String,
}

/// Whether other new communicators may be starting NCCL at the same time as this one.
#[derive(Clone, Copy, PartialEq)]
enum Siblings {
    None,
    Possible,
}

/// A parent whose NCCL communicator can be split.
#[derive(Clone, Copy)]
struct SplittableParent<'a> {
    executor: &'a Executor,
    device: &'a Device,
    session: &'a Session,
}

/// Where a rank goes in a split.
#[derive(Clone, Copy)]
struct SplitDestination {
    color: usize,
    new_rank: usize,
}

impl Device {
    /// Agrees on a backend with the other ranks, and gives the reason. All call this if any wants a GPU.
    pub(crate) fn choose_backend(
        executor: &Executor,
        lineage: CommOrigin<'_>,
        config: InitConfig,
    ) -> Result<(Option<Self>, String)> {
        let engine = &*executor.engine;
        let settings = engine.settings();
        let in_flight = Arc::<InFlight>::default();
        let is_required = gather(engine, &(settings.backend == Backend::Nccl))?.contains(&true);
        let (session, reason) = match start_nccl(engine, lineage, config, &in_flight) {
            Ok(StartedNccl { session, version }) => (Some(session), format!("NCCL {version} is usable on every rank")),
            Err(NcclStartError::Obstacle(NcclObstacle { rank, reason })) if is_required => {
                let error = Error::new(ErrorKind::Unavailable, format_args!("NCCL is required, but {reason}"));
                return Err(error.blaming(rank));
            }
            Err(NcclStartError::Obstacle(obstacle)) => (None, obstacle.reason),
            Err(NcclStartError::Failed(error)) => return Err(engine.fail(error)),
        };
        match &session {
            Some(session) if session.abilities.shares_a_context => executor.expect_device_buffers(),
            Some(_) => executor.allow_gates(),
            None => executor.agree_on_gates()?,
        }
        let device = match settings.device {
            Some(ordinal) => Some(Self::new(engine, ordinal, session, in_flight)?),
            None => None,
        };
        Ok((device, reason))
    }

    /// Takes part in a split from which this rank gets no communicator.
    pub(crate) fn sit_out_split(parent: Parent<'_>) -> Result<()> {
        if let Some(parent) = SplittableParent::of(parent) {
            parent.split(None, &mut InitConfig::default())?;
        }
        Ok(())
    }
}

/// Makes an NCCL communicator with the other ranks: by a split of the parent's if possible, and otherwise anew.
fn start_nccl(
    engine: &Engine,
    lineage: CommOrigin<'_>,
    mut config: InitConfig,
    in_flight: &Arc<InFlight>,
) -> Result<StartedNccl, NcclStartError> {
    let parent = match lineage {
        CommOrigin::Split(parent) => SplittableParent::of(parent),
        CommOrigin::Shrunk(parent) => {
            // The parent's stuck kernels would hold up the new communicator's init.
            if let Some(session) = parent.device.and_then(Device::session) {
                session.abort();
            }
            None
        }
        CommOrigin::Joined | CommOrigin::Subgroup => None,
    };
    let siblings = match lineage {
        CommOrigin::Split(_) | CommOrigin::Subgroup if parent.is_none() => Siblings::Possible,
        _ => Siblings::None,
    };
    let local = find_nccl(engine.settings(), siblings);
    let all = poll(engine, "use NCCL", local.as_ref().map(|local| &local.facts))?;
    if let Some(obstacle) = clash(&all) {
        return Err(NcclStartError::Obstacle(obstacle));
    }
    let stub = local?.stub;
    // An error here is not returned yet, since `init` has to tell the other ranks of it.
    let context = Context::primary(engine.settings().device.unwrap_or_default());
    let comm = match parent {
        Some(parent) => {
            // Colors may be too big for NCCL. The old rank of each child's first rank serves as well.
            let color = gather(engine, &parent.executor.engine.world().rank)?[0];
            let child = parent.split(Some(SplitDestination { color, new_rank: engine.world().rank }), &mut config)?;
            child.ok_or_else(|| Error::new(ErrorKind::Nccl, "the split made no communicator"))?
        }
        None => init(engine, &stub, &context, &mut config)?,
    };
    let abilities = common_abilities(&all);
    let new_comm = NewComm { stub, comm, context: context?, config };
    let session = Session::start(new_comm, abilities, engine.share_control(), in_flight.clone())?;
    Ok(StartedNccl { session, version: all[0].version.clone() })
}

fn common_abilities(all: &[NcclFacts]) -> Abilities {
    let processes = BTreeSet::from_iter(all.iter().map(|rank| rank.process));
    let contexts = BTreeSet::from_iter(all.iter().map(|rank| (rank.process, rank.gpu.uuid)));
    Abilities {
        reduces_fp8: all.iter().all(|rank| rank.reduces_fp8),
        has_exchanges: all.iter().all(|rank| rank.has_exchanges),
        has_split: all.iter().all(|rank| rank.has_split),
        writes_directly: processes.len() < all.len(),
        shares_a_context: contexts.len() < all.len(),
    }
}

/// This rank's NCCL. The error says why the rank cannot use one.
fn find_nccl(settings: &Settings, siblings: Siblings) -> Result<LocalNccl> {
    let Some(ordinal) = settings.device else {
        return Err(unusable("it names no device, or had not loaded CUDA when it joined"));
    };
    let stub = NcclStub::nccl_on(ordinal, settings)?;
    if variable("NCCL_COMM_BLOCKING")?.is_some_and(|value| value == "1") {
        return Err(unusable("NCCL_COMM_BLOCKING=1 would leave NCCL's calls without a deadline"));
    }
    if stub::is_group_open() {
        return Err(unusable("its thread has an NcclStub group open, which would hold back NCCL's init"));
    }
    if siblings == Siblings::Possible && variable("NCCL_COMM_ID")?.is_some() {
        return Err(unusable(
            "NCCL_COMM_ID gives all new NCCL communicators one address, so only a split of one is safe",
        ));
    }
    let gpu = cuda::probe(ordinal)?;
    let version = stub.get_version()?;
    let table = stub.table();
    let release = (version.major, version.minor);
    let facts = NcclFacts {
        version: version.to_string(),
        gpu: GpuIdentity { uuid: gpu.uuid, host_id: variable("NCCL_HOSTID")?.map(|host| shortened(&host)) },
        process: process_identity(),
        shares_gpus: release >= (2, 30)
            && variable("NCCL_MULTI_RANK_GPU_ENABLE")?.is_some_and(|value| value.parse().is_ok_and(|on: i64| on != 0)),
        reduces_fp8: gpu.compute_capability >= (9, 0) && release >= (2, 24),
        has_exchanges: table.all_to_all.is_some() && table.gather.is_some() && table.scatter.is_some(),
        has_split: table.comm_split.is_some(),
    };
    Ok(LocalNccl { stub, facts })
}

fn unusable(reason: &str) -> Error {
    Error::new(ErrorKind::Unavailable, reason)
}

/// The value of an environment variable.
fn variable(name: &'static str) -> Result<Option<String>> {
    text::parsed(name, "text", |value| Some(value.to_owned()))
}

/// What NCCL would refuse about these ranks together.
fn clash(all: &[NcclFacts]) -> Option<NcclObstacle> {
    // Each rank's NCCL checks every pair, so all must allow sharing.
    let may_share = all.iter().all(|rank| rank.shares_gpus);
    for (rank, NcclFacts { version, gpu, .. }) in all.iter().enumerate() {
        if *version != all[0].version {
            let reason = format!("rank {rank} has NCCL {version} and rank 0 has {}", all[0].version);
            return Some(NcclObstacle { rank, reason });
        }
        if !may_share && let Some(twin) = all[..rank].iter().position(|earlier| earlier.gpu == *gpu) {
            let reason = format!("rank {rank} shares a GPU with rank {twin}, which NCCL refuses");
            return Some(NcclObstacle { rank, reason });
        }
    }
    None
}

/// Starts a new NCCL communicator. One rank's failure would leave the others waiting inside NCCL for good, so
/// no rank returns its own error: the ranks poll each other until all have finished or one has failed.
fn init(
    engine: &Engine,
    stub: &NcclStub,
    context: &Result<Context>,
    config: &mut InitConfig,
) -> Result<CommHandle, NcclStartError> {
    const ACTION: &str = "start NCCL";
    let world = engine.world();
    let timeout = engine.settings().timeout;
    let mut deadline = Deadline::after(os::now(), timeout);
    let entered = context.as_ref().map_err(Error::clone).and_then(Context::enter);
    let own_id = match &entered {
        Err(error) => Err(error.clone()),
        Ok(_) if world.rank == 0 => stub.get_unique_id().map(|id| id.0.to_vec()),
        Ok(_) => Ok(Vec::new()),
    };
    let ids = poll::<Vec<u8>>(engine, ACTION, own_id.as_ref())?;
    let id = NcclId(ids[0].as_slice().try_into().unwrap_or([0; 128]));
    // SAFETY: the session keeps the config.
    let comm = unsafe { stub.comm_init_rank_with(world.ranks, &id, world.rank, config.as_mut_ptr()) };
    loop {
        let is_ready = comm.clone().and_then(|comm| match stub.busy_wait(&comm, Settings::INTERRUPT_PERIOD / 2) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() != ErrorKind::Timeout => Err(error),
            Err(_) if deadline.has_passed(os::now()) => {
                Err(Error::new(ErrorKind::Timeout, format_args!("its init was still in progress after {timeout:?}")))
            }
            Err(_) => Ok(false),
        });
        engine.check_interrupt()?;
        let are_ready = poll(engine, ACTION, is_ready.as_ref())?;
        if !are_ready.contains(&false) {
            return Ok(comm?);
        }
    }
}

impl<'a> SplittableParent<'a> {
    fn of(parent: Parent<'a>) -> Option<Self> {
        let device = parent.device?;
        let session = device.session().filter(|session| session.abilities.has_split)?;
        Some(Self { executor: parent.executor, device, session })
    }

    /// Splits the parent's NCCL communicator. A rank with no `destination` gets no child. A failure is the parent's.
    fn split(self, destination: Option<SplitDestination>, config: &mut InitConfig) -> Result<Option<CommHandle>> {
        // NCCL splits only a communicator that has no work outstanding.
        self.device.synchronize(&self.executor.engine)?;
        let _turn = self.device.take_turn(&self.executor.engine)?;
        self.try_split(destination, config).map_err(|error| self.session.give_up(error, &Operation::Split))
    }

    fn try_split(self, destination: Option<SplitDestination>, config: &mut InitConfig) -> Result<Option<CommHandle>> {
        let session = self.session;
        let _entered = Context::primary(self.device.ordinal)?.enter()?;
        let color = destination.map(|destination| destination.color);
        let key = destination.map_or(0, |destination| destination.new_rank as i32);
        // SAFETY: the child's session keeps the config.
        let child = unsafe { session.stub.comm_split_with(&session.comm, color, key, config.as_mut_ptr()) }?;
        session.await_ready(child.as_ref().unwrap_or(&session.comm))?;
        Ok(child)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_gpu_only_if_every_ranks_nccl_allows_it() {
        let rank = |shares_gpus| NcclFacts {
            version: "2.30.3".into(),
            gpu: GpuIdentity { uuid: [1; 16], host_id: None },
            shares_gpus,
            process: 0,
            reduces_fp8: true,
            has_exchanges: true,
            has_split: true,
        };
        assert!(clash(&[true, true].map(rank)).is_none());
        assert!(clash(&[true, false].map(rank)).is_some_and(|obstacle| obstacle.reason.contains("shares a GPU")));
    }
}
