//! NCCL's C interface, from both sides. [`stub`] calls it, through a table of entry points, and adds deadlines.
//! `emulation` implements it on this crate.

#[doc(hidden)]
pub mod abi;
pub(crate) mod config;
pub(crate) mod emulation;
pub mod stub;
