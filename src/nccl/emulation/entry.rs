//! What wraps every entry point, and those that describe the library and its errors.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use super::outcome::{Failure, Outcome, caught, last_error, log};
use super::{arguments, group, handles};
use crate::nccl::abi::{Answer, INTERFACE_VERSION, RawComm, ResultCode};

thread_local! {
    /// What this thread's `get_last_error` last pointed to.
    static SHOWN: RefCell<CString> = RefCell::default();
}

/// Runs the body of the entry point `symbol`.
#[inline]
pub(super) fn guarded<T: Answer>(symbol: &str, body: impl FnOnce() -> Outcome<T>) -> T {
    caught(body).unwrap_or_else(|failure| T::failed(report(symbol, failure)))
}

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

/// The failure of `comm` if it has one, and otherwise the last error. It lasts until this thread asks again.
pub(super) fn get_last_error(comm: RawComm) -> Outcome<*const c_char> {
    let of_comm = handles::find(comm).ok().and_then(|comm| comm.state().err()).map(|failure| failure.error);
    let message = of_comm.or_else(last_error).map_or(String::new(), |error| error.to_string().replace('\0', " "));
    let show = |shown: &RefCell<CString>| {
        if shown.borrow().as_bytes() != message.as_bytes() {
            shown.replace(CString::new(message).unwrap_or_default());
        }
        shown.borrow().as_ptr()
    };
    Ok(SHOWN.try_with(show).unwrap_or(c"".as_ptr()))
}
