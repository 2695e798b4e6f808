//! How a call's end crosses the C boundary: as a result code and a last error, and never as a panic.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use super::{arguments, group, handles};
use crate::config::text;
use crate::nccl::abi::{INTERFACE_VERSION, RawComm, ResultCode};
use crate::os::lock;
use crate::{Error, ErrorKind};

/// On success, by default, the code is `SUCCESS` or `IN_PROGRESS`.
pub(super) type Outcome<T = ResultCode> = Result<T, Failure>;

pub(super) const DONE: Outcome = Ok(ResultCode::SUCCESS);

/// An error, and the code that NCCL's callers expect for it.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub code: ResultCode,
    pub error: Error,
}

impl Failure {
    #[cold]
    pub fn argument(message: impl Display) -> Self {
        Error::argument(message).into()
    }

    /// A call that is wrong at this time or on this backend, whatever its arguments.
    #[cold]
    pub fn usage(message: impl Display) -> Self {
        Self::as_usage(Error::argument(message))
    }

    #[cold]
    pub fn as_usage(error: Error) -> Self {
        Self { code: ResultCode::INVALID_USAGE, error }
    }

    #[cold]
    pub fn unsupported(what: &str) -> Self {
        let message = format_args!("unsupported on nccl-stub's CPU backend: {what}");
        Self::as_usage(Error::new(ErrorKind::Unavailable, message))
    }

    /// Makes this the last error.
    #[cold]
    pub fn remember(&self) {
        // A thread that is ending has no use for its own.
        let _ = OWN_ERROR.try_with(|last| last.replace(Some(self.error.clone())));
        *lock(&ANY_ERROR) = Some(self.error.clone());
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let code = match error.kind() {
            InvalidArgument => ResultCode::INVALID_ARGUMENT,
            InvalidConfig | Mismatch | Protocol | LimitExceeded => ResultCode::INVALID_USAGE,
            Aborted | RankLost | RankLeft => ResultCode::REMOTE_ERROR,
            Timeout => ResultCode::TIMEOUT,
            Unavailable | System => ResultCode::SYSTEM_ERROR,
            Cuda => ResultCode::UNHANDLED_CUDA_ERROR,
            Nccl => ResultCode::INTERNAL_ERROR,
        };
        Self { code, error }
    }
}

static ANY_ERROR: Mutex<Option<Error>> = Mutex::new(None);

thread_local! {
    static OWN_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
    /// What this thread's `get_last_error` last pointed to.
    static SHOWN: RefCell<CString> = RefCell::default();
}

/// This thread's last error, or if it has had none, the process's.
pub(crate) fn last_error() -> Option<Error> {
    OWN_ERROR.try_with(|last| last.borrow().clone()).ok().flatten().or_else(|| lock(&ANY_ERROR).clone())
}

/// A type that an entry point returns.
pub(super) trait Answer {
    fn failed(code: ResultCode) -> Self;
}

impl Answer for ResultCode {
    fn failed(code: ResultCode) -> Self {
        code
    }
}

impl Answer for *const c_char {
    fn failed(code: ResultCode) -> Self {
        code.describe().as_ptr()
    }
}

/// Runs `work`, and makes a panic a failure.
#[inline]
pub(super) fn caught<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    // An engine that a panic passes through fails every later call, so nothing half changed is used.
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Nccl, "nccl-stub panicked, which is a bug in it").into()))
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
    // Many programs print only the code's few words, and their users know this variable as the way to more.
    let level = text::variable("NCCL_DEBUG").ok().flatten().unwrap_or_default().to_ascii_lowercase();
    if ["warn", "info", "abort", "trace"].contains(&level.as_str()) {
        let _ = writeln!(io::stderr(), "nccl-stub WARN {}", failure.error);
    }
    group::spoil(failure);
    code
}

/// Fails the entry point `symbol`, which is part of `what`, as unsupported.
pub fn refuse(symbol: &str, what: &str) {
    let _: ResultCode = guarded(symbol, || Err(Failure::unsupported(what)));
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
