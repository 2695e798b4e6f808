//! A chosen table, and how its result codes become statuses and errors.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::time::Duration;

use nccl_stub_loader::Nccl;

use super::Report;
use crate::config::Settings;
use crate::nccl::abi::{RawComm, ResultCode, Table};
use crate::nccl::emulation;
use crate::{Backend, Error, ErrorKind, Result};

/// How a call that did not fail ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[must_use = "the work may be in progress: busy_wait for the communicator before using it or its buffers"]
pub enum Status {
    /// The work is done, or for device buffers, it is on the stream.
    Success,
    /// A non-blocking communicator is still at it. Call [`busy_wait`](super::NcclStub::busy_wait) before
    /// using the communicator or its stream.
    InProgress,
}

/// The table of entry points that a stub has chosen, with the report and settings of that choice.
#[derive(Debug)]
pub(super) struct Entries {
    pub table: Table,
    /// `None` for the CPU table.
    pub nccl: Option<Nccl>,
    pub report: Report,
    pub settings: Settings,
}

impl Entries {
    /// A number that identifies the library: all tables of one library have the same, and no other table has it.
    #[inline]
    pub fn library(&self) -> usize {
        self.table.comm_abort as usize
    }

    /// Whether any thread may make any call on a handle at any time, and every call ends in bounded time.
    /// The CPU table is built so, and its abort must overlap a blocked call in order to free it.
    #[inline]
    pub fn is_thread_safe(&self) -> bool {
        self.report.backend == Backend::Cpu
    }

    /// Turns the result code of the entry point `name` into a status or an error.
    #[inline]
    pub fn status(&self, name: &str, code: ResultCode) -> Result<Status> {
        match code {
            ResultCode::SUCCESS => Ok(Status::Success),
            ResultCode::IN_PROGRESS => Ok(Status::InProgress),
            _ => Err(self.failure(name, code).with_result_code(code)),
        }
    }

    /// The state of the background work of `comm`. The handle is live, and the caller holds its lock.
    pub fn async_status(&self, comm: RawComm) -> Result<Status> {
        let mut state = ResultCode::SUCCESS;
        // SAFETY: the handle is live, and no other thread is inside it.
        let _ = self.status("ncclCommGetAsyncError", unsafe { (self.table.comm_get_async_error)(comm, &mut state) })?;
        self.status("NCCL's background work", state)
    }

    #[cold]
    fn failure(&self, name: &str, code: ResultCode) -> Error {
        // The CPU table keeps the error itself, with its kind and the rank at fault.
        if let Some(error) = emulation::last_error()
            && self.report.backend == Backend::Cpu
        {
            return error;
        }
        let kind = if code == ResultCode::TIMEOUT { ErrorKind::Timeout } else { ErrorKind::Nccl };
        let summary = format!("{name} failed with code {}: {}", code.0, self.error_string(code));
        match self.last_error().as_str() {
            "" => Error::new(kind, summary),
            warning => Error::new(kind, format_args!("{summary}; NCCL's last warning: {warning}")),
        }
    }

    pub fn error_string(&self, code: ResultCode) -> String {
        // SAFETY: any code is allowed, and the result is a C string.
        unsafe { copy_string((self.table.get_error_string)(code)) }
    }

    pub fn last_error(&self) -> String {
        // SAFETY: the handle is ignored, and the result is a C string.
        unsafe { copy_string((self.table.get_last_error)(RawComm::NULL)) }
    }

    /// A check that lets a wait for `what` go on until `timeout`, or until the host program interrupts it.
    pub fn wait_check(&self, timeout: Duration, what: &str) -> impl Fn(Duration) -> Result<()> {
        let asked_at = Cell::new(Duration::ZERO);
        move |waited| {
            if waited >= timeout {
                let message = format_args!("timed out after {timeout:?} waiting for {what}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            if waited >= asked_at.get() + Settings::INTERRUPT_PERIOD {
                asked_at.set(waited);
                if self.settings.interrupted() {
                    return Err(Error::new(ErrorKind::Aborted, format_args!("interrupted while waiting for {what}")));
                }
            }
            Ok(())
        }
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn copy_string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned() }
}
