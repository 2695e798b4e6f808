//! NCCL's C interface: a front with deadlines over the loader's table, and the same interface on the CPU engine.

#[doc(hidden)]
pub mod abi;
pub(crate) mod config;
pub(crate) mod emulation;
pub mod stub;
