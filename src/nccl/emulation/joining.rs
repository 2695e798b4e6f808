//! The entry points that make communicators: from an id, within the process, or from another communicator.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use super::arguments::{answer, is_blocking, list, natural, non_null};
use super::comm::{Comm, End};
use super::outcome::{DONE, Failure, Outcome};
use super::{group, handles, management};
use crate::config::Settings;
use crate::cuda::Locator;
use crate::engine::{Engine, UniqueId};
use crate::executor::Executor;
use crate::nccl::abi::{CommConfig, NcclId, RawComm, SHRINK_ABORT, SPLIT_NO_COLOR};
use crate::operation::{Operation, World};
use crate::{Config, cuda};

thread_local! {
    /// The settings of the `NcclStub` that is calling, since NCCL's signatures have no room for them.
    static SETTINGS: RefCell<Option<Settings>> = const { RefCell::new(None) };
}

/// Has the ids and communicators that `call` makes use `settings`, in place of the environment's.
pub(crate) fn with_settings<T>(settings: &Settings, call: impl FnOnce() -> T) -> T {
    let outer = SETTINGS.replace(Some(settings.clone()));
    let result = call();
    SETTINGS.set(outer);
    result
}

fn settings() -> Outcome<Settings> {
    let mut settings = match SETTINGS.with_borrow(Clone::clone) {
        Some(of_stub) => of_stub,
        None => {
            crate::warning::stop_printing_failures();
            Config::new().resolve()?
        }
    };
    // This tells the other ranks to expect device buffers.
    settings.device = settings.device.or(Locator::new().has_driver().then(|| cuda::current_device().unwrap_or(0)));
    // Children inherit the check, which is why it asks the thread and holds no communicator of its own.
    Ok(settings.also_interrupted_by(management::is_aborted))
}

/// Where the caller wants a handle. Another thread may be reading it.
#[derive(Clone, Copy)]
struct HandleOut(NonNull<RawComm>);

// SAFETY: the slot is only written atomically.
unsafe impl Send for HandleOut {}

impl HandleOut {
    /// # Safety
    /// `slot` is null, or stays writable for as long as this is used.
    unsafe fn cleared(slot: *mut RawComm) -> Outcome<Self> {
        let slot = Self(non_null("the pointer for the new communicator", slot)?);
        slot.write(RawComm::NULL);
        Ok(slot)
    }

    fn write(self, handle: RawComm) {
        // SAFETY: the constructor's promise. Release: whoever sees the handle can use it.
        unsafe { AtomicPtr::<c_void>::from_ptr(self.0.as_ptr().cast()) }.store(handle.0, Ordering::Release);
    }
}

fn issue(engine: Engine, is_blocking: bool, device: usize) -> Outcome<RawComm> {
    let comm = Comm::new(is_blocking, device);
    comm.start(engine)?;
    handles::issue(comm)
}

pub(super) unsafe fn get_unique_id(id: *mut NcclId) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(id, || Ok(NcclId(*UniqueId::open(&settings()?)?.as_bytes()))) }
}

pub(super) unsafe fn comm_init_rank(comm: *mut RawComm, ranks: c_int, id: NcclId, rank: c_int) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { comm_init_rank_config(comm, ranks, id, rank, ptr::null_mut()) }
}

pub(super) unsafe fn comm_init_rank_config(
    comm: *mut RawComm,
    ranks: c_int,
    mut id: NcclId,
    rank: c_int,
    config: *mut CommConfig,
) -> Outcome {
    // SAFETY: the caller vouches for the pointers.
    unsafe { comm_init_rank_scalable(comm, ranks, rank, 1, &mut id, config) }
}

pub(super) unsafe fn comm_init_rank_scalable(
    slot: *mut RawComm,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *mut NcclId,
    config: *mut CommConfig,
) -> Outcome {
    // SAFETY: the caller vouches for the pointers, and the slot is used only during this call.
    let (slot, is_blocking) = unsafe { (HandleOut::cleared(slot)?, is_blocking(config, true)?) };
    let world = World::new(natural("the rank", rank)?, natural("the world size", ranks)?)?;
    // SAFETY: as above.
    let ids = unsafe { list("ids", ids, id_count, world.ranks) }?;
    let ids = ids.iter().map(read_id).collect::<Outcome<Vec<_>>>()?;
    let (settings, comm) = (settings()?, Comm::new(is_blocking, cuda::current_device().unwrap_or(0)));
    // The handle is out before the wait, so that another thread can abort even a blocking init.
    let handle = handles::issue(comm.clone())?;
    slot.write(handle);
    let outcome = group::manage(comm, move |comm| {
        // One rendezvous serves any world. Each of the others is ended by a world of one.
        if let Some(spare) = ids.get(world.rank).filter(|id| !ids[..world.rank].contains(id) && world.rank > 0) {
            Engine::join(spare, World::new(0, 1)?, &settings)?;
        }
        comm.start(Engine::join(&ids[0], world, &settings)?)
    });
    outcome.inspect_err(|_| {
        slot.write(RawComm::NULL);
        drop(handles::take(handle));
    })
}

fn read_id(NcclId(bytes): &NcclId) -> Outcome<UniqueId> {
    if UniqueId::is_marked(bytes) {
        return Ok(UniqueId::from_bytes(bytes)?);
    }
    Err(Failure::argument(
        "the id was made by NVIDIA's NCCL, or is not an id, and this rank runs nccl-stub's CPU backend: \
         every rank must use the same backend",
    ))
}

pub(super) unsafe fn comm_init_all(slots: *mut RawComm, ranks: c_int, devices: *const c_int) -> Outcome {
    let count = World::new(0, natural("the world size", ranks)?)?.ranks;
    // SAFETY: the caller vouches for both arrays, and there is no config.
    let (slots, devices, is_blocking) = unsafe {
        let slots = slice::from_raw_parts_mut(non_null("the array for the communicators", slots)?.as_ptr(), count);
        let devices = if devices.is_null() { (0..ranks).collect() } else { list("devices", devices, ranks, count)? };
        (slots, devices, is_blocking(ptr::null(), true)?)
    };
    slots.fill(RawComm::NULL);
    let devices = devices.into_iter().map(|device| natural("a device", device)).collect::<Outcome<Vec<_>>>()?;
    for (rank, engine) in Engine::local(vec![settings()?; count])?.into_iter().enumerate() {
        let comm = Comm::new(is_blocking, devices[rank]);
        let started = match count {
            1 => comm.start(engine),
            _ => comm.start_with(Executor::new(engine, comm.queue.clone())),
        };
        slots[rank] = started.and_then(|()| handles::issue(comm)).inspect_err(|_| {
            slots.iter_mut().for_each(|slot| drop(handles::take(std::mem::replace(slot, RawComm::NULL))));
        })?;
    }
    DONE
}

pub(super) unsafe fn comm_split(
    parent: RawComm,
    color: c_int,
    key: c_int,
    slot: *mut RawComm,
    config: *mut CommConfig,
) -> Outcome {
    let parent = handles::find(parent)?;
    // SAFETY: the caller keeps the slot until the split has ended, and vouches for the config.
    let (slot, is_blocking) = unsafe { (HandleOut::cleared(slot)?, is_blocking(config, parent.is_blocking)?) };
    let color = (color != SPLIT_NO_COLOR).then_some(u64::from(color.cast_unsigned()));
    parent.idle_executor()?;
    group::manage(parent, move |parent| {
        let engine = parent.engine()?;
        let child = match parent.has(End::Revoked) {
            // A revoked engine carries no more data, but its ranks can still reach each other.
            true => engine.regroup(&Vec::from_iter(0..engine.world().ranks), false)?.split(color, key.into())?,
            false => engine.split(color, key.into())?,
        };
        child.map_or(Ok(()), |child| issue(child, is_blocking, parent.device).map(|handle| slot.write(handle)))
    })
}

pub(super) unsafe fn comm_shrink(
    parent: RawComm,
    excluded: *mut c_int,
    excluded_count: c_int,
    slot: *mut RawComm,
    config: *mut CommConfig,
    flags: c_int,
) -> Outcome {
    let parent = handles::find(parent)?;
    let world = parent.engine()?.world();
    // SAFETY: the caller keeps the slot until the shrink has ended, and vouches for the config and the list.
    let (slot, is_blocking, excluded) = unsafe {
        let slot = HandleOut::cleared(slot)?;
        (slot, is_blocking(config, parent.is_blocking)?, list("excluded ranks", excluded, excluded_count, world.ranks)?)
    };
    for &rank in &excluded {
        world.check("excluded rank", natural("an excluded rank", rank)?)?;
    }
    let members: Vec<_> = (0..world.ranks).filter(|&rank| !excluded.contains(&(rank as c_int))).collect();
    if !members.contains(&world.rank) {
        return Err(Failure::argument(format_args!("rank {} is excluded, so it must not make this call", world.rank)));
    }
    match flags {
        0 => parent.idle_executor().map(drop)?,
        SHRINK_ABORT => parent.revoke("it is shrinking the communicator").map(drop)?,
        _ => return Err(Failure::argument(format_args!("the flags are {flags}: expected 0 or {SHRINK_ABORT}"))),
    }
    group::manage(parent, move |parent| {
        let child = parent.engine()?.regroup(&members, false)?;
        issue(child, is_blocking, parent.device).map(|handle| slot.write(handle))
    })
}

pub(super) unsafe fn comm_get_unique_id(comm: RawComm, id: *mut NcclId) -> Outcome {
    handles::find(comm)?;
    // SAFETY: the caller vouches for the pointer.
    unsafe { get_unique_id(id) }
}

/// The ranks of `parent` keep their numbers, and one of them has the id. A new rank has no parent, and has both.
pub(super) unsafe fn comm_grow(
    parent: RawComm,
    ranks: c_int,
    id: *const NcclId,
    rank: c_int,
    slot: *mut RawComm,
    config: *mut CommConfig,
) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    let id = unsafe { id.as_ref() }.copied();
    if parent == RawComm::NULL {
        let id = id.ok_or_else(|| Failure::argument("the id is null: a new rank needs one"))?;
        // SAFETY: the caller vouches for the pointers.
        return unsafe { comm_init_rank_config(slot, ranks, id, rank, config) };
    }
    let parent = handles::find(parent)?;
    // SAFETY: the caller keeps the slot until the call has ended, and vouches for the config.
    let (slot, is_blocking) = unsafe { (HandleOut::cleared(slot)?, is_blocking(config, parent.is_blocking)?) };
    let (old, ranks) = (parent.engine()?.world(), natural("the world size", ranks)?);
    if ranks <= old.ranks {
        return Err(Failure::argument(format_args!("the world size is {ranks}: expected more than {}", old.ranks)));
    } else if rank != -1 {
        return Err(Failure::argument(format_args!("the rank is {rank}: expected -1 from a rank that has a number")));
    }
    let world = World::new(old.rank, ranks)?;
    let own = id.as_ref().map(read_id).transpose()?.map_or([0; 128], |id| *id.as_bytes());
    parent.idle_executor()?;
    group::manage(parent, move |parent| {
        let engine = parent.engine()?;
        let id = engine.all_gather(Operation::AllGather, own)?.into_iter().find(|id| UniqueId::is_marked(id));
        let id = id.ok_or_else(|| Failure::argument("every rank's id is null: one of them must give it"))?;
        let grown = Engine::join(&UniqueId::from_bytes(&id)?, world, engine.settings())?;
        issue(grown, is_blocking, parent.device).map(|handle| slot.write(handle))
    })
}
