//! How the ranks agree on a backend. Each decides from the same facts, so all decide alike and give one reason.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::abilities::Abilities;
use super::in_flight::InFlight;
use super::route::Device;
use super::session::{Session, Started};
use crate::config::Settings;
use crate::config::text;
use crate::cuda::{self, Context};
use crate::engine::Engine;
use crate::executor::{Executor, process_identity};
use crate::nccl::config::InitConfig;
use crate::nccl::stub::{self, CommHandle, NcclId};
use crate::operation::Operation;
use crate::protocol::Deadline;
use crate::{Backend, Error, ErrorKind, NcclStub, Result};

/// Where a communicator came from.
#[derive(Clone, Copy)]
pub(crate) enum Lineage<'a> {
    Joined,
    /// Every rank of the parent takes part, also those with no color, which get no engine.
    Split(Parent<'a>),
    Subgroup,
    Shrunk(Parent<'a>),
}

#[derive(Clone, Copy)]
pub(crate) struct Parent<'a> {
    pub executor: &'a Executor,
    pub device: Option<&'a Device>,
}

/// What a rank that could use NCCL tells the others.
#[derive(Serialize, Deserialize)]
struct Equipment {
    version: String,
    /// What NCCL tells GPUs apart by: the UUID, and any `NCCL_HOSTID`.
    gpu: ([u8; 16], Option<String>),
    /// Whether this NCCL lets ranks share a GPU.
    shares_gpus: bool,
    process: u64,
    reduces_fp8: bool,
    has_exchanges: bool,
    has_split: bool,
}

/// Why NCCL is not used, and the rank that it is down to.
struct Obstacle(usize, String);

type Verdict<T> = Result<Result<T, Obstacle>>;

impl Device {
    /// Agrees on a backend with the other ranks, and gives the reason. All call this if any wants a GPU.
    pub(crate) fn choose_backend(
        executor: &Executor,
        lineage: Lineage<'_>,
        config: InitConfig,
    ) -> Result<(Option<Self>, String)> {
        let engine = &*executor.engine;
        let (settings, in_flight) = (engine.settings(), Arc::<InFlight>::default());
        let is_required = gather(engine, &(settings.backend == Backend::Nccl))?.contains(&true);
        let (session, reason) =
            match start_nccl(engine, lineage, config, &in_flight).map_err(|error| engine.fail(error))? {
                Ok((session, reason)) => (Some(session), reason),
                Err(Obstacle(rank, reason)) if is_required => {
                    return Err(Error::new(ErrorKind::Unavailable, format_args!("NCCL is required, but {reason}"))
                        .blaming(rank));
                }
                Err(Obstacle(_, reason)) => (None, reason),
            };
        match &session {
            Some(session) if session.abilities.shares_a_context => executor.expect_device_buffers(),
            Some(_) => executor.allow_gates(),
            None => executor.agree_on_gates()?,
        }
        Ok((settings.device.map(|ordinal| Self::new(engine, ordinal, session, in_flight)).transpose()?, reason))
    }

    /// Takes part in a split from which this rank gets no communicator.
    pub(crate) fn sit_out_split(parent: Parent<'_>) -> Result<()> {
        splittable(parent).map_or(Ok(()), |(device, session)| {
            split(parent, device, session, None, &mut InitConfig::default()).map(drop)
        })
    }
}

fn start_nccl(
    engine: &Engine,
    lineage: Lineage<'_>,
    mut config: InitConfig,
    in_flight: &Arc<InFlight>,
) -> Verdict<(Session, String)> {
    let parent = match lineage {
        Lineage::Split(parent) => splittable(parent).map(|(device, session)| (parent, device, session)),
        Lineage::Shrunk(parent) => {
            // Its stuck kernels would hold up the new communicator's init.
            parent.device.iter().flat_map(|device| &device.session).for_each(|session| session.abort());
            None
        }
        Lineage::Joined | Lineage::Subgroup => None,
    };
    let is_one_of_several = parent.is_none() && matches!(lineage, Lineage::Split(_) | Lineage::Subgroup);
    let equipped = equip(engine.settings(), is_one_of_several);
    let all = match poll(engine, "use NCCL", equipped.as_ref().map(|(_, equipment)| equipment))? {
        Ok(all) => all,
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    if let Some(obstacle) = clash(&all) {
        return Ok(Err(obstacle));
    }
    let (stub, _) = equipped?;
    let context = Context::primary(engine.settings().device.unwrap_or_default());
    let made = match parent {
        Some((parent, device, session)) => {
            // Colors may be too big for NCCL. The old rank of each child's first rank serves as well.
            let color = gather(engine, &parent.executor.engine.world().rank)?[0];
            let comm = split(parent, device, session, Some((color, engine.world().rank)), &mut config)?;
            Ok(comm.ok_or_else(|| Error::new(ErrorKind::Nccl, "the split made no communicator"))?)
        }
        None => init(engine, &stub, &context, &mut config)?,
    };
    let comm = match made {
        Ok(comm) => comm,
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    let every = |has: fn(&Equipment) -> bool| all.iter().all(has);
    let abilities = Abilities {
        reduces_fp8: every(|rank| rank.reduces_fp8),
        has_exchanges: every(|rank| rank.has_exchanges),
        has_split: every(|rank| rank.has_split),
        writes_directly: BTreeSet::from_iter(all.iter().map(|rank| rank.process)).len() < all.len(),
        shares_a_context: BTreeSet::from_iter(all.iter().map(|rank| (rank.process, rank.gpu.0))).len() < all.len(),
    };
    let started = Started { stub, comm, context: context?, config };
    let session = Session::start(started, abilities, engine.share_control(), in_flight.clone())?;
    Ok(Ok((session, format!("NCCL {} is usable on every rank", all[0].version))))
}

/// This rank's NCCL, or why it has none. `is_one_of_several` says that other communicators may start meanwhile.
fn equip(settings: &Settings, is_one_of_several: bool) -> Result<(NcclStub, Equipment)> {
    let refuse = |reason| Err(Error::new(ErrorKind::Unavailable, reason));
    let variable = |name| text::parsed(name, "text", |value| Some(value.to_owned()));
    let Some(ordinal) = settings.device else {
        return refuse("it names no device, or had not loaded CUDA when it joined");
    };
    let stub = NcclStub::nccl_on(ordinal, settings)?;
    if variable("NCCL_COMM_BLOCKING")?.is_some_and(|value| value == "1") {
        return refuse("NCCL_COMM_BLOCKING=1 would leave NCCL's calls without a deadline");
    }
    if stub::is_group_open() {
        return refuse("its thread has an NcclStub group open, which would hold back NCCL's init");
    }
    if is_one_of_several && variable("NCCL_COMM_ID")?.is_some() {
        return refuse("NCCL_COMM_ID gives all new NCCL communicators one address, so only a split of one is safe");
    }
    let (gpu, version, table) = (cuda::probe(ordinal)?, stub.get_version()?, stub.table());
    let equipment = Equipment {
        version: version.to_string(),
        gpu: (gpu.uuid, variable("NCCL_HOSTID")?.map(|host| shortened(&host))),
        process: process_identity(),
        shares_gpus: (version.major, version.minor) >= (2, 30)
            && variable("NCCL_MULTI_RANK_GPU_ENABLE")?.is_some_and(|value| value.parse().is_ok_and(|on: i64| on != 0)),
        reduces_fp8: gpu.compute_capability >= (9, 0) && (version.major, version.minor) >= (2, 24),
        has_exchanges: table.all_to_all.is_some() && table.gather.is_some() && table.scatter.is_some(),
        has_split: table.comm_split.is_some(),
    };
    Ok((stub, equipment))
}

/// What NCCL would refuse about these ranks together.
fn clash(all: &[Equipment]) -> Option<Obstacle> {
    // Each rank checks every pair.
    let may_share = all.iter().all(|rank| rank.shares_gpus);
    all.iter().enumerate().find_map(|(rank, Equipment { version, gpu, .. })| {
        let reason = match all[..rank].iter().position(|earlier| earlier.gpu == *gpu && !may_share) {
            _ if *version != all[0].version => {
                format!("rank {rank} has NCCL {version} and rank 0 has {}", all[0].version)
            }
            Some(twin) => format!("rank {rank} shares a GPU with rank {twin}, which NCCL refuses"),
            None => return None,
        };
        Some(Obstacle(rank, reason))
    })
}

/// Starts a new NCCL communicator. One rank's failure would leave the others waiting inside NCCL for good, so
/// the ranks compare notes until all have finished.
fn init(engine: &Engine, stub: &NcclStub, context: &Result<Context>, config: &mut InitConfig) -> Verdict<CommHandle> {
    const ACTION: &str = "start NCCL";
    let (world, timeout) = (engine.world(), engine.settings().timeout);
    let mut deadline = Deadline::after(crate::os::now(), timeout);
    let entered = context.as_ref().map_err(Error::clone).and_then(Context::enter);
    let id = entered.as_ref().map_err(Error::clone).and_then(|_| match world.rank {
        0 => stub.get_unique_id().map(|id| id.0.to_vec()),
        _ => Ok(Vec::new()),
    });
    let id = match poll::<Vec<u8>>(engine, ACTION, id.as_ref())? {
        Ok(ids) => NcclId(ids[0].as_slice().try_into().unwrap_or([0; 128])),
        Err(obstacle) => return Ok(Err(obstacle)),
    };
    // SAFETY: the session keeps the config.
    let comm = unsafe { stub.comm_init_rank_with(world.ranks, &id, world.rank, config.as_mut_ptr()) };
    loop {
        let is_ready = comm.clone().and_then(|comm| match stub.busy_wait(&comm, Settings::INTERRUPT_PERIOD / 2) {
            Err(error) if error.kind() != ErrorKind::Timeout => Err(error),
            Err(_) if deadline.has_passed(crate::os::now()) => {
                Err(Error::new(ErrorKind::Timeout, format_args!("its init was still in progress after {timeout:?}")))
            }
            outcome => Ok(outcome.is_ok()),
        });
        engine.check_interrupt()?;
        match poll(engine, ACTION, is_ready.as_ref())? {
            Ok(ready) if ready.contains(&false) => {}
            Ok(_) => return comm.map(Ok),
            Err(obstacle) => return Ok(Err(obstacle)),
        }
    }
}

fn splittable(parent: Parent<'_>) -> Option<(&Device, &Session)> {
    let device = parent.device?;
    Some((device, device.session.as_ref().filter(|session| session.abilities.has_split)?))
}

/// Splits the parent's NCCL communicator, by color and new rank. A failure here is the parent's.
fn split(
    parent: Parent<'_>,
    device: &Device,
    session: &Session,
    place: Option<(usize, usize)>,
    config: &mut InitConfig,
) -> Result<Option<CommHandle>> {
    // NCCL splits only a communicator that has no work outstanding.
    device.synchronize(&parent.executor.engine)?;
    let _turn = device.take_turn(&parent.executor.engine)?;
    let (color, key) = place.unzip();
    let mut attempt = || {
        let _entered = Context::primary(device.ordinal)?.enter()?;
        let key = key.unwrap_or(0) as i32;
        // SAFETY: the child's session keeps the config.
        let child = unsafe { session.stub.comm_split_with(&session.comm, color, key, config.as_mut_ptr()) }?;
        session.await_ready(child.as_ref().unwrap_or(&session.comm)).map(|()| child)
    };
    attempt().map_err(|error| session.give_up(error, &Operation::Split))
}

/// Every rank's value, or else the first rank that has an error, and so cannot do `action`.
fn poll<T: Serialize + DeserializeOwned>(engine: &Engine, action: &str, own: Result<&T, &Error>) -> Verdict<Vec<T>> {
    let all: Vec<Result<T, String>> = gather(engine, &own.map_err(|error| shortened(&error.to_string())))?;
    let others = match all.iter().filter(|answer| answer.is_err()).count() {
        0 | 1 => String::new(),
        2 => " (nor can 1 other rank)".into(),
        count => format!(" (nor can {} other ranks)", count - 1),
    };
    let is_everyones = all.iter().all(|answer| answer.as_ref().err() == all[0].as_ref().err());
    let blame = |rank, reason| match is_everyones {
        true => Obstacle(rank, format!("no rank can {action}: {reason}")),
        false => Obstacle(rank, format!("rank {rank} cannot {action}{others}: {reason}")),
    };
    Ok(all.into_iter().enumerate().map(|(rank, answer)| answer.map_err(|reason| blame(rank, reason))).collect())
}

/// The room for one rank's note.
type Note = [u8; 1024];

fn shortened(text: &str) -> String {
    let room = size_of::<Note>() - 128;
    text.char_indices().take_while(|(at, _)| *at < room).map(|(_, character)| character).collect()
}

/// Every rank's value.
fn gather<T: DeserializeOwned>(engine: &Engine, own: &impl Serialize) -> Result<Vec<T>> {
    let garbled = |cause| Error::new(ErrorKind::Protocol, format_args!("a note is garbled: {cause}"));
    let mut note: Note = [0; size_of::<Note>()];
    postcard::to_slice(own, &mut note).map_err(garbled)?;
    let notes = engine.all_gather(Operation::Join, note)?;
    notes.iter().map(|note| postcard::from_bytes(note).map_err(garbled)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_gpu_only_if_every_ranks_nccl_allows_it() {
        let rank = |shares_gpus| Equipment {
            version: "2.30.3".into(),
            gpu: ([1; 16], None),
            shares_gpus,
            process: 0,
            reduces_fp8: true,
            has_exchanges: true,
            has_split: true,
        };
        assert!(clash(&[true, true].map(rank)).is_none());
        assert!(clash(&[true, false].map(rank)).is_some_and(|Obstacle(_, reason)| reason.contains("shares a GPU")));
    }
}
