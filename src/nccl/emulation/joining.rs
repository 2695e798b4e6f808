//! The entry points that make communicators: from an id, within the process, or from another communicator.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{ptr, slice};

use super::arguments::{CommOptions, answer, list, natural, non_null};
use super::comm::{Comm, CommEnd};
use super::management::ManagementCall;
use super::outcome::{DONE, Failure, Outcome};
use super::{group, handles, management};
use crate::comm::device::{CommOrigin, Device, Parent};
use crate::config::{Encryption, Settings};
use crate::cuda::Locator;
use crate::engine::{Engine, UniqueId};
use crate::nccl::abi::{CommConfig, NcclId, RawComm, SHRINK_ABORT, SPLIT_NO_COLOR};
use crate::operation::{Operation, World};
use crate::os::lock;
use crate::{Backend, Config, cuda};

/// The reason that the peers are given when a shrink revokes its parent.
pub(super) const SHRINKING: &str = "it is shrinking the communicator";

/// Whether the program has asked NCCL to encrypt. Relaxed: it does so before it makes an id or a communicator.
static REQUIRES_ENCRYPTION: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The settings of the `NcclStub` that is calling, since NCCL's signatures have no parameter for them.
    static SETTINGS: RefCell<Option<Settings>> = const { RefCell::new(None) };
}

/// Has the ids and communicators that `call` makes use `settings`, in place of the environment's.
pub(crate) fn with_settings<T>(settings: &Settings, call: impl FnOnce() -> T) -> T {
    let outer = SETTINGS.replace(Some(settings.clone()));
    let result = call();
    SETTINGS.set(outer);
    result
}

pub(super) fn require_encryption(is_required: bool) {
    REQUIRES_ENCRYPTION.store(is_required, Ordering::Relaxed);
}

/// The settings for a new id or communicator: those of the calling `NcclStub`, or else the environment's.
pub(super) fn settings() -> Outcome<Settings> {
    let mut settings = match SETTINGS.with_borrow(Clone::clone) {
        Some(mut of_stub) => {
            // A stub calls these functions only after it has chosen the CPU backend.
            of_stub.backend = Backend::Cpu;
            of_stub
        }
        None => {
            crate::warning::stop_printing_failures();
            Config::new().resolve()?
        }
    };
    if REQUIRES_ENCRYPTION.load(Ordering::Relaxed) {
        settings.encryption = Encryption::Always;
    }
    // A process that has not loaded CUDA is not made to, unless it requires NCCL.
    if settings.device.is_none() && (settings.backend == Backend::Nccl || Locator::new().has_driver()) {
        settings.device = Some(cuda::current_device().unwrap_or(0));
    }
    // Child communicators inherit this check, so it asks the thread which communicator it works for, and holds none.
    Ok(settings.also_interrupted_by(management::is_aborted))
}

/// The place where the caller wants a new handle. Another thread may be reading that place.
#[derive(Clone, Copy)]
pub(super) struct HandleOut(NonNull<RawComm>);

// SAFETY: the slot is only written atomically.
unsafe impl Send for HandleOut {}

impl HandleOut {
    /// Refuses a null `slot`, and writes the null handle to any other.
    ///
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

/// Reads the two arguments that every call for a new communicator has. The slot is cleared first, so that it holds null
/// after any failure.
///
/// # Safety
/// As for [`HandleOut::cleared`] and [`CommOptions::read`].
pub(super) unsafe fn read_request(
    slot: *mut RawComm,
    config: *const CommConfig,
    parent: Option<&Comm>,
) -> Outcome<(HandleOut, CommOptions)> {
    // SAFETY: the caller's promise.
    let slot = unsafe { HandleOut::cleared(slot) }?;
    // SAFETY: the caller's promise.
    let options = unsafe { CommOptions::read(config, parent) }?;
    Ok((slot, options))
}

/// Makes a communicator whose engine `join` gives. Its handle is out before the wait, so that it can be polled, and so
/// that another thread can abort even a blocking init.
pub(super) fn init(
    slot: HandleOut,
    options: CommOptions,
    device: Option<usize>,
    join: impl FnOnce() -> Outcome<Engine> + Send + 'static,
) -> Outcome {
    let comm = Comm::new(options, device.unwrap_or(0));
    let handle = handles::issue(comm.clone())?;
    slot.write(handle);
    let outcome = group::manage(comm, move |comm| comm.start(join()?, CommOrigin::Joined));
    if outcome.is_err() {
        slot.write(RawComm::NULL);
        drop(handles::take(handle));
    }
    outcome
}

/// Makes a communicator whose progress shows on its `parent`, and whose handle is out once it is ready.
pub(super) fn issue_child(
    parent: &Comm,
    engine: Engine,
    lineage: CommOrigin<'_>,
    options: CommOptions,
    slot: HandleOut,
) -> Outcome<()> {
    let comm = Comm::new(options, parent.device);
    comm.start(engine, lineage)?;
    slot.write(handles::issue(comm)?);
    Ok(())
}

/// Makes a fresh engine with the same ranks as `engine`, which may be unable to carry data, as after a revoke.
fn twin_of(engine: &Engine) -> Outcome<Engine> {
    let all_ranks = Vec::from_iter(0..engine.world().ranks);
    Ok(engine.regroup(&all_ranks, false)?)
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
    let (slot, options) = unsafe { read_request(slot, config, None) }?;
    let world = World::new(natural("the rank", rank)?, natural("the world size", ranks)?)?;
    // SAFETY: the caller vouches for the list.
    let ids = unsafe { list("ids", ids, id_count, world.ranks) }?;
    let ids = ids.iter().map(read_id).collect::<Outcome<Vec<_>>>()?;
    let settings = settings()?;
    init(slot, options, cuda::current_device(), move || {
        // The first id's rendezvous serves the whole world. Every other id has a rendezvous that would wait in vain, so
        // rank `i` ends that of id `i` by joining it as a world of one, unless the id repeats an earlier one.
        if world.rank > 0
            && let Some(spare) = ids.get(world.rank)
            && !ids[..world.rank].contains(spare)
        {
            Engine::join(spare, World::new(0, 1)?, &settings)?;
        }
        Ok(Engine::join(&ids[0], world, &settings)?)
    })
}

fn read_id(NcclId(bytes): &NcclId) -> Outcome<UniqueId> {
    if UniqueId::is_marked(bytes) {
        return Ok(UniqueId::from_bytes(bytes)?);
    }
    Err(Failure::argument(
        "the id was made by NVIDIA's NCCL, or is not an id, and this rank runs nccl-stub's library: \
         every rank must use the same backend",
    ))
}

pub(super) unsafe fn comm_init_all(slots: *mut RawComm, ranks: c_int, devices: *const c_int) -> Outcome {
    let count = World::new(0, natural("the world size", ranks)?)?.ranks;
    let slots = non_null("the array for the communicators", slots)?;
    // SAFETY: the caller's array has a slot for each rank.
    let slots = unsafe { slice::from_raw_parts_mut(slots.as_ptr(), count) };
    let devices = if devices.is_null() {
        (0..ranks).collect()
    } else {
        // SAFETY: the caller's array has a device for each rank.
        unsafe { list("devices", devices, ranks, count) }?
    };
    // SAFETY: there is no config.
    let options = unsafe { CommOptions::read(ptr::null(), None) }?;
    slots.fill(RawComm::NULL);
    let devices = devices.into_iter().map(|device| natural("a device", device)).collect::<Outcome<Vec<_>>>()?;
    issue_all(start_all(&devices, &options)?, slots)
}

/// Makes a world within this process, with one rank for each of `devices`.
fn start_all(devices: &[usize], options: &CommOptions) -> Outcome<Vec<Arc<Comm>>> {
    let settings = settings()?;
    let mut settings_of_ranks = vec![settings; devices.len()];
    for (own, &device) in settings_of_ranks.iter_mut().zip(devices) {
        // A process that does not use CUDA has no device in its settings, and its ranks get none.
        if own.device.is_some() {
            own.device = Some(device);
        }
    }
    let engines = Engine::local(settings_of_ranks)?;
    // Ranks that want a GPU wait for each other to agree on a backend, so each needs a thread.
    let needs_threads = engines[0].wants_gpu();
    let comms = Vec::from_iter(devices.iter().map(|&device| Comm::new(options.clone(), device)));
    let starts = comms.iter().zip(engines).map(|(comm, engine)| ManagementCall {
        comm: comm.clone(),
        work: Box::new(move |comm| comm.start(engine, CommOrigin::Joined)),
    });
    if needs_threads {
        management::run(starts.collect())?;
    } else {
        for ManagementCall { comm, work } in starts {
            work(&comm)?;
        }
    }
    Ok(comms)
}

/// Writes a handle for each of `comms` to `slots`. After a failure, no handle is left.
fn issue_all(comms: Vec<Arc<Comm>>, slots: &mut [RawComm]) -> Outcome {
    debug_assert_eq!(comms.len(), slots.len());
    for (rank, comm) in comms.into_iter().enumerate() {
        match handles::issue(comm) {
            Ok(handle) => slots[rank] = handle,
            Err(failure) => {
                for slot in slots {
                    let handle = std::mem::replace(slot, RawComm::NULL);
                    drop(handles::take(handle));
                }
                return Err(failure);
            }
        }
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
    let (slot, options) = unsafe { read_request(slot, config, Some(&parent)) }?;
    let color = if color == SPLIT_NO_COLOR { None } else { Some(u64::from(color.cast_unsigned())) };
    parent.idle_executor()?;
    group::manage(parent, move |parent| {
        let executor = parent.executor()?;
        if parent.has(CommEnd::Revoked) {
            let child = twin_of(&executor.engine)?.split(color, key.into())?;
            return match child {
                Some(child) => issue_child(parent, child, CommOrigin::Subgroup, options, slot),
                None => Ok(()),
            };
        }
        let whole = Parent { executor, device: parent.device_side() };
        match executor.engine.split(color, key.into())? {
            Some(child) => issue_child(parent, child, CommOrigin::Split(whole), options, slot),
            None => Ok(Device::sit_out_split(whole)?),
        }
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
    // SAFETY: the caller keeps the slot until the shrink has ended, and vouches for the config.
    let (slot, options) = unsafe { read_request(slot, config, Some(&parent)) }?;
    // SAFETY: the caller vouches for the list.
    let excluded = unsafe { list("excluded ranks", excluded, excluded_count, world.ranks) }?;
    for &rank in &excluded {
        world.check("excluded rank", natural("an excluded rank", rank)?)?;
    }
    let members: Vec<_> = (0..world.ranks).filter(|&rank| !excluded.contains(&(rank as c_int))).collect();
    if !members.contains(&world.rank) {
        return Err(Failure::argument(format_args!("rank {} is excluded, so it must not make this call", world.rank)));
    }
    match flags {
        0 => parent.idle_executor().map(drop)?,
        SHRINK_ABORT => parent.revoke(SHRINKING).map(drop)?,
        _ => return Err(Failure::argument(format_args!("the flags are {flags}: expected 0 or {SHRINK_ABORT}"))),
    }
    group::manage(parent, move |parent| {
        let child = parent.engine()?.regroup(&members, false)?;
        issue_child(parent, child, CommOrigin::Subgroup, options, slot)
    })
}

pub(super) unsafe fn comm_get_unique_id(comm: RawComm, id: *mut NcclId) -> Outcome {
    let comm = handles::find(comm)?;
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(id, || open_growth_id(&comm)) }
}

/// Makes an id for the next grow of `comm`, which keeps a copy, since the caller need not pass the id back.
fn open_growth_id(comm: &Comm) -> Outcome<NcclId> {
    let id = UniqueId::open(&settings()?)?;
    *lock(&comm.growth_id) = Some(id);
    Ok(NcclId(*id.as_bytes()))
}

/// The ranks of `parent` keep their numbers, and one of them gives the id or has made it for `parent`. A new rank has
/// no parent, and gives both. As in NCCL, the progress shows on the new communicator, and the parent stays free.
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
    // SAFETY: the caller vouches for the pointers, and the slot is used only during this call.
    let (slot, options) = unsafe { read_request(slot, config, Some(&parent)) }?;
    let old = parent.engine()?.world();
    let ranks = natural("the world size", ranks)?;
    if ranks <= old.ranks {
        return Err(Failure::argument(format_args!("the world size is {ranks}: expected more than {}", old.ranks)));
    } else if rank != -1 {
        return Err(Failure::argument(format_args!("the rank is {rank}: expected -1 from a rank that has a number")));
    }
    let world = World::new(old.rank, ranks)?;
    let given = id.as_ref().map(read_id).transpose()?;
    parent.idle_executor()?;
    let made = lock(&parent.growth_id).take();
    // The old ranks exchange the ids that they have, with zeros for none. An id that was given to the call comes before
    // one that was only made, and among those of one kind, every rank takes the lowest rank's.
    let own = [given, made].map(|id| id.map_or([0; 128], |id| *id.as_bytes()));
    init(slot, options, Some(parent.device), move || {
        let engine = parent.engine()?;
        let twin = twin_of(engine)?;
        let all = twin.all_gather(Operation::AllGather, own)?;
        let mut ids = all.iter().map(|[given, _]| given).chain(all.iter().map(|[_, made]| made));
        let id = ids.find(|id| UniqueId::is_marked(*id)).ok_or_else(|| {
            Failure::argument("no rank has an id: one of them must first call ncclCommGetUniqueId on this communicator")
        })?;
        Ok(Engine::join(&UniqueId::from_bytes(id)?, world, engine.settings())?)
    })
}
