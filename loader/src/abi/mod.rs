//! NCCL's C interface: its types, and the one listing of its entry points.

mod config;
mod drop_in;
mod entry_points;
mod forwarded;
mod types;
mod version;

pub use config::{CallConfig, CommConfig, EncryptionConfig};
#[doc(hidden)]
pub use drop_in::{Answer, DROP_IN_VERSION, Fold};
pub use entry_points::Table;
pub use types::{
    AwaitedSignal, Multimem, NcclId, OpCode, RawComm, RawStream, RawWindow, Residence, ResultCode, SimInfo, Team,
    TypeCode,
};
pub use version::Version;

/// The symbol that tells nccl-stub's drop-in from NVIDIA's library.
pub const DROP_IN_MARKER: &str = "nccl_stub_drop_in";

/// The color of a rank that takes part in a split but joins no new communicator.
pub const SPLIT_NO_COLOR: std::ffi::c_int = -1;

/// The flag that has a shrink abandon the parent's pending work first.
pub const SHRINK_ABORT: std::ffi::c_int = 1;
