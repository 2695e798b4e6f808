//! The entry points for memory that the library allocates, and for the windows that let other ranks reach it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::arguments::{answer, non_null};
use super::comm::Comm;
use super::library::{self, function};
use super::outcome::{DONE, Failure, Outcome};
use super::owned::fresh_number;
use super::{group, handles};
use crate::Error;
use crate::cuda::{self, Context, DeviceMemory};
use crate::memory::Segment;
use crate::nccl::abi::{RawComm, RawWindow, ResultCode};
use crate::operation::{Call, Operation};
use crate::os::lock;

const REGISTER: &str = "ncclCommWindowRegister";

/// The owners of what [`mem_alloc`] has handed out, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

enum Allocation {
    Host(Arc<Segment>),
    Device(DeviceMemory),
    /// NVIDIA's library made it, and frees it with this.
    Nccl(unsafe extern "C" fn(*mut c_void) -> ResultCode),
}

/// Memory from NVIDIA's library, which its windows need. `None` if there is no such library, or it gives none.
fn from_nccl(bytes: usize) -> Option<(*mut c_void, Allocation)> {
    let table = &library::find().ok()?.table;
    let (allocate, free) = table.mem_alloc.zip(table.mem_free)?;
    let mut start = ptr::null_mut();
    // SAFETY: the call writes a pointer to the local.
    (unsafe { allocate(&mut start, bytes) } == ResultCode::SUCCESS).then_some((start, Allocation::Nccl(free)))
}

fn on_device(device: usize, bytes: usize) -> Outcome<(*mut c_void, Allocation)> {
    let memory = DeviceMemory::new(&Context::primary(device)?, bytes)?;
    // SAFETY: only the address is taken.
    Ok((ptr::with_exposed_provenance_mut(unsafe { memory.span() }.address()), Allocation::Device(memory)))
}

/// Gives device memory to a thread that has a CUDA device, as NCCL does, and host memory to any other.
pub(super) unsafe fn mem_alloc(buffer: *mut *mut c_void, bytes: usize) -> Outcome {
    let allocate = || {
        let (start, owner) = match cuda::current_device() {
            _ if bytes == 0 => return Ok(ptr::null_mut()),
            Some(device) => from_nccl(bytes).map_or_else(|| on_device(device, bytes), Ok)?,
            None => {
                let segment = Segment::new(bytes);
                let segment = segment.map_err(|cause| Error::system(format_args!("allocate {bytes} bytes"), cause))?;
                (segment.start().cast::<c_void>(), Allocation::Host(Arc::new(segment)))
            }
        };
        lock(&ALLOCATIONS).insert(start.addr(), owner);
        Ok(start)
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(buffer, allocate) }
}

pub(super) fn mem_free(buffer: *mut c_void) -> Outcome {
    let owner = lock(&ALLOCATIONS).remove(&buffer.addr());
    match owner {
        Some(Allocation::Host(segment)) => drop(segment),
        Some(Allocation::Device(memory)) => cuda::release(memory),
        // SAFETY: NCCL made the buffer, and only one thread has taken it out.
        Some(Allocation::Nccl(free)) => return library::checked(library::find()?, unsafe { free(buffer) }),
        None if buffer.is_null() => {}
        None => return Err(Failure::argument(format_args!("{buffer:p} is not a live buffer from ncclMemAlloc"))),
    }
    DONE
}

/// The host allocation in which `address` lies.
fn segment_at(address: usize) -> Option<Arc<Segment>> {
    match lock(&ALLOCATIONS).range(..=address).next_back()? {
        (_, Allocation::Host(segment)) if segment.addresses().contains(&address) => Some(segment.clone()),
        _ => None,
    }
}

/// Every rank calls this. NCCL is given what it can make a window of. Otherwise the whole allocation is shared, if it
/// can be, and no flag changes what the engine does.
pub(super) unsafe fn comm_window_register(
    comm: RawComm,
    buffer: *mut c_void,
    bytes: usize,
    window: *mut RawWindow,
    flags: c_int,
) -> Outcome {
    let (comm, number, segment) = (handles::find(comm)?, fresh_number(), segment_at(buffer.addr()));
    comm.working_executor()?;
    let has_windows = comm.nccl().is_some_and(|nccl| library::address_for(nccl, REGISTER).is_ok());
    if has_windows && cuda::is_mapped_device_memory(buffer.addr()) {
        let slot = non_null("the pointer for the window", window)?.as_ptr().expose_provenance();
        let buffer = buffer.expose_provenance();
        // SAFETY: the caller vouches for the buffer, and keeps the slot until the call has ended.
        return group::manage(comm, move |comm| unsafe { register_with_nccl(comm, buffer, bytes, slot, flags) });
    }
    // SAFETY: the caller vouches for the pointer.
    let _ = unsafe { answer(window, || Ok(RawWindow(ptr::without_provenance_mut(number)))) }?;
    lock(&comm.resources).windows.insert(number, None);
    group::manage(comm, move |comm| {
        // SAFETY: the caller leaves the memory alone until it is registered.
        let registered = unsafe { comm.engine()?.register_window(segment, false) }?;
        lock(&comm.resources).windows.entry(number).and_modify(|window| *window = registered);
        Ok(())
    })
}

/// # Safety
/// `buffer` and `slot` are the addresses of `bytes` of device memory and of a writable window handle.
unsafe fn register_with_nccl(comm: &Comm, buffer: usize, bytes: usize, slot: usize, flags: c_int) -> Outcome<()> {
    let nccl = comm.forwarding()?;
    let address = library::address_for(nccl, REGISTER)?;
    let buffer = ptr::with_exposed_provenance_mut(buffer);
    let slot = ptr::with_exposed_provenance_mut::<RawWindow>(slot);
    comm.engine()?.agree(Call::bare(Operation::AllocShared).on_nccl())?;
    // SAFETY: this is NCCL's signature, and the rest is the caller's promise.
    unsafe {
        let register = function!(address, fn(RawComm, *mut c_void, usize, *mut RawWindow, c_int) -> ResultCode);
        slot.write(RawWindow(ptr::null_mut()));
        library::call(nccl, REGISTER, |raw| register(raw, buffer, bytes, slot, flags))?;
        lock(&comm.resources).nccl_windows.insert(slot.read().0.addr());
    }
    Ok(())
}

pub(super) fn comm_window_deregister(comm: RawComm, RawWindow(window): RawWindow) -> Outcome {
    const DEREGISTER: &str = "ncclCommWindowDeregister";
    let comm = handles::find(comm)?;
    let is_nccls = lock(&comm.resources).nccl_windows.remove(&window.addr());
    if is_nccls {
        let nccl = comm.forwarding()?;
        let address = library::address_for(nccl, DEREGISTER)?;
        // SAFETY: this is NCCL's signature, and NCCL made the window for this communicator.
        let deregister =
            |raw| unsafe { function!(address, fn(RawComm, RawWindow) -> ResultCode)(raw, RawWindow(window)) };
        library::release(nccl, DEREGISTER, deregister)?;
        return DONE;
    }
    let was_there = lock(&comm.resources).windows.remove(&window.addr()).is_some();
    if was_there || window.is_null() { DONE } else { Err(Failure::argument("there is no such window")) }
}
