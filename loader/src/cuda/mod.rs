//! The CUDA driver, loaded at run time: whether it is there, and which GPUs it offers.
#![allow(unsafe_code)]

#[doc(hidden)]
pub mod driver;
mod presence;
mod probe;

pub use probe::{Gpu, probe};
