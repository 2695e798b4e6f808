//! NCCL's C interface: its declarations, the loader, and the same interface on the CPU engine.

#[doc(hidden)]
pub mod abi;
pub(crate) mod emulation;
pub mod stub;
