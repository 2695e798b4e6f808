//! Finds and calls functions of NVIDIA's library, for the entry points that are passed on to it.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use nccl_stub_loader::Nccl;
use once_cell::sync::OnceCell;

use super::joining::settings;
use super::outcome::{Failure, Outcome};
use crate::comm::device::OnNccl;
use crate::nccl::abi::{Answer, RawComm, ResultCode};
use crate::nccl::stub;
use crate::{Backend, Error, ErrorKind, Result};

/// The library that a new communicator would try, for a call that names none. This leaves the CUDA driver alone.
pub(super) fn find() -> Outcome<&'static Nccl> {
    static FOUND: OnceCell<Nccl> = OnceCell::new();
    let settings = settings()?;
    if settings.backend == Backend::Cpu {
        return Err(Failure::needs_nccl("the backend is set to cpu"));
    }
    FOUND.get_or_try_init(|| stub::search(&settings).find()).map_err(Failure::needs_nccl)
}

/// The address of `symbol` in `nccl`, or an error that names the symbol and the library.
pub(super) fn address(nccl: &Nccl, symbol: &str) -> Outcome<NonNull<c_void>> {
    nccl.symbol(symbol).ok_or_else(|| {
        let message = format_args!("NCCL {} at {} has no {symbol}", nccl.version, nccl.path.display());
        Failure::as_usage(Error::new(ErrorKind::Unavailable, message))
    })
}

/// Like [`address`], in the library of a communicator.
pub(super) fn address_for(nccl: OnNccl<'_>, symbol: &str) -> Outcome<NonNull<c_void>> {
    let library = nccl.live().stub.library().ok_or_else(|| Failure::needs_nccl("the communicator has none"))?;
    address(library, symbol)
}

/// Casts `$address` to a C function with the given signature. The macro must be used in an `unsafe` block.
macro_rules! function {
    ($address:expr, fn($($type:ty),* $(,)?) -> $result:ty) => {
        std::mem::transmute::<std::ptr::NonNull<std::ffi::c_void>, unsafe extern "C" fn($($type),*) -> $result>($address)
    };
}
pub(super) use function;

/// Passes on the library's `answer`. An error code becomes a failure that quotes the library's last warning.
pub(super) fn checked<T: Answer>(nccl: &Nccl, answer: T) -> Outcome<T> {
    let code = answer.code();
    if code == ResultCode::SUCCESS {
        return Ok(answer);
    }
    // SAFETY: the handle is ignored, and the result is a C string.
    let warning = unsafe { CStr::from_ptr((nccl.table.get_last_error)(RawComm::NULL)) }.to_string_lossy();
    let message = format_args!("NCCL failed with code {}; its last warning: {warning}", code.0);
    Err(Failure { code, error: Error::new(ErrorKind::Nccl, message) })
}

/// Makes a call with NCCL's own handle for a communicator, and waits for what it leaves to the background.
pub(super) fn call(nccl: OnNccl<'_>, symbol: &'static str, call: impl FnOnce(RawComm) -> ResultCode) -> Result<()> {
    nccl.call(symbol, |live| live.stub.call(symbol, &live.comm, call))
}

/// Like [`call`], for a call that frees a resource. After a failure or a revoke, NCCL's abort has already freed it.
pub(super) fn release(nccl: OnNccl<'_>, symbol: &'static str, free: impl FnOnce(RawComm) -> ResultCode) -> Result<()> {
    if nccl.has_ended() {
        return Ok(());
    }
    match call(nccl, symbol, free) {
        Err(_) if nccl.has_ended() => Ok(()),
        outcome => outcome,
    }
}
