//! The library's calls of its own entry points. They go through the dynamic linker, as NCCL's do, and so reach any
//! library of the same names that was loaded first.

use crate::Status;
use crate::comm::Handle;

unsafe extern "C" {
    safe fn ncclCommGetAsyncError(comm: Handle, state: &mut i32) -> i32;
    safe fn ncclCommWindowDeregister(comm: Handle, window: usize) -> i32;
}

fn status(code: i32) -> Status {
    if code == 0 { Ok(()) } else { Err(code) }
}

pub fn ask_for_state(comm: Handle) -> Status {
    status(ncclCommGetAsyncError(comm, &mut 0))
}

pub fn deregister_window(comm: Handle, window: usize) -> Status {
    status(ncclCommWindowDeregister(comm, window))
}
