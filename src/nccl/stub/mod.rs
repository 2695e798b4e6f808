//! NCCL's own interface, served by NVIDIA's library where that works and by the CPU engine everywhere else.
//!
//! [`NcclStub`] suits code that is already shaped around NCCL's C calls. New code is better served by
//! `Communicator`, which is safe, and whose ranks agree on a backend.
#![allow(unsafe_code)]

mod entry;
mod group;
mod handle;
mod lifecycle;
mod lock;
mod operations;
mod report;
mod waits;

use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use nccl_stub_loader::Nccl;
#[doc(inline)]
pub use nccl_stub_loader::abi::{NcclId, RawComm, RawStream, Residence, ResultCode, Version};
#[doc(inline)]
pub use nccl_stub_loader::{Attempt, Origin};

use self::entry::Entries;
pub use self::entry::Status;
pub(crate) use self::group::is_open as is_group_open;
pub use self::handle::CommHandle;
use self::handle::HandleState;
pub use self::lifecycle::Mode;
pub use self::report::Report;
pub(crate) use self::report::search;
pub use crate::comm::Calls;
use crate::config::Settings;
use crate::engine::UniqueId;
pub use crate::nccl::abi::RedOp;
use crate::nccl::abi::Table;
use crate::nccl::emulation;
use crate::{Backend, Config, Error, ErrorKind, Result};

/// A table of NCCL's entry points, with a thin method for each. Clones share the table.
///
/// The methods have NCCL's names, argument order and rules. Those that take pointers are `unsafe`. One whose
/// entry point the library lacks fails as [`ErrorKind::Unavailable`].
///
/// ```
/// use nccl_stub::stub::{RawStream, RedOp, Status};
/// use nccl_stub::{Backend, Config, DataType, NcclStub};
///
/// // With NCCL as the backend the calls are the same, and the buffers are on the GPU.
/// let stub = NcclStub::new(&Config::new().backend(Backend::Cpu))?;
/// let comms = stub.comm_init_all(&[0, 1])?;
/// let mut values = [1.0_f32, 2.0];
/// let ((), status) = stub.group(|| {
///     for (value, comm) in values.iter_mut().zip(&comms) {
///         let buffer = std::ptr::from_mut(value).cast();
///         // SAFETY: each buffer holds one f32, and is left alone until the group has ended.
///         let _ = unsafe { stub.all_reduce(buffer, buffer, 1, DataType::F32, RedOp::SUM, comm, RawStream::DEFAULT)? };
///     }
///     Ok(())
/// })?;
/// assert_eq!((status, values), (Status::Success, [3.0, 3.0]));
/// # Ok::<(), nccl_stub::Error>(())
/// ```
#[derive(Clone)]
pub struct NcclStub(Arc<Entries>);

impl NcclStub {
    /// Loads NCCL if it is usable here, and otherwise takes the CPU engine, unless the
    /// [backend](Config::backend) setting says which. Each process chooses for itself.
    pub fn new(config: &Config) -> Result<Self> {
        let settings = config.resolve()?;
        let (report, nccl) = report::survey(&settings);
        match nccl {
            Some(_) => Ok(Self::from_survey(nccl, report, settings)),
            None if settings.backend == Backend::Nccl => {
                Err(Error::new(ErrorKind::Unavailable, format_args!("NCCL is required, but {}", report.reason)))
            }
            None => {
                if settings.library.is_some() && report.library().is_none() && settings.backend == Backend::Auto {
                    crate::warning::warn(format_args!(
                        "the NCCL library that was named is not used: {}",
                        report.reason
                    ));
                }
                Ok(Self::from_survey(None, report, settings))
            }
        }
    }

    /// NVIDIA's library, if it loads and the driver offers `device`. The error is `Unavailable`, and is the reason.
    pub(crate) fn nccl_on(device: usize, settings: &Settings) -> Result<Self> {
        let mut settings = settings.clone();
        settings.device = Some(device);
        match report::survey(&settings) {
            (report, Some(nccl)) => Ok(Self::from_survey(Some(nccl), report, settings)),
            (report, None) => Err(Error::new(ErrorKind::Unavailable, report.reason)),
        }
    }

    /// A stub over the table of `nccl`, or with none, over the CPU table.
    fn from_survey(nccl: Option<Nccl>, report: Report, settings: Settings) -> Self {
        tracing::info!(backend = %report.backend, reason = report.reason, "chose the table of NCCL's entry points");
        let table = nccl.as_ref().map_or(emulation::exports::TABLE, |nccl| nccl.table);
        Self(Arc::new(Entries { table, nccl, report, settings }))
    }

    /// Which backend fills the table: [`Backend::Nccl`] or [`Backend::Cpu`].
    pub fn backend(&self) -> Backend {
        self.0.report.backend
    }

    /// What was searched and found, and why the backend is what it is.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// The version of NCCL, or the one whose interface the CPU backend offers.
    pub fn get_version(&self) -> Result<Version> {
        let mut code = 0;
        // SAFETY: the call writes an integer to the local.
        let _ = self.0.status("ncclGetVersion", unsafe { (self.0.table.get_version)(&mut code) })?;
        Ok(Version::from_code(code))
    }

    /// The library's words for a result code.
    pub fn get_error_string(&self, code: i32) -> String {
        self.0.error_string(ResultCode(code))
    }

    /// The library's last warning, which may be stale or about another thread's call. Errors already include it.
    pub fn get_last_error(&self) -> String {
        self.0.last_error()
    }

    /// The table itself, which shows the optional entry points that the library has.
    pub(crate) fn table(&self) -> &Table {
        &self.0.table
    }

    /// NVIDIA's library, if that fills the table.
    pub(crate) fn library(&self) -> Option<&Nccl> {
        self.0.nccl.as_ref()
    }

    /// Makes a call that has no method here, with the library's own handle for `comm`.
    pub(crate) fn call(
        &self,
        name: &'static str,
        comm: &CommHandle,
        call: impl FnOnce(RawComm) -> ResultCode,
    ) -> Result<()> {
        self.state_of(comm)?.call(name, call).map(drop)
    }

    /// The state of `comm`, if it is of this stub's library.
    #[inline]
    fn state_of<'a>(&self, comm: &'a CommHandle) -> Result<&'a Arc<HandleState>> {
        let state = comm.state();
        if state.library() == self.0.library() {
            Ok(state)
        } else {
            Err(Error::argument("the communicator was made by a stub with another backend or library"))
        }
    }

    /// Refuses to give NVIDIA's library an id of the CPU backend, which it would take for an address, and wait there.
    /// The CPU table checks ids for itself.
    fn check_id(&self, NcclId(bytes): &NcclId) -> Result<()> {
        if self.backend() == Backend::Nccl && UniqueId::is_marked(bytes) {
            return Err(Error::argument(
                "the id was made by nccl-stub's CPU backend, and this rank runs NVIDIA's NCCL: \
                 every rank must use the same backend",
            ));
        }
        Ok(())
    }

    /// Runs a call that makes an id, a communicator or a buffer, for which the CPU table needs this stub's settings.
    fn with_own_settings<T>(&self, call: impl FnOnce() -> T) -> T {
        emulation::with_settings(&self.0.settings, call)
    }
}

impl fmt::Debug for NcclStub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NcclStub").field("backend", &self.backend()).field("reason", &self.0.report.reason).finish()
    }
}

/// The optional entry point `name`, or an error if the library lacks it.
#[inline]
fn present<F>(function: Option<F>, name: &str) -> Result<F> {
    function.ok_or_else(|| Error::new(ErrorKind::Unavailable, format_args!("this NCCL library has no {name}")))
}

/// Converts an argument to C's `int`. An error calls the argument `what`.
#[inline]
fn integer(what: &str, value: usize) -> Result<c_int> {
    c_int::try_from(value).map_err(|_| Error::argument(format_args!("{what} is {value}: NCCL takes at most 2^31 - 1")))
}

const _: () = {
    const fn is_shareable<T: Send + Sync + Clone>() {}
    is_shareable::<NcclStub>();
    is_shareable::<CommHandle>();
    is_shareable::<RawStream>();
};
