//! The wrapper around every entry point, and the entry points that describe the library and its errors.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use super::outcome::{Failure, Outcome, caught, last_error, log};
use super::{arguments, group, handles};
use crate::Error;
use crate::nccl::abi::{Answer, INTERFACE_VERSION, RawComm, ResultCode};

thread_local! {
    /// Owns the string that `get_last_error` last returned on this thread.
    static SHOWN: RefCell<CString> = RefCell::default();
}

/// Runs the body of the entry point `symbol`, and turns its failure or panic into a value that C can be given.
#[inline]
pub(super) fn guarded<T: Answer>(symbol: &str, body: impl FnOnce() -> Outcome<T>) -> T {
    caught(body).unwrap_or_else(|failure| T::failed(report(symbol, failure)))
}

/// Records the failure of the entry point `symbol` as the last error, in the log, and in the thread's open group.
#[cold]
#[inline(never)]
fn report(symbol: &str, Failure { code, error }: Failure) -> ResultCode {
    let failure = Failure { code, error: error.context(symbol) };
    failure.remember();
    log("WARN", &failure.error);
    group::spoil(failure);
    code
}

pub(super) unsafe fn get_version(version: *mut c_int) -> Outcome {
    // SAFETY: the caller vouches for the pointer.
    unsafe { arguments::answer(version, || Ok(INTERFACE_VERSION.code() as c_int)) }
}

pub(super) fn get_error_string(code: ResultCode) -> Outcome<*const c_char> {
    Ok(code.describe().as_ptr())
}

/// The message of the failure of `comm` if it has failed, and otherwise of the last error.
/// The string stays valid until this thread asks again.
pub(super) fn get_last_error(comm: RawComm) -> Outcome<*const c_char> {
    let message = match error_of(comm).or_else(last_error) {
        Some(error) => error.to_string().replace('\0', " "),
        None => String::new(),
    };
    let pointer = SHOWN.try_with(|shown| {
        // An unchanged message keeps its address, so that a pointer from an earlier call stays valid.
        if shown.borrow().as_bytes() != message.as_bytes() {
            shown.replace(CString::new(message).unwrap_or_default());
        }
        shown.borrow().as_ptr()
    });
    Ok(pointer.unwrap_or(c"".as_ptr()))
}

/// The error that has ended the communicator, if `handle` is live and there is such an error.
fn error_of(handle: RawComm) -> Option<Error> {
    let comm = handles::find(handle).ok()?;
    let failure = comm.state().err()?;
    Some(failure.error)
}
