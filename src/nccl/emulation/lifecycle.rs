//! The entry points that ask about a communicator, or end it.

use std::ffi::c_int;
use std::time::Duration;

use super::arguments::answer;
use super::comm::{Comm, CommEnd, in_progress};
use super::handles;
use super::outcome::{DONE, Failure, Outcome};
use crate::Error;
use crate::nccl::abi::{RawComm, ResultCode};
use crate::operation::World;

/// Writes to `out` the number that `pick` takes from a communicator that is not in progress.
///
/// # Safety
/// `out` is null or writable.
unsafe fn query(comm: RawComm, out: *mut c_int, pick: impl FnOnce(&Comm, World) -> usize) -> Outcome {
    let comm = handles::find(comm)?;
    // SAFETY: the caller's promise.
    unsafe { answer(out, || Ok(pick(&comm, comm.idle_executor()?.engine.world()) as c_int)) }
}

pub(super) unsafe fn comm_count(comm: RawComm, ranks: *mut c_int) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { query(comm, ranks, |_, world| world.ranks) }
}

pub(super) unsafe fn comm_user_rank(comm: RawComm, rank: *mut c_int) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { query(comm, rank, |_, world| world.rank) }
}

pub(super) unsafe fn comm_cu_device(comm: RawComm, device: *mut c_int) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { query(comm, device, |comm, _| comm.device) }
}

pub(super) unsafe fn comm_get_async_error(comm: RawComm, state: *mut ResultCode) -> Outcome {
    let code = match handles::find(comm)?.state() {
        Ok(code) => code,
        Err(failure) => {
            failure.remember();
            failure.code
        }
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { answer(state, || Ok(code)) }
}

/// An error that names the rank that holds up the work of `comm`, after a wait of `timeout` for that work.
/// This serves `NcclStub`, since NCCL's interface has no such call.
pub(crate) fn late_rank(comm: RawComm, timeout: Duration) -> Option<Error> {
    handles::find(comm).ok()?.late_rank(timeout)
}

pub(super) fn comm_finalize(comm: RawComm) -> Outcome {
    if comm == RawComm::NULL {
        return DONE;
    }
    let comm = handles::find(comm)?;
    // The refusal takes the code of its error's kind, so a revoked communicator is an invalid argument here.
    comm.working_executor().map_err(|failure| Failure::from(failure.error))?;
    if comm.options.is_blocking {
        comm.flush();
    }
    let _ = comm.state()?;
    comm.mark(CommEnd::Finalized);
    comm.state()
}

/// Unlike NCCL's destroy, this also frees a communicator that has failed.
pub(super) fn comm_destroy(comm: RawComm) -> Outcome {
    if comm == RawComm::NULL {
        return DONE;
    }
    if matches!(handles::find(comm)?.state(), Ok(ResultCode::IN_PROGRESS)) {
        return Err(in_progress());
    }
    // The peers may need the calls that are still queued. Until they are done, another thread can abort them.
    handles::find(comm)?.flush();
    drop(handles::take(comm)?);
    DONE
}

pub(super) fn comm_abort(comm: RawComm) -> Outcome {
    if comm == RawComm::NULL {
        return DONE;
    }
    handles::take(comm)?.abort()
}

pub(super) fn comm_revoke(comm: RawComm, flags: c_int) -> Outcome {
    if comm == RawComm::NULL {
        return DONE;
    }
    let comm = handles::find(comm)?;
    if flags != 0 {
        return Err(Failure::argument(format_args!("the flags are {flags}: expected 0")));
    }
    comm.revoke("it revoked the communicator")
}
