//! One suite, run on every backend and transport, against a serial reference.

mod allocation;
#[path = "../common/mod.rs"]
mod common;
mod cpu;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod device;
mod memory;
mod reference;
mod suite;
mod waits;
