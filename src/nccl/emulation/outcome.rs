//! How a call's end crosses the C boundary: as a result code and a last error, and never as a panic.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use crate::config::text;
use crate::nccl::abi::ResultCode;
use crate::os::lock;
use crate::{Error, ErrorKind};

/// The result of an entry point. Where it holds a result code, that code is `SUCCESS` or `IN_PROGRESS`.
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

    /// Reports `error` as `ncclInvalidUsage`, whatever its kind.
    #[cold]
    pub fn as_usage(error: Error) -> Self {
        Self { code: ResultCode::INVALID_USAGE, error }
    }

    #[cold]
    pub fn unsupported(what: impl Display) -> Self {
        Self::as_usage(Error::new(ErrorKind::Unavailable, format_args!("unsupported by nccl-stub: {what}")))
    }

    /// The refusal of what only NVIDIA's library can do, which is not in use for `reason`.
    #[cold]
    pub fn needs_nccl(reason: impl Display) -> Self {
        let message = format_args!("unsupported on nccl-stub's CPU backend, which is in use because {reason}");
        Self::as_usage(Error::new(ErrorKind::Unavailable, message))
    }

    /// Makes this failure the last error, of the thread and of the process.
    #[cold]
    pub fn remember(&self) {
        // A thread that is ending has no use for a last error.
        let _ = THREAD_ERROR.try_with(|last| last.replace(Some(self.error.clone())));
        *lock(&PROCESS_ERROR) = Some(self.error.clone());
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        Self { code: error.result_code(), error }
    }
}

static PROCESS_ERROR: Mutex<Option<Error>> = Mutex::new(None);

thread_local! {
    static THREAD_ERROR: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// This thread's last error, or if it has had none, the process's.
pub(crate) fn last_error() -> Option<Error> {
    if let Ok(Some(error)) = THREAD_ERROR.try_with(|last| last.borrow().clone()) {
        return Some(error);
    }
    lock(&PROCESS_ERROR).clone()
}

/// Prints `message` if `NCCL_DEBUG` asks for `level`. Many programs print only a code's few words, and their users
/// know this variable as the way to more.
pub(super) fn log(level: &str, message: impl Display) {
    let Ok(Some(wanted)) = text::variable("NCCL_DEBUG") else { return };
    if verbosity(&wanted) >= verbosity(level) {
        let _ = writeln!(io::stderr(), "nccl-stub {level} {message}");
    }
}

/// The place of a level among those of `NCCL_DEBUG`, each of which includes the levels before it. Any other name gives
/// `None`, which compares below them all.
fn verbosity(level: &str) -> Option<usize> {
    ["WARN", "INFO", "ABORT", "TRACE"].iter().position(|each| each.eq_ignore_ascii_case(level))
}

/// Runs `work`, and makes a panic a failure.
#[inline]
pub(super) fn caught<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    // An engine that a panic passes through fails every later call, so nothing half changed is used.
    panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Nccl, "nccl-stub panicked, which is a bug in it").into()))
}
