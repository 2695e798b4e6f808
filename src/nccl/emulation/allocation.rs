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
    /// NVIDIA's library made the buffer, and this is its function that frees it.
    Nccl(unsafe extern "C" fn(*mut c_void) -> ResultCode),
}

/// Memory from NVIDIA's library, which its windows need. `None` if there is no such library, or it gives none.
fn from_nccl(bytes: usize) -> Option<(*mut c_void, Allocation)> {
    let table = &library::find().ok()?.table;
    let allocate = table.mem_alloc?;
    let free = table.mem_free?;
    let mut start = ptr::null_mut();
    // SAFETY: the call writes a pointer to the local.
    let code = unsafe { allocate(&mut start, bytes) };
    if code == ResultCode::SUCCESS { Some((start, Allocation::Nccl(free))) } else { None }
}

fn on_device(device: usize, bytes: usize) -> Outcome<(*mut c_void, Allocation)> {
    let memory = DeviceMemory::new(&Context::primary(device)?, bytes)?;
    // SAFETY: only the address is taken.
    let address = unsafe { memory.span() }.address();
    Ok((ptr::with_exposed_provenance_mut(address), Allocation::Device(memory)))
}

fn on_host(bytes: usize) -> Outcome<(*mut c_void, Allocation)> {
    let segment = Segment::new(bytes).map_err(|cause| Error::system(format_args!("allocate {bytes} bytes"), cause))?;
    Ok((segment.start().cast(), Allocation::Host(Arc::new(segment))))
}

/// Gives device memory to a thread that has a CUDA device, as NCCL does, and host memory to any other.
pub(super) unsafe fn mem_alloc(buffer: *mut *mut c_void, bytes: usize) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(buffer, || allocate(bytes)) }
}

fn allocate(bytes: usize) -> Outcome<*mut c_void> {
    let device = cuda::current_device();
    if bytes == 0 {
        return Ok(ptr::null_mut());
    }
    let (start, owner) = match device {
        Some(device) => match from_nccl(bytes) {
            Some(allocated) => allocated,
            None => on_device(device, bytes)?,
        },
        None => on_host(bytes)?,
    };
    lock(&ALLOCATIONS).insert(start.addr(), owner);
    Ok(start)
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

/// Every rank calls this. NCCL is given the device memory that it can make a window of. For any other buffer, the engine
/// shares the whole allocation in which it lies, if it can, and ignores the flags.
pub(super) unsafe fn comm_window_register(
    comm: RawComm,
    buffer: *mut c_void,
    bytes: usize,
    window: *mut RawWindow,
    flags: c_int,
) -> Outcome {
    let comm = handles::find(comm)?;
    let number = fresh_number();
    let segment = segment_at(buffer.addr());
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
        // The caller may have deregistered the window meanwhile.
        if let Some(window) = lock(&comm.resources).windows.get_mut(&number) {
            *window = registered;
        }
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
    let is_nccl_window = lock(&comm.resources).nccl_windows.remove(&window.addr());
    if is_nccl_window {
        let nccl = comm.forwarding()?;
        let address = library::address_for(nccl, DEREGISTER)?;
        // SAFETY: this is NCCL's signature, and NCCL made the window for this communicator.
        library::release(nccl, DEREGISTER, |raw| unsafe {
            function!(address, fn(RawComm, RawWindow) -> ResultCode)(raw, RawWindow(window))
        })?;
        return DONE;
    }
    let was_there = lock(&comm.resources).windows.remove(&window.addr()).is_some();
    if was_there || window.is_null() { DONE } else { Err(Failure::argument("there is no such window")) }
}
