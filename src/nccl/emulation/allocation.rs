//! The entry points for memory that the library allocates, and for the windows that let other ranks reach it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use super::arguments::answer;
use super::outcome::{DONE, Failure, Outcome};
use super::owned::fresh_number;
use super::{group, handles};
use crate::Error;
use crate::cuda::{self, Context, DeviceMemory};
use crate::memory::Segment;
use crate::nccl::abi::{RawComm, RawWindow};
use crate::os::lock;

/// The owners of what [`mem_alloc`] has handed out, by address.
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

enum Allocation {
    Host(Arc<Segment>),
    Device(DeviceMemory),
}

/// Gives device memory to a thread that has a CUDA device, as NCCL does, and host memory to any other.
pub(super) unsafe fn mem_alloc(buffer: *mut *mut c_void, bytes: usize) -> Outcome {
    let allocate = || {
        let (start, owner) = match cuda::current_device() {
            _ if bytes == 0 => return Ok(ptr::null_mut()),
            Some(device) => {
                let memory = DeviceMemory::new(&Context::primary(device)?, bytes)?;
                // SAFETY: only the address is taken.
                (ptr::with_exposed_provenance_mut(unsafe { memory.span() }.address()), Allocation::Device(memory))
            }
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

/// Every rank calls this. The whole allocation is shared, if it can be, and no flag changes what the engine does.
pub(super) unsafe fn comm_window_register(
    comm: RawComm,
    buffer: *mut c_void,
    _bytes: usize,
    window: *mut RawWindow,
    _flags: c_int,
) -> Outcome {
    let (comm, number, segment) = (handles::find(comm)?, fresh_number(), segment_at(buffer.addr()));
    comm.working_executor()?;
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

pub(super) fn comm_window_deregister(comm: RawComm, RawWindow(window): RawWindow) -> Outcome {
    let was_there = lock(&handles::find(comm)?.resources).windows.remove(&window.addr()).is_some();
    if was_there || window.is_null() { DONE } else { Err(Failure::argument("there is no such window")) }
}
