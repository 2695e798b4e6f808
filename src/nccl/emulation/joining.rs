//! The entry points that make communicators: from an id, within the process, or from another communicator.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{ptr, slice};

use super::arguments::{Options, answer, list, natural, non_null};
use super::comm::{Comm, End};
use super::management::Management;
use super::outcome::{DONE, Failure, Outcome};
use super::{group, handles, management};
use crate::comm::device::{Device, Lineage, Parent};
use crate::config::{Encryption, Settings};
use crate::cuda::Locator;
use crate::engine::{Engine, UniqueId};
use crate::nccl::abi::{CommConfig, NcclId, RawComm, SHRINK_ABORT, SPLIT_NO_COLOR};
use crate::operation::{Operation, World};
use crate::os::lock;
use crate::{Backend, Config, cuda};

pub(super) const SHRINKING: &str = "it is shrinking the communicator";

/// Whether the program has asked NCCL to encrypt. Relaxed: it does so before it makes an id or a communicator.
static REQUIRES_ENCRYPTION: AtomicBool = AtomicBool::new(false);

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

pub(super) fn require_encryption(is_required: bool) {
    REQUIRES_ENCRYPTION.store(is_required, Ordering::Relaxed);
}

pub(super) fn settings() -> Outcome<Settings> {
    let mut settings = match SETTINGS.with_borrow(Clone::clone) {
        Some(mut of_stub) => {
            // The stub has already chosen.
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
    // Children inherit the check, which is why it asks the thread and holds no communicator of its own.
    Ok(settings.also_interrupted_by(management::is_aborted))
}

/// Where the caller wants a handle. Another thread may be reading it.
#[derive(Clone, Copy)]
pub(super) struct HandleOut(NonNull<RawComm>);

// SAFETY: the slot is only written atomically.
unsafe impl Send for HandleOut {}

impl HandleOut {
    /// # Safety
    /// `slot` is null, or stays writable for as long as this is used.
    pub unsafe fn cleared(slot: *mut RawComm) -> Outcome<Self> {
        let slot = Self(non_null("the pointer for the new communicator", slot)?);
        slot.write(RawComm::NULL);
        Ok(slot)
    }

    fn write(self, handle: RawComm) {
        // SAFETY: the constructor's promise. Release: whoever sees the handle can use it.
        unsafe { AtomicPtr::<c_void>::from_ptr(self.0.as_ptr().cast()) }.store(handle.0, Ordering::Release);
    }
}

/// Makes a communicator whose engine `join` gives. Its handle is out before the wait, so that it can be polled, and so
/// that another thread can abort even a blocking init.
pub(super) fn init(
    slot: HandleOut,
    options: Options,
    device: Option<usize>,
    join: impl FnOnce() -> Outcome<Engine> + Send + 'static,
) -> Outcome {
    let comm = Comm::new(options, device.unwrap_or(0));
    let handle = handles::issue(comm.clone())?;
    slot.write(handle);
    group::manage(comm, move |comm| comm.start(join()?, Lineage::Joined)).inspect_err(|_| {
        slot.write(RawComm::NULL);
        drop(handles::take(handle));
    })
}

/// Makes a communicator whose progress shows on its `parent`, and whose handle is out once it is ready.
pub(super) fn issue_child(
    parent: &Comm,
    engine: Engine,
    lineage: Lineage<'_>,
    options: Options,
    slot: HandleOut,
) -> Outcome<()> {
    let comm = Comm::new(options, parent.device);
    comm.start(engine, lineage)?;
    handles::issue(comm).map(|handle| slot.write(handle))
}

/// An engine of the same ranks, for one that may carry no more data, as after a revoke.
fn twin_of(engine: &Engine) -> Outcome<Engine> {
    Ok(engine.regroup(&Vec::from_iter(0..engine.world().ranks), false)?)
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
    let (slot, options) = unsafe { (HandleOut::cleared(slot)?, Options::read(config, None)?) };
    let world = World::new(natural("the rank", rank)?, natural("the world size", ranks)?)?;
    // SAFETY: as above.
    let ids = unsafe { list("ids", ids, id_count, world.ranks) }?;
    let ids = ids.iter().map(read_id).collect::<Outcome<Vec<_>>>()?;
    let settings = settings()?;
    init(slot, options, cuda::current_device(), move || {
        // One rendezvous serves any world. Each of the others is ended by a world of one.
        if let Some(spare) = ids.get(world.rank).filter(|id| !ids[..world.rank].contains(id) && world.rank > 0) {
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
    // SAFETY: the caller vouches for both arrays, and there is no config.
    let (slots, devices, options) = unsafe {
        let slots = slice::from_raw_parts_mut(non_null("the array for the communicators", slots)?.as_ptr(), count);
        let devices = if devices.is_null() { (0..ranks).collect() } else { list("devices", devices, ranks, count)? };
        (slots, devices, Options::read(ptr::null(), None)?)
    };
    slots.fill(RawComm::NULL);
    let devices = devices.into_iter().map(|device| natural("a device", device)).collect::<Outcome<Vec<_>>>()?;
    let settings = settings()?;
    let on_device = |&device: &usize| {
        let mut own = settings.clone();
        own.device = own.device.and(Some(device));
        own
    };
    let engines = Engine::local(devices.iter().map(on_device).collect())?;
    let must_talk = engines[0].wants_gpu;
    let comms = Vec::from_iter(devices.iter().map(|&device| Comm::new(options.clone(), device)));
    let mut starts = comms.iter().zip(engines).map(|(comm, engine)| Management {
        comm: comm.clone(),
        work: Box::new(move |comm| comm.start(engine, Lineage::Joined)),
    });
    if must_talk {
        management::run(starts.collect())?;
    } else {
        starts.try_for_each(|Management { comm, work }| work(&comm))?;
    }
    for (rank, comm) in comms.into_iter().enumerate() {
        slots[rank] = handles::issue(comm).inspect_err(|_| {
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
    let (slot, options) = unsafe { (HandleOut::cleared(slot)?, Options::read(config, Some(&parent))?) };
    let color = (color != SPLIT_NO_COLOR).then_some(u64::from(color.cast_unsigned()));
    parent.idle_executor()?;
    group::manage(parent, move |parent| {
        let executor = parent.executor()?;
        if parent.has(End::Revoked) {
            let child = twin_of(&executor.engine)?.split(color, key.into())?;
            return child.map_or(Ok(()), |child| issue_child(parent, child, Lineage::Subgroup, options, slot));
        }
        let whole = Parent { executor, device: parent.device_side() };
        match executor.engine.split(color, key.into())? {
            Some(child) => issue_child(parent, child, Lineage::Split(whole), options, slot),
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
    // SAFETY: the caller keeps the slot until the shrink has ended, and vouches for the config and the list.
    let (slot, options, excluded) = unsafe {
        let slot = HandleOut::cleared(slot)?;
        (slot, Options::read(config, Some(&parent))?, list("excluded ranks", excluded, excluded_count, world.ranks)?)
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
        SHRINK_ABORT => parent.revoke(SHRINKING).map(drop)?,
        _ => return Err(Failure::argument(format_args!("the flags are {flags}: expected 0 or {SHRINK_ABORT}"))),
    }
    group::manage(parent, move |parent| {
        let child = parent.engine()?.regroup(&members, false)?;
        issue_child(parent, child, Lineage::Subgroup, options, slot)
    })
}

pub(super) unsafe fn comm_get_unique_id(comm: RawComm, id: *mut NcclId) -> Outcome {
    let comm = handles::find(comm)?;
    let open = || {
        let made = UniqueId::open(&settings()?)?;
        *lock(&comm.growth_id) = Some(made);
        Ok(NcclId(*made.as_bytes()))
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(id, open) }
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
    let (slot, options) = unsafe { (HandleOut::cleared(slot)?, Options::read(config, Some(&parent))?) };
    let (old, ranks) = (parent.engine()?.world(), natural("the world size", ranks)?);
    if ranks <= old.ranks {
        return Err(Failure::argument(format_args!("the world size is {ranks}: expected more than {}", old.ranks)));
    } else if rank != -1 {
        return Err(Failure::argument(format_args!("the rank is {rank}: expected -1 from a rank that has a number")));
    }
    let world = World::new(old.rank, ranks)?;
    let given = id.as_ref().map(read_id).transpose()?;
    parent.idle_executor()?;
    let made = lock(&parent.growth_id).take();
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
