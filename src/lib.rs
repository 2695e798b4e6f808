//! One collective API that uses NCCL where it works and a fast CPU engine everywhere else, and never hangs.

#![deny(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

#[doc(hidden)]
pub mod abi;
mod call;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod comm;
mod config;
mod cpu;
mod cuda;
mod error;
mod launcher;
mod os;
mod pairing;
mod reduce;
mod span;
mod stopwatch;
pub mod stub;
mod sync;
mod task;
mod text;
mod types;

pub use comm::{
    Allocate, Buffer, BufferMut, Communicator, Dynamic, Group, Kernel, Operands, RawBuffer, RawBufferMut, Reducer,
    Request, RequestError, local_rank,
};
pub use config::{Backend, Config, Transport};
pub use cpu::UniqueId;
#[doc(hidden)]
pub use cpu::table::exports as cpu_table;
pub use error::{Error, ErrorKind, Result};
pub use stub::NcclStub;
pub use task::MAX_RANKS;
pub use types::{DataType, Element, Op};

pub use bytemuck;
#[cfg(feature = "cuda")]
pub use cudarc;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
