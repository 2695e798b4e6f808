//! One collective API that uses NCCL where it works and a fast CPU engine everywhere else, and never hangs.
//!
//! Most programs need only [`Communicator`]:
//!
//! ```
//! use nccl_stub::{Communicator, Config, Op};
//!
//! // Under a launcher this joins its job. Otherwise it is a world of one.
//! let comm = Communicator::from_env(Config::new())?;
//! let mut histogram = vec![1i64; 256];
//! comm.all_reduce_in_place(&mut histogram, Op::Sum)?;
//! assert_eq!(histogram[0], comm.ranks() as i64);
//! # Ok::<(), nccl_stub::Error>(())
//! ```
//!
//! [`NcclStub`] is the layer below, for code that is already shaped around NCCL's C calls.
//!
//! | Feature | Adds |
//! |---|---|
//! | `nccl` (default) | Loading NCCL and the CUDA driver at run time. Without it the same API runs on the CPU |
//! | `cuda` | cudarc's buffers as arguments. It needs no CUDA toolkit to build, and no driver to run |
//! | `ring` | Faster encryption, from the `ring` crate, which needs a C compiler |
//! | `pyo3` | The `python` module, for an extension that embeds the crate |
//! | `cli` | The `nccl-stub` command |

#![deny(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod comm;
mod config;
mod cuda;
mod engine;
mod error;
mod executor;
mod memory;
mod nccl;
mod operation;
mod os;
mod protocol;
#[cfg(feature = "pyo3")]
pub mod python;
mod reduce;
mod types;
mod warning;

#[doc(hidden)]
pub use comm::hand_off;
pub use comm::{
    Allocate, Batch, Buffer, BufferMut, CallStats, Communicator, Dynamic, FixedPoint, Group, Kernel, Key, Labelled,
    Operands, RawBuffer, RawBufferMut, Real, Reducer, Request, RequestError, SharedBuffer, Stats, Value,
    launched_ranks, local_rank,
};
pub use config::{Backend, Config, Order, Transport};
#[cfg(feature = "cuda")]
pub use cuda::cuda_context;
pub use cuda::device_count;
pub use engine::UniqueId;
pub use error::{Error, ErrorKind, Result};
pub use nccl::stub;
#[doc(hidden)]
pub use nccl::{abi, emulation::exports as c_interface};
#[doc(hidden)]
pub use nccl_stub_loader::{
    nccl_drop_in_exports, nccl_entry_points, nccl_forwarded_entry_points, nccl_stub_entry_points,
};
pub use operation::MAX_RANKS;
#[cfg(nccl_stub_simulated)]
pub use os::simulated;
#[doc(no_inline)]
pub use stub::NcclStub;
pub use types::{DataType, Element, Op};

/// The crate whose `Pod` trait marks the types that can be sent. Its derives need
/// `#[bytemuck(crate = "nccl_stub::bytemuck")]` in a crate that does not depend on bytemuck itself.
pub use bytemuck;
#[cfg(feature = "cuda")]
pub use cudarc;
#[doc(no_inline)]
pub use float8::{F8E4M3, F8E5M2};
#[doc(no_inline)]
pub use half::{bf16, f16};

/// Runs the manual's examples as doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/backends.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../docs/guide.md")]
#[doc = include_str!("../docs/shared-buffers.md")]
#[doc = include_str!("../docs/tutorial.md")]
#[doc = include_str!("../docs/whole-table.md")]
mod manual {}
